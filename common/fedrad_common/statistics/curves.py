"""ROC, decision and reliability curves, from a histogram of the risks in each class."""

import numpy as np
from scipy.special import expit, logit

from fedrad_common.metrics.classification import (
    LOG_ODDS_CENTERS,
    LOG_ODDS_EDGES,
    RELIABILITY_BIN_COUNT,
    compute_calibration_error,
)
from fedrad_common.statistics.results import Curves

FALSE_POSITIVE_RATES = np.linspace(0, 1, 201)
THRESHOLDS = np.arange(1, 100) / 100


def compute_curves(histogram: np.ndarray) -> Curves:
    """Return the curves of a `histogram` (2, RISK_BIN_COUNT). Both classes must have cases."""
    from sklearn.metrics import roc_curve  # slow to import, and segmentation does not need it

    truth, risks = np.repeat([0, 1], histogram.shape[1]), np.tile(expit(LOG_ODDS_CENTERS), 2)
    counts = histogram.ravel()
    false_positive_rates, true_positive_rates, _ = roc_curve(truth, risks, sample_weight=counts)
    sensitivity = np.interp(FALSE_POSITIVE_RATES, false_positive_rates, true_positive_rates)

    counts_above_edges = histogram.sum(axis=1, keepdims=True) - histogram.cumsum(axis=1)[:, :-1]
    false_positives, true_positives = (
        np.interp(logit(THRESHOLDS), LOG_ODDS_EDGES, class_counts) / counts.sum()
        for class_counts in counts_above_edges
    )
    net_benefit = true_positives - false_positives * THRESHOLDS / (1 - THRESHOLDS)

    bins = np.zeros((RELIABILITY_BIN_COUNT, 3))
    terms = np.column_stack([counts, counts * risks, counts * truth])
    np.add.at(bins, (risks * RELIABILITY_BIN_COUNT).astype(int), terms)
    return Curves(
        prevalence=histogram[1].sum() / counts.sum(),
        sensitivity=sensitivity.round(4).tolist(),
        net_benefit=net_benefit.round(4).tolist(),
        reliability=[
            (count, risk_sum / count, positive_count / count)
            for count, risk_sum, positive_count in bins
            if count
        ],
        ece=float(compute_calibration_error(bins)),
    )
