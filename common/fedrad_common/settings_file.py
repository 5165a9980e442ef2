"""Parsing and validation of hand-written YAML. All errors are reported together."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, get_args
from unicodedata import normalize

import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)
from pydantic.fields import FieldInfo

from fedrad_common.errors import (
    UserError,
    ValidationIssue,
    ValidationIssuesError,
    suggest_alternative,
)

MAX_FILE_BYTES = 1 << 20
MAX_VALUE_COUNT = 50_000  # after aliases are expanded
_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def validate_name(name: str) -> str:
    """Return a study or site name in NFC form.

    Raises `ValueError` unless it is valid as a directory name and a certificate subject.
    """
    name = normalize("NFC", name)
    if not re.fullmatch(r"[^\W_][\w. -]*", name) or name[-1] in ". " or len(name.encode()) > 64:
        raise ValueError(
            "Use at most 64 letters, digits, spaces, '.', '_' or '-', starting with a letter "
            "or digit, and not ending in a space or '.'"
        )
    return name


def require_valid_name(name: str) -> None:
    """Raise `UserError` unless `name` is a valid study or site name in NFC form."""
    try:
        if validate_name(name) != name:
            raise ValueError("Its accents are in decomposed Unicode form. Type them again")
    except ValueError as error:
        raise UserError(f"{name!r} cannot name a site or study. {error}.") from None


def _wrap_string_in_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _parse_duration_s(value: Any) -> Any:
    """Convert a duration such as `90`, `90 s`, `20 min` or `1.5 hours` to seconds."""
    if not isinstance(value, str):
        return value
    units = r"s|secs?|seconds?|m|mins?|minutes?|h|hrs?|hours?|d|days?"
    match = re.fullmatch(rf"(\d+\.?\d*)\s*({units})?", value.strip().lower())
    if not match:
        raise ValueError("Give a duration with its unit, such as `90 s`, `20 min` or `2 h`")
    unit = match[2] or "s"
    return float(match[1]) * _SECONDS_PER_UNIT[unit[0]]


def _lowercase_string(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


Name = Annotated[str, AfterValidator(validate_name)]
StringList = Annotated[list[str], BeforeValidator(_wrap_string_in_list)]
NameList = Annotated[list[Name], BeforeValidator(_wrap_string_in_list)]
Duration = Annotated[float, BeforeValidator(_parse_duration_s), Field(ge=1, le=30 * 86400)]
CaseInsensitive = BeforeValidator(_lowercase_string)


def normalize_key(key: object) -> str:
    """Return `key` in lower case, with underscores for spaces and hyphens."""
    return re.sub(r"[ -]", "_", str(key).strip().lower())


def normalize_keys(settings: Mapping[Any, Any]) -> dict[str, Any]:
    """Return `settings` with normalised keys and without null values.

    Raises `ValueError` if two keys have the same normalised form.
    """
    if len({normalize_key(key) for key in settings}) < len(settings):
        raise ValueError("One key is given twice, in two spellings. Keep one")
    return {normalize_key(key): value for key, value in settings.items() if value is not None}


class Section(BaseModel):
    """A mapping of settings with case-insensitive keys. A key without a value takes its default."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _normalize_keys(cls, value: Any) -> Any:
        return normalize_keys(value) if isinstance(value, dict) else value


class _StrictLoader(yaml.SafeLoader):
    """Rejects duplicate keys, of which PyYAML would silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen_keys = set()
        for key, _ in node.value:
            if str(key.value) in seen_keys:
                raise yaml.MarkedYAMLError(
                    problem=f"'{key.value}' is given twice", problem_mark=key.start_mark
                )
            seen_keys.add(str(key.value))
        return super().construct_mapping(node, deep)


# Scalars stay strings until pydantic converts them, so the case id `007` is not read as octal 7.
for _tag in ("int", "float", "timestamp"):
    _StrictLoader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, node: node.value)


def parse_yaml(text: bytes | str, source: str) -> Any:
    """Parse `text`, leaving numbers and dates as strings.

    Raises `UserError`, which names `source`, if the text is malformed or exceeds the size limits.
    """
    size_error = UserError(f"{source} is too large or too deeply nested to be a settings file.")
    if len(text) > MAX_FILE_BYTES:
        raise size_error
    try:
        document = yaml.load(text, _StrictLoader)
        if any(index > MAX_VALUE_COUNT for index, _ in enumerate(_walk_values(document))):
            raise size_error
    except RecursionError:
        raise size_error from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(
            f"{source}{line}: {error.problem}. Write one `key: value` per line, indented by spaces."
        ) from None
    except yaml.YAMLError:
        raise UserError(f"{source} is not UTF-8 text. Save it again as UTF-8.") from None
    return document


def _walk_values(value: Any) -> Iterator[Any]:
    yield value
    if isinstance(value, dict | list):
        children = value.values() if isinstance(value, dict) else value
        for child in children:
            yield from _walk_values(child)


def read_mapping(path: Path) -> dict[str, Any]:
    """Read a YAML file. Raises `UserError` unless it is empty or its root is a mapping."""
    with path.open("rb") as file:
        document = parse_yaml(file.read(MAX_FILE_BYTES + 1), str(path))
    if not isinstance(document, dict | None):
        raise UserError(f"{path} is not a YAML mapping. Write one `key: value` per line.")
    return document or {}


def set_key(settings: dict[str, Any], dotted_key: str, value: Any) -> None:
    """Set a key such as `training.batch_size` in place. `strategy: x` counts as `{name: x}`."""
    head, _, tail = dotted_key.partition(".")
    key = next((key for key in settings if normalize_key(key) == normalize_key(head)), head)
    if not tail:
        settings[key] = value
        return
    current = settings.get(key)
    if not isinstance(current, dict):
        settings[key] = {} if current is None else {"name": current}
    set_key(settings[key], tail, value)


def validate_section[S: Section](section_type: type[S], settings: Any, source: str) -> S:
    """Return `settings` as a `section_type`. Raises `ValidationIssuesError` about `source`."""
    try:
        return section_type.model_validate(settings)
    except ValidationError as error:
        raise ValidationIssuesError(source, convert_validation_error(error, section_type)) from None


def convert_validation_error(
    error: ValidationError, *section_types: type[Section]
) -> Iterator[ValidationIssue]:
    """Yield an issue for each of pydantic's errors, with key suggestions from `section_types`."""
    fields = {name: f for section in section_types for name, f in section.model_fields.items()}
    for detail in error.errors():
        path = [str(component) for component in detail["loc"] if component != "[key]"]
        location = ".".join(path) or "the settings"
        cause = detail.get("ctx", {}).get("error")
        if isinstance(cause, NestedIssuesError):
            for issue in cause.issues:
                yield ValidationIssue(".".join([*path, issue.location]), issue.cause, issue.remedy)
        elif detail["type"] == "extra_forbidden":
            yield ValidationIssue(location, "there is no such key", _suggest_key(fields, path))
        elif detail["type"] == "missing":
            yield ValidationIssue(location, "it is missing", "Add it.")
        else:
            remedy = str(cause or detail["msg"]).replace("Input should", "It should")
            if not remedy.endswith((".", "?")):
                remedy += "."
            yield ValidationIssue(location, f"found {str(detail['input'])[:80]!r}", remedy)


class NestedIssuesError(ValueError):
    """Lets one pydantic validator report several issues, each under its own key."""

    def __init__(self, issues: list[ValidationIssue]) -> None:
        self.issues = issues


def _suggest_key(fields: Mapping[str, FieldInfo], path: list[str]) -> str:
    *parent_keys, unknown_key = path
    for key in parent_keys:
        section_type = _find_section_type(fields[key].annotation) if key in fields else None
        if section_type:
            fields = section_type.model_fields
    for name, field in fields.items():
        section_type = _find_section_type(field.annotation)
        if section_type and unknown_key in section_type.model_fields:
            return f"Put it under '{name}:'."
    return suggest_alternative(unknown_key, fields)


def _find_section_type(annotation: Any) -> type[Section] | None:
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return annotation
    return next(filter(None, map(_find_section_type, get_args(annotation))), None)
