"""Samples windows with a fixed number of voxels around a nodule.

A window keeps the scan's own spacing, because resampling blurs the boundary of a small nodule. For
a nodule that does not fit, the spacing is an integer multiple of the scan's. Positions are in mm
from the centre of the region's first voxel.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional

from fedrad_client.training.augmentation import AugmentationStrengths, Augmenter

MAX_SCALE = 32
MAX_FILL_FRACTION = 0.8  # of a window's side that a nodule may span
# Prediction starts at the finest scale and may overshoot, so training also uses wrong sizes.
SIZE_ERROR_FACTORS = (0, 0.8, 1, 1.2, 1.7)
SIZE_ERROR_PROBABILITIES = (0.2, 0.2, 0.3, 0.2, 0.1)
MAX_SHIFT = 0.12  # of a window's side
CROP_PROBABILITY = 0.3
MAX_CROP_MARGIN_MM = 10.0
AUGMENTATION = AugmentationStrengths(
    warp_probability=0.3,
    max_rotation_rad=np.pi,
    mirror_axes=(0, 1, 2),
    max_log_zoom=0.15,
    max_gain=0.05,
    noise_probability=1,
    max_noise=0.05,
)


@dataclass
class Region:
    """The subvolume of a scan around one nodule."""

    image: np.ndarray  # normalised, with air at zero
    spacing_mm: np.ndarray
    seed_mm: np.ndarray  # where prediction starts
    box_mm: np.ndarray  # (2, 3): the nodule's lower and upper bounds, as far as they are known
    mask: np.ndarray | None = None
    label: int | None = None


def sample_window(
    arrays: Sequence[np.ndarray],
    spacing_mm: np.ndarray,
    center_mm: np.ndarray,
    axes_mm: np.ndarray,
    size: Sequence[int],
    limits_mm: np.ndarray | None = None,
    to_tensor: Callable[[np.ndarray], torch.Tensor] = torch.from_numpy,
) -> torch.Tensor:
    """Interpolate `arrays` linearly on a window, and return shape (len(arrays), *size).

    The columns of `axes_mm` are the steps between adjacent voxels of the window. Values outside
    the arrays or `limits_mm` are zero. `to_tensor` selects the device that interpolates.
    """
    center = center_mm / spacing_mm
    half_axes = axes_mm / spacing_mm[:, None] * np.divide(size, 2)
    radius = np.abs(half_axes).sum(axis=1) + 1
    bounds = np.array([center - radius, center + radius + 1])
    if limits_mm is not None:
        bounds = bounds.clip(limits_mm[0] / spacing_mm, limits_mm[1] / spacing_mm + 1)
    low, high = bounds.clip(0, arrays[0].shape).astype(int)
    if (high <= low).any():
        return to_tensor(np.zeros((len(arrays), *size), np.float32))
    box = tuple(map(slice, low, high, strict=True))
    values = to_tensor(np.stack([array[box] for array in arrays], dtype=np.float32))
    # Maps [-1, 1] across the window to [-1, 1] across the box. torch lists the last axis first.
    sides = high - low
    linear = 2 * half_axes / sides[:, None]
    offset = (2 * (center - low) + 1) / sides - 1
    theta = to_tensor(np.column_stack([linear[::-1, ::-1], offset[::-1]]).astype(np.float32))
    grid = functional.affine_grid(theta[None], [1, 1, *size], align_corners=False)
    return functional.grid_sample(values[None], grid, align_corners=False)[0]


def compute_window_scales(extent_voxels: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """Return the scan voxels per window voxel, by axis, at which `extent_voxels` fit in `size`."""
    scales = np.ceil(extent_voxels / np.multiply(MAX_FILL_FRACTION, size))
    scales[:2] = scales[:2].max()
    return scales.clip(1, MAX_SCALE)


def snap_to_grid(center_mm: np.ndarray, spacing_mm: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """Return the nearest centre at which the voxels of a window coincide with the scan's."""
    half = np.subtract(size, 1) / 2
    return (np.rint(center_mm / spacing_mm - half) + half) * spacing_mm


def sample_training_window(
    region: Region, size: Sequence[int], augmenter: Augmenter
) -> dict[str, torch.Tensor]:
    """Return one augmented training example. `has_mask` and `has_label` weight its loss terms."""
    device, rng = augmenter.device, augmenter.rng
    spacing = region.spacing_mm
    extent = np.ptp(region.box_mm, axis=0) / spacing
    size_error = rng.choice(SIZE_ERROR_FACTORS, p=SIZE_ERROR_PROBABILITIES)
    scales = compute_window_scales(extent * size_error, size)
    (orientation,), (zoom,) = augmenter.draw_axial_transforms(1)
    step_mm = spacing * scales * (zoom, zoom, 1)
    axes = orientation * step_mm
    shift = rng.triangular(-1, 0, 1, 3) * MAX_SHIFT * step_mm * size
    center = snap_to_grid(region.box_mm.mean(axis=0) + shift, spacing, size)
    limits = None
    # Random cropping keeps the network from using the border of a cropped scan as a cue.
    if region.mask is not None and rng.random() < CROP_PROBABILITY:
        margins_mm = rng.uniform(0, MAX_CROP_MARGIN_MM, (2, 3))
        limits = region.box_mm + np.array([[-1], [1]]) * margins_mm
    arrays = [region.image] if region.mask is None else [region.image, region.mask]
    window = sample_window(arrays, spacing, center, axes, size, limits, device.to_tensor)
    image = augmenter.change_intensities(window[:1])
    metadata = {
        "spacing_mm": step_mm,
        "truth": region.label or 0,
        "has_mask": region.mask is not None,
        "has_label": region.label is not None and (extent <= scales * size).all(),
    }
    return {
        "image": image.where(window[:1] > 0, window[:1]),  # air and padding get no noise
        "mask": window[-1:] * (region.mask is not None),
        **{
            name: device.to_tensor(np.asarray(value, np.float32))
            for name, value in metadata.items()
        },
    }
