"""Runs both stages on one nodule, from a seed point to a mask on the scan's grid."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from scipy import ndimage
from torch import nn

from fedrad_client.tasks.nodule.windows import (
    Region,
    compute_window_scales,
    sample_window,
    snap_to_grid,
)
from fedrad_client.training.device import Device
from fedrad_common.networks.amplitude import normalize_input
from fedrad_common.networks.nodule import SegmentationOutput, TwoStage, compute_risks
from fedrad_common.planning.plan import Plan

MAX_ENLARGEMENT_COUNT = 4
SEARCH_MARGIN_FACTOR = 1.7  # times the extent of the nodule in the current window
# Both are fractions of the window's side.
CENTERING_TOLERANCE = 0.09
CENTER_WEIGHT_SIGMA = 0.1
FULL_CONNECTIVITY = np.ones((3, 3, 3))


class RiskEstimate(NamedTuple):
    """An uncalibrated malignancy risk and its standard deviations."""

    raw: float
    aleatoric: float
    epistemic: float


@dataclass
class NodulePrediction:
    """One window of a region, and the network's output for it."""

    region: Region
    center_mm: np.ndarray
    spacing_mm: np.ndarray  # of the window
    inputs: tuple[torch.Tensor, torch.Tensor]  # of the first stage: the image and its spacing
    segmentation: SegmentationOutput
    risk: RiskEstimate = field(init=False)  # set for the final window only

    @cached_property
    def box_mm(self) -> np.ndarray:
        """The predicted nodule's bounding box (2, 3), or the window's centre if there is none."""
        component = _select_central_component(self.segmentation.logits)
        voxels = np.argwhere(component)
        if not len(voxels):
            return np.array([self.center_mm] * 2)
        corners = np.array([voxels.min(axis=0), voxels.max(axis=0) + 1])
        return self.center_mm + (corners - np.divide(component.shape, 2)) * self.spacing_mm

    def resample_to_region(self, values: torch.Tensor) -> np.ndarray:
        """Resample `values` (1, 1, x, y, z) from the window's grid to the region's."""
        window = values[0, 0].float().cpu().numpy()
        region = self.region
        half_extent_mm = np.multiply(window.shape, self.spacing_mm) / 2
        bounds_mm = np.array([self.center_mm - half_extent_mm, self.center_mm + half_extent_mm])
        bounds = np.add(bounds_mm / region.spacing_mm, [[0], [1]])
        low, high = bounds.clip(0, region.image.shape).astype(int)
        offset_mm = (low + high - 1) / 2 * region.spacing_mm - self.center_mm
        resampled = np.zeros(region.image.shape, np.float32)
        if (high > low).all():
            resampled[tuple(map(slice, low, high, strict=True))] = sample_window(
                [window],
                self.spacing_mm,
                offset_mm + half_extent_mm - self.spacing_mm / 2,
                np.diag(region.spacing_mm),
                (high - low).tolist(),
            )[0]
        return resampled

    def compute_mask(self, logits: torch.Tensor | None = None) -> np.ndarray:
        """Return the central component of `logits`, by default its own, on the region's grid."""
        if logits is None:
            logits = self.segmentation.logits
        probabilities = logits.sigmoid().cpu()
        support = ndimage.binary_dilation(_select_central_component(logits), FULL_CONNECTIVITY)
        return self.resample_to_region(probabilities * torch.from_numpy(support)) > 0.5


@torch.no_grad()
def predict_nodule(
    network: nn.Module, region: Region, plan: Plan, device: Device
) -> NodulePrediction:
    """Segment and classify the nodule at `region.seed_mm`.

    A window may contain only part of a large nodule. It is therefore enlarged until the nodule fits
    with a margin, then centred on the nodule at the finest scale that contains it.
    """
    assert isinstance(network, TwoStage)
    size = plan.patch_size

    def segment_window(center_mm: np.ndarray, scales: np.ndarray) -> NodulePrediction:
        center_mm = snap_to_grid(center_mm, region.spacing_mm, size)
        spacing_mm = scales * region.spacing_mm
        window = sample_window(
            [region.image], region.spacing_mm, center_mm, np.diag(spacing_mm), size
        )
        image = normalize_input(network, device.to_tensor(window[None].numpy()))
        inputs = image, device.to_tensor(spacing_mm[None].astype("f4"))
        with device.autocast():
            segmentation = network.outliner(*inputs)
        return NodulePrediction(region, center_mm, spacing_mm, inputs, segmentation)

    def get_required_scales(prediction: NodulePrediction, margin_factor: float = 1) -> np.ndarray:
        extent_mm = margin_factor * np.ptp(prediction.box_mm, axis=0)
        return compute_window_scales(extent_mm / region.spacing_mm, size)

    network.eval()
    scales = np.ones(3)
    prediction = segment_window(region.seed_mm, scales)
    for _ in range(MAX_ENLARGEMENT_COUNT):
        larger_scales = np.maximum(get_required_scales(prediction, SEARCH_MARGIN_FACTOR), scales)
        if (larger_scales == scales).all():
            break
        scales = larger_scales
        prediction = segment_window(prediction.box_mm.mean(axis=0), scales)

    center_mm = prediction.box_mm.mean(axis=0)
    offset = np.abs(center_mm - prediction.center_mm) / prediction.spacing_mm / size
    required_scales = get_required_scales(prediction)
    if (required_scales != scales).any() or (offset > CENTERING_TOLERANCE).any():
        prediction = segment_window(center_mm, required_scales)

    image, spacing_mm = prediction.inputs
    with device.autocast():
        output = network.classify_nodule(image, prediction.segmentation, spacing_mm)
    prediction.risk = RiskEstimate(*map(float, compute_risks(output)))
    return prediction


def _select_central_component(logits: torch.Tensor) -> np.ndarray:
    components, _ = ndimage.label((logits[0, 0] > 0).cpu().numpy(), FULL_CONNECTIVITY)
    voxels = np.argwhere(components)
    if not len(voxels):
        return components > 0
    # Volume weighted by proximity rejects both a tiny central component and a distant vessel.
    offsets = (voxels + 0.5) / components.shape - 0.5
    weights = np.exp(-np.square(offsets).sum(axis=1) / (2 * CENTER_WEIGHT_SIGMA**2))
    return components == np.bincount(components[tuple(voxels.T)], weights).argmax()
