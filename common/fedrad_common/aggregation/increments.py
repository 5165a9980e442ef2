"""The difference between consecutive shared models, quantised to one byte per weight.

The server replaces its own model with the quantised result. A site that applies the increment
therefore has bit-identical weights to one that downloads the whole model, as on Ray or after a
restart. Each row of a matrix or kernel has its own scale, and an error of at most 1/254 of its
largest change. Vectors, such as biases and variances, are small and are sent exactly.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from fedrad_common.aggregation.updates import BLOCK_SIZE, Arrays

LEVELS = np.float32(127)  # quantisation levels on each side of zero
_SCALES_PREFIX = "scales/"


def quantize_increment(
    before: Arrays, after: Iterable[tuple[str, np.ndarray]], increment: dict[str, np.ndarray]
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each array of `after` as the sites will reconstruct it from `before`.

    `increment` is an output parameter. It is complete once the iterator is exhausted.
    """
    for name, exact in after:
        old = before.get(name)
        if old is None or old.ndim < 2 or not old.size or old.dtype != np.float32:
            increment[name] = exact
            yield name, exact
            continue
        levels, scales = _quantize_difference(old, exact)
        increment[name] = levels
        increment[_SCALES_PREFIX + name] = scales
        del exact  # frees its memory before the quantised array is allocated
        yield name, _add_quantized_difference(old, levels, scales)


def apply_increment(before: Arrays, increment: Arrays) -> dict[str, np.ndarray]:
    """Reconstruct the next shared model from the previous one and `quantize_increment`'s output."""
    after = {}
    for name, array in increment.items():
        if name.startswith(_SCALES_PREFIX):
            continue
        scales = increment.get(_SCALES_PREFIX + name)
        if scales is None:
            after[name] = array
        else:
            after[name] = _add_quantized_difference(before[name], array, scales)
    return after


def _quantize_difference(old: np.ndarray, new: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return int8 levels with the shape of `old`, and one float32 scale per row."""
    levels = np.empty(old.shape, np.int8)
    scales = np.empty(len(old), np.float32)
    for level, scale, start, end in _iterate_row_blocks(levels, scales, old, new):
        change = end - start
        scale[:] = np.abs(change).max(axis=1, keepdims=True) / LEVELS
        change /= np.maximum(scale, np.finfo(np.float32).tiny)
        level[:] = np.rint(change, out=change)
    return levels, scales


def _add_quantized_difference(
    old: np.ndarray, levels: np.ndarray, scales: np.ndarray
) -> np.ndarray:
    new = np.empty(old.shape, np.float32)
    for output, level, scale, start in _iterate_row_blocks(new, levels, scales, old):
        # Two separately rounded IEEE 754 operations give the same bits on every processor.
        np.add(np.multiply(level, scale, out=output), start, out=output)
    new.flags.writeable = False  # like the arrays of a model that is downloaded whole
    return new


def _iterate_row_blocks(*arrays: np.ndarray) -> Iterator[list[np.ndarray]]:
    matrices = [array.reshape(len(array), -1) for array in arrays]
    row_count = max(1, BLOCK_SIZE // matrices[0].shape[1])
    for start in range(0, len(matrices[0]), row_count):
        yield [matrix[start : start + row_count] for matrix in matrices]
