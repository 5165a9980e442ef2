"""Plans the normalization of intensities, for any task."""

import math
from typing import Literal

import numpy as np

from fedrad_common.aggregation.sums import Sums
from fedrad_common.config.sections import FilterSettings, NormalizationMethod
from fedrad_common.config.study import Study
from fedrad_common.planning.fingerprint import HU_BINS, compute_quantile
from fedrad_common.planning.plan import IntensityWindow, PreprocessingPlan

WINDOW_TAIL_FRACTION = 0.005
MAX_WINDOW_DEVIATIONS = 8


def infer_modality(study: Study, fingerprint: Sums) -> Literal["CT", "MR"]:
    """Return the study's modality or, without one, CT if most scans contain air."""
    return study.modality or ("CT" if fingerprint["has_air"] > fingerprint["cases"] / 2 else "MR")


def plan_preprocessing(
    study: Study,
    fingerprint: Sums,
    spacing_mm: np.ndarray,
    *,
    is_in_hu: bool,
    window_margin: float = 0,
) -> PreprocessingPlan:
    """Return the filters and the normalization of each channel.

    A planned window covers the labelled voxels, plus `window_margin` of its width on each side.
    If only some channels are in HU, as with CT beside PET, the others are z-scored.
    """
    settings = study.preprocessing
    default_method: NormalizationMethod = "window" if settings.window or is_in_hu else "zscore"
    plan = PreprocessingPlan(
        filters=FilterSettings(
            denoise_sigma=settings.denoise_sigma, unsharp_sigma=settings.unsharp_sigma
        ),
        spacing_mm=spacing_mm.tolist(),
        normalisation=settings.normalisation or default_method,
    )
    if plan.normalisation == "window":
        is_windowed = fingerprint["is_in_hu"] > fingerprint["cases"] / 2
        is_windowed |= not is_windowed.any()
        plan.windows = [
            _plan_window(counts, settings.window, window_margin) if has_window else None
            for counts, has_window in zip(fingerprint["foreground_hu"], is_windowed, strict=True)
        ]
    if plan.normalisation == "nyul":
        plan.landmarks = (fingerprint["landmarks"] / fingerprint["cases"]).round(5).tolist()
    return plan


def _plan_window(
    counts: np.ndarray, requested: tuple[float, float] | None, margin: float
) -> IntensityWindow:
    if requested:
        low, high = requested
    else:
        low = compute_quantile(counts, HU_BINS, WINDOW_TAIL_FRACTION)
        high = compute_quantile(counts, HU_BINS, 1 - WINDOW_TAIL_FRACTION) + np.diff(HU_BINS)[0]
        low, high = low - margin * (high - low), high + margin * (high - low)
    values = np.clip(HU_BINS, low, high)
    mean = np.average(values, weights=counts)
    deviation = math.sqrt(np.average((values - mean) ** 2, weights=counts))
    # A uniform organ in a wide window would otherwise give the other tissues extreme values.
    deviation = max(deviation, (high - low) / MAX_WINDOW_DEVIATIONS)
    return IntensityWindow(low=low, high=high, mean=round(mean, 3), deviation=round(deviation, 3))
