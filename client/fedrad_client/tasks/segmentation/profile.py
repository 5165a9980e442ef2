"""Measures the labels of a case for the fingerprint."""

import math
from collections.abc import Sequence

import numpy as np

from fedrad_client.tasks.segmentation.components import find_small_components
from fedrad_common.metrics.segmentation import find_label_boxes
from fedrad_common.planning.fingerprint import HANDEDNESS_FEATURE_COUNT, LabelProfile

# A few detached voxels are annotation noise, not a second component.
MAX_DETACHED_FRACTION = 0.01
MIN_HANDEDNESS = 1e-6  # under this, a feature is rounding error


def compute_label_profile(
    label_map: np.ndarray, label_count: int, spacing_mm: Sequence[float]
) -> LabelProfile:
    """Return the size, connectivity and handedness of the labels 1 to `label_count`."""
    profile = LabelProfile(
        volumes_mm3=[0.0] * label_count,
        is_connected=[False] * label_count,
        handedness=[[0] * HANDEDNESS_FEATURE_COUNT] * label_count,
    )
    boxes = {
        index: box for index, box in enumerate(find_label_boxes(label_map, label_count)) if box
    }
    if not boxes:
        return profile
    low = np.min([[side.start for side in box] for box in boxes.values()], axis=0)
    high = np.max([[side.stop for side in box] for box in boxes.values()], axis=0)
    profile.extent_mm = ((high - low) * spacing_mm).tolist()
    midlines = np.array([label_map.shape[0] - 1, low[0] + high[0] - 1]) / 2
    for index, box in boxes.items():
        mask = label_map[box] == index + 1
        voxel_count = np.count_nonzero(mask)
        profile.volumes_mm3[index] = voxel_count * math.prod(spacing_mm)
        detached_count = np.count_nonzero(find_small_components(mask))
        profile.is_connected[index] = bool(detached_count <= MAX_DETACHED_FRACTION * voxel_count)
        profile.handedness[index] = _compute_handedness(mask, midlines - box[0].start)
    return profile


def _compute_handedness(mask: np.ndarray, midlines: np.ndarray) -> list[int]:
    """Return the signs of the features that a left-right mirror negates.

    They are the centroid's offset from each of `midlines` (of the scan, and of all labels), and
    the covariance of the left-right coordinate with each other coordinate.
    """
    weights_xy, weights_xz = mask.sum(axis=2), mask.sum(axis=1)
    x = np.arange(len(mask))
    centroid = np.average(x, weights=weights_xy.sum(axis=1))
    covariances = [
        (x - centroid) @ weights @ np.arange(weights.shape[1]) / weights.sum()
        for weights in (weights_xy, weights_xz)
    ]
    features = np.array([*(centroid - midlines), *covariances])
    return (np.sign(features) * (np.abs(features) > MIN_HANDEDNESS)).astype(int).tolist()
