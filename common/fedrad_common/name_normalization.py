"""Canonical forms of names, for comparisons that ignore spelling variants."""

import re
from unicodedata import normalize


def fold_case(name: str) -> str:
    """Return `name` case-folded and in NFKC form. macOS stores accents decomposed."""
    return normalize("NFKC", name).casefold()


def normalize_name(name: object) -> str:
    """Return the case-folded letters and digits of `name`."""
    return "".join(filter(str.isalnum, fold_case(str(name))))


def strip_leading_zeros(name: str) -> str:
    """Remove the leading zeros of a numeric id, as a spreadsheet does. Other ids are unchanged."""
    return re.sub(r"^0+(?=\d+$)", "", name)
