"""Scores one nodule's predicted mask against its reference mask."""

from typing import Any

import numpy as np
import torch
from torch import nn

from fedrad_client.tasks.nodule import morphology
from fedrad_client.tasks.nodule.inference import NodulePrediction
from fedrad_client.tasks.nodule.windows import Region
from fedrad_client.training.device import Device
from fedrad_common.metrics.segmentation import score_labels
from fedrad_common.networks.gcam import Sphere, fit_sphere
from fedrad_common.tasks.nodule.subgroups import get_size_group

SPECIFICITY_MARGIN_MM = 5  # over a whole scan, any mask would have a specificity near 1
PERTURBED_RADIUS_FACTOR = 1.5
FEEDBACK_PASS_COUNT = 3


def score_overlap(mask: np.ndarray, region: Region, *, distances: bool = False) -> dict[str, float]:
    """Return the overlap of `mask` with `region.mask`, and optionally surface distances in mm."""
    assert region.mask is not None
    spacing_mm = region.spacing_mm.tolist() if distances else None
    return next(score_labels(mask.view(np.uint8), region.mask.view(np.uint8), 1, spacing_mm))


def score_mask(mask: np.ndarray, region: Region, tissue_threshold: float) -> dict[str, Any]:
    """Return all metrics of `mask`, and the size and shape groups of `region.mask`.

    `tissue_threshold` is the normalised intensity that separates tissue from lung.
    """
    assert region.mask is not None
    box = morphology.get_padded_box(region, SPECIFICITY_MARGIN_MM)
    outside = mask[box][~region.mask[box]]
    diameter_mm = morphology.compute_diameter_mm(region.mask, region.spacing_mm)
    return score_overlap(mask, region, distances=True) | {
        "voxel_specificity": 1 - np.count_nonzero(outside) / max(outside.size, 1),
        "true_diameter_mm": diameter_mm,
        "size": get_size_group(diameter_mm),
        "shape": morphology.classify_shape(region, tissue_threshold),
    }


@torch.no_grad()
def score_stability(
    network: nn.Module, prediction: NodulePrediction, device: Device
) -> dict[str, float]:
    """Measure how GCAM recovers from a perturbed sphere. A network without one has no scores.

    Each pass after the first uses the sphere fitted to the previous output.
    """
    segmenter = network.get_submodule("outliner")
    if not getattr(segmenter, "has_sphere", False):
        return {}
    region = prediction.region
    assert region.mask is not None
    center_mm = np.argwhere(region.mask).mean(axis=0) * region.spacing_mm - prediction.center_mm
    radius_mm = morphology.compute_diameter_mm(region.mask, region.spacing_mm) / 2
    perturbed = center_mm + radius_mm / np.sqrt(3), PERTURBED_RADIUS_FACTOR * radius_mm
    sphere = Sphere(*(device.to_tensor(np.array([value], "f4")) for value in perturbed))
    image, spacing_mm = prediction.inputs
    dice_scores = []
    for _ in range(FEEDBACK_PASS_COUNT):
        with device.autocast():
            logits = segmenter(image, spacing_mm, sphere).logits
        sphere = fit_sphere(logits.sigmoid(), spacing_mm)
        dice_scores.append(score_overlap(prediction.compute_mask(logits), region)["dice"])
    return {
        "disturbed_dice": dice_scores[0],
        "settled_dice": dice_scores[-1],
        "centre_error_mm": float(np.linalg.norm(sphere.center_mm[0].cpu().numpy() - center_mm)),
        "radius_error_mm": abs(float(sphere.radius_mm) - radius_mm),
    }
