"""The `TaskDefinition` of `outcome`."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from fedrad_common.aggregation.sums import Sums
from fedrad_common.config.study import Study
from fedrad_common.data_spec import CaseClassTarget, DataSpec, RoiFormat
from fedrad_common.errors import ValidationIssue
from fedrad_common.metrics.summary import Summary
from fedrad_common.name_normalization import normalize_name
from fedrad_common.planning.plan import Plan
from fedrad_common.statistics.design import BASELINE_METHOD
from fedrad_common.statistics.metrics import Metric
from fedrad_common.statistics.risk_metrics import (
    RISK_METRICS,
    THRESHOLD_METRIC_NAMES,
    THRESHOLD_METRICS,
)
from fedrad_common.tasks.classification import ClassificationDefinition
from fedrad_common.tasks.outcome import planner
from fedrad_common.tasks.outcome.plan import LesionPlan

if TYPE_CHECKING:
    from fedrad_common.reporting.document import ReportSection, Table
    from fedrad_common.reporting.results import ReportResults
    from fedrad_common.statistics.results import StatisticalResults


class OutcomeDefinition(ClassificationDefinition):
    """Classification of each case, optionally compared with a baseline on clinical columns."""

    study_keys = (
        "target",
        "clinical",
        "classifier",
        "preprocessing.normalisation",
        "training.image_size",
        "loss.positive_weight",
    )
    selection_metric = "auc"
    summary_columns = ("positives", "auc", "auc_interval", *THRESHOLD_METRIC_NAMES)
    create_plan = staticmethod(planner.create_plan)

    def validate_study(self, study: Study) -> Iterator[ValidationIssue]:
        if study.target and normalize_name(study.target) in map(normalize_name, study.clinical):
            cause = f"it contains the target, '{study.target}'"
            yield ValidationIssue("clinical", cause, "Remove the target from it.")
        if study.classifier == "network" and study.strategy_entry.classifier == "examples":
            cause = f"the strategy '{study.strategy.name}' does not train the network's classifier"
            yield ValidationIssue("classifier", cause, "Remove it, or give `elm`.")
        fitted_keys = {"classifier": study.classifier == "elm", "clinical": bool(study.clinical)}
        for key, is_fitted in fitted_keys.items():
            if is_fitted and study.privacy.dp:
                cause = "it is fitted to the training patients without noise, which DP forbids"
                yield ValidationIssue(key, cause, "Remove it.")

    def get_data_spec(self, study: Study) -> DataSpec:
        assert study.target
        return replace(
            super().get_data_spec(study),
            roi_formats=(RoiFormat.MASK, RoiFormat.CROP),
            target=CaseClassTarget(study.target),
            covariates=tuple(study.clinical),
        )

    def get_metrics(self, study: Study) -> list[Metric]:
        return [*THRESHOLD_METRICS, *RISK_METRICS]

    def summarize_sums(self, study: Study, sums: Sums) -> Summary | None:
        from fedrad_common.metrics.classification import summarize_risks

        summary = summarize_risks(sums)
        if summary and "clinical/confusion" in sums:
            summary["baselines"] = {BASELINE_METHOD: summarize_risks(sums, "clinical/")}
        return summary

    def describe_input(self, plan: Plan) -> str:
        size_unit = LesionPlan.from_plan(plan).size_unit
        side = plan.patch_size[0]
        return f"{side}x{side} crops and their size in {size_unit}"

    def describe_output(self, study: Study) -> str:
        return f"the risk of {study.target}"

    def describe_metrics(self, study: Study) -> str:
        from fedrad_common.reporting.classification import describe_auc

        return (
            f"{describe_auc(study.target)} The other scores use a decision threshold that was set "
            "without the test cases."
        )

    def describe_validation(self, study: Study) -> str:
        if study.effective_classifier != "elm":
            return ""
        return "Validation scores the network alone. Each site fits its classifier at the end."

    def build_score_tables(self, study: Study, results: StatisticalResults) -> list[Table]:
        from fedrad_common.reporting.classification import build_risk_tables
        from fedrad_common.reporting.glossary import describe_metrics

        return build_risk_tables(study, results, note=describe_metrics(study))

    def build_report_sections(self, study: Study, results: ReportResults) -> list[ReportSection]:
        from fedrad_common.tasks.outcome.report import build_outcome_sections

        return build_outcome_sections(study, results)
