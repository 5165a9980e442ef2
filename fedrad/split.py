"""Partition one dataset into site directories, by patient."""

import re
import shutil
from collections import defaultdict
from pathlib import Path

import numpy as np

from fedrad_client.data.cases import Case
from fedrad_client.data.dirichlet import partition_by_dirichlet
from fedrad_client.data.splits import shuffle_patients
from fedrad_client.data.table import normalize_category, normalize_column_name, write_case_table
from fedrad_client.imaging.image_files import ImageFile, strip_image_suffix
from fedrad_client.imaging.mask_files import MaskFile
from fedrad_client.imaging.raster_images import RasterImages
from fedrad_client.imaging.references import Reference, get_files
from fedrad_client.sources.dataset_json import write_dataset_json
from fedrad_client.sources.directory import DirectorySource
from fedrad_client.sources.directory_layout import DirectoryLayout
from fedrad_common.data_spec import DataSpec, RoiFormat
from fedrad_common.errors import UserError, ValidationIssuesError, format_count, suggest_alternative
from fedrad_common.storage import require_empty_directory

CasesByPatient = dict[str, list[Case]]


def split_dataset(
    data: Path,
    out: Path,
    *,
    sites: int | None = None,
    dirichlet: float | None = None,
    target: str | None = None,
    by: str | None = None,
    seed: int = 0,
) -> dict[str, list[Case]]:
    """Copy each site's cases into `out/<site>/`, and return the cases by site.

    Either `sites` is the number of random partitions, or `by` names the table column that holds
    each patient's site. `dirichlet` is the concentration of uneven partitions, which are drawn per
    class if `target` names a column. Raises `UserError` for invalid options or data.
    """
    if (sites is None) == (by is None) or (by and dirichlet is not None):
        raise UserError("Specify `--sites N`, with or without `--dirichlet`, or `--by COLUMN`.")
    if (dirichlet is not None and not dirichlet > 0) or (target and dirichlet is None):
        raise UserError("`--dirichlet` must be above 0, and `--target` requires `--dirichlet`.")
    allows_crops = data.is_dir() and not DirectoryLayout(data, ()).has_label_directory
    roi_formats = tuple(RoiFormat) if allows_crops else (RoiFormat.MASK, RoiFormat.POINT)
    listing = DirectorySource(data).list_cases(DataSpec(roi_formats=roi_formats))
    if listing.issues:
        raise ValidationIssuesError(str(data), listing.issues)
    require_empty_directory(out)
    cases_by_patient: CasesByPatient = defaultdict(list)
    for case in listing.cases:
        cases_by_patient[case.patient_key].append(case)

    if by:
        patients_by_site = _partition_by_column(cases_by_patient, by)
    else:
        assert sites
        if sites > len(cases_by_patient):
            patient_count = format_count(len(cases_by_patient), "patient")
            raise UserError(
                f"{data} has {patient_count}. `--sites` ({sites}) must not exceed that."
            )
        patients_by_site = _partition_randomly(cases_by_patient, sites, dirichlet, target, seed)

    cases_by_site = {}
    for site, patients in patients_by_site.items():
        cases = [case for patient in sorted(patients) for case in cases_by_patient[patient]]
        patient_keys = set(patients)
        unlabeled = [case for case in listing.unlabeled_series if case.patient_key in patient_keys]
        for case in (*cases, *unlabeled):
            _copy_case(case, out / site)
        write_case_table(out / site, cases)
        write_dataset_json(out / site, listing.value_names)
        cases_by_site[site] = cases
    return cases_by_site


def _partition_randomly(
    cases_by_patient: CasesByPatient,
    site_count: int,
    alpha: float | None,
    target: str | None,
    seed: int,
) -> dict[str, list[str]]:
    patients = shuffle_patients(cases_by_patient, f"sites:{seed}")
    if alpha:
        classes = dict.fromkeys(patients, "")
        if target:
            for patient in patients:
                classes[patient] = normalize_category(
                    _get_cell(cases_by_patient[patient][0], target)
                )
        partitions = partition_by_dirichlet(classes, site_count, alpha, np.random.default_rng(seed))
    else:
        partitions = [patients[index::site_count] for index in range(site_count)]
    return {f"site-{number}": partition for number, partition in enumerate(partitions, start=1)}


def _get_cell(case: Case, column: str) -> str:
    if not case.cells:
        raise UserError(
            f"The case {case.id} has no row in cases.csv, so '{column}' is unknown. Add a row."
        )
    if normalize_column_name(column) not in case.cells:
        raise UserError(
            f"The table has no column '{column}'. {suggest_alternative(column, case.cells)}"
        )
    return case.cells[normalize_column_name(column)]


def _partition_by_column(cases_by_patient: CasesByPatient, column: str) -> dict[str, list[str]]:
    patients_by_site = defaultdict(list)
    site_by_folded_name: dict[str, str] = {}
    for patient, cases in cases_by_patient.items():
        names = [re.sub(r"[\W_]+", "-", _get_cell(case, column)).strip("-")[:60] for case in cases]
        if not all(names) or len({name.casefold() for name in names}) > 1:
            raise UserError(
                f"The patient of the case {cases[0].id} has {sorted(set(names))} under '{column}'. "
                "Each patient needs exactly one value, because a patient belongs to one site."
            )
        patients_by_site[site_by_folded_name.setdefault(names[0].casefold(), names[0])].append(
            patient
        )
    return dict(sorted(patients_by_site.items()))


def _copy_case(case: Case, directory: Path) -> None:
    for channel, image in enumerate(case.images):
        name = f"{case.id}_{channel:04}" if len(case.images) > 1 else case.id
        _copy_files(image, directory / "images" / name)
    for mask in case.masks:
        structure = mask.structure_name if isinstance(mask, MaskFile) else None
        if len(case.masks) == 1 and not structure:
            name = case.id
        else:
            name = f"{case.id}/{structure or strip_image_suffix(mask.name)}"
        _copy_files(mask, directory / "labels" / name)


def _copy_files(reference: Reference, destination_stem: Path) -> None:
    files = get_files(reference)
    if isinstance(reference, ImageFile):
        suffix = reference.name.removeprefix(strip_image_suffix(reference.name))
        destinations = [
            Path(f"{destination_stem}{suffix}"),
            *(destination_stem.parent / f.name for f in files[1:]),
        ]
    elif isinstance(reference, RasterImages):
        destinations = [destination_stem / f"{n:04}{file.suffix}" for n, file in enumerate(files)]
    else:  # DICOM files are identified by their headers, not their names
        destinations = [destination_stem / f"{number:05}.dcm" for number in range(len(files))]
    for file, destination in zip(files, destinations, strict=True):
        while destination.exists() and not isinstance(reference, ImageFile):
            destination = destination.with_stem(f"{destination.stem}_")
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, destination)
