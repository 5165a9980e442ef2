"""Assigns cases to a study's subgroups, from their table rows."""

import logging
from bisect import bisect_right
from collections.abc import Sequence
from contextlib import suppress

from fedrad_client.data.cases import Case
from fedrad_client.data.table import normalize_category
from fedrad_client.data.targets import check_column, extract_number, get_cell, is_missing_value
from fedrad_common.config.study import Study
from fedrad_common.config.subgroups import get_group_names, parse_cut_points
from fedrad_common.errors import InvalidInputError, ValidationIssue, format_count
from fedrad_common.name_normalization import normalize_name

log = logging.getLogger("fedrad")

_SYNONYMS = {"f": "female", "woman": "female", "m": "male", "man": "male"}


def get_subgroups(case: Case, study: Study) -> dict[str, str]:
    """Return the case's groups as result columns, `subgroup/COLUMN`. Missing values have none."""
    groups = {}
    for column, definition in study.subgroups.items():
        # A site has already rejected invalid values, and `fedrad evaluate` treats them as missing.
        with suppress(InvalidInputError):
            group = _find_group(get_cell(case.cells, column) or "", definition)
            if group:
                groups[f"subgroup/{column}"] = group
    return groups


def find_subgroup_issues(cases: Sequence[Case], study: Study) -> list[ValidationIssue]:
    """Find missing subgroup columns, invalid numbers, and values that match no group.

    Unmatched values are an issue if they are at least half of a column, and a warning otherwise.
    """
    issues = []
    for column, definition in study.subgroups.items():
        remedy = "Add it, with empty cells for unknown values."
        issues += check_column([case.cells for case in cases], column, remedy)
        cells = {case.id: get_cell(case.cells, column) or "" for case in cases}
        values = {case_id: cell for case_id, cell in cells.items() if not is_missing_value(cell)}
        unmatched = []
        for case_id, value in values.items():
            try:
                if not _find_group(value, definition):
                    unmatched.append(value)
            except InvalidInputError as error:
                issues.append(error.to_issue(f"case {case_id}, {column}"))
        if not unmatched:
            continue
        cause = f"'{column}' has values such as {unmatched[:1]}, and the study has {definition}"
        if len(unmatched) >= len(values) / 2:
            issues.append(ValidationIssue("cases.csv", cause, "Use the study's values."))
        else:
            log.warning("%s in no subgroup: %s", format_count(len(unmatched), "case"), cause)
    return issues


def _find_group(cell: str, definition: list[str]) -> str | None:
    """Return the group of `cell`. `definition` lists either categories or numeric cut points."""
    cut_points = parse_cut_points(definition)
    if not cut_points:
        value = _normalize_value(cell)
        return next((name for name in definition if _normalize_value(name) == value), None)
    number = extract_number(cell)
    if number is None:
        return None
    return get_group_names(definition)[bisect_right(cut_points, number)]


def _normalize_value(text: str) -> str:
    value = normalize_name(normalize_category(text)) or text
    return _SYNONYMS.get(value, value)
