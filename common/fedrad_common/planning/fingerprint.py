"""The fingerprint: sums and histograms over training cases, which add up across sites."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BaseModel

from fedrad_common.aggregation.sums import Sums, add_sums

AIR_HU = -800
FAT_HU = -50  # MR and PET have no values this low

# Lengths and volumes are binned in steps of 0.7%, from 2**-8 to 2**28.
_STEPS_PER_DOUBLING = 96
SIZE_BINS = 2 ** (
    np.arange(-8 * _STEPS_PER_DOUBLING, 28 * _STEPS_PER_DOUBLING) / _STEPS_PER_DOUBLING
)
HU_BINS = np.arange(-1100.0, 3100.0, 4)
HANDEDNESS_FEATURE_COUNT = 4


class ScanIdentity(BaseModel):
    """Lets a site compare its cases with each other. It is not part of the fingerprint."""

    channels: int = 1
    digest: str = ""


class LabelProfile(BaseModel):
    """The geometry of one case's labels. Each list but `extent_mm` has an entry for each label."""

    volumes_mm3: list[float]  # 0 for an absent label
    is_connected: list[bool]
    handedness: list[list[int]]  # the signs of features that a left-right mirror negates
    extent_mm: list[float] | None = None  # of the bounding box of all labels, if there are any


class CaseProfile(BaseModel):
    """What one case adds to the fingerprint. It stays at the site."""

    scan: ScanIdentity = ScanIdentity()
    spacing_mm: list[float]
    extent_mm: list[float]
    has_air: bool  # values near -1000 distinguish CT from MR if the study names no modality
    is_in_hu: list[bool] = []  # per channel; distinguishes CT from PET or MR beside it
    landmarks: list[list[float]]  # per channel, with the ends at 0 and 1
    foreground_quantiles: list[list[float]]  # per channel; empty if nothing is labelled
    labels: LabelProfile | None = None
    totals: dict[str, float] = {}  # any other values that the task's planner needs summed


def compute_fingerprint(profiles: Iterable[CaseProfile]) -> Sums:
    """Return the sums and histograms of `profiles`. Fingerprints of several sites add up."""
    return add_sums(map(_convert_to_sums, profiles))


def compute_quantile(counts: np.ndarray, bins: np.ndarray, fraction: float) -> float:
    """Return the lowest of `bins` at which the histogram `counts` reaches `fraction`."""
    return float(np.quantile(bins, fraction, weights=counts, method="inverted_cdf"))


def compute_medians(size_histograms: np.ndarray) -> np.ndarray:
    """Return the median of each histogram over `SIZE_BINS`."""
    return np.array([compute_quantile(counts, SIZE_BINS, 0.5) for counts in size_histograms])


def _convert_to_sums(case: CaseProfile) -> Sums:
    sums = {
        "cases": np.array(1.0),
        "has_air": np.array(float(case.has_air)),
        "is_in_hu": np.array(case.is_in_hu or [False] * len(case.landmarks), float),
        "spacing_mm": _count_sizes(case.spacing_mm),
        "extent_mm": _count_sizes(case.extent_mm),
        "landmarks": np.array(case.landmarks),
        "foreground_hu": np.stack([_count_values(hu, HU_BINS) for hu in case.foreground_quantiles]),
    }
    if case.labels:
        sums["part_volumes_mm3"] = _count_sizes(case.labels.volumes_mm3)
        sums["part_is_one_piece"] = np.array(case.labels.is_connected, float)
        sums["label_handedness"] = np.array(case.labels.handedness, float)
        sums["target_extent_mm"] = _count_sizes(case.labels.extent_mm or [0, 0, 0])
    return sums | {name: np.array(value) for name, value in case.totals.items()}


def _count_sizes(sizes: Iterable[float]) -> np.ndarray:
    """Return one histogram for each size, which is empty for a size of 0."""
    return np.stack([_count_values([size] if size else [], SIZE_BINS) for size in sizes])


def _count_values(values: ArrayLike, bins: np.ndarray) -> np.ndarray:
    nearest = np.searchsorted((bins[1:] + bins[:-1]) / 2, values)
    return np.bincount(nearest, minlength=len(bins)).astype(float)
