"""Reads targets and covariates from the table cells of cases."""

import re
from collections.abc import Sequence
from typing import assert_never

from fedrad_client.data.cases import Case
from fedrad_client.data.source import CaseListing
from fedrad_client.data.table import normalize_category, normalize_column_name, parse_number
from fedrad_common.data_spec import BinaryLabel, CaseClassTarget, DataSpec, LesionClassTarget
from fedrad_common.errors import InvalidInputError, ValidationIssue, suggest_alternative
from fedrad_common.name_normalization import fold_case, normalize_name

_BINARY_LABELS = {
    **dict.fromkeys(("1", "positive", "malignant"), BinaryLabel.POSITIVE),
    **dict.fromkeys(("0", "negative", "benign"), BinaryLabel.NEGATIVE),
}
_MISSING_VALUES = ("", "na", "nan", "null", "unknown")


def get_cell(cells: dict[str, str], column: str) -> str | None:
    """Return the cell of `column`, disregarding letter case and punctuation, or None if absent."""
    matches = (
        cell for name, cell in cells.items() if normalize_name(name) == normalize_name(column)
    )
    return cells.get(normalize_column_name(column), next(matches, None))


def is_missing_value(cell: str) -> bool:
    """Return whether `cell` is empty, or a marker such as `n/a`."""
    return normalize_name(cell) in _MISSING_VALUES


def extract_number(cell: str) -> float | None:
    """Return the number in `cell`, or None if it has none. `T4a` gives 4, and `<2` gives 2.

    Raises `InvalidInputError` if the cell has digits that are not one unambiguous number.
    """
    text = fold_case(cell).replace("\N{MINUS SIGN}", "-")
    is_spreadsheet_error = text.startswith("#")  # such as #DIV/0!
    if is_spreadsheet_error or not re.search(r"\d", text):
        return parse_number(text)
    number = parse_number(re.sub(r"^[a-z<>=≤≥ ]+|[^\d)-]+$", "", text))
    if number is None:
        raise InvalidInputError(
            f"{cell!r} cannot be read as one number",
            "Write it with a decimal point, and without digit grouping or brackets.",
        )
    return number


def check_column(rows: Sequence[dict[str, str]], column: str, remedy: str) -> list[ValidationIssue]:
    """Return one issue if there are rows but none has `column`, suggesting a similar name."""
    if not rows or any(get_cell(cells, column) is not None for cells in rows):
        return []
    names = {name for cells in rows for name in cells}
    if names:
        remedy = f"{suggest_alternative(column, names)} {remedy}"
    return [ValidationIssue("cases.csv", f"it has no column '{column}'", remedy)]


def read_targets(listing: CaseListing, spec: DataSpec) -> None:
    """Set `target` on the listing's cases and points, and skip cases without any ground truth.

    Missing columns and invalid values are added to `listing.issues`.
    """
    match spec.target:
        case None:
            pass
        case CaseClassTarget(column):
            _read_case_classes(listing, column, spec.covariates)
        case LesionClassTarget(column):
            _read_lesion_classes(listing, column)
        case _:
            assert_never(spec.target)


def _read_binary_label(
    listing: CaseListing, case: Case, cells: dict[str, str], column: str
) -> BinaryLabel | None:
    cell = get_cell(cells, column) or ""
    label = _BINARY_LABELS.get(normalize_category(cell))
    if label is None and not is_missing_value(cell):
        remedy = "Use 1 and 0, or yes and no. Leave it empty if it is unknown."
        listing.add_issue(case.id, f"its {column} is {cell!r}", remedy)
    return label


def _read_lesion_classes(listing: CaseListing, column: str) -> None:
    # A lesion may lack a value. The column is required, because it is more likely misspelled.
    rows = [case.cells for case in listing.cases]
    rows += [point.cells for case in listing.cases for point in case.points]
    issues = check_column(
        rows, column, "Add it. A site that has only masks leaves its cells empty."
    )
    if issues:
        listing.issues += issues
        return
    annotated_cases = []
    for case in listing.cases:
        case.target = _read_binary_label(listing, case, case.cells, column)
        for point in case.points:
            point.target = _read_binary_label(listing, case, point.cells, column)
        if any(get_cell(point.cells, column) is not None for point in case.points):
            # The splits are stratified by the case's value.
            case.target = max(point.target or BinaryLabel.NEGATIVE for point in case.points)
        if case.masks or case.points or case.target is not None:
            annotated_cases.append(case)
        else:
            listing.skipped.append(f"case {case.id}: it has no mask, and no {column}")
    listing.cases = annotated_cases


def _read_case_classes(listing: CaseListing, column: str, covariates: Sequence[str]) -> None:
    first_row = next((case.cells for case in listing.cases if case.cells), None)
    if not first_row:
        if listing.cases:
            cause = "it is missing, or lists no scan"
            remedy = f"Give it the columns case_id and {column}, and a row for each case."
            listing.issues.append(ValidationIssue("cases.csv", cause, remedy))
        return
    remedy = "`columns` in site.yaml can map it to the site's own header."
    issues = [
        issue for name in (column, *covariates) for issue in check_column([first_row], name, remedy)
    ]
    if issues:
        listing.issues += issues
        return
    for case in listing.cases:
        case.target = _read_binary_label(listing, case, case.cells, column)
        cell = get_cell(case.cells, column)
        if cell is None:
            remedy = "Add one, or exclude the case."
            listing.add_issue(case.id, "it has no row in cases.csv", remedy)
        elif is_missing_value(cell):
            listing.skipped.append(f"case {case.id}: its {column} is unknown")
        for covariate in covariates:
            with listing.collect_issue(f"case {case.id}, {covariate}"):
                extract_number(get_cell(case.cells, covariate) or "")
    listing.cases = [case for case in listing.cases if case.target is not None]
    if not listing.cases and not listing.issues:
        cause = f"no case has a value in the column '{column}'"
        listing.issues.append(ValidationIssue("cases.csv", cause, "Fill it in with 1 and 0."))
