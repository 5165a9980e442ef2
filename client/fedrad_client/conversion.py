"""Converts any supported data directory to one of NIfTI files."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import joblib
import numpy as np

from fedrad_client.data.cases import Case, map_cases
from fedrad_client.data.reading import (
    list_named_structures,
    read_label_map,
    read_scan,
    to_label_values,
)
from fedrad_client.data.table import write_case_table
from fedrad_client.imaging.image_files import write_nifti
from fedrad_client.imaging.raster_images import RasterImages
from fedrad_client.imaging.resampling import remove_shear
from fedrad_client.imaging.volume import Grid, Volume
from fedrad_client.settings import load_source_options
from fedrad_client.sources.dataset_json import write_dataset_json
from fedrad_client.sources.directory import DirectorySource
from fedrad_common.config.study import Study
from fedrad_common.data_spec import ANY_DATA, LabelSchema
from fedrad_common.errors import InvalidInputError, UserError, ValidationIssuesError
from fedrad_common.storage import require_empty_directory


def convert_to_nifti(
    data: Path, out: Path, *, study: Study | None = None, state: Path | None = None
) -> int:
    """Write the cases of `data` to `out/images` and `out/labels`, and return their number.

    If `study` has labels, each case gets one label map. Otherwise each named structure gets a
    binary mask. `state` is the directory with `site.yaml`. Invalid cases raise one
    `ValidationIssuesError`, after the others have been written.
    """
    if data.is_dir() and out.resolve().is_relative_to(data.resolve()):
        raise UserError(f"--out ({out}) must be outside the data directory ({data}).")
    require_empty_directory(out)
    spec = replace(study.data_spec, requires_ground_truth=False) if study else ANY_DATA
    listing = DirectorySource(data, load_source_options(study, state)).list_cases(spec)
    listing.log_skipped()
    results, read_issues = map_cases(
        "Converting",
        listing.cases,
        lambda case: _convert_case(case, out, spec.label_schema),
        joblib.cpu_count(),
    )
    cases = [case for case in listing.cases if case.id in results]
    write_case_table(out, cases)
    if not spec.label_schema.names:
        write_dataset_json(out, listing.value_names)
    issues = listing.issues + read_issues
    if issues:
        raise ValidationIssuesError(f"{len(cases)} converted; {data}", issues)
    return len(cases)


def _convert_case(case: Case, output_directory: Path, schema: LabelSchema) -> None:
    if isinstance(case.images[0], RasterImages):
        raise InvalidInputError(
            "it is a 2D raster image, which has no geometry to convert", "Use it unconverted."
        )
    scan = read_scan(case)
    for name, mask in _read_output_masks(case, scan.grid, schema):
        volume = remove_shear(Volume(mask[None], scan.affine), linear=False)
        write_nifti(output_directory / "labels" / f"{name}.nii.gz", volume)
    write_nifti(output_directory / "images" / f"{case.id}.nii.gz", remove_shear(scan, linear=True))


def _read_output_masks(
    case: Case, grid: Grid, schema: LabelSchema
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each mask to write, with its path under `labels/` without a suffix."""
    if not case.masks:
        return
    if schema.names:
        yield case.id, to_label_values(read_label_map(case, grid, schema), schema)
        return
    structures = list_named_structures(case, grid)
    used_names = set()
    for name, structure in structures.items():
        if structure.value is None:
            file_name = re.sub(r"[^\w -]+", "_", name)[:100]
            while file_name.casefold() in used_names:
                file_name += "_"
            used_names.add(file_name.casefold())
            yield f"{case.id}/{file_name}", structure.read_mask().astype(np.uint8)
    # Structures with a value share one label map. A mask without structures gives an empty one.
    values = [structure.value for structure in structures.values() if structure.value is not None]
    if values or not structures:
        label_map = np.zeros(grid.size, np.result_type(*map(np.min_scalar_type, [0, *values])), "F")
        for structure in structures.values():
            if structure.value:
                label_map[structure.read_mask()] = structure.value
        yield case.id, label_map
