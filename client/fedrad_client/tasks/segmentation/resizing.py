"""Resizes class probabilities and label maps by linear interpolation, giving a label map.

An exported bundle contains a copy of this file, so it must not import fedrad.
"""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch

SLAB_VOXEL_COUNT = 2**22
NEIGHBOR_COUNT = 8  # of trilinear interpolation
# A leading class has at least the mean probability. This factor of it allows for rounding.
MIN_LEADING_RATIO = 0.999

Box = tuple[slice, ...]
Probabilities = Callable[[Box], Iterable[tuple[int, np.ndarray]]]


def resize_argmax(
    get_probabilities: Probabilities, class_count: int, shape: Sequence[int], size: Sequence[int]
) -> np.ndarray:
    """Return the leading class at each voxel of a grid of `size` that covers the same space.

    `get_probabilities` yields the classes in a box of the source grid of `shape`, background
    first. At most `class_count` of them are nonzero at a voxel. Ties go to the lower class.
    """
    label_map = np.zeros(size, np.uint8, order="F")
    x, y, z = (
        np.clip((np.arange(new) + 0.5) * old / new - 0.5, 0, old - 1)
        for old, new in zip(shape, size, strict=True)
    )
    slice_count = max(1, SLAB_VOXEL_COUNT // (size[0] * size[1]))
    for start in range(0, size[2], slice_count):
        slab = slice(start, start + slice_count)
        first, last = int(z[slab][0]), int(np.ceil(z[slab][-1]))
        probabilities = get_probabilities((slice(None), slice(None), slice(first, last + 1)))
        _fill_slab(label_map[:, :, slab], probabilities, class_count, (x, y, z[slab] - first))
    return label_map


def resize_label_map(label_map: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """Resize by interpolating each label's mask, so that no label appears between two others."""
    if label_map.shape == tuple(size):
        return label_map

    def get_masks(box: Box) -> Iterable[tuple[int, np.ndarray]]:
        labels = label_map[box]
        present = np.flatnonzero(np.bincount(labels.T[labels.T > 0]))
        return ((int(label), labels == label) for label in (0, *present))

    return resize_argmax(get_masks, NEIGHBOR_COUNT, label_map.shape, size)


def _fill_slab(
    slab: np.ndarray,
    probabilities: Iterable[tuple[int, np.ndarray]],
    class_count: int,
    positions: Sequence[np.ndarray],
) -> None:
    """Interpolate each class only around the voxels where it reaches the mean probability."""
    classes = iter(probabilities)
    _, background = next(classes)
    best = np.zeros(slab.shape, np.float32, order="F")
    for index, probability in classes:
        boxes = _find_boxes(probability >= MIN_LEADING_RATIO / class_count, positions)
        if boxes is None:
            continue
        source, target = boxes
        offsets = [
            at[to] - box.start for at, to, box in zip(positions, target, source, strict=True)
        ]
        values = _interpolate(probability[source], offsets)
        is_leading = values > np.maximum(best[target], _interpolate(background[source], offsets))
        np.copyto(slab[target], index, where=is_leading)
        np.copyto(best[target], values, where=is_leading)


def _find_boxes(mask: np.ndarray, positions: Sequence[np.ndarray]) -> tuple[Box, Box] | None:
    """Return the box of the positions next to `mask`, preceded by the source box that they need."""
    source, target = [], []
    for axis, at in enumerate(positions):
        indices = np.flatnonzero(mask.any(axis=tuple({0, 1, 2} - {axis})))
        if not len(indices):
            return None
        adjacent = np.flatnonzero((at > indices[0] - 1) & (at < indices[-1] + 1))
        if not len(adjacent):
            return None
        source.append(slice(max(indices[0] - 1, 0), indices[-1] + 2))
        target.append(slice(adjacent[0], adjacent[-1] + 1))
    return tuple(source), tuple(target)


def _interpolate(values: np.ndarray, positions: Sequence[np.ndarray]) -> np.ndarray:
    """Interpolate linearly at the fractional indices along each axis. The result is in F order."""
    tensor = torch.from_numpy(np.require(values.T, np.float32, ["C", "W"]))
    for axis, indices in zip((2, 1, 0), positions, strict=True):
        at = torch.from_numpy(indices)
        below = at.long()
        above = (below + 1).clamp(max=tensor.shape[axis] - 1)
        weights = (at - below).float().view(-1, *[1] * (2 - axis))
        tensor = tensor.index_select(axis, below).lerp_(tensor.index_select(axis, above), weights)
    return tensor.numpy().T
