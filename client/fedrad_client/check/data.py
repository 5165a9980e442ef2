"""Reads every case of a data directory as a site would, and summarizes the cases."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypedDict

import numpy as np

from fedrad_client.check.contact_sheet import Tile
from fedrad_client.data.cases import Case
from fedrad_client.data.consistency import compute_scan_identity
from fedrad_client.data.reading import read_scan
from fedrad_client.data.table import KEY_COLUMNS, normalize_category, parse_number
from fedrad_client.dicom.series import Series
from fedrad_client.imaging.resampling import SHEAR_TOLERANCE_VOXELS, compute_shear_voxels
from fedrad_client.imaging.volume import Grid
from fedrad_client.tasks.base import Task
from fedrad_client.tasks.preview import CasePreview
from fedrad_common.planning.fingerprint import ScanIdentity

MAX_CATEGORY_COUNT = 8
NOTICEABLE_SHEAR_VOXELS = 0.01


class StructureSummary(TypedDict):
    """The number of cases that have a structure, and its median volume in them."""

    cases: int
    median_ml: float


class DataSummary(TypedDict):
    """The `data` section of the check's JSON. A range has the keys `min`, `median` and `max`."""

    cases: int
    patients: int
    cases_with_masks: int
    size: dict[str, list[int]] | None  # the range on each axis; None without cases
    spacing_mm: dict[str, list[float]] | None
    structures: dict[str, StructureSummary]
    columns: dict[str, Mapping[str, float]]  # the count of each category, or the range


@dataclass
class CaseInspection:
    """What the check keeps of one case, without its voxels."""

    identity: ScanIdentity
    size: tuple[int, ...]
    spacing_mm: list[float]
    volumes_ml: dict[str, float]
    tile: Tile
    notes: list[str]


def inspect_case(case: Case, task: Task | None) -> CaseInspection:
    """Read `case` as `task` would, or with all of its structures if there is no task.

    Raises `InvalidInputError` if the case is unusable.
    """
    if task:
        preview = task.preview_case(case)
    else:
        preview = CasePreview.from_structures(case, read_scan(case))
    return CaseInspection(
        compute_scan_identity(preview.scan),
        preview.scan.size,
        preview.scan.spacing_mm,
        preview.volumes_ml,
        Tile.from_volume(preview.scan, preview.label_map, preview.names),
        _describe_corrections(case, preview.original_grid) + preview.notes,
    )


def _describe_corrections(case: Case, grid: Grid) -> list[str]:
    notes, shear = [], compute_shear_voxels(grid)
    if shear > SHEAR_TOLERANCE_VOXELS:
        notes.append("its slices are tilted, and are resampled to their true positions")
    elif shear > NOTICEABLE_SHEAR_VOXELS:
        notes.append(
            f"its axes are slightly sheared, by at most {shear:.2f} voxel, which is ignored"
        )
    if any(isinstance(source, Series) and not source.stack.is_uniform for source in case.images):
        notes.append("its slices are unevenly spaced, and are resampled to their true positions")
    return notes


def summarize_cases(cases: list[Case], inspections: dict[str, CaseInspection]) -> DataSummary:
    """Summarise the readable cases. `inspections` is keyed by case id."""
    cases = [case for case in cases if case.id in inspections]
    volumes = defaultdict(list)
    for inspection in inspections.values():
        for name, volume_ml in inspection.volumes_ml.items():
            volumes[name].append(volume_ml)
    return {
        "cases": len(cases),
        "patients": len({case.patient_key for case in cases}),
        "cases_with_masks": sum(bool(case.masks) for case in cases),
        "size": _summarize_range([inspection.size for inspection in inspections.values()]),
        "spacing_mm": _summarize_range(
            [inspection.spacing_mm for inspection in inspections.values()]
        ),
        "structures": {
            name: {"cases": len(volumes_ml), "median_ml": round(float(np.median(volumes_ml)), 3)}
            for name, volumes_ml in volumes.items()
        },
        "columns": _summarize_columns(cases),
    }


def _summarize_range(values: list[Any]) -> dict[str, Any] | None:
    if not values:
        return None
    quantiles = np.percentile(values, (0, 50, 100), axis=0, method="nearest").round(3).tolist()
    return dict(zip(("min", "median", "max"), quantiles, strict=True))


def _summarize_columns(cases: list[Case]) -> dict[str, Any]:
    """Return the counts of each categorical column, and the range of each numeric one."""
    columns, summaries = defaultdict(list), dict[str, Any]()
    for case in cases:
        for name, cell in case.cells.items():
            if name not in (*KEY_COLUMNS, "image", "label"):
                columns[name].append(cell)
    for name, cells in columns.items():
        categories = Counter(normalize_category(cell) or "empty" for cell in cells)
        numbers = [parse_number(cell) for cell in cells if cell]
        if len(categories) <= MAX_CATEGORY_COUNT:
            summaries[name] = dict(sorted(categories.items()))
        elif None not in numbers:
            summaries[name] = _summarize_range(numbers)
    return summaries
