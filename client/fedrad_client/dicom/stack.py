"""The geometry of a series: its slices in order of position, and a uniform grid that spans them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedrad_client.dicom.headers import Plane
from fedrad_client.imaging.image_files import validate_shape
from fedrad_client.imaging.volume import LPS_TO_RAS, Grid, Volume
from fedrad_common.errors import InvalidInputError, format_count

SAME_DIRECTION_TOLERANCE = 2e-3
SAME_SPACING_TOLERANCE = 1e-3
SAME_POSITION_TOLERANCE_MM = 0.01
UNIFORM_TOLERANCE_SLICES = 0.05  # positions are often rounded to a hundredth of a millimetre
COLLINEAR_TOLERANCE_VOXELS = 0.5
ON_SLICE_TOLERANCE_GAPS = 0.25
MAX_UPSAMPLING_FACTOR = 4

_EXPORT_REMEDY = "Export the whole series again, or exclude the case in site.yaml."


def compute_plane_affine(plane: Plane, step_mm: np.ndarray | float = 1.0) -> np.ndarray:
    """Return the affine from (column, row, slice) to LPS millimetres.

    `step_mm` is the vector between slices, or a distance along the plane's normal.
    """
    row_direction, column_direction = np.reshape(plane.orientation, (2, 3))
    step = step_mm if np.ndim(step_mm) else np.cross(row_direction, column_direction) * step_mm
    row_spacing, column_spacing = plane.spacing
    affine = np.eye(4)
    affine[:3] = np.column_stack(
        [row_direction * column_spacing, column_direction * row_spacing, step, plane.position]
    )
    return affine


@dataclass(frozen=True)
class SliceStack:
    """The acquired slices of a series, and the uniform grid onto which they are resampled."""

    order: np.ndarray  # the indices that sort the planes by position
    slice_coordinates: np.ndarray  # of each acquired slice, along the grid's third axis
    grid: Grid  # sheared if the gantry was tilted

    @property
    def is_uniform(self) -> bool:
        """Whether the acquired slices are the slices of the grid."""
        return np.array_equal(self.slice_coordinates, np.arange(self.grid.size[2]))

    def create_empty_mask(self) -> np.ndarray:
        """Return a Boolean array [slice, row, column] with one entry per acquired slice."""
        return np.zeros((len(self.order), *self.grid.size[1::-1]), bool)

    def to_grid_coordinates(self, points_lps: np.ndarray) -> np.ndarray:
        """Convert points (point_count, 3) from LPS millimetres to (column, row, slice)."""
        to_grid = np.linalg.solve(self.grid.affine, LPS_TO_RAS)
        return points_lps @ to_grid[:3, :3].T + to_grid[:3, 3]

    def find_slice(self, coordinates: np.ndarray) -> int | None:
        """Return the index of the acquired slice at all these third-axis coordinates, if any."""
        nearest = int(np.abs(self.slice_coordinates - coordinates.mean()).argmin())
        gap = np.diff(self.slice_coordinates)[max(nearest - 1, 0) : nearest + 1].min()
        distance = np.abs(coordinates - self.slice_coordinates[nearest]).max()
        return nearest if distance <= ON_SLICE_TOLERANCE_GAPS * gap else None

    def to_volume(self, slices: np.ndarray) -> Volume:
        """Resample acquired slices [slice, row, column] onto the grid.

        Boolean slices are interpolated by nearest neighbour, and others linearly.
        """
        if not self.is_uniform:
            indices = np.interp(
                np.arange(self.grid.size[2]), self.slice_coordinates, np.arange(len(slices))
            )
            if slices.dtype == bool:
                slices = slices[np.rint(indices).astype(int)]
            else:
                lower = np.minimum(indices.astype(int), len(slices) - 2)
                weight = (indices - lower).astype(np.float32)[:, None, None]
                slices = slices[lower] * (1 - weight) + slices[lower + 1] * weight
        return Volume(slices.T[None], self.grid.affine)


def build_slice_stack(
    name: str,
    size: tuple[int, int],
    planes: Sequence[Plane],
    instance_numbers: Sequence[int | None],
) -> SliceStack:
    """Sort at least two `planes` of `size` (columns, rows) by position, and fit a grid to them.

    `instance_numbers` are used only to detect a missing slice. Raises `InvalidInputError` about
    the series `name` if slices are missing, duplicated, shifted or of different geometry.
    """
    first = planes[0]
    _validate_planes(name, planes)
    axes = compute_plane_affine(first)[:3, :3]
    positions = np.array([plane.position for plane in planes])
    if not (np.isfinite(positions).all() and abs(np.linalg.det(axes)) > 1e-9):
        raise InvalidInputError(
            f"{name} has no valid spacing, position or orientation", _EXPORT_REMEDY
        )
    normal = axes[:, 2]
    order = np.argsort(positions @ normal, kind="stable")
    positions = positions[order]
    heights_mm = positions @ normal
    gaps_mm = np.diff(heights_mm)
    is_duplicate = gaps_mm < SAME_POSITION_TOLERANCE_MM
    if is_duplicate.any():
        raise InvalidInputError(
            f"{name} has {format_count(is_duplicate.sum(), 'duplicate slice')}, "
            f"the first at {heights_mm[is_duplicate.argmax()]:.2f} mm",
            "Remove copies of files, or export one echo or time point of the series.",
        )

    fractions = (heights_mm - heights_mm[0]) / (heights_mm[-1] - heights_mm[0])
    slice_count = len(planes)
    coordinates = np.arange(slice_count, dtype=float)
    if np.abs(fractions * (slice_count - 1) - coordinates).max() > UNIFORM_TOLERANCE_SLICES:
        sorted_numbers = [instance_numbers[index] for index in order]
        gap_index = _find_missing_slice(gaps_mm, sorted_numbers, first.thickness)
        if gap_index is not None:
            raise InvalidInputError(
                f"{name} has a missing slice between {heights_mm[gap_index]:.2f} and "
                f"{heights_mm[gap_index + 1]:.2f} mm; its median gap is "
                f"{np.median(gaps_mm):.3g} mm",
                _EXPORT_REMEDY,
            )
        gap_count = round(gaps_mm.sum() / gaps_mm.min())
        slice_count = min(gap_count, MAX_UPSAMPLING_FACTOR * len(gaps_mm)) + 1
        coordinates = fractions * (slice_count - 1)

    extent = positions[-1] - positions[0]
    residuals = positions - positions[0] - np.outer(fractions, extent)
    in_plane_offsets = np.linalg.solve(axes, residuals.T)[:2]
    if np.abs(in_plane_offsets).max() > COLLINEAR_TOLERANCE_VOXELS:
        raise InvalidInputError(
            f"the slices of {name} are shifted relative to each other", _EXPORT_REMEDY
        )
    validate_shape(name, (*size, slice_count))
    affine = LPS_TO_RAS @ compute_plane_affine(planes[order[0]], extent / (slice_count - 1))
    return SliceStack(order, coordinates, Grid((*size, slice_count), affine))


def _validate_planes(name: str, planes: Sequence[Plane]) -> None:
    first = planes[0]
    differences = np.subtract([plane.orientation for plane in planes], first.orientation)
    is_parallel = np.abs(differences).max(axis=1) <= SAME_DIRECTION_TOLERANCE
    if not is_parallel.all():
        raise InvalidInputError(
            f"{name} has mixed orientations: {np.count_nonzero(~is_parallel)} of its "
            f"{len(planes)} slices differ from the first",
            "Export each orientation as a separate series, or remove the slices that differ.",
        )
    spacings = [plane.spacing for plane in planes]
    if not np.allclose(spacings, first.spacing, rtol=SAME_SPACING_TOLERANCE):
        raise InvalidInputError(f"the slices of {name} differ in pixel spacing", _EXPORT_REMEDY)


def _find_missing_slice(
    gaps_mm: np.ndarray, instance_numbers: list[int | None], thickness_mm: float
) -> int | None:
    """Return the index of the first gap that lacks a slice. A change of spacing is not one."""
    padded = np.pad(gaps_mm, 1, constant_values=np.nan)
    widest_neighbor = np.nanmax([padded[:-2], padded[2:]], axis=0)
    # An isolated wide gap lacks a slice, unless the slices are thick enough to cover it.
    is_missing = (gaps_mm > 1.6 * widest_neighbor) & (gaps_mm > 1.1 * thickness_mm)
    steps = np.diff(np.array(instance_numbers, float))
    if (steps > 0).all() or (steps < 0).all():
        is_missing |= (np.abs(steps) > np.abs(steps).min()) & (gaps_mm > 1.4 * gaps_mm.min())
    return int(is_missing.argmax()) if is_missing.any() else None
