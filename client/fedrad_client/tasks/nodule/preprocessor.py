"""Converts a case to one cached region per nodule, and reads those regions back."""

import zlib
from dataclasses import dataclass

import numpy as np

from fedrad_client.data.cache import Sample
from fedrad_client.data.cases import Case
from fedrad_client.tasks.base import TaskPreprocessor
from fedrad_client.tasks.nodule.scans import NoduleScan
from fedrad_client.tasks.nodule.windows import Region

UNKNOWN_LABEL = -1


@dataclass(frozen=True)
class NodulePreprocessor(TaskPreprocessor):
    """Extracts the regions that training windows of `window_size` voxels need."""

    window_size: tuple[int, ...]

    def preprocess_case(self, case: Case) -> dict[str, np.ndarray]:
        """Return `image-N` and any `mask-N` of each nodule, and arrays with one row per nodule."""
        nodule_scan = NoduleScan.from_case(case, self.data_spec, labeled=True)
        arrays = {"patient_hash": np.array([zlib.crc32(case.patient_key.encode())])}
        geometry, annotations = [], []
        for index, nodule in enumerate(nodule_scan.nodules):
            region, _ = nodule_scan.extract_region(nodule, self.window_size, self.preprocessing)
            arrays[f"image-{index}"] = region.image
            if region.mask is not None:
                arrays[f"mask-{index}"] = region.mask
            geometry.append([region.spacing_mm, region.seed_mm, *region.box_mm])
            label = UNKNOWN_LABEL if region.label is None else region.label
            annotations.append([region.mask is not None, label])
        return arrays | {"geometry": np.array(geometry), "annotations": np.array(annotations, int)}


def count_nodules(sample: Sample) -> int:
    """Return the number of regions in `sample`."""
    return len(sample["geometry"])


def get_patient_hash(sample: Sample) -> int:
    """Return a number that is equal for the samples of one patient."""
    return int(sample["patient_hash"][0])


def load_region(sample: Sample, index: int) -> Region:
    """Return the region of the nodule at `index`, with memory-mapped voxels."""
    spacing_mm, seed_mm, low, high = sample["geometry"][index]
    has_mask, label = sample["annotations"][index]
    return Region(
        sample[f"image-{index}"],
        spacing_mm,
        seed_mm,
        np.array([low, high]),
        sample[f"mask-{index}"] if has_mask else None,
        None if label == UNKNOWN_LABEL else int(label),
    )
