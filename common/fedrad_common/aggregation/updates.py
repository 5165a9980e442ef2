"""Model updates as fixed-point differences, whose sum does not depend on arrival order.

A site sends `round(weight * (local - shared) * scale)`. The sites' weights add up to at most 1 and
each difference is within the encoding's range, so the sum cannot overflow for any number of sites.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import BaseModel, Field

from fedrad_common.aggregation.array_prefixes import GIVEN_PREFIX
from fedrad_common.aggregation.sums import OutOfRangeError

MAX_16_BIT_ERROR = 2.0**-12
RANGE_HEADROOM = 4  # one site's update is larger than the mean update
BLOCK_SIZE = 1 << 16  # values per block, so that consecutive passes hit the CPU cache

Arrays = Mapping[str, np.ndarray]


class FixedPointEncoding(BaseModel):
    """Signed integers of `bits` bits that represent values from `-range` to `range`."""

    bits: Literal[16, 32]
    range: Annotated[float, Field(ge=2**-40, le=2**30)]

    @classmethod
    def select_16_bit(cls, site_count: int, last_change: float | None) -> Self | None:
        """Return a 16-bit encoding for updates like the last round's, or None if it is too coarse.

        `last_change` is the largest magnitude in the last mean update, or None in the first round.
        """
        if last_change is None:
            return None
        exponent = math.ceil(math.log2(max(RANGE_HEADROOM * last_change, 2**-20)))
        encoding = cls(bits=16, range=2.0 ** min(exponent, 30))
        return encoding if encoding.get_error_bound(site_count) <= MAX_16_BIT_ERROR else None

    @property
    def dtype(self) -> np.dtype:
        """The integer type of the encoded values."""
        return np.dtype(f"int{self.bits}")

    @property
    def scale(self) -> float:
        """Integer steps per unit. One bit is the sign, and one is headroom for rounding."""
        return 2.0 ** (self.bits - 2) / self.range

    def get_error_bound(self, site_count: int) -> float:
        """Return the largest error of a mean whose weights add up to 1, before float32 rounding."""
        return site_count / (2 * self.scale)


def get_update_size(weights: Arrays) -> int:
    """Return the number of values in an update of `weights`."""
    return sum(span.stop - span.start for span in _get_slices(weights).values())


def compute_update(local: Arrays, shared: Arrays) -> np.ndarray:
    """Return `local - shared` as one flat float32 array, in the order of the sorted names."""
    update = np.empty(get_update_size(shared), np.float32)
    for name, span in _get_slices(shared).items():
        np.subtract(local[name].reshape(-1), shared[name].reshape(-1), out=update[span])
    return update


def get_max_magnitude(values: np.ndarray) -> float:
    """Return the largest absolute value, or NaN if any value is NaN."""
    extremes = [(-float(block.min()), block.max()) for (block,) in _iterate_blocks(values)]
    return float(np.max(extremes))


def encode_update(update: np.ndarray, encoding: FixedPointEncoding, weight: float) -> np.ndarray:
    """Encode `weight * update`. Raises `OutOfRangeError` for NaN or beyond `encoding.range`."""
    encoded = np.empty(update.size, encoding.dtype)
    factor = np.float32(weight * encoding.scale)
    for output, block in _iterate_blocks(encoded, update):
        if not (-encoding.range <= block.min() and block.max() <= encoding.range):
            raise OutOfRangeError("a weight")  # comparisons with NaN are false
        scaled = block * factor
        output[:] = np.rint(scaled, out=scaled)
    return encoded


def apply_update(
    shared: Arrays, total: np.ndarray, factor: float
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the weights `shared + factor * total`, one named array at a time.

    `total` is a sum of encoded updates. Arrays that updates exclude are yielded unchanged.
    """
    slices = _get_slices(shared)

    def update_array(name: str, before: np.ndarray) -> np.ndarray:
        after = np.empty(before.shape, before.dtype)
        for output, integers, old in _iterate_blocks(after, total[slices[name]], before):
            change = integers.astype(np.float32) * np.float32(factor)
            np.add(change, old, out=output, casting="same_kind")
        if name.endswith("running_var"):  # rounding or noise could make a variance negative
            np.maximum(after, 0, out=after)
        return after

    for name, before in shared.items():
        yield name, update_array(name, before) if name in slices else before


def _get_slices(weights: Arrays) -> dict[str, slice]:
    """Locate each array in a flat update. Integer buffers, such as counters, are not averaged."""
    slices = {}
    start = 0
    for name in sorted(weights):
        if weights[name].dtype.kind == "f" and not name.startswith(GIVEN_PREFIX):
            slices[name] = slice(start, start + weights[name].size)
            start += weights[name].size
    return slices


def _iterate_blocks(*arrays: np.ndarray) -> Iterator[list[np.ndarray]]:
    flat_arrays = [array.reshape(-1) for array in arrays]
    for start in range(0, flat_arrays[0].size, BLOCK_SIZE):
        yield [values[start : start + BLOCK_SIZE] for values in flat_arrays]
