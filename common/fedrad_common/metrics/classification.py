"""Binary classification scores as sums that may leave a site, and their summary."""

import math
from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import brentq
from scipy.special import logit

from fedrad_common.aggregation.sums import Sums
from fedrad_common.metrics.summary import Summary

# Risks are tied if their log-odds fall in the same bin, which is 0.05 wide.
LOG_ODDS_EDGES = np.linspace(-10, 10, 401)
LOG_ODDS_CENTERS = np.pad((LOG_ODDS_EDGES[1:] + LOG_ODDS_EDGES[:-1]) / 2, 1, mode="edge")
RISK_BIN_COUNT = len(LOG_ODDS_CENTERS)
RELIABILITY_BIN_COUNT = 10
Z_95 = NormalDist().inv_cdf(0.975)


def get_risk_bins(risk: ArrayLike) -> np.ndarray:
    """Return the histogram bin index of each probability in `risk`."""
    return np.searchsorted(LOG_ODDS_EDGES, logit(risk))


def sum_risks(truth: ArrayLike, risk: ArrayLike, threshold: float, prefix: str = "") -> Sums:
    """Return the `histogram` (2, RISK_BIN_COUNT) and `confusion` (2, 2) of the cases.

    Both have one row per true class, and their keys start with `prefix`.
    """
    truth, risk = np.asarray(truth, int), np.asarray(risk, float)
    histogram, confusion = np.zeros((2, RISK_BIN_COUNT)), np.zeros((2, 2))
    np.add.at(histogram, (truth, get_risk_bins(risk)), 1)
    np.add.at(confusion, (truth, (risk >= threshold).astype(int)), 1)
    return {f"{prefix}histogram": histogram, f"{prefix}confusion": confusion}


def replace_histogram_with_auc(sums: Sums) -> Sums:
    """Return the sums to send in every round: `confusion`, and the AUC weighted by case count.

    With a histogram from every round, a holder of the models could find one scan's risk in each,
    and so infer that the scan is at the site.
    """
    auc = compute_auc(sums["histogram"])
    weighted_auc = np.zeros(2) if auc is None else np.array([auc, 1]) * sums["confusion"].sum()
    return {"confusion": sums["confusion"], "auc": weighted_auc}


def summarize_risks(sums: Sums, prefix: str = "") -> Summary | None:
    """Return the scores that the sums under `prefix` define, or None if they cover no case."""
    confusion = sums[f"{prefix}confusion"]
    if not confusion.any():
        return None
    (tn, fp), (fn, tp) = confusion.round().astype(int).tolist()
    summary: Summary = {"cases": tn + fp + fn + tp, "positives": fn + tp}
    if "auc" in sums:
        weighted_auc, case_count = sums["auc"].tolist()
        if case_count:
            summary["auc"] = weighted_auc / case_count
    else:
        auc = compute_auc(sums[f"{prefix}histogram"])
        if auc is not None:
            summary |= {"auc": auc, "auc_interval": compute_auc_interval(auc, fn + tp, tn + fp)}
    counts = {
        "sensitivity": (tp, fn),
        "specificity": (tn, fp),
        "accuracy": (tp + tn, fp + fn),
        "ppv": (tp, fp),
        "npv": (tn, fn),
    }
    for name, (correct_count, incorrect_count) in counts.items():
        if correct_count + incorrect_count:
            summary[name] = correct_count / (correct_count + incorrect_count)
    return summary


def compute_auc(histogram: np.ndarray) -> float | None:
    """Return the AUC of a `histogram` (2, RISK_BIN_COUNT), or None if a class has no cases."""
    negatives, positives = histogram.round()
    pair_count = negatives.sum() * positives.sum()
    if not pair_count:
        return None
    return float(positives @ (negatives.cumsum() - negatives / 2) / pair_count)


def compute_auc_interval(auc: float, positive_count: int, negative_count: int) -> list[float]:
    """Return Newcombe's 95% score interval (Stat Med 2006, 25:559, method 5).

    Unlike DeLong's, it does not shrink to a point when a few cases are ranked perfectly.
    """
    mean_class_size = (positive_count + negative_count) / 2

    def compute_residual(true_auc: float) -> float:
        covariance_term = (1 - true_auc) / (2 - true_auc) + true_auc / (1 + true_auc)
        variance = true_auc * (1 - true_auc) * (1 + (mean_class_size - 1) * covariance_term)
        return abs(auc - true_auc) - Z_95 * math.sqrt(variance / (positive_count * negative_count))

    clipped_auc = min(max(auc, 1e-9), 1 - 1e-9)
    low = brentq(compute_residual, 0, clipped_auc) if auc else 0.0
    high = brentq(compute_residual, clipped_auc, 1) if auc < 1 else 1.0
    return [low, high]


def compute_calibration_error(bins: np.ndarray) -> np.ndarray:
    """Return the expected calibration error of the more probable class.

    `bins` has shape (..., RELIABILITY_BIN_COUNT, 3): case count, risk sum and positive count.
    """
    gaps, middle = bins[..., 2] - bins[..., 1], RELIABILITY_BIN_COUNT // 2
    gaps_by_confidence = gaps[..., middle:] - gaps[..., middle - 1 :: -1]
    return np.abs(gaps_by_confidence).sum(axis=-1) / bins[..., 0].sum(axis=-1)
