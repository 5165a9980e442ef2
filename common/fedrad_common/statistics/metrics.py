"""Metric declarations: the title, bounds and tests of a score, and its conversion to sums.

Declaring a metric imports no SciPy, because loading a study imports its task's declarations.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np

if TYPE_CHECKING:
    from fedrad_common.statistics.case_results import CaseResults, RowMask
    from fedrad_common.statistics.quantities import Quantity

# "wilcoxon" requires a mean of values whose differences lie in [-1, 1].
HypothesisTest = Literal["normal", "welch", "wilcoxon"]


@dataclass(frozen=True)
class Measure:
    """A signed sum of terms. Each term is the mean of those of its quantities that are defined."""

    terms: tuple[tuple[int, tuple[Quantity, ...]], ...]
    test: HypothesisTest | None = None  # of the hypothesis that the measure is zero

    @classmethod
    def from_quantities(cls, *quantities: Quantity) -> Measure:
        """Return the mean of `quantities`."""
        return cls(((1, quantities),))

    def subtract(self, other: Measure, test: HypothesisTest | None) -> Measure:
        """Return this measure minus `other`."""
        negated_terms = ((-sign, quantities) for sign, quantities in other.terms)
        return Measure((*self.terms, *negated_terms), test)


@dataclass(frozen=True)
class Metric:
    """A score that a task reports.

    This base class only gives a title to a key of the task's summary. Subclasses convert case
    results to a `Measure`, whose sums give the value, its confidence interval and its tests.
    """

    name: str
    title: str
    bounds: tuple[float, float] = (0, 1)
    paired_test: HypothesisTest | None = None  # between methods
    subgroup_test: HypothesisTest | None = None  # between groups; None: no subgroup results
    difference_note: str = ""  # under the table of paired differences
    method_note: str = ""  # in the report's section on statistical methods
    listed_with: str | None = None  # the metric in whose table of differences it is a column

    def create_measure(self, results: CaseResults) -> Measure | None:
        """Return the metric over all rows, or None if it has no measure for a single method."""
        return None

    def create_label_measures(self, results: CaseResults) -> Iterator[tuple[str, Measure]]:
        """Yield each label name with its measure, if the metric is a mean over labels."""
        yield from ()

    def create_subgroup_measure(self, results: CaseResults, selected: RowMask) -> Measure:
        """Return the metric over the `selected` rows. Required if `subgroup_test` is set."""
        raise NotImplementedError

    def find_defined_rows(self, results: CaseResults) -> np.ndarray:
        """Return a mask of the rows that define the metric. Required if `subgroup_test` is set."""
        raise NotImplementedError

    def create_difference(self, results: CaseResults, reference: CaseResults) -> Measure:
        """Return the metric of `results` minus that of `reference`, with `paired_test`."""
        return results.get_measure(self).subtract(reference.get_measure(self), self.paired_test)


@dataclass(frozen=True)
class MeanMetric(Metric):
    """The mean of the column `name`, which the task's summary must contain too.

    With `label_names`, it is the mean over labels of each label's mean, by the column `part`.
    """

    label_names: tuple[str, ...] = ()

    def create_measure(self, results: CaseResults) -> Measure:
        return self.create_subgroup_measure(results, True)

    def create_label_measures(self, results: CaseResults) -> Iterator[tuple[str, Measure]]:
        if self.label_names:
            ((_, means),) = results.get_measure(self).terms
            yield from zip(self.label_names, map(Measure.from_quantities, means), strict=True)

    def create_subgroup_measure(self, results: CaseResults, selected: RowMask) -> Measure:
        values = results.get_numbers(self.name)
        masks: list[RowMask] = [
            selected & results.find_rows("part", name) for name in self.label_names
        ]
        return Measure.from_quantities(
            *(results.create_mean(values, m) for m in masks or [selected])
        )

    def find_defined_rows(self, results: CaseResults) -> np.ndarray:
        return ~np.isnan(results.get_numbers(self.name))


@dataclass(frozen=True, kw_only=True)
class ProportionMetric(Metric):
    """The fraction of rows that satisfy a condition, with Wilson's interval."""

    # Returns a 0 or 1 for each row, and the mask of the rows in the denominator.
    select: Callable[[CaseResults], tuple[np.ndarray, np.ndarray]]

    def create_measure(self, results: CaseResults) -> Measure:
        values, selected = self.select(results)
        return Measure.from_quantities(results.create_mean(values.astype(float), selected))


OVERLAP_METRICS = (
    MeanMetric(
        "dice",
        "Dice",
        paired_test="wilcoxon",
        subgroup_test="welch",
        difference_note="Above 0, the method's masks are better. p is from Wilcoxon's test by "
        "patient.",
        method_note="Differences in Dice have Wilcoxon's signed-rank test between methods, and "
        "Welch's t-test between subgroups.",
    ),
    MeanMetric("iou", "IoU"),
    MeanMetric("precision", "Precision"),
    MeanMetric("recall", "Recall"),
    MeanMetric("assd_mm", "ASSD mm", bounds=(0, math.inf)),
    MeanMetric("hd95_mm", "HD95 mm", bounds=(0, math.inf)),
)
OVERLAP_CASE_COLUMNS = {
    metric.name: metric.title
    for metric in OVERLAP_METRICS
    if metric.name not in ("precision", "recall")
}
