"""Joins the rows of a site's table to its cases."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

from fedrad_client.data.cases import Case
from fedrad_client.data.source import CaseListing
from fedrad_client.data.table import KEY_COLUMNS, Row, normalize_column_name
from fedrad_client.dicom.series import Series
from fedrad_client.imaging.image_files import is_image_name, strip_image_suffix
from fedrad_client.imaging.raster_images import is_raster_name
from fedrad_client.imaging.references import get_files
from fedrad_client.sources.file_references import FileReferenceFactory
from fedrad_common.errors import InvalidInputError, ValidationIssue
from fedrad_common.name_normalization import fold_case, strip_leading_zeros
from fedrad_common.protocol.messages import Split

_SPLIT_SYNONYMS: dict[str, Split] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "val", "valid"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_SERIES_KEY_COLUMNS = ("series_uid", "accession_number")


class CaseIndex:
    """Looks up cases by id, then by alternate id, then by the directory of a DICOM series."""

    def __init__(self, cases: Iterable[Case]) -> None:
        self._indexes: list[dict[str, list[Case]]] = [defaultdict(list) for _ in range(3)]
        self._zero_padded_names: dict[str, set[str]] = defaultdict(set)
        for case in cases:
            directory_names = [
                image.files[0].parent.name for image in case.images if isinstance(image, Series)
            ]
            name_lists = ([case.id], case.alternate_ids, directory_names)
            for index, names in zip(self._indexes, name_lists, strict=True):
                for name in set(map(fold_case, names)):
                    index[name].append(case)
                    self._zero_padded_names[strip_leading_zeros(name)].add(name)

    def find_by_name(self, name: str) -> list[Case]:
        """Return the cases called `name`, ignoring letter case and unambiguous leading zeros."""
        name = fold_case(name)
        variants = self._zero_padded_names.get(strip_leading_zeros(name), set())
        if len(variants) == 1:
            (name,) = variants
        return next((index[name] for index in self._indexes if name in index), [])

    def match_row(self, row: Row) -> list[Case]:
        """Return the cases for the most specific key of `row`. A patient id matches all series.

        If a series UID or accession number matches one series, and the row has a new `case_id`,
        that becomes the case's id.
        """
        columns = [*_SERIES_KEY_COLUMNS, "case_id"]
        if not any(map(row.cells.get, _SERIES_KEY_COLUMNS)):
            columns.append("patient_id")
        case_id = row.cells.get("case_id")
        for column in columns:
            cases = self.find_by_name(strip_image_suffix(row.cells.get(column, "")))
            if case_id and column != "case_id":
                cases = [case for case in cases if case.alternate_ids]
                if len(cases) == 1 and not self.find_by_name(case_id):
                    cases[0].id = case_id
            if cases:
                return cases
        return []


def join_table(
    listing: CaseListing, rows: list[Row], directory: Path, factory: FileReferenceFactory
) -> None:
    """Copy each row's cells, patient id, split and files to its cases in `listing`.

    A row that matches no case adds one, if it gives image paths relative to `directory`.
    """
    index = CaseIndex(listing.cases)
    new_cases: dict[str, Case] = {}
    for row in rows:
        key = strip_image_suffix(next(filter(None, map(row.cells.get, KEY_COLUMNS)), ""))
        is_path = re.search(r"[/\\]|^\.", key)
        cases = [] if is_path and not index.find_by_name(key) else index.match_row(row)
        if not cases:
            if not key or is_path:
                cause = f"the case_id {key!r} is not a valid file name"
                remedy = "Use a name without a path, or delete the row."
                listing.issues.append(ValidationIssue(row.location, cause, remedy))
                continue
            cases = [new_cases.setdefault(fold_case(key), Case(key, []))]
        for case in cases:
            with listing.collect_issue(f"case {case.id}"):
                _apply_row(case, row, directory, factory)

    # A file that a row lists as one case's image is not also a case of its own.
    cases = [*listing.cases, *(case for case in new_cases.values() if case.images)]
    listed_files = {file for case in cases if case.cells for file in _list_main_files(case)}
    listing.cases = [
        case for case in cases if case.cells or listed_files.isdisjoint(_list_main_files(case))
    ]
    if any(row.cells.get("patient_id") for row in rows):
        # A default patient id could put one patient's scans in two splits.
        for case in listing.cases:
            if not case.patient_id:
                listing.add_issue(case.id, "the table has no patient_id for it", "Add it there.")


def _list_main_files(case: Case) -> list[Path]:
    return [get_files(image)[0] for image in case.images]


def _apply_row(case: Case, row: Row, directory: Path, factory: FileReferenceFactory) -> None:
    if case.cells and case.cells != row.cells:
        raise InvalidInputError(
            f"{row.location}, differs from an earlier row for this case", "Keep one."
        )
    case.cells = row.cells
    case.patient_id = row.cells.get("patient_id") or case.patient_id
    image_paths = _resolve_paths(row, "image", directory, is_image_name)
    if image_paths:
        case.images = [factory.create_image(path) for path in image_paths]
    elif not case.images:
        raster_paths = _resolve_paths(row, "image", directory, is_raster_name)
        if raster_paths:
            case.images = [factory.create_raster_images(raster_paths)]
    mask_paths = _resolve_paths(row, "label", directory, is_image_name)
    if mask_paths:
        case.masks = [factory.create_mask(path) for path in mask_paths]
    if not case.images:
        raise create_unmatched_row_error(row)
    split = row.cells.get("split")
    if split:
        if normalize_column_name(split) not in _SPLIT_SYNONYMS:
            raise InvalidInputError(
                f"{row.location}, has the split {split!r}", "Use train, validation or test."
            )
        case.split = _SPLIT_SYNONYMS[normalize_column_name(split)]


def create_unmatched_row_error(row: Row) -> InvalidInputError:
    """Return the error for a row that matches no scan."""
    return InvalidInputError(
        f"{row.location}, matches no scan", "Add the scan, or fix or delete the row."
    )


def _resolve_paths(
    row: Row, column: str, directory: Path, is_supported: Callable[[str], bool]
) -> list[Path]:
    """Return the `|`-separated paths in `column` whose format is supported. They must exist."""
    names = [name.strip().replace("\\", "/") for name in row.cells.get(column, "").split("|")]
    paths = [directory / name for name in names if is_supported(name)]
    for path in paths:
        if not path.is_file():
            raise InvalidInputError(
                f"{row.location}, names {path}, which does not exist", "Fix the path."
            )
    return paths
