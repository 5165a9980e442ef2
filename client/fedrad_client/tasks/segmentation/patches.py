"""Selects the positions of training patches, and samples them from a cached case."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional

from fedrad_client.training.augmentation import (
    AugmentationStrengths,
    Augmenter,
    interpolate_field,
)

LIGHT_AUGMENTATION = AugmentationStrengths(
    warp_probability=0.3,
    max_rotation_rad=0.2,
    max_log_zoom=0.14,
    max_gain=0.1,
    max_offset=0.1,
    noise_probability=0.15,
    max_noise=0.1,
)
STRONG_AUGMENTATION = AugmentationStrengths(
    warp_probability=0.9,
    max_rotation_rad=0.25,
    max_log_zoom=0.15,
    max_log_stretch=0.1,
    elastic_voxels=1.5,
    max_gain=0.1,
    max_offset=0.2,
    max_log_gamma=0.25,
    log_bias_deviation=0.1,
    noise_probability=0.3,
    max_noise=0.1,
    thick_slice_probability=0.15,
)
MAX_OVERHANG_VOXELS = 2
CENTERS_PER_LABEL = 256
NEGATIVE_CENTER_COUNT = 512
NEGATIVE_PERCENTILES = (30, 95)  # of the labelled voxels' intensities
HARD_NEGATIVE_FRACTION = 0.75  # of the patches that are not near a label
# The largest distance of a patch's centre from the selected point, as a fraction of its side.
# Sliding windows see a label at any position; windows centred on the target see it in the middle.
LABEL_JITTER, TARGET_JITTER = 0.25, 0.15


def sample_label_centers(label_map: np.ndarray) -> np.ndarray:
    """Return voxel indices (count, 3), equally many from each label that is present."""
    flat_indices = np.flatnonzero(label_map.T > 0)
    indices = np.column_stack(np.unravel_index(flat_indices, label_map.shape, order="F"))
    labels = label_map[tuple(indices.T)]
    rng = np.random.default_rng(0)
    selected = [
        rng.choice(indices[labels == each], CENTERS_PER_LABEL) for each in np.unique(labels)
    ]
    return np.concatenate([indices[:0], *selected])


def sample_negative_centers(channel: np.ndarray, label_map: np.ndarray) -> np.ndarray:
    """Return indices (count, 3) of background voxels that have the labels' intensities.

    These are the hard negatives: tissues that the network is likely to mistake for a label.
    """
    labeled_values = channel.T[label_map.T > 0]
    if not labeled_values.size:
        return np.zeros((0, 3), int)
    low, high = np.percentile(labeled_values.astype(np.float32), NEGATIVE_PERCENTILES)
    values = channel[::2, ::2, ::2].astype(np.float32)
    is_similar = (low <= values) & (values <= high) & (label_map[::2, ::2, ::2] == 0)
    candidates = np.flatnonzero(is_similar.T)
    count = min(len(candidates), NEGATIVE_CENTER_COUNT)
    selected = np.random.default_rng(0).choice(candidates, count, replace=False)
    return 2 * np.column_stack(np.unravel_index(selected, is_similar.shape, order="F"))


@dataclass
class PatchSampler:
    """Samples augmented patches, `foreground_fraction` of them near one of a case's centres."""

    size: Sequence[int]
    spacing_mm: Sequence[float]
    foreground_fraction: float
    jitter: float
    augmenter: Augmenter
    scan_channel_count: int | None = None  # later channels hold positions, and keep their values

    def sample_patch(
        self, image: np.ndarray, label_map: np.ndarray, centers: np.ndarray, negatives: np.ndarray
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return a patch (channel, x, y, z) and its labels (x, y, z). Outside the scan is zero."""
        device, shape = self.augmenter.device, np.array(label_map.shape)
        center = self.draw_corner(shape, centers, negatives) + (np.array(self.size) - 1) / 2
        offsets = self.augmenter.draw_control_offsets(self.size, self.spacing_mm)
        points = np.moveaxis(offsets, 0, -1) + center
        low = np.clip(np.floor(points.min(axis=(0, 1, 2))), 0, shape - 1).astype(int)
        high = np.clip(np.ceil(points.max(axis=(0, 1, 2))) + 1, low + 1, shape).astype(int)
        box = tuple(map(slice, low, high, strict=True))

        # The cache's first axis is its fastest. Transposed, a box is copied without reordering,
        # and the coordinates have the (fastest, ..., slowest) order that `grid_sample` expects.
        normalized = (2 * (points - low) + 1) / (high - low) - 1
        grid = interpolate_field(np.moveaxis(normalized, -1, 0), self.size, device).movedim(0, -1)

        def resample(array: np.ndarray, mode: str) -> torch.Tensor:
            source = device.to_tensor(array[:, *box].T).float().movedim(-1, 0)
            return functional.grid_sample(source[None], grid[None], mode, align_corners=False)[0]

        patch = resample(image, "bilinear")
        scan_channels = slice(self.scan_channel_count)
        patch[scan_channels] = self.augmenter.change_intensities(patch[scan_channels])
        return patch, resample(label_map[None], "nearest")[0].long()

    def draw_corner(
        self, shape: np.ndarray, centers: np.ndarray, negatives: np.ndarray
    ) -> np.ndarray:
        """Return the index of a patch's first voxel in a scan of `shape`."""
        rng, size = self.augmenter.rng, np.array(self.size)
        low = np.minimum(shape - size, 0) - MAX_OVERHANG_VOXELS
        high = np.maximum(shape - size, 0) + MAX_OVERHANG_VOXELS
        if not len(centers) or rng.random() >= self.foreground_fraction:
            centers = negatives if rng.random() < HARD_NEGATIVE_FRACTION else centers[:0]
        if len(centers):
            center = centers[rng.integers(len(centers))]
            corner = np.rint(center - size * (0.5 + rng.uniform(-self.jitter, self.jitter, 3)))
        else:
            # Clipping a wider range visits the scan's edges as often as sliding windows do.
            corner = rng.integers(low - size // 4, high + size // 4 + 1)
        return np.clip(corner, low, high)
