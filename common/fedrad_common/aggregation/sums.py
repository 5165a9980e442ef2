"""Named arrays that are additive over cases and sites, and their 64-bit fixed-point encoding."""

from collections.abc import Iterable

import numpy as np

Sums = dict[str, np.ndarray]
Layout = dict[str, tuple[tuple[int, ...], np.dtype]]

SCALE = 2.0**24
MAX_VALUE = 2.0**31  # the sum over 256 sites then fits in 64 bits


class OutOfRangeError(ValueError):
    """A value is not finite, or is too large for its fixed-point encoding."""


def get_layout(sums: Sums) -> Layout:
    """Return the shape and dtype of each array."""
    return {name: (values.shape, values.dtype) for name, values in sums.items()}


def add_sums(terms: Iterable[Sums]) -> Sums:
    """Add `terms` element-wise into new arrays. Raises `ValueError` if names or shapes differ."""
    total: Sums = {}
    for term in terms:
        if not total:
            total = {name: np.array(values) for name, values in term.items()}
        elif _get_shapes(term) != _get_shapes(total):
            raise ValueError("the sums have different names or shapes")
        else:
            for name, values in term.items():
                total[name] += values
    return total


def encode_sums(sums: Sums) -> Sums:
    """Encode as int64 fixed point. Raises `OutOfRangeError` for NaN, or from `MAX_VALUE` up."""
    encoded = {}
    for name, values in sums.items():
        if not (np.abs(values) < MAX_VALUE).all():
            raise OutOfRangeError(name)
        encoded[name] = np.array(np.rint(values * SCALE), np.int64, order="C")
    return encoded


def decode_sums(total: Sums) -> Sums:
    """Decode the output of `encode_sums`, or a sum of such outputs, to float64."""
    return {name: values / SCALE for name, values in total.items()}


def _get_shapes(sums: Sums) -> dict[str, tuple[int, ...]]:
    return {name: values.shape for name, values in sums.items()}
