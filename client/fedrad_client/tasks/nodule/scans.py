"""Locates the nodules of a case from its masks and table rows, and extracts their regions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import ndimage

from fedrad_client.data.cases import Case, PointAnnotation
from fedrad_client.data.points import LPS_SIGNS, MAX_LESION_COUNT, parse_position_ras_mm
from fedrad_client.data.reading import (
    list_named_structures,
    read_label_map,
    read_scan,
    require_channel_count,
    to_canonical_pair,
)
from fedrad_client.data.table import parse_number
from fedrad_client.data.targets import get_cell
from fedrad_client.imaging import preprocessing
from fedrad_client.imaging.volume import Grid, Volume
from fedrad_client.tasks.nodule.windows import Region, compute_window_scales
from fedrad_common.data_spec import DataSpec
from fedrad_common.errors import InvalidInputError
from fedrad_common.planning.plan import PreprocessingPlan

MAX_CROP_MM = 130  # a scan no longer than this on any side is a crop around one nodule
MAX_NODULE_MM = 140
MERGE_CELL_MM = 3.0  # components in adjacent cells of this size are one nodule
POINT_TOLERANCE_MM = 3  # a point this close to a mask component refers to it
MAX_MINIMUM_HU = -50  # lung and fat are below this; rescaled or offset values are not

Box = tuple[slice, ...]


@dataclass
class NoduleLocation:
    """A nodule's position in voxel indices of the canonical scan, and its ground truth."""

    seed: np.ndarray  # where prediction starts
    voxels: np.ndarray | None = None  # of its mask, with shape (voxel_count, 3)
    label: int | None = None
    diameter_mm: float = 0  # from the case table


@dataclass
class NoduleScan:
    """A canonical CT scan and its nodules."""

    original_grid: Grid
    scan: Volume
    nodules: list[NoduleLocation]

    @classmethod
    def from_case(cls, case: Case, spec: DataSpec, *, labeled: bool) -> Self:
        """Read `case`. Unless `labeled`, its masks are read only if the table lists no nodules.

        Raises `InvalidInputError` if the scan is not in HU or its nodules cannot be located.
        """
        original = read_scan(case)
        require_channel_count(original, 1)
        is_crop = np.multiply(original.size, original.spacing_mm).max() <= MAX_CROP_MM
        if labeled or not case.points:
            mask = _read_nodule_mask(case, original.grid, spec)
        else:
            mask = np.zeros(original.size, "u1")
        scan, mask = to_canonical_pair(original, mask)
        _require_hounsfield_units(scan)
        components = _find_components(mask, np.array(scan.spacing_mm))
        center = (np.array(scan.size) - 1) / 2
        if case.points:
            nodules = _match_points(case, scan, components, spec)
        elif (
            is_crop
            and len(components) <= 1
            and all(_is_near_box(center, voxels, scan) for voxels in components)
        ):
            # The seed ignores the mask, so that evaluation has no more information than prediction.
            nodules = [NoduleLocation(center, next(iter(components), None), case.target)]
        elif not components:
            raise InvalidInputError(
                f"it is over {MAX_CROP_MM} mm long, and has neither a mask nor nodule coordinates",
                "Provide a crop around the nodule, a mask, or coordX, coordY and coordZ in "
                "cases.csv.",
            )
        else:
            label = _get_case_label(case, len(components), spec)
            nodules = [NoduleLocation(voxels.mean(axis=0), voxels, label) for voxels in components]
        return cls(original.grid, scan, nodules)

    def extract_region(
        self,
        nodule: NoduleLocation,
        window_size: Sequence[int],
        settings: PreprocessingPlan,
        *,
        for_any_size: bool = False,
    ) -> tuple[Region, Box]:
        """Return the normalised region around `nodule`, and its bounds in the scan.

        It covers the windows that this nodule needs or, with `for_any_size`, any nodule could need.
        """
        spacing = np.array(self.scan.spacing_mm)
        box_mm = nodule.seed * spacing + np.array([[-0.5], [0.5]]) * nodule.diameter_mm
        if nodule.voxels is not None:
            box_mm = np.array([nodule.voxels.min(0) - 0.5, nodule.voxels.max(0) + 0.5]) * spacing
        scales = compute_window_scales(2 * np.ptp(box_mm, axis=0) / spacing, window_size)
        radius_mm = 0.8 * scales * window_size * spacing
        if for_any_size:
            radius_mm = np.maximum(radius_mm, MAX_NODULE_MM * 2 / 3)
        low = np.minimum(nodule.seed - radius_mm / spacing, box_mm[0] / spacing).clip(min=0)
        low = low.astype(int)
        high = np.maximum(nodule.seed + radius_mm / spacing, box_mm[1] / spacing) + 2
        box = tuple(map(slice, low, np.minimum(high.astype(int), self.scan.size), strict=True))
        values = preprocessing.apply_filters(self.scan.voxels[0][box], settings.filters)
        image = preprocessing.normalize_intensities(values, values, 0, settings).numpy()
        mask = None
        if nodule.voxels is not None:
            mask = np.zeros(image.shape, bool)
            mask[tuple((nodule.voxels - low).T)] = True
        seed_mm = (nodule.seed - low) * spacing
        return Region(image, spacing, seed_mm, box_mm - low * spacing, mask, nodule.label), box


def _is_near_box(position: np.ndarray, voxels: np.ndarray, scan: Volume) -> bool:
    distances = np.maximum(voxels.min(axis=0) - position, position - voxels.max(axis=0))
    return bool((distances * scan.spacing_mm <= POINT_TOLERANCE_MM).all())


def _require_hounsfield_units(scan: Volume) -> None:
    low, high = scan.voxels.min(), scan.voxels.max()
    if low > MAX_MINIMUM_HU:
        raise InvalidInputError(
            f"its values range from {low:g} to {high:g}, so it is not lung CT in Hounsfield units",
            "Export it without windowing or scaling.",
        )


def _read_nodule_mask(case: Case, grid: Grid, spec: DataSpec) -> np.ndarray:
    if spec.label_schema.names:
        return read_label_map(case, grid, spec.label_schema)
    mask = np.zeros(grid.size, "u1", "F")
    for name, structure in list_named_structures(case, grid).items():
        if not case.structure_names.is_ignored(name):
            mask |= structure.read_mask()
    return mask


def _find_components(mask: np.ndarray, spacing_mm: np.ndarray) -> list[np.ndarray]:
    """Return the voxel indices of each nodule in `mask`, merging components that nearly touch."""
    voxels = np.column_stack(np.unravel_index(np.flatnonzero(mask.T), mask.shape, order="F"))
    if not len(voxels):
        return []
    cells = (voxels - voxels.min(axis=0)) // np.ceil(MERGE_CELL_MM / spacing_mm).astype(int)
    occupied = np.zeros(cells.max(axis=0) + 1, bool)
    occupied[tuple(cells.T)] = True
    cell_ids, count = ndimage.label(occupied, np.ones((3, 3, 3)))
    remedy = (
        "Set the nodule label in the study, as in `labels: {1: nodule}`, or list the other "
        "structures under `ignore_structures` in site.yaml."
    )
    if count > MAX_LESION_COUNT:
        raise InvalidInputError(
            f"its mask has {count} components, and the limit is {MAX_LESION_COUNT}", remedy
        )
    voxel_ids = cell_ids[tuple(cells.T)]
    components = [voxels[voxel_ids == number] for number in range(1, count + 1)]
    longest_mm = max((np.ptp(component, axis=0) * spacing_mm).max() for component in components)
    if longest_mm > MAX_NODULE_MM:
        raise InvalidInputError(
            f"its mask has a component of {longest_mm:.0f} mm, and the limit for a nodule is "
            f"{MAX_NODULE_MM} mm",
            remedy,
        )
    return components


def _match_points(
    case: Case, scan: Volume, components: list[np.ndarray], spec: DataSpec
) -> list[NoduleLocation]:
    """Return the table's nodules in row order, then the mask components that match no row."""
    nodules = []
    points_by_component: dict[int, PointAnnotation] = {}
    for point in case.points:
        diameter_mm = parse_number(get_cell(point.cells, "diameter_mm") or "") or 0
        diameter_mm = np.clip(diameter_mm, 0, MAX_NODULE_MM)
        nodule = NoduleLocation(_to_voxel_position(point, scan), None, point.target, diameter_mm)
        distances_mm = [
            np.linalg.norm((voxels - nodule.seed) * scan.spacing_mm, axis=1).min()
            for voxels in components
        ]
        if distances_mm and min(distances_mm) <= POINT_TOLERANCE_MM:
            nearest = int(np.argmin(distances_mm))
            first = points_by_component.setdefault(nearest, point)
            if first is not point:
                raise InvalidInputError(
                    f"{first.location}, and {point.location}, lie in the same mask component",
                    "Keep one of the rows.",
                )
            nodule.voxels = components[nearest]
        nodules.append(nodule)
    nodules += [
        NoduleLocation(voxels.mean(axis=0), voxels)
        for index, voxels in enumerate(components)
        if index not in points_by_component
    ]
    if all(get_cell(point.cells, _get_target_column(spec)) is None for point in case.points):
        label = _get_case_label(case, len(nodules), spec)
        nodules = [replace(nodule, label=label) for nodule in nodules]
    return nodules


def _to_voxel_position(point: PointAnnotation, scan: Volume) -> np.ndarray:
    position = np.linalg.solve(scan.affine, [*parse_position_ras_mm(point), 1])[:3]
    if ((position < -1) | (position > scan.size)).any():
        corners = (scan.affine @ scan.grid.corners)[:3].T * LPS_SIGNS
        ranges = ", ".join(f"{axis.min():.0f} to {axis.max():.0f}" for axis in corners.T)
        raise InvalidInputError(
            f"{point.location}, lies outside the scan, whose coordinates run from {ranges}",
            "Use LPS world coordinates in mm: x increases to the left and y to the back.",
        )
    return position


def _get_target_column(spec: DataSpec) -> str:
    assert spec.target
    return spec.target.column


def _get_case_label(case: Case, nodule_count: int, spec: DataSpec) -> int | None:
    """Return the case's target as the label of all its nodules, unless that is ambiguous."""
    if case.target and nodule_count > 1:
        raise InvalidInputError(
            f"it has {nodule_count} nodules, and the table does not say which is "
            f"{_get_target_column(spec)}",
            "Add a row with coordX, coordY and coordZ for each, or leave the cell empty.",
        )
    return case.target
