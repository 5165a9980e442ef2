"""Soft Dice loss with a weight for each label, plus cross-entropy."""

from collections.abc import Sequence

import torch
from torch import nn
from torch.nn import functional

AUXILIARY_WEIGHT = 0.5  # of each deep-supervision output, relative to the previous one


class SegmentationLoss(nn.Module):
    """Dice over the whole batch, because a single patch often lacks a label.

    With cross-entropy, a label that the batch lacks has no Dice term. That term is nearly 1 for
    any false positive, and its gradient would push a rare label out of the predictions.
    """

    def __init__(self, label_weights: Sequence[float], *, cross_entropy_weight: float) -> None:
        super().__init__()
        self._cross_entropy_weight = cross_entropy_weight
        self.label_weights = nn.Buffer(torch.tensor(label_weights, dtype=torch.float32))
        self.labels = nn.Buffer(torch.arange(1, len(label_weights) + 1).view(1, -1, 1, 1, 1))

    def forward(
        self, outputs: torch.Tensor | Sequence[torch.Tensor], label_map: torch.Tensor
    ) -> torch.Tensor:
        """Return the loss of logits (batch, class, x, y, z) against labels (batch, x, y, z).

        `outputs` may also list logits from full resolution down, for deep supervision.
        """
        if isinstance(outputs, torch.Tensor):
            return self._compute_loss(outputs, label_map)
        loss = self._compute_loss(outputs[0], label_map)
        for depth, logits in enumerate(outputs[1:], start=1):
            sides = zip(label_map.shape[1:], logits.shape[2:], strict=True)
            strides = [fine // coarse for fine, coarse in sides]
            x, y, z = (slice(stride // 2, None, stride) for stride in strides)
            loss = loss + AUXILIARY_WEIGHT**depth * self._compute_loss(
                logits, label_map[:, x, y, z]
            )
        return loss

    def _compute_loss(self, logits: torch.Tensor, label_map: torch.Tensor) -> torch.Tensor:
        log_probabilities = logits.float().contiguous().log_softmax(dim=1)
        probabilities = log_probabilities[:, 1:].exp()
        masks = (label_map[:, None] == self.labels).float()
        overlaps, predicted_sizes, true_sizes = (
            each.sum((0, 2, 3, 4)) for each in (probabilities * masks, probabilities, masks)
        )
        dice_losses = 1 - (2 * overlaps + 1) / (predicted_sizes + true_sizes + 1)
        if not self._cross_entropy_weight:
            return dice_losses @ self.label_weights / self.label_weights.sum()
        weights = self.label_weights * (true_sizes > 0)
        dice_loss = dice_losses @ weights / weights.sum().clamp(min=1e-12)
        cross_entropy = functional.nll_loss(log_probabilities, label_map)
        return dice_loss + self._cross_entropy_weight * cross_entropy
