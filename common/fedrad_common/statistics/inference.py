"""Confidence intervals and hypothesis tests. Intervals are 95%, and tests are two-sided."""

import math
import warnings
from collections.abc import Callable, Sequence

import numpy as np
from scipy import stats

from fedrad_common.metrics.classification import Z_95

RESAMPLE_COUNT, RESAMPLE_BATCH_SIZE = 1000, 250
# Paired differences are tied if they fall in the same bin, which is 4% wide.
DIFFERENCE_EDGES = np.geomspace(1e-6, 1, 353)

Interval = tuple[float, float]


def compute_bca_intervals(
    compute_statistics: Callable[[np.ndarray], np.ndarray],
    patient_count: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return BCa bootstrap intervals with shape (statistic, 2), or NaN for a constant statistic.

    `compute_statistics` maps each patient's multiplicity (..., patient) to (statistic, ...).
    """

    def evaluate_resamples(indices: np.ndarray, axis: int) -> np.ndarray:
        multiplicities = np.apply_along_axis(
            np.bincount, axis, indices.astype(int), minlength=patient_count
        )
        return compute_statistics(multiplicities.astype(float))

    with warnings.catch_warnings(action="ignore"):
        result = stats.bootstrap(
            (np.arange(patient_count),),
            evaluate_resamples,
            n_resamples=RESAMPLE_COUNT,
            batch=RESAMPLE_BATCH_SIZE,
            vectorized=True,
            method="BCa",
            rng=rng,
        )
    return np.column_stack(result.confidence_interval)


def approximate_bca_interval(value: float, square_sum: float, cube_sum: float) -> Interval:
    """Return an interval from the sums of the patients' squared and cubed influences.

    It is DiCiccio and Efron's ABC interval (Stat Sci 1996, 11:189) of the linearised statistic.
    """
    acceleration = cube_sum / (6 * square_sum**1.5)
    low, high = (
        value + math.sqrt(square_sum) * z / (1 - acceleration * z) ** 2
        for z in (acceleration - Z_95, acceleration + Z_95)
    )
    return low, high


def compute_wilson_interval(proportion: float, case_count: float) -> Interval:
    """Return Wilson's interval. Unlike SciPy's, it accepts a fractional effective `case_count`."""
    center = proportion * case_count + Z_95**2 / 2
    half_width = Z_95 * math.sqrt(max(proportion * (1 - proportion), 0) * case_count + Z_95**2 / 4)
    denominator = case_count + Z_95**2
    return (center - half_width) / denominator, (center + half_width) / denominator


def compute_normal_p_value(difference: float, variance: float) -> float:
    """Return the p-value of a z-test, or NaN if `variance` is zero."""
    return float(2 * stats.norm.sf(abs(difference) / math.sqrt(variance))) if variance else math.nan


def compute_welch_p_value(
    difference: float, variances: Sequence[float], patient_counts: Sequence[int]
) -> float:
    """Return the p-value of Welch's t-test, or NaN. `variances` are those of the two means."""
    if min(patient_counts) < 2 or not sum(variances):
        return math.nan
    std1, std2 = np.sqrt(np.multiply(variances, patient_counts))
    count1, count2 = patient_counts
    result = stats.ttest_ind_from_stats(difference, std1, count1, 0, std2, count2, equal_var=False)
    return float(result.pvalue)


def compute_wilcoxon_p_value(differences: np.ndarray) -> float:
    """Return the p-value of the signed-rank test, or NaN if all `differences` are zero."""
    differences = differences[np.abs(differences) > DIFFERENCE_EDGES[0]]
    return float(stats.wilcoxon(differences).pvalue) if len(differences) else math.nan


def bin_differences(differences: np.ndarray) -> np.ndarray:
    """Return a histogram (sign, magnitude) of `differences`, which must lie in [-1, 1]."""
    return np.array([np.histogram(sign * differences, DIFFERENCE_EDGES)[0] for sign in (-1, 1)])


def unbin_differences(histogram: np.ndarray) -> np.ndarray:
    """Invert `bin_differences`, placing each difference at the outer edge of its bin."""
    values = np.outer([-1, 1], DIFFERENCE_EDGES[1:])
    return np.repeat(values.ravel(), histogram.round().astype(int).ravel())


def apply_holm_correction(p_values: Sequence[float]) -> np.ndarray:
    """Return the Holm-adjusted `p_values`, in the same order."""
    order, adjusted = np.argsort(p_values), np.empty(len(p_values))
    adjusted[order] = np.maximum.accumulate(np.sort(p_values) * np.arange(len(p_values), 0, -1))
    return adjusted.clip(max=1)
