"""Point annotations from rows of `cases.csv`, or from a separate table as in LUNA16."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from fedrad_client.data.cases import Case, PointAnnotation
from fedrad_client.data.points import COORDINATE_COLUMNS, MAX_LESION_COUNT
from fedrad_client.data.source import CaseListing
from fedrad_client.data.table import KEY_COLUMNS, Row, find_table, read_table
from fedrad_client.sources.table_join import CaseIndex, create_unmatched_row_error
from fedrad_common.errors import InvalidInputError, format_count
from fedrad_common.name_normalization import fold_case, normalize_name

POINT_TABLE_STEMS = ("nodules", "annotations")
_SCAN_COLUMNS = (*KEY_COLUMNS, "split", "image", "label")


def remove_point_cells(rows: list[Row]) -> list[Row]:
    """Reduce rows with a position to the cells that apply to their whole scan.

    Those are `_SCAN_COLUMNS`, and other cells that are equal in all rows of the scan.
    """
    scan_rows = []
    point_rows_by_scan = defaultdict(list)
    for row in rows:
        if _has_position(row):
            key = tuple(fold_case(row.cells.get(name, "")) for name in KEY_COLUMNS)
            point_rows_by_scan[key].append(row)
        else:
            scan_rows.append(row)
    for point_rows in point_rows_by_scan.values():
        shared_cells = {
            name: cell
            for name, cell in point_rows[0].cells.items()
            if normalize_name(name) not in COORDINATE_COLUMNS
            and all(row.cells[name] == cell for row in point_rows)
        }
        for row in point_rows:
            scan_cells = {name: row.cells[name] for name in _SCAN_COLUMNS if name in row.cells}
            scan_rows.append(Row(row.location, shared_cells | scan_cells))
    return scan_rows


def attach_points(
    listing: CaseListing,
    directory: Path,
    case_rows: list[Row],
    columns: Mapping[str, str],
    *,
    is_strict: bool,
) -> None:
    """Add points to the listing's cases, from `case_rows` or from a point table in `directory`.

    `columns` is as in `read_table`. Unless `is_strict`, a point table that is invalid or has no
    positions is ignored, because a file of that name may have another purpose. Raises
    `InvalidInputError` if both tables have positions, or a row does not match exactly one scan.
    """
    rows = list(filter(_has_position, case_rows))
    table: Path | None = None
    table_rows: list[Row] = []
    try:
        table = find_table(directory, POINT_TABLE_STEMS)
        if table:
            table_rows = read_table(table, columns)
    except InvalidInputError:
        if is_strict:
            raise
    if table and (is_strict or any(map(_has_position, table_rows))):
        if rows:
            raise InvalidInputError(
                f"both cases.csv and {table.name} have positions", "Keep them in one table."
            )
        rows = table_rows

    index = CaseIndex(listing.cases)
    unmatched = []
    for row in rows:
        cases = index.match_row(row)
        if len(cases) > 1:
            raise InvalidInputError(
                f"{row.location}, matches {len(cases)} scans", "Add its series_uid."
            )
        if cases:
            _add_point(cases[0], row)
        else:
            unmatched.append(row)
    if table and table_rows and unmatched:
        # LUNA16's annotations.csv lists all scans. In a site's own table, a lesion would be lost.
        if table.stem.lower() != "annotations" or len(unmatched) == len(rows):
            raise create_unmatched_row_error(unmatched[0])
        listing.skipped.append(
            f"{format_count(len(unmatched), 'row')} without a scan here, "
            f"such as {unmatched[0].location}"
        )
    listing.has_points = bool(rows)


def _has_position(row: Row) -> bool:
    return any(
        cell for name, cell in row.cells.items() if normalize_name(name) in COORDINATE_COLUMNS
    )


def _add_point(case: Case, row: Row) -> None:
    case.points.append(PointAnnotation(row.location, row.cells))
    if len(case.points) > MAX_LESION_COUNT:
        raise InvalidInputError(
            f"the case {case.id} has over {MAX_LESION_COUNT} nodules", "List fewer."
        )
    case.patient_id = case.patient_id or row.cells.get("patient_id") or None
    if row.cells.get("split") and not case.cells.get("split"):
        raise InvalidInputError(f"{row.location}, has a split", "Set it per scan, in cases.csv.")
