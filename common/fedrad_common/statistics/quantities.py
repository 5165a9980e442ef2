"""Statistics that are functions of sums over patients.

`terms` has one row per patient, and its column sums add up across sites. `compute_value` evaluates
the statistic on such totals, also on a batch of resampled ones. `terms @ compute_gradient(...)` is
each patient's influence, whose sum of squares is the variance.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from fedrad_common.metrics.classification import RISK_BIN_COUNT


def _get_bessel_factor(patient_counts: np.ndarray) -> np.ndarray:
    return np.sqrt(patient_counts / np.maximum(patient_counts - 1, 1))


@dataclass(eq=False)
class Mean:
    """A mean over cases, of which a patient may have several."""

    terms: np.ndarray  # (patient, 2): the sum and the count

    @property
    def patient_counts(self) -> np.ndarray:
        """The number of patients with a value, with shape (1,)."""
        return np.array([np.count_nonzero(self.terms[:, 1])])

    def count_cases(self, total: np.ndarray) -> float:
        """Return the number of cases in `total`."""
        return total[1]

    def compute_value(self, total: np.ndarray) -> np.ndarray:
        """Return the mean for each `total` (..., 2), or NaN where it has no cases."""
        return total[..., 0] / np.where(total[..., 1] > 0, total[..., 1], np.nan)

    def compute_gradient(self, total: np.ndarray, patient_counts: np.ndarray) -> np.ndarray:
        """Return the gradient at `total`, scaled to give an unbiased variance."""
        gradient = np.array([1, -self.compute_value(total)]) / total[1]
        return gradient * _get_bessel_factor(patient_counts)


@dataclass(eq=False)
class Auc:
    """The area under the ROC curve.

    The influences are DeLong's placement values, summed by patient as in Obuchowski (1997).
    """

    terms: sparse.csr_array  # (patient, 2 * RISK_BIN_COUNT): a risk histogram for each class

    @property
    def patient_counts(self) -> np.ndarray:
        """The number of patients in each class, with shape (2,)."""
        class_of_column = np.repeat(np.eye(2), RISK_BIN_COUNT, axis=0)
        return np.count_nonzero(self.terms @ class_of_column, axis=0)

    def count_cases(self, total: np.ndarray) -> float:
        """Return the number of cases in `total`."""
        return total.sum()

    def compute_value(self, total: np.ndarray) -> np.ndarray:
        """Return the AUC for each `total` (..., column), or NaN where a class has no cases."""
        negatives, positives = np.split(total, 2, axis=-1)
        pair_count = negatives.sum(axis=-1) * positives.sum(axis=-1)
        concordant_count = (positives * (negatives.cumsum(axis=-1) - negatives / 2)).sum(axis=-1)
        return concordant_count / np.where(pair_count > 0, pair_count, np.nan)

    def compute_gradient(self, total: np.ndarray, patient_counts: np.ndarray) -> np.ndarray:
        """Return the gradient at `total`, scaled to give an unbiased variance."""
        histogram = total.reshape(2, -1)
        class_sizes = histogram.sum(axis=1, keepdims=True)
        fraction_below = (histogram.cumsum(axis=1) - histogram / 2) / class_sizes
        placements = np.array([1 - fraction_below[1], fraction_below[0]])
        gradient = (placements - self.compute_value(total)) / class_sizes
        return (gradient * _get_bessel_factor(patient_counts)[:, None]).ravel()


Quantity = Mean | Auc
