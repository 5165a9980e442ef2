"""Connected components of masks and label maps.

An exported bundle contains a copy of this file, so it must not import fedrad.
"""

from collections.abc import Iterable

import numpy as np
from scipy import ndimage

# As fractions of the largest component's voxel count.
SMALL_COMPONENT_FRACTION = 0.25
MIN_TARGET_FRACTION = 0.02
MAX_TARGET_COUNT = 8
FULL_CONNECTIVITY = np.ones((3, 3, 3))


def find_small_components(mask: np.ndarray) -> np.ndarray:
    """Return the voxels of the components under `SMALL_COMPONENT_FRACTION` of the largest."""
    components, _ = ndimage.label(mask, FULL_CONNECTIVITY)
    sizes = np.bincount(components[mask])
    return mask & (sizes < SMALL_COMPONENT_FRACTION * sizes.max())[components]


def remove_small_components(label_map: np.ndarray, labels: Iterable[int]) -> None:
    """Set the small components of each of `labels` to background, in place."""
    label_map = label_map.T  # SciPy iterates in C order, and label maps are in F order
    boxes = ndimage.find_objects(label_map)
    for label in labels:
        box = boxes[label - 1] if label <= len(boxes) else None
        if box:
            label_map[box][find_small_components(label_map[box] == label)] = 0


def find_target_centers(mask: np.ndarray) -> np.ndarray:
    """Return the centres (count, 3) of the bounding boxes of the largest components of `mask`."""
    spans = [np.flatnonzero(mask.any(axis=axes)) for axes in ((1, 2), (0, 2), (0, 1))]
    if not len(spans[0]):
        return np.zeros((0, 3))
    mask = mask[tuple(slice(span[0], span[-1] + 1) for span in spans)]  # SciPy is slow on zeros
    components, _ = ndimage.label(mask, FULL_CONNECTIVITY)
    sizes = np.bincount(components[mask])[1:]
    boxes = ndimage.find_objects(components)
    centers = [
        [(side.start + side.stop) / 2 for side in boxes[index]]
        for index in np.argsort(-sizes, kind="stable")[:MAX_TARGET_COUNT]
        if sizes[index] >= MIN_TARGET_FRACTION * sizes.max()
    ]
    return np.add(centers, [span[0] for span in spans])
