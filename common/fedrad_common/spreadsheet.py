"""CSV output that escapes text which a spreadsheet would evaluate as a formula."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from fedrad_common.storage import write_text

FORMULA_START_PATTERN = r"[=+\-@\t\r]"
_SIGNED_NUMBER_PATTERN = r"[+-][\d.,]+"


def write_table(path: Path, rows: Iterable[Mapping[str, object]]) -> None:
    """Write `rows` under a header of all their keys. Missing values are left empty."""
    rows = list(rows)
    columns = list(dict.fromkeys(name for row in rows for name in row))
    write_rows(path, [columns, *([row.get(name, "") for name in columns] for row in rows)])


def write_rows(path: Path, rows: Iterable[Sequence[object]]) -> None:
    """Write `rows` of cells atomically."""
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows(map(_escape_formula, row) for row in rows)
    write_text(path, buffer.getvalue())


def _escape_formula(cell: object) -> object:
    if not isinstance(cell, str) or re.fullmatch(_SIGNED_NUMBER_PATTERN, cell):
        return cell
    return f"'{cell}" if re.match(FORMULA_START_PATTERN, cell) else cell
