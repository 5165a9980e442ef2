"""The outcome task's loss."""

import torch


def compute_focal_loss(
    logits: torch.Tensor, truth: torch.Tensor, gamma: float, weights: torch.Tensor
) -> torch.Tensor:
    """Return the mean focal loss of `logits` (batch, 2), with one of `weights` per example."""
    # Importing MONAI takes a second, and prediction with an outcome model does not need it.
    from monai.losses.focal_loss import sigmoid_focal_loss

    log_odds = logits.float().diff()[:, 0]
    return (weights * sigmoid_focal_loss(log_odds, truth.float(), gamma)).mean()
