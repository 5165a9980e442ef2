"""Case tables in CSV, TSV or XLSX, as spreadsheets export them. Every cell is read as text."""

import csv
import io
import re
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from fedrad_client.data.cases import Case
from fedrad_client.imaging.image_files import is_image_name, translate_read_errors
from fedrad_common.errors import InvalidInputError
from fedrad_common.name_normalization import fold_case, normalize_name
from fedrad_common.spreadsheet import FORMULA_START_PATTERN, write_table

MAX_TABLE_BYTES = 100 * 2**20
MAX_ROW_COUNT = 1_000_000
MAX_PIXEL_SPACING_MM = 100
KEY_COLUMNS = ("case_id", "series_uid", "accession_number", "patient_id")
PIXEL_SPACING_COLUMNS = ("pixel_spacing", "pixel_spacing_mm")
_MAX_HEADER_ROW_NUMBER = 50
_COLUMN_SYNONYMS = {
    "caseid": "case_id",
    "case": "case_id",
    "patientid": "patient_id",
    "patient": "patient_id",
    "subjectid": "patient_id",
    "subject": "patient_id",
    "seriesuid": "series_uid",
    "seriesinstanceuid": "series_uid",
    "accessionnumber": "accession_number",
    "accession": "accession_number",
}
_BOOLEAN_VALUES = {
    **dict.fromkeys(("yes", "y", "true"), 1.0),
    **dict.fromkeys(("no", "n", "false"), 0.0),
}


@dataclass(frozen=True)
class Row:
    """One data row of a table."""

    location: str  # the file and row number, for messages
    cells: dict[str, str]  # by normalised column name


class _HeaderCandidate(NamedTuple):
    cells: list[str]  # as written
    columns: list[str]  # normalised
    lines_below: Iterator[tuple[int, list[str]]]  # with their row numbers


def normalize_column_name(name: str) -> str:
    """Return `name` in snake case: `Patient-ID` gives `patient_id`."""
    return re.sub(r"[\W_]+", "_", fold_case(name)).strip("_")


def parse_number(cell: str) -> float | None:
    """Parse a number with a decimal point or comma, or yes or no as 1 or 0.

    Returns None for other text, and for an ambiguous comma as in `1,234`.
    """
    text = re.sub(r"(?<=\d)[ '](?=\d{3})", "", fold_case(cell))
    if re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", text):
        return None
    grouped = re.fullmatch(r"[+-]?\d{1,3}(?:([.,])\d{3})+(?!\1)[.,]\d+", text)
    if grouped:
        text = text.replace(grouped[1], "")
    if re.fullmatch(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)(e[+-]?\d+)?", text):
        return float(text.replace(",", "."))
    return _BOOLEAN_VALUES.get(text)


def normalize_category(cell: str) -> str:
    """Return one spelling per categorical value: `Yes`, `TRUE` and `1,0` all give `1`."""
    number = parse_number(cell)
    return fold_case(cell) if number is None else f"{number:g}"


def get_pixel_spacing_mm(case: Case) -> float | None:
    """Return the pixel spacing in the case's row, if any. Raises `InvalidInputError` if invalid."""
    cell = next(filter(None, map(case.cells.get, PIXEL_SPACING_COLUMNS)), None)
    if not cell:
        return None
    spacing_mm = parse_number(cell)
    if spacing_mm is None or not 0 < spacing_mm <= MAX_PIXEL_SPACING_MM:
        raise InvalidInputError(
            f"its pixel_spacing is {cell!r}", "Give one length in mm, such as 0.7."
        )
    return spacing_mm


def find_table(directory: Path, stems: Sequence[str] = ("cases",)) -> Path | None:
    """Return the table in `directory` with one of `stems`. Several raise `InvalidInputError`."""
    names = [f"{stem}.{suffix}" for stem in stems for suffix in ("csv", "tsv", "xlsx")]
    tables = sorted(path for path in directory.iterdir() if path.name.lower() in names)
    if len(tables) > 1:
        raise InvalidInputError(f"it has both {tables[0].name} and {tables[1].name}", "Keep one.")
    return tables[0] if tables else None


def read_table(path: Path, columns: Mapping[str, str] | None = None) -> list[Row]:
    """Read the non-empty rows below the header, detecting the separator, sheet and header row.

    `columns` maps standard column names to the site's own headers. Raises `InvalidInputError` if
    the table is malformed, too large, or has none of `KEY_COLUMNS`.
    """
    if path.stat().st_size > MAX_TABLE_BYTES:
        raise InvalidInputError(
            f"{path.name} is over {MAX_TABLE_BYTES >> 20} MB", "Remove unused columns."
        )
    aliases = {
        normalize_name(header): normalize_column_name(column)
        for column, header in (columns or {}).items()
    }
    with translate_read_errors(path.name):
        candidates = list(_find_header_candidates(path, aliases))
        if not candidates:
            raise InvalidInputError(
                f"{path.name} has no column named {' or '.join(KEY_COLUMNS)}",
                "Add one to its header row, or map the site's own under `columns` in site.yaml.",
            )
        # A title may also contain a word such as "Patient", but the header has more columns.
        header = max(candidates, key=lambda candidate: sum(map(bool, candidate.columns)))
        return list(_parse_rows(path, header))


def _find_header_candidates(path: Path, aliases: Mapping[str, str]) -> Iterator[_HeaderCandidate]:
    read_variants = _read_sheets if path.suffix.lower() == ".xlsx" else _read_with_each_separator
    for lines in read_variants(path):
        numbered_lines = enumerate(([cell.strip() for cell in line] for line in lines), start=1)
        first_lines = list(islice(numbered_lines, _MAX_HEADER_ROW_NUMBER))
        for number, cells in first_lines:
            columns = _parse_header(cells, aliases)
            if not set(KEY_COLUMNS).isdisjoint(columns):
                yield _HeaderCandidate(cells, columns, chain(first_lines[number:], numbered_lines))


def _parse_header(cells: list[str], aliases: Mapping[str, str]) -> list[str]:
    columns = [aliases.get(normalize_name(cell), normalize_column_name(cell)) for cell in cells]
    for synonym, key in _COLUMN_SYNONYMS.items():
        if key not in columns:
            columns = [key if normalize_name(name) == synonym else name for name in columns]
    return columns


def _read_with_each_separator(path: Path) -> Iterator[Iterable[list[str]]]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InvalidInputError(
            f"{path.name} is not UTF-8 text", "Save it as 'CSV UTF-8'."
        ) from None
    for separator in ",;\t|":
        yield csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=separator != "\t")


def _read_sheets(path: Path) -> Iterator[Iterable[list[str]]]:
    import openpyxl  # slow to import, and most sites have no workbook

    workbook = openpyxl.load_workbook(io.BytesIO(path.read_bytes()), read_only=True, data_only=True)
    for sheet in workbook.worksheets:
        yield (["" if cell is None else str(cell) for cell in row] for row in sheet.values)


def _parse_rows(path: Path, header: _HeaderCandidate) -> Iterator[Row]:
    columns = header.columns
    for name in columns:
        if name and columns.count(name) > 1:
            raise InvalidInputError(f"{path.name} has two columns named {name}", "Rename one.")
    for number, cells in header.lines_below:
        if cells == header.cells:  # concatenated tables repeat the header
            continue
        if number > MAX_ROW_COUNT:
            raise InvalidInputError(
                f"{path.name} has over {MAX_ROW_COUNT:,} rows", "Keep only this site's rows."
            )
        if any(cells[len(columns) :]):
            raise InvalidInputError(
                f"{path.name}, row {number}, has more cells than the header",
                "Put quotes around a value that contains the separator.",
            )
        if any(cells):
            # `write_table` escapes text that a spreadsheet would evaluate as a formula.
            cells = [re.sub(f"^'(?={FORMULA_START_PATTERN})", "", cell) for cell in cells]
            pairs = zip(columns, cells + [""] * len(columns), strict=False)
            yield Row(f"{path.name}, row {number}", {name: cell for name, cell in pairs if name})


def write_case_table(directory: Path, cases: Sequence[Case]) -> None:
    """Write `cases.csv` and `nodules.csv`, if the cases have any rows, patient ids or points.

    Cells with image paths are dropped, because the files in `directory` are named after the cases.
    """
    case_rows, point_rows = [], []
    for case in cases:
        ids = {"case_id": case.id, "patient_id": case.patient_id or case.id}
        case_rows.append(ids | _select_cells(case.cells, excluded=ids))
        for point in case.points:
            point_rows.append({"case_id": case.id} | _select_cells(point.cells, KEY_COLUMNS))
    if any(case.cells or case.patient_id for case in cases):
        write_table(directory / "cases.csv", case_rows)
    if point_rows:
        write_table(directory / "nodules.csv", point_rows)


def _select_cells(cells: dict[str, str], excluded: Container[str]) -> dict[str, str]:
    return {
        name: cell
        for name, cell in cells.items()
        if name not in excluded and not is_image_name(cell)
    }
