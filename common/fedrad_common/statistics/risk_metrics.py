"""The metrics of a binary classifier, from the columns `truth`, `probability` and `predicted`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from fedrad_common.statistics.metrics import Measure, Metric, ProportionMetric

if TYPE_CHECKING:
    from fedrad_common.statistics.case_results import CaseResults, RowMask


def declare_accuracy_metric(
    name: str, title: str, select_rows: Callable[[CaseResults], RowMask]
) -> ProportionMetric:
    """Return the fraction of correct predictions among the labelled rows of `select_rows`."""

    def select(results: CaseResults) -> tuple[np.ndarray, np.ndarray]:
        return results.predicted == results.truth, results.has_truth & select_rows(results)

    return ProportionMetric(name, title, select=select)


class _AucMetric(Metric):
    def create_measure(self, results: CaseResults) -> Measure:
        return self.create_subgroup_measure(results, True)

    def create_subgroup_measure(self, results: CaseResults, selected: RowMask) -> Measure:
        return Measure.from_quantities(results.create_auc(selected))

    def find_defined_rows(self, results: CaseResults) -> np.ndarray:
        return results.has_truth


class _BrierScore(Metric):
    def create_measure(self, results: CaseResults) -> Measure:
        squared_errors = (results.releasable_risk - results.truth) ** 2
        return Measure.from_quantities(results.create_mean(squared_errors))


@dataclass(frozen=True, kw_only=True)
class _ClassMeanRisk(Metric):
    label: int

    def create_measure(self, results: CaseResults) -> Measure:
        mean = results.create_mean(results.releasable_risk, results.truth == self.label)
        return Measure.from_quantities(mean)


class _DiscriminationSlope(Metric):
    def create_measure(self, results: CaseResults) -> Measure:
        negative_risk = results.get_measure(_NEGATIVE_RISK)
        return results.get_measure(_POSITIVE_RISK).subtract(negative_risk, "welch")


class _IntegratedDiscriminationImprovement(Metric):
    def create_difference(self, results: CaseResults, reference: CaseResults) -> Measure:
        reference_slope = reference.get_measure(_SEPARATION)
        return results.get_measure(_SEPARATION).subtract(reference_slope, self.paired_test)


class _NetReclassificationImprovement(Metric):
    """The continuous NRI."""

    def create_difference(self, results: CaseResults, reference: CaseResults) -> Measure:
        risks, reference_risks = results.get_risk_by_unit(), reference.get_risk_by_unit()
        changes = [risks[unit] - reference_risks.get(unit, np.nan) for unit in results.units]
        negatives, positives = (
            Measure.from_quantities(results.create_mean(np.sign(changes), results.truth == label))
            for label in (0, 1)
        )
        return positives.subtract(negatives, self.paired_test)


_NEGATIVE_RISK = _ClassMeanRisk("risk_of_negatives", "Negatives", label=0)
_POSITIVE_RISK = _ClassMeanRisk("risk_of_positives", "Positives", label=1)
_SEPARATION = _DiscriminationSlope("separation", "Difference")

# Metrics of the predicted class, which depend on a decision threshold.
THRESHOLD_METRICS = (
    declare_accuracy_metric("sensitivity", "Sensitivity", lambda results: results.truth == 1),
    declare_accuracy_metric("specificity", "Specificity", lambda results: results.truth == 0),
    declare_accuracy_metric("accuracy", "Accuracy", lambda results: True),
    declare_accuracy_metric("ppv", "PPV", lambda results: results.predicted == 1),
    declare_accuracy_metric("npv", "NPV", lambda results: results.predicted == 0),
)
THRESHOLD_METRIC_NAMES = tuple(metric.name for metric in THRESHOLD_METRICS)

# Metrics of the predicted probability.
RISK_METRICS = (
    _AucMetric(
        "auc",
        "AUC",
        paired_test="normal",
        subgroup_test="normal",
        difference_note="Above 0, the method is better. p is from DeLong's test. IDI is the "
        "increase in the difference between the two classes' mean risks. NRI, from -2 to 2, is the "
        "net fraction of cases whose risk moves in the correct direction. Both depend on "
        "calibration.",
        method_note="AUC, ECE and all curves are approximate: they come from histograms of the "
        "risks' log-odds, in bins of 0.05. Differences in AUC have DeLong's test. With under ten "
        "patients in a class, an AUC has Newcombe's interval. Proportions such as sensitivity have "
        "Wilson's interval. IDI and NRI have z-tests, and the risks of the two classes have "
        "Welch's t-test.",
    ),
    _BrierScore(
        "brier",
        "Brier score",
        paired_test="wilcoxon",
        difference_note="The Brier score is the mean squared error of the risks, so below 0 the "
        "method is better. p is from Wilcoxon's test by patient.",
    ),
    _NEGATIVE_RISK,
    _POSITIVE_RISK,
    _SEPARATION,
    _IntegratedDiscriminationImprovement("idi", "IDI", paired_test="normal", listed_with="auc"),
    _NetReclassificationImprovement("nri", "NRI", paired_test="normal", listed_with="auc"),
    Metric("auc_interval", "95% interval"),
    Metric("ece", "ECE"),
)
