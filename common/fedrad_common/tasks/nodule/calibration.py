"""Fits a nodule model's `Calibration` to histograms of the validation nodules' risks."""

import math

import numpy as np
from scipy.optimize import minimize
from scipy.special import bdtr, expit, log_expit

from fedrad_common.aggregation.sums import Sums
from fedrad_common.metrics.calibration import INTERCEPT_BOUNDS, SLOPE_BOUNDS, Calibration
from fedrad_common.metrics.classification import (
    LOG_ODDS_CENTERS,
    LOG_ODDS_EDGES,
    RISK_BIN_COUNT,
    get_risk_bins,
)
from fedrad_common.tasks.nodule.triage import TriageSettings

COVERAGE = 0.9
PRIOR_PRECISION = 4.0  # shrinks the fit toward the identity when there are few nodules


def compute_calibration_sums(
    truth: np.ndarray,
    raw_risk: np.ndarray,
    epistemic: np.ndarray,
    patient_ids: np.ndarray,
    settings: TriageSettings,
) -> Sums:
    """Return risk histograms of all nodules and of the patients with cancer. Arrays are per nodule.

    A patient's nodules are not independent, so each patient counts once, with the malignant nodule
    that is most likely to be auto-accepted.
    """
    histogram, cancer_histogram = np.zeros((2, RISK_BIN_COUNT)), np.zeros(RISK_BIN_COUNT)
    np.add.at(histogram, (truth, get_risk_bins(raw_risk)), 1)
    acceptance_risk = np.where(epistemic < settings.accept_epistemic, raw_risk, 1)
    for patient_id in np.unique(patient_ids[truth == 1]):
        lowest_risk = acceptance_risk[(patient_ids == patient_id) & (truth == 1)].min()
        cancer_histogram[get_risk_bins(lowest_risk)] += 1
    return {"histogram": histogram, "cancers": cancer_histogram}


def fit_calibration(sums: Sums, settings: TriageSettings) -> Calibration:
    """Return the calibration. Each threshold is the conservative edge of a histogram bin."""
    if not sums or not sums["histogram"].any():
        return Calibration()
    histogram, cancer_histogram = sums["histogram"].round(), sums["cancers"].round()
    has_both_classes = histogram.any(axis=1).all()
    calibration = _fit_platt_scaling(histogram) if has_both_classes else Calibration()
    calibration.nodules = nodule_count = int(histogram.sum())
    calibration.cancer_patients = patient_count = int(cancer_histogram.sum())
    edges = calibration.calibrate_risk(expit(LOG_ODDS_EDGES))
    lower_edges, upper_edges = np.append(0, edges), np.append(edges, 1)

    # Split conformal prediction: this many nodules may have their true class outside the set.
    miss_count = nodule_count - math.ceil((nodule_count + 1) * COVERAGE)
    if miss_count >= 0:
        true_class_probabilities = np.repeat(
            np.concatenate([1 - upper_edges, lower_edges]), histogram.ravel().astype(int)
        )
        calibration.plausible_from = float(np.sort(true_class_probabilities)[miss_count])

    # With probability P(Bin(n, m) < k), more than a fraction m of the population lies below the
    # k-th lowest of n cancers.
    probabilities = bdtr(np.arange(patient_count), patient_count, settings.missed_cancers)
    safe_rank = np.count_nonzero(probabilities <= 1 - settings.confidence)
    if safe_rank:
        threshold = np.repeat(lower_edges, cancer_histogram.astype(int))[safe_rank - 1]
        calibration.accept_below = min(float(threshold), settings.accept_risk)
    return calibration


def _fit_platt_scaling(histogram: np.ndarray) -> Calibration:
    def compute_loss(parameters: np.ndarray) -> float:
        slope, intercept = parameters
        log_odds = slope * LOG_ODDS_CENTERS + intercept
        log_likelihood = histogram[0] @ log_expit(-log_odds) + histogram[1] @ log_expit(log_odds)
        return PRIOR_PRECISION / 2 * ((slope - 1) ** 2 + intercept**2) - log_likelihood

    slope, intercept = minimize(compute_loss, [1, 0], bounds=[SLOPE_BOUNDS, INTERCEPT_BOUNDS]).x
    return Calibration(slope=slope, intercept=intercept)
