"""The study key `subgroups`: columns of the case table, each with its values or cut points."""

from itertools import pairwise
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter, ValidationError

from fedrad_common.name_normalization import normalize_name

MAX_SUBGROUPS = 12
_NUMBER_LIST = TypeAdapter(list[Annotated[float, Field(allow_inf_nan=False)]])


def parse_cut_points(values: list[str]) -> list[float]:
    """Return the distinct numbers of `values` in order, or an empty list if any is not a number."""
    try:
        return sorted(set(_NUMBER_LIST.validate_python(values)))
    except ValidationError:
        return []


def get_group_names(values: list[str]) -> list[str]:
    """Return the categories in `values`, or the names of the intervals between its cut points."""
    cut_points = parse_cut_points(values)
    if not cut_points:
        return values
    intervals = (f"{low:g} to under {high:g}" for low, high in pairwise(cut_points))
    return [f"under {cut_points[0]:g}", *intervals, f"from {cut_points[-1]:g}"]


def _coerce_to_list(value: Any) -> Any:
    spellings = {True: "yes", False: "no"}  # YAML parses these as Booleans
    items = value if isinstance(value, list) else [value]
    return [spellings[item] if isinstance(item, bool) else item for item in items]


def _require_distinct_values(values: list[str]) -> list[str]:
    distinct_count = len({normalize_name(value) or value for value in values})
    if not parse_cut_points(values) and not 1 < distinct_count == len(values):
        raise ValueError("List different values, as in [female, male], or cuts, as in [50, 65]")
    return values


def _require_mapping(value: Any) -> Any:
    if not isinstance(value, dict):
        raise ValueError("Give each column its values or cuts, as in {sex: [F, M], age: 65}")
    return value


Groups = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=200)]],
    Field(min_length=1, max_length=MAX_SUBGROUPS),
    BeforeValidator(_coerce_to_list),
    AfterValidator(_require_distinct_values),
]
Subgroups = Annotated[
    dict[str, Groups], Field(max_length=MAX_SUBGROUPS), BeforeValidator(_require_mapping)
]
