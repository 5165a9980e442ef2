"""Plans the spacing, the patch and the network's levels. The level rules follow nnU-Net's."""

import numpy as np

MIN_BOTTLENECK_SIDE = 4
MAX_HALVED_SPACING_RATIO = 1.5  # to the finest axis; halving a coarser axis would cost isotropy
MIN_LEVEL_COUNT = 3  # DynUNet needs that many
MIN_PATCH_SIDE = MIN_BOTTLENECK_SIDE * 2 ** (MIN_LEVEL_COUNT - 1)


def coarsen_spacing(spacing_mm: np.ndarray, max_voxel_mm3: float) -> list[float]:
    """Enlarge the finest axes first, which moves thick slices toward isotropic voxels."""
    while True:
        coarser_mm = np.maximum(spacing_mm, spacing_mm.min() * 1.02)
        if coarser_mm.prod() > max_voxel_mm3:
            return [float(f"{mm:.2g}") for mm in spacing_mm]
        spacing_mm = coarser_mm


def fit_patch(
    target_size: np.ndarray,
    scan_size: np.ndarray,
    spacing_mm: np.ndarray,
    voxel_count_range: tuple[float, float],
) -> np.ndarray:
    """Return the target's size in voxels, adjusted to `voxel_count_range`.

    The patch grows along its physically shortest side, as far as `scan_size`, and shrinks along
    its longest.
    """
    min_voxel_count, max_voxel_count = voxel_count_range
    limit = np.maximum(np.round(scan_size), [MIN_PATCH_SIDE, MIN_PATCH_SIDE, 1]).astype(int)
    patch = np.clip(np.round(target_size), np.minimum(MIN_PATCH_SIDE, limit), limit).astype(int)
    while patch.prod() < min_voxel_count and (patch < limit).any():
        patch[np.argmin(np.where(patch < limit, patch * spacing_mm, np.inf))] += 1
    while patch.prod() > max_voxel_count and patch.max() > MIN_PATCH_SIDE:
        patch[np.argmax(patch * spacing_mm * (patch > MIN_PATCH_SIDE))] -= 1
    return patch


def plan_levels(
    patch: np.ndarray, spacing_mm: np.ndarray, bottleneck_side: int
) -> tuple[list[list[int]], list[list[int]]]:
    """Return each level's strides and kernel sizes, from full resolution down.

    A thick axis is neither convolved nor downsampled until the other axes reach its spacing.
    Levels are added until the longest side is under twice `bottleneck_side`.
    """
    strides, kernels, is_thick = [[1, 1, 1]], [], np.ones(3, bool)
    while True:
        is_thick &= spacing_mm >= 2 * spacing_mm.min()
        kernels.append(np.where(is_thick, 1, 3).tolist())
        can_halve = patch >= 2 * MIN_BOTTLENECK_SIDE
        is_deep = len(strides) >= MIN_LEVEL_COUNT and patch.max() < 2 * bottleneck_side
        if is_deep or not can_halve.any():
            return strides, kernels
        is_fine = spacing_mm < MAX_HALVED_SPACING_RATIO * spacing_mm[can_halve].min()
        stride = np.where(can_halve & is_fine, 2, 1)
        strides.append(stride.tolist())
        patch, spacing_mm = patch / stride, spacing_mm * stride
