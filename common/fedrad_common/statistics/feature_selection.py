"""Feature selection by the Mann-Whitney U test, followed by mRMR."""

import numpy as np
from scipy import stats
from scipy.special import entr

SIGNIFICANCE_LEVEL = 0.05
MAX_FEATURES = 200
_BIN_COUNT = 3


def rank_features(features: np.ndarray, truth: np.ndarray, max_count: int) -> np.ndarray:
    """Return up to `max_count` column indices of `features` (case, feature), best first.

    Significant features come first in mRMR order, then the others by p-value. Constant features
    are omitted.
    """
    varying = np.flatnonzero(np.ptp(features, axis=0) > 0)
    if not len(varying):
        return varying
    positives, negatives = (features[truth == label][:, varying] for label in (1, 0))
    p_values = stats.mannwhitneyu(positives, negatives, method="asymptotic").pvalue
    by_p_value = varying[np.argsort(p_values, kind="stable")]
    significant_count = np.count_nonzero(p_values < SIGNIFICANCE_LEVEL)
    significant, insignificant = np.split(by_p_value, [significant_count])
    order = select_mrmr_features(features[:, significant], truth, max_count)
    return np.concatenate([significant[order], insignificant])[:max_count]


def select_mrmr_features(features: np.ndarray, truth: np.ndarray, max_count: int) -> list[int]:
    """Select columns greedily by minimum redundancy and maximum relevance.

    Each step maximises the mutual information with `truth`, minus the mean mutual information with
    the columns already selected. Features are discretised into terciles.
    """
    edges = np.quantile(features, np.arange(1, _BIN_COUNT) / _BIN_COUNT, axis=0)
    bin_indices = (features > edges[:, None]).sum(axis=0).T
    one_hot = (bin_indices[:, None] == np.arange(_BIN_COUNT)[:, None]).astype(np.float32, order="C")
    one_hot_truth = np.eye(2, dtype=np.float32)[:, truth.astype(int)]
    relevance = _compute_mutual_information(one_hot, one_hot_truth)
    selected: list[int] = []
    redundancy = np.zeros_like(relevance)
    while len(selected) < min(max_count, features.shape[1]):
        gain = relevance - redundancy / max(len(selected), 1)
        gain[selected] = -np.inf
        selected.append(int(gain.argmax()))
        redundancy += _compute_mutual_information(one_hot, one_hot[selected[-1]])
    return selected


def _compute_mutual_information(features: np.ndarray, variable: np.ndarray) -> np.ndarray:
    """Both arguments are one-hot, with shapes (feature, bin, case) and (bin, case)."""
    case_count = variable.shape[1]
    counts = (features.reshape(-1, case_count) @ variable.T).reshape(-1, _BIN_COUNT, len(variable))
    joint = counts.astype(float) / case_count
    return entr(joint.sum(2)).sum(1) + entr(variable.mean(1)).sum() - entr(joint).sum((1, 2))
