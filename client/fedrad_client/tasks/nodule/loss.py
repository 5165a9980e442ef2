"""AGA-Net's segmentation, classification and uncertainty losses."""

from collections.abc import Mapping
from functools import partial

import torch
from monai.losses.focal_loss import sigmoid_focal_loss
from torch.nn import functional

from fedrad_common.networks.gcam import SPATIAL_AXES
from fedrad_common.networks.nodule import LOSS_WEIGHTS, NoduleOutput

DICE_SMOOTHING = 1e-5
FOCAL_ALPHA = 0.25  # the weight of nodule voxels
CROSS_ENTROPY_WEIGHT = 2
AUXILIARY_WEIGHT = 0.3  # of all of GCAM's auxiliary outputs together
UNCERTAINTY_FACTOR = 0.6 + 0.4 * 2  # the paper's calibration loss is twice its heteroscedastic loss


def compute_segmentation_loss(
    logits: torch.Tensor, mask: torch.Tensor, gamma: float, cross_entropy: bool
) -> torch.Tensor:
    """Return the Dice plus focal loss of each case, with shape (batch,).

    `mask` has values between 0 and 1, and is downsampled to the resolution of `logits`.
    """
    factors = [
        fine // coarse for fine, coarse in zip(mask.shape[2:], logits.shape[2:], strict=True)
    ]
    mask = (functional.avg_pool3d(mask, factors) >= 0.5).float()
    probabilities = logits.sigmoid()
    intersection = (probabilities * mask).sum(SPATIAL_AXES)
    total = (probabilities + mask).sum(SPATIAL_AXES)
    dice = (2 * intersection + DICE_SMOOTHING) / (total + DICE_SMOOTHING)
    # MONAI's `alpha` argument would copy a scalar to the device on every call.
    class_weights = 1 - FOCAL_ALPHA + (2 * FOCAL_ALPHA - 1) * mask
    voxel_losses = class_weights * sigmoid_focal_loss(logits, mask, gamma)
    if cross_entropy:
        log_losses = functional.binary_cross_entropy_with_logits(logits, mask, reduction="none")
        voxel_losses = voxel_losses + CROSS_ENTROPY_WEIGHT * log_losses
    return (1 - dice + voxel_losses.mean(SPATIAL_AXES))[:, 0]


def compute_nodule_losses(
    output: NoduleOutput,
    batch: Mapping[str, torch.Tensor],
    *,
    gamma: float,
    smoothing: float,
    heteroscedastic: bool,
    cross_entropy: bool = True,
) -> torch.Tensor:
    """Return the three loss terms, each multiplied by its entry of `LOSS_WEIGHTS`.

    A term excludes the cases that lack its mask or label. Ensemble members train independently.
    """

    def compute_masked_mean(losses: torch.Tensor, mask_key: str) -> torch.Tensor:
        return (losses * batch[mask_key]).sum() / batch[mask_key].sum().clamp(min=1)

    compute_mask_loss = partial(
        compute_segmentation_loss, mask=batch["mask"], gamma=gamma, cross_entropy=cross_entropy
    )
    segmentation = compute_mask_loss(output.segmentation.logits)
    auxiliary = output.segmentation.auxiliary_logits
    for logits in auxiliary:
        segmentation = segmentation + AUXILIARY_WEIGHT / len(auxiliary) * compute_mask_loss(logits)
    truth = batch["truth"].view(-1, 1, 1).expand_as(output.log_odds)
    classification = functional.binary_cross_entropy_with_logits(
        output.log_odds, truth * (1 - smoothing) + smoothing / 2, reduction="none"
    )
    # The log-odds are detached, or a high variance would suppress the gradients of hard cases.
    squared_errors = (truth - output.log_odds.detach().sigmoid()).square()
    uncertainty = (squared_errors / output.log_variance.exp() + output.log_variance) / 2
    uncertainty = compute_masked_mean(uncertainty.mean((1, 2)), "has_label")
    terms = (
        compute_masked_mean(segmentation, "has_mask"),
        compute_masked_mean(classification.mean((1, 2)), "has_label"),
        uncertainty * UNCERTAINTY_FACTOR * heteroscedastic,
    )
    return torch.stack([weight * term for weight, term in zip(LOSS_WEIGHTS, terms, strict=True)])
