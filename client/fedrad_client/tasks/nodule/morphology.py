"""Measures a nodule's size and shape from its mask."""

import math

import numpy as np
from scipy import ndimage

from fedrad_client.tasks.nodule.windows import Region, sample_window

MIN_ROUND_SPHERICITY = 0.85
MIN_SEMI_ROUND_SPHERICITY = 0.65
SURFACE_GRID_SIZE = 48  # voxels per axis
MAX_PLEURAL_DISTANCE_MM = 2
WALL_DEPTH_MM = 4  # tissue this deep is not a vessel


def compute_volume_mm3(mask: np.ndarray, spacing_mm: np.ndarray) -> float:
    """Return the volume of the nonzero voxels of `mask`."""
    return float(np.count_nonzero(mask) * spacing_mm.prod())


def compute_diameter_mm(mask: np.ndarray, spacing_mm: np.ndarray) -> float:
    """Return the diameter of the sphere with the same volume as `mask`."""
    return math.cbrt(6 / math.pi * compute_volume_mm3(mask, spacing_mm))


def get_padded_box(region: Region, margin_mm: float) -> tuple[slice, ...]:
    """Return the slices of the nodule's bounding box, extended by `margin_mm` on every side."""
    bounds = (region.box_mm + np.array([[-margin_mm], [margin_mm]])) / region.spacing_mm
    return tuple(map(slice, *np.ceil(bounds).clip(min=0).astype(int), strict=True))


def compute_sphericity(region: Region) -> float:
    """Return the sphericity of `region.mask`, between 0 and 1.

    The mask is resampled to fine isotropic voxels, because thick slices inflate the surface area.
    """
    assert region.mask is not None
    step_mm = (np.ptp(region.box_mm, axis=0) + region.spacing_mm).max() / (SURFACE_GRID_SIZE - 10)
    window = sample_window(
        [region.mask],
        region.spacing_mm,
        region.box_mm.mean(axis=0),
        step_mm * np.eye(3),
        [SURFACE_GRID_SIZE] * 3,
    )
    mask = window[0].numpy() > 0.5
    smoothed = ndimage.gaussian_filter(mask.astype(np.float32), 1.0)
    area = np.linalg.norm(np.gradient(smoothed), axis=0).sum()  # the coarea formula
    return min(float(math.cbrt(36 * math.pi * mask.sum() ** 2) / max(area, 1e-9)), 1.0)


def classify_shape(region: Region, tissue_threshold: float) -> str:
    """Classify `region.mask` as pleural, round, semi-round or irregular.

    There is no lung mask, so pleural means adjacent to any thick tissue above `tissue_threshold`.
    """
    assert region.mask is not None
    box = get_padded_box(region, 3 * WALL_DEPTH_MM)
    mask = region.mask[box]
    tissue = (region.image[box] > tissue_threshold) & ~mask
    is_deep = ndimage.distance_transform_edt(tissue, region.spacing_mm) >= WALL_DEPTH_MM
    distances_mm = ndimage.distance_transform_edt(~mask, region.spacing_mm)
    if (is_deep & (distances_mm <= WALL_DEPTH_MM + MAX_PLEURAL_DISTANCE_MM)).any():
        return "pleural"
    sphericity = compute_sphericity(region)
    if sphericity >= MIN_ROUND_SPHERICITY:
        return "round"
    return "semi-round" if sphericity >= MIN_SEMI_ROUND_SPHERICITY else "irregular"
