"""Measures the properties of a scan that every task adds to the fingerprint."""

from collections.abc import Sequence

import numpy as np

from fedrad_client.data.consistency import compute_scan_identity
from fedrad_client.imaging import preprocessing
from fedrad_client.imaging.volume import Volume
from fedrad_common.planning.fingerprint import AIR_HU, FAT_HU, CaseProfile

FOREGROUND_QUANTILES = (np.arange(400) + 0.5) / 400


def compute_case_profile(
    scan: Volume, channels: Sequence[np.ndarray], foreground: Sequence[np.ndarray]
) -> CaseProfile:
    """Profile `scan`, given its filtered `channels` and each channel's `foreground` values."""
    landmarks = map(preprocessing.compute_landmarks, channels)
    lowest = [np.percentile(preprocessing.subsample_voxels(each), 1) for each in scan.voxels]
    return CaseProfile(
        scan=compute_scan_identity(scan),
        spacing_mm=scan.spacing_mm,
        extent_mm=np.multiply(scan.size, scan.spacing_mm).tolist(),
        has_air=bool(lowest[0] < AIR_HU),
        is_in_hu=[bool(value < FAT_HU) for value in lowest],
        landmarks=[((each - each[0]) / np.ptp(each)).tolist() for each in landmarks],
        foreground_quantiles=[
            np.quantile(values.astype(float), FOREGROUND_QUANTILES).tolist() if values.size else []
            for values in foreground
        ],
    )
