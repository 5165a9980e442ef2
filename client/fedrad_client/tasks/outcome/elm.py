"""RFLM's site classifier: a sparse Bayesian extreme learning machine (ELM) on features."""

import numpy as np
from scipy.special import expit
from sklearn.metrics import roc_curve
from sklearn.model_selection import StratifiedKFold
from threadpoolctl import threadpool_limits

from fedrad_common.models.directory import Weights
from fedrad_common.statistics.feature_selection import MAX_FEATURES, rank_features

HIDDEN_SIZE = 100
FEATURE_COUNTS = (0, 5, 20, 60, MAX_FEATURES)
FOLD_COUNT = 5
TOLERANCE_STANDARD_ERRORS = 2
INPUT_WEIGHT_SCALE = 0.5  # with weights up to 1, a unit with many inputs would always saturate
SKIP_CONNECTION_GAIN = 4  # weakens the prior on the log-odds and the intercept
PRUNING_PRECISION = 1e6
CONVERGENCE_TOLERANCE = 1e-3
MAX_ITERATIONS = 100
MIN_PRECISION = 1.0  # keeps the weights finite when the classes are separable


@threadpool_limits.wrap(limits=1)  # on such small matrices, synchronisation dominates
def fit_classifier(features: np.ndarray, fixed_count: int, truth: np.ndarray, seed: int) -> Weights:
    """Fit an ELM and its decision threshold to `features` (case, feature).

    The last `fixed_count` features are always used, and the others are subject to selection. The
    last feature is the network's log-odds, which also has a skip connection to the output.
    """
    count = _select_feature_count(features, fixed_count, truth, seed)
    selected = rank_features(features[:, :-fixed_count], truth, count)
    parameters = _fit_parameters(features, selected, fixed_count, truth, seed)
    threshold = find_youden_threshold(truth, predict_risk(parameters, features))
    return parameters | {"threshold": np.array(threshold)}


def _select_feature_count(
    features: np.ndarray, fixed_count: int, truth: np.ndarray, seed: int
) -> int:
    """Return the smallest count whose cross-validated loss is not significantly above the best.

    Among a thousand features, some correlate with a small site's targets by chance, and overfit.
    """
    if np.bincount(truth).min() < FOLD_COUNT:
        return 0
    risks = np.zeros((len(FEATURE_COUNTS), len(truth)))
    folds = StratifiedKFold(FOLD_COUNT, shuffle=True, random_state=seed)
    for train, test in folds.split(truth, truth):
        ranked = rank_features(features[train, :-fixed_count], truth[train], MAX_FEATURES)
        for row, count in zip(risks, FEATURE_COUNTS, strict=True):
            parameters = _fit_parameters(
                features[train], ranked[:count], fixed_count, truth[train], seed
            )
            row[test] = predict_risk(parameters, features[test])
    losses = -np.log(np.where(truth, risks, 1 - risks).clip(min=1e-6))
    excess = losses - losses[losses.mean(axis=1).argmin()]
    errors = excess.std(axis=1) / np.sqrt(len(truth))
    return FEATURE_COUNTS[np.argmax(excess.mean(axis=1) <= TOLERANCE_STANDARD_ERRORS * errors)]


def predict_risk(parameters: Weights, features: np.ndarray) -> np.ndarray:
    """Return the probability of the positive class for each row of `features`."""
    return expit(_compute_hidden(parameters, features) @ parameters["output"])


def find_youden_threshold(truth: np.ndarray, risks: np.ndarray) -> float:
    """Return the midpoint of the threshold interval that maximises sensitivity plus specificity."""
    false_rate, true_rate, thresholds = roc_curve(truth, risks, drop_intermediate=False)
    best = np.argmax((true_rate - false_rate)[1:]) + 1  # the first threshold is infinity
    return float(thresholds[best : best + 2].mean())


def fit_sparse_weights(hidden: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Fit a logistic regression with automatic relevance determination. Pruned weights are 0."""
    weights = np.zeros(hidden.shape[1])
    precision = np.ones(hidden.shape[1])
    for _ in range(MAX_ITERATIONS):
        active = precision < PRUNING_PRECISION
        if not active.any():
            break
        previous = precision[active]
        mode, variance = estimate_posterior(hidden[:, active], truth, previous, weights[active])
        weights[active] = mode
        determinedness = np.maximum(1 - previous * variance, 1e-12)
        precision[active] = np.maximum(determinedness / np.maximum(mode**2, 1e-30), MIN_PRECISION)
        if np.abs(np.log(precision[active] / previous)).max() < CONVERGENCE_TOLERANCE:
            break
    return weights * (precision < PRUNING_PRECISION)


def estimate_posterior(
    hidden: np.ndarray, truth: np.ndarray, precision: np.ndarray, initial_weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the posterior mode by Newton's method, and the Laplace approximation's variances."""

    def compute_cost(weights: np.ndarray) -> float:
        log_odds = hidden @ weights
        return np.logaddexp(0, log_odds).sum() - truth @ log_odds + precision @ weights**2 / 2

    mode = initial_weights
    for _ in range(MAX_ITERATIONS):
        probabilities = expit(hidden @ mode)
        hessian = hidden.T * (probabilities * (1 - probabilities)) @ hidden + np.diag(precision)
        covariance = np.linalg.inv(hessian)
        step = covariance @ (hidden.T @ (truth - probabilities) - precision * mode)
        while np.abs(step).max() > CONVERGENCE_TOLERANCE and (
            compute_cost(mode + step) > compute_cost(mode)
        ):
            step /= 2
        mode = mode + step
        if np.abs(step).max() <= CONVERGENCE_TOLERANCE:
            break
    return mode, np.diag(covariance)


def _fit_parameters(
    features: np.ndarray, selected: np.ndarray, fixed_count: int, truth: np.ndarray, seed: int
) -> Weights:
    columns = np.r_[selected, features.shape[1] - fixed_count : features.shape[1]].astype(int)
    rng = np.random.default_rng(seed)
    deviation = features[:, columns].std(axis=0)
    input_weights = rng.uniform(-1, 1, (len(columns), HIDDEN_SIZE))
    parameters = {
        "columns": columns,
        "mean": features[:, columns].mean(axis=0),
        "deviation": np.where(deviation > 1e-6, deviation, np.inf),
        "input": input_weights * INPUT_WEIGHT_SCALE / np.sqrt(len(columns)),
        "bias": rng.uniform(-1, 1, HIDDEN_SIZE),
    }
    return parameters | {"output": fit_sparse_weights(_compute_hidden(parameters, features), truth)}


def _compute_hidden(parameters: Weights, features: np.ndarray) -> np.ndarray:
    scaled = (features[:, parameters["columns"]] - parameters["mean"]) / parameters["deviation"]
    units = expit(scaled @ parameters["input"] + parameters["bias"])
    intercept = [SKIP_CONNECTION_GAIN] * len(units)
    return np.column_stack([units, SKIP_CONNECTION_GAIN * features[:, -1], intercept])
