"""Converts a case to a resampled, normalized scan with its label map and patch centres."""

import math
from dataclasses import dataclass

import numpy as np

from fedrad_client.data.cases import Case
from fedrad_client.data.reading import read_labeled_scan
from fedrad_client.imaging import preprocessing
from fedrad_client.imaging.image_files import MAX_VOXEL_COUNT
from fedrad_client.imaging.volume import Volume
from fedrad_client.tasks.base import TaskPreprocessor
from fedrad_client.tasks.segmentation import patches
from fedrad_client.tasks.segmentation.components import find_target_centers
from fedrad_client.tasks.segmentation.resizing import resize_label_map
from fedrad_common.errors import InvalidInputError
from fedrad_common.planning.plan import PreprocessingPlan


@dataclass(frozen=True)
class SegmentationPreprocessor(TaskPreprocessor):
    """Caches whole scans, so its key does not depend on the patch size."""

    def preprocess_case(self, case: Case) -> dict[str, np.ndarray]:
        """Return `image` (channel, x, y, z), `labels` (x, y, z) and three lists of centres."""
        scan, label_map = read_labeled_scan(case, self.data_spec.label_schema)
        image = preprocess_within_limit(scan, self.preprocessing)
        label_map = np.asfortranarray(resize_label_map(label_map, image.shape[1:]))
        return {
            "image": image,
            "labels": label_map,
            "label_centers": patches.sample_label_centers(label_map),
            "negative_centers": patches.sample_negative_centers(image[0], label_map),
            "target_centers": find_target_centers(label_map > 0),
        }


def preprocess_within_limit(scan: Volume, settings: PreprocessingPlan) -> np.ndarray:
    """Preprocess a canonical `scan`. Raises `InvalidInputError` if the result is too large."""
    size = preprocessing.compute_target_size(scan, settings)
    if math.prod(size) > MAX_VOXEL_COUNT:
        raise InvalidInputError(
            f"the scan ({scan.grid}) would have {'x'.join(map(str, size))} voxels at the planned "
            f"spacing, above the limit of {MAX_VOXEL_COUNT:,}",
            "Check the spacing in its header.",
        )
    return preprocessing.preprocess_scan(scan, settings)
