"""Converts a scan's own intensities and grid to the planned ones.

An exported bundle contains a copy of this file, so it must not import fedrad at run time.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from scipy import ndimage
from torch.nn import functional

if TYPE_CHECKING:
    from fedrad_client.imaging.volume import Volume
    from fedrad_common.config.sections import FilterSettings
    from fedrad_common.planning.plan import PreprocessingPlan

NYUL_PERCENTILES = (1, 10, 20, 30, 40, 50, 60, 70, 80, 90, 99)
SAME_SPACING_TOLERANCE = 0.05  # within this relative difference, resampling would only blur
STATISTICS_VOXEL_COUNT = 250_000
BACKGROUND_RANGE_FRACTION = 0.1
POSITION_CHANNEL_MAX = 1.0  # the value of a position channel at the scan's edges
MAX_NORMALIZED_INTENSITY = 100.0  # keeps an outlier from overflowing the float16 cache


def apply_filters(channel: np.ndarray, filters: FilterSettings) -> np.ndarray:
    """Apply Gaussian denoising and then unsharp masking, where `filters` enables them."""
    if not (filters.denoise_sigma or filters.unsharp_sigma):
        return channel
    values = np.ascontiguousarray(channel.T, np.float32)  # files have their first axis fastest
    if filters.denoise_sigma:
        values = ndimage.gaussian_filter(values, filters.denoise_sigma)
    if filters.unsharp_sigma:
        values = 2 * values - ndimage.gaussian_filter(values, filters.unsharp_sigma)
    return values.T


def subsample_voxels(values: np.ndarray) -> np.ndarray:
    """Return about `STATISTICS_VOXEL_COUNT` values from a regular lattice, as a flat array."""
    step = max(1, round((values.size / STATISTICS_VOXEL_COUNT) ** (1 / values.ndim)))
    return values[(slice(None, None, step),) * values.ndim].ravel().astype(float)


def compute_landmarks(channel: np.ndarray) -> np.ndarray:
    """Return the Nyul-Udupa percentiles of the tissue, strictly increasing."""
    landmarks = np.percentile(_select_tissue(subsample_voxels(channel)), NYUL_PERCENTILES)
    return landmarks + np.arange(len(landmarks)) * 1e-6 * (np.ptp(landmarks) or 1)


def standardize_intensities(
    channel: np.ndarray, landmarks: np.ndarray, standard: Sequence[float]
) -> np.ndarray:
    """Map a scan's `landmarks` onto `standard`, and extrapolate with the mean slope."""
    source_margin = MAX_NORMALIZED_INTENSITY * np.ptp(landmarks)
    target_margin = MAX_NORMALIZED_INTENSITY * np.ptp(standard)
    return np.interp(
        channel,
        [landmarks[0] - source_margin, *landmarks, landmarks[-1] + source_margin],
        [standard[0] - target_margin, *standard, standard[-1] + target_margin],
    )


def compute_target_size(scan: Volume, plan: PreprocessingPlan) -> list[int]:
    """Return the scan's size in voxels at the planned spacing."""
    size = []
    for side, actual_mm, planned_mm in zip(
        scan.size, scan.spacing_mm, plan.spacing_mm, strict=True
    ):
        is_same = abs(actual_mm / planned_mm - 1) <= SAME_SPACING_TOLERANCE
        size.append(side if is_same else max(1, round(side * actual_mm / planned_mm)))
    return size


def preprocess_scan(scan: Volume, plan: PreprocessingPlan) -> np.ndarray:
    """Return a canonical scan as the network's input: float16 (channel, x, y, z) in F order."""
    size = compute_target_size(scan, plan)
    positions = np.indices(size, sparse=True) if plan.position_channels else ()
    image = np.empty((len(scan.voxels) + len(positions), *size), np.float16, order="F")
    for index, position in enumerate(positions, start=len(scan.voxels)):
        image[index] = POSITION_CHANNEL_MAX * ((2 * position + 1) / position.size - 1)
    for index, raw in enumerate(scan.voxels):
        channel = apply_filters(raw, plan.filters)
        torch.from_numpy(image[index]).copy_(
            normalize_intensities(resize_linear(channel, size), channel, index, plan)
        )
    return image


def normalize_intensities(
    values: np.ndarray, channel: np.ndarray, index: int, plan: PreprocessingPlan
) -> torch.Tensor:
    """Normalize `values`, which were sampled from `channel`, the scan's channel at `index`."""
    window = plan.windows[index] if plan.normalisation == "window" else None
    if window:
        values = np.clip(values, window.low, window.high)
        mean, deviation = window.mean, window.deviation
    elif plan.normalisation == "nyul":
        standard = plan.landmarks[index]
        values = standardize_intensities(values, compute_landmarks(channel), standard)
        mean, deviation = float(np.mean(standard)), float(np.std(standard))
    else:
        sample = subsample_voxels(channel)
        sample = sample[sample != 0] if sample.any() else sample  # zeros are padding
        if plan.zscore_excludes_air:
            sample = _select_tissue(sample)
        mean, deviation = float(sample.mean()), float(sample.std()) or 1.0
    scaled = torch.from_numpy(np.subtract(values, mean, dtype=np.float32)).div_(deviation)
    # torch converts to float16 faster than NumPy.
    return scaled.clamp_(-MAX_NORMALIZED_INTENSITY, MAX_NORMALIZED_INTENSITY).half()


def resize_linear(values: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """Interpolate (x, y, z) linearly onto a grid of `size` that covers the same space."""
    if values.shape == tuple(size):
        return values
    tensor = torch.from_numpy(np.require(values.T, np.float32, ["C", "W"]))[None, None]
    return functional.interpolate(tensor, size[::-1], mode="trilinear")[0, 0].numpy().T


def _select_tissue(values: np.ndarray) -> np.ndarray:
    low, high = np.percentile(values, (1, 99))
    return values[values >= low + BACKGROUND_RANGE_FRACTION * (high - low)]
