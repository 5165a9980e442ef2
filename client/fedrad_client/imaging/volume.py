"""Voxel arrays with their world geometry.

Arrays are indexed [channel, i, j, k], as in the file. An affine maps (i, j, k) to RAS millimetres:
x increases to the patient's right, y anteriorly and z superiorly. A canonical volume has its axes
flipped and permuted, never interpolated, to be closest to x, y and z.
"""

from dataclasses import dataclass
from itertools import product
from typing import Self

import numpy as np
from nibabel import orientations

# Headers store geometry in float32 and in decimal text, and tools round it differently: in
# public data, by a tenth of a voxel at the far corner.
SAME_GRID_TOLERANCE_VOXELS = 0.25
LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])


@dataclass(frozen=True)
class Grid:
    """A voxel count per axis, and the 4x4 affine from voxel indices to RAS millimetres."""

    size: tuple[int, ...]
    affine: np.ndarray

    @property
    def spacing_mm(self) -> list[float]:
        """The distance between voxel centres along each axis."""
        return np.linalg.norm(self.affine[:3, :3], axis=0).tolist()

    @property
    def corners(self) -> np.ndarray:
        """The homogeneous indices of the corner voxels, with shape (4, 8)."""
        index_ranges = [(0, length - 1) for length in self.size]
        return np.array([[*corner, 1] for corner in product(*index_ranges)]).T

    def matches(self, other: Self) -> bool:
        """Return whether sizes are equal and corners within `SAME_GRID_TOLERANCE_VOXELS`."""
        offsets = np.linalg.solve(other.affine, self.affine @ self.corners) - self.corners
        return self.size == other.size and np.abs(offsets).max() <= SAME_GRID_TOLERANCE_VOXELS

    def __str__(self) -> str:
        axes = (self.affine[:3, :3] / self.spacing_mm).T.round(3) + 0.0  # adding 0 removes -0.0
        return (
            f"{'x'.join(map(str, self.size))} voxels of "
            f"{'x'.join(f'{mm:.4g}' for mm in self.spacing_mm)} mm, "
            f"origin {(self.affine[:3, 3].round(2) + 0.0).tolist()}, axes {axes.tolist()}"
        )


@dataclass(frozen=True)
class Volume:
    """Voxels [channel, i, j, k], and the 4x4 affine from (i, j, k) to RAS millimetres."""

    voxels: np.ndarray
    affine: np.ndarray

    @property
    def size(self) -> tuple[int, ...]:
        """The spatial shape, without the channel axis."""
        return self.voxels.shape[1:]

    @property
    def grid(self) -> Grid:
        """The geometry, without the voxels."""
        return Grid(self.size, self.affine)

    @property
    def spacing_mm(self) -> list[float]:
        """The distance between voxel centres along each axis."""
        return self.grid.spacing_mm

    def to_canonical_axes(self) -> Self:
        """Return a view whose axes are flipped and permuted to be closest to RAS."""
        return self._reorient(orientations.io_orientation(self.affine))

    def orient_like(self, other: Grid | Self) -> Self:
        """Return a view whose axes are flipped and permuted to be closest to those of `other`."""
        to_other = np.linalg.solve(other.affine, self.affine)
        return self._reorient(orientations.io_orientation(to_other))

    def _reorient(self, orientation: np.ndarray) -> Self:
        voxels = orientations.apply_orientation(np.moveaxis(self.voxels, 0, -1), orientation)
        affine = self.affine @ orientations.inv_ornt_aff(orientation, self.size)
        return type(self)(np.moveaxis(voxels, -1, 0), affine)
