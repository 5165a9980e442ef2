"""Copy a public download into one site directory, for `fedrad split`. See README.md for sources.

python examples/arrange.py lidc CT_SLICING_CLONE OUT
python examples/arrange.py pansegdata DOWNLOAD/t1 OUT
"""

import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from fedrad import UserError
from fedrad_client.data.table import read_table
from fedrad_common.spreadsheet import write_table
from fedrad_common.storage import require_empty_directory

# The first matching file name prefix is used, so longer prefixes come first.
CENTRES_BY_PREFIX = {"northwestern": "NU", "nyu": "NYU", "nu": "NU", "cad": "MCF", "mcf": "MCF"}
CENTRES_BY_PREFIX |= {"ahn": "AHN", "mca": "MCA", "iu": "IU", "emc": "EMC"}

Case = tuple[Path, Path, dict[str, str]]  # image, mask, row of cases.csv


def list_lidc_cases(repository: Path) -> Iterator[Case]:
    """Yield the nodule crops of a ct-slicing clone, with their malignancy labels."""
    crop_directory = repository / "data" / "VOIs"
    for row in read_table(repository / "data" / "MetadatabyNoduleMaxVoting.xlsx"):
        cells = row.cells
        name = f"{cells['patient_id']}_R_{cells['nodule_id']}"
        image, mask = (
            crop_directory / subdirectory / f"{name}.nii.gz"
            for subdirectory in ("image", "nodule_mask")
        )
        metadata = {column: cells[column] for column in ("patient_id", "diameter_mm")}
        if image.exists():
            yield image, mask, {"case_id": name, "malignant": cells["diagnosis_value"]} | metadata


def list_pansegdata_cases(modality_directory: Path) -> Iterator[Case]:
    """Yield the scans of PanSegData's `t1` or `t2` directory, with their centres."""
    for image in sorted(modality_directory.glob("imagesTr/[!.]*.nii.gz")):
        name = image.name.removesuffix(".nii.gz")
        mask = modality_directory / "labelsTr" / image.name
        if not mask.exists():
            name = name.removesuffix("_0000")
            mask = mask.with_name(f"{name}.nii.gz")
        centres = [
            centre
            for prefix, centre in CENTRES_BY_PREFIX.items()
            if name.lower().startswith(prefix)
        ]
        if not centres:
            raise UserError(
                f"{image.name} has no known centre prefix. "
                f"Add it to CENTRES_BY_PREFIX in {__file__}."
            )
        yield image, mask, {"case_id": name, "centre": centres[0]}


def write_site_directory(cases: list[Case], output_directory: Path) -> None:
    """Copy the cases into `output_directory`, and write its `cases.csv`."""
    require_empty_directory(output_directory)
    if not cases:
        raise UserError("No scan was found. Check the download against examples/README.md.")
    for image, mask, row in cases:
        for subdirectory, file in (("images", image), ("labels", mask)):
            (output_directory / subdirectory).mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, output_directory / subdirectory / f"{row['case_id']}.nii.gz")
    write_table(output_directory / "cases.csv", [row for *_, row in cases])
    print(f"Wrote {len(cases)} cases to {output_directory}")


if __name__ == "__main__":
    readers = {"lidc": list_lidc_cases, "pansegdata": list_pansegdata_cases}
    if len(sys.argv) != 4 or sys.argv[1] not in readers:
        sys.exit(__doc__)
    try:
        write_site_directory(list(readers[sys.argv[1]](Path(sys.argv[2]))), Path(sys.argv[3]))
    except (UserError, OSError) as error:
        sys.exit(f"Error: {error}")
