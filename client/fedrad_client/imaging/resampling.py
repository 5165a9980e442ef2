"""Resampling between grids by world position."""

import numpy as np
from scipy import ndimage

from fedrad_client.imaging.volume import Grid, Volume
from fedrad_common.errors import InvalidInputError

# A shear that displaces no voxel by more than this is ignored, because resampling would blur.
SHEAR_TOLERANCE_VOXELS = 0.5
MAX_FRACTION_OUTSIDE = 0.01


def resample_volume(volume: Volume, grid: Grid, *, linear: bool) -> Volume:
    """Resample `volume` onto `grid`, by linear or nearest-neighbour interpolation.

    Voxels outside the volume get the channel's minimum if `linear`, and 0 otherwise. If the grids
    differ only in the order and direction of their axes, the result is a view.
    """
    aligned = volume.orient_like(grid)
    if aligned.grid.matches(grid):
        return Volume(aligned.voxels, grid.affine)
    # The axes are reversed, because SciPy is much faster when the contiguous axis is last.
    to_source = np.linalg.solve(aligned.affine, grid.affine)[np.ix_([2, 1, 0, 3], [2, 1, 0, 3])]
    channels = [
        ndimage.affine_transform(
            channel.T,
            to_source,
            output_shape=grid.size[::-1],
            output=np.float32 if linear else None,
            order=int(linear),
            mode="grid-constant",
            cval=channel.min() if linear else 0,
        )
        for channel in aligned.voxels
    ]
    return Volume(np.stack(channels).transpose(0, 3, 2, 1), grid.affine)


def resample_mask(mask: Volume, grid: Grid, name: str) -> np.ndarray:
    """Resample a binary mask onto a scan's grid, and return it with shape `grid.size`.

    Raises `InvalidInputError` if more than `MAX_FRACTION_OUTSIDE` of the mask is outside the grid,
    which indicates that it belongs to another scan. `name` identifies the mask in that error.
    """
    if not mask.orient_like(grid).grid.matches(grid) and mask.voxels.any():
        to_scan = np.linalg.solve(grid.affine, mask.affine)
        indices = np.argwhere(mask.voxels[0].T)[:, ::-1] @ to_scan[:3, :3].T + to_scan[:3, 3]
        is_outside = ((indices < -1) | (indices > np.array(grid.size) - 0.01)).any(axis=1)
        if is_outside.mean() > MAX_FRACTION_OUTSIDE:
            raise InvalidInputError(
                f"{is_outside.mean():.0%} of {name} ({mask.grid}) is outside the scan ({grid})",
                "Check that it belongs to this scan, and that no slices are missing.",
            )
    return resample_volume(mask, grid, linear=False).voxels[0]


def require_same_grid(volume: Volume, grid: Grid, name: str, remedy: str) -> None:
    """Raise `InvalidInputError` unless `volume` is on `grid`, up to axis order and direction."""
    actual = volume.orient_like(grid).grid
    if not actual.matches(grid):
        raise InvalidInputError(
            f"the grid of {name} ({actual}) differs from that of the scan ({grid})", remedy
        )


def compute_shear_voxels(grid: Grid) -> float:
    """Return the displacement, in voxels, of the far corner from that of an orthogonal grid."""
    shear = np.linalg.solve(_orthogonalize_axes(grid), grid.affine[:3, :3]) - np.eye(3)
    return float(np.abs(shear @ np.subtract(grid.size, 1)).max())


def remove_shear(volume: Volume, *, linear: bool) -> Volume:
    """Resample `volume` onto an orthogonal grid that contains it, which corrects gantry tilt.

    The first two axes keep their direction, so slices are only shifted within their planes. Up to
    `SHEAR_TOLERANCE_VOXELS`, only the affine changes.
    """
    affine = volume.affine.copy()
    affine[:3, :3] = _orthogonalize_axes(volume.grid)
    if compute_shear_voxels(volume.grid) <= SHEAR_TOLERANCE_VOXELS:
        return Volume(volume.voxels, affine)
    corners = (np.linalg.solve(affine, volume.affine) @ volume.grid.corners)[:3].round(3)
    low, high = np.floor(corners.min(axis=1)), np.ceil(corners.max(axis=1))
    affine[:3, 3] += affine[:3, :3] @ low
    size = tuple(int(length) for length in high - low + 1)
    return resample_volume(volume, Grid(size, affine), linear=linear)


def _orthogonalize_axes(grid: Grid) -> np.ndarray:
    directions, triangular = np.linalg.qr(grid.affine[:3, :3])
    return directions * np.diag(triangular)
