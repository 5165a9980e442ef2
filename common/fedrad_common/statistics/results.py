"""`statistics.json`: every estimate of a report, with its confidence interval and p-value."""

from functools import cached_property
from typing import NamedTuple

from pydantic import BaseModel

from fedrad_common.metrics.summary import Summary
from fedrad_common.statistics.design import MODEL_METHOD
from fedrad_common.storage import VersionedModel

VALUE_TOLERANCE = 1e-5


class EstimateKey(NamedTuple):
    """Identifies an `Estimate` within one set of patients."""

    method: str
    measure: str  # a metric name
    against: str = ""  # the method that is subtracted or, within a subgroup, the group
    part: str = ""  # a label name
    subgroup: str = ""  # such as sex
    group: str = ""  # such as female


class Estimate(BaseModel):
    """The value of a metric. The first six fields are those of `EstimateKey`."""

    method: str
    measure: str
    against: str = ""
    part: str = ""
    subgroup: str = ""
    group: str = ""
    value: float
    low: float | None = None  # of the 95% interval
    high: float | None = None
    p: float | None = None
    p_holm: float | None = None
    count: float  # of the cases or lesions that it covers

    @property
    def key(self) -> EstimateKey:
        return EstimateKey(*(getattr(self, name) for name in EstimateKey._fields))

    def matches_value(self, value: float) -> bool:
        """Return whether a summary's `value` is this one. It differs if a site dropped out."""
        return abs(self.value - value) < VALUE_TOLERANCE


class Curves(BaseModel):
    """Curves of one method's risks, on the grids in `fedrad_common.statistics.curves`."""

    prevalence: float
    sensitivity: list[float]
    net_benefit: list[float]
    reliability: list[tuple[float, float, float]]  # case count, mean risk, positive fraction
    ece: float


class StatisticalResults(BaseModel):
    """The estimates of all methods on one set of patients."""

    patients: int
    figures: list[Estimate]
    curves: dict[str, Curves] = {}

    @cached_property
    def _estimates_by_key(self) -> dict[EstimateKey, Estimate]:
        return {estimate.key: estimate for estimate in self.figures}

    def of(self, method: str, measure: str, **key_fields: str) -> Estimate | None:
        """Return the estimate with this `EstimateKey`, or None if it is undefined or suppressed.

        This method is part of the documented Python API, so its name must not change.
        """
        return self._estimates_by_key.get(EstimateKey(method, measure, **key_fields))

    def update_summary_intervals(self, summary: Summary | None) -> None:
        """Replace the AUC intervals in `summary` with those by patient, so all outputs agree."""
        if not summary:
            return
        for method, scores in {MODEL_METHOD: summary, **summary.get("baselines", {})}.items():
            auc = self.of(method, "auc")
            if auc and auc.low is not None and auc.matches_value(scores.get("auc", -1)):
                scores["auc_interval"] = [auc.low, auc.high]


class Statistics(VersionedModel):
    """The pooled results, and those of each site with enough patients to report separately."""

    included: list[str] = []  # noqa: RUF012  # the sites in the pooled results
    pooled: StatisticalResults | None = None
    sites: dict[str, StatisticalResults] = {}  # noqa: RUF012
