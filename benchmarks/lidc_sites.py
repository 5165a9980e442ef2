"""Arranges the two LIDC-IDRI extracts that docs/benchmarks.md describes as site directories."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from fedrad.split import split_dataset
from fedrad_client.data.splits import SplitAssignment, shuffle_patients
from fedrad_client.data.table import read_table
from fedrad_client.imaging.image_files import write_nifti
from fedrad_client.imaging.volume import LPS_TO_RAS, Volume
from fedrad_client.sources.directory import DirectorySource
from fedrad_common.config.sections import SplitSettings
from fedrad_common.data_spec import CaseClassTarget, DataSpec, RoiFormat
from fedrad_common.name_normalization import fold_case
from fedrad_common.spreadsheet import write_table

Sites = dict[str, Path]
_DATA_SPEC = DataSpec(
    roi_formats=(RoiFormat.MASK, RoiFormat.CROP), target=CaseClassTarget("malignant")
)


def read_case_rows(directory: Path) -> list[dict[str, str]]:
    """Return the rows of the directory's `cases.csv`."""
    return [row.cells for row in read_table(directory / "cases.csv")]


def split_by_manufacturer(lidc_2d: Path, output_directory: Path) -> Sites:
    """Write the labelled crops, with their stored values, as one site for each manufacturer."""
    if not output_directory.exists():
        images, tables = np.load(lidc_2d / "images.npz")["images"], {}
        for row in filter(lambda row: row["malignant"], read_case_rows(lidc_2d)):
            site, name = row["manufacturer"].split()[0].lower(), f"nodule-{row['index']}"
            affine = LPS_TO_RAS @ np.diag([*[float(row["pixel_spacing"])] * 2, 1, 1])
            crop = Volume(images[int(row["index"])].T[None, :, :, None], affine)
            write_nifti(output_directory / site / "images" / f"{name}.nii.gz", crop)
            tables.setdefault(site, []).append(
                {"case_id": name, "diameter_mm": row["equiv_diameter_mm"]}
                | {column: row[column] for column in ("patient_id", "malignant")}
            )
        for site, rows in tables.items():
            write_table(output_directory / site / "cases.csv", rows)
    return {path.name: path for path in sorted(output_directory.iterdir())}


def split_randomly(lidc_3d: Path, output_directory: Path) -> Sites:
    """Split the crops into four sites by patient, unless `output_directory` exists."""
    if not output_directory.exists():
        split_dataset(lidc_3d, output_directory, sites=4)
    return {path.name: path for path in sorted(output_directory.iterdir())}


def assign_test_fold(sites: Sites, fold: int, fold_count: int, output_directory: Path) -> Sites:
    """Return the same sites, with every `fold_count`-th patient fixed as a test patient."""

    def get_fixed_splits(directory: Path) -> dict[str, str]:
        patients = shuffle_patients(
            {fold_case(row["patient_id"]) for row in read_case_rows(directory)}, "folds"
        )
        return dict.fromkeys(patients[fold::fold_count], "test")

    return _link_sites(sites, get_fixed_splits, output_directory)


def enlarge_test_split(sites: Sites, output_directory: Path) -> Sites:
    """Return the sites with their default splits, and a quarter of `train` moved to `test`.

    No seed then tests on the validation patients that the defaults were tuned on.
    """

    def get_fixed_splits(directory: Path) -> dict[str, str]:
        assignment, cases = (
            SplitAssignment(),
            DirectorySource(directory).list_cases(_DATA_SPEC).cases,
        )
        assignment.add_patients(cases, SplitSettings(), seed=0)
        training = [patient for patient, split in assignment.patients.items() if split == "train"]
        return {**assignment.patients, **dict.fromkeys(training[::4], "test")}

    return _link_sites(sites, get_fixed_splits, output_directory)


def _link_sites(
    sites: Sites, get_fixed_splits: Callable[[Path], dict[str, str]], output_directory: Path
) -> Sites:
    for site, directory in sites.items():
        fixed_splits = get_fixed_splits(directory)
        write_table(
            output_directory / site / "cases.csv",
            [
                row | {"split": fixed_splits.get(fold_case(row["patient_id"]), "")}
                for row in read_case_rows(directory)
            ],
        )
        for subdirectory in filter(Path.is_dir, directory.iterdir()):
            link = output_directory / site / subdirectory.name
            if not link.exists():
                link.symlink_to(subdirectory.resolve())
    return {site: output_directory / site for site in sites}
