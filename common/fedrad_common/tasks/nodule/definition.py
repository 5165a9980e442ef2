"""The `TaskDefinition` of `nodule`."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from fedrad_common.aggregation.sums import Sums
from fedrad_common.config.study import Study
from fedrad_common.data_spec import DataSpec, LesionClassTarget, RoiFormat
from fedrad_common.disclosure import Disclosure
from fedrad_common.errors import ValidationIssue
from fedrad_common.metrics.calibration import Calibration
from fedrad_common.metrics.summary import Summary
from fedrad_common.planning.plan import Plan
from fedrad_common.registry import NetworkEntry, get_entry
from fedrad_common.statistics.metrics import (
    OVERLAP_CASE_COLUMNS,
    OVERLAP_METRICS,
    MeanMetric,
    Metric,
    ProportionMetric,
)
from fedrad_common.statistics.risk_metrics import (
    RISK_METRICS,
    THRESHOLD_METRICS,
    declare_accuracy_metric,
)
from fedrad_common.tasks.classification import ClassificationDefinition
from fedrad_common.tasks.nodule import planner
from fedrad_common.tasks.nodule.subgroups import SUBGROUPS
from fedrad_common.tasks.nodule.triage import ZONES, NoduleOptions, get_triage_settings

if TYPE_CHECKING:
    from torch import nn

    from fedrad_common.reporting.document import ReportSection, Table
    from fedrad_common.reporting.results import ReportResults
    from fedrad_common.statistics.case_results import CaseResults
    from fedrad_common.statistics.results import StatisticalResults


def _find_zone_rows(zone: str, results: CaseResults) -> np.ndarray:
    return results.find_rows("triage", zone)


def _select_zone_fraction(zone: str, results: CaseResults) -> tuple[np.ndarray, np.ndarray]:
    return _find_zone_rows(zone, results), results.has_truth


_METRICS = (
    *OVERLAP_METRICS,
    MeanMetric("voxel_specificity", "Specificity"),
    *THRESHOLD_METRICS,
    *(
        ProportionMetric(
            f"share/{zone}", zone.capitalize(), select=partial(_select_zone_fraction, zone)
        )
        for zone in ZONES
    ),
    *(
        declare_accuracy_metric(
            f"accuracy/{zone}", f"Accuracy in {zone}", partial(_find_zone_rows, zone)
        )
        for zone in ZONES
    ),
    ProportionMetric(
        "missed_cancers",
        "Missed cancers",
        select=lambda results: (_find_zone_rows("auto-accept", results), results.truth == 1),
    ),
    ProportionMetric(
        "coverage",
        "Coverage",
        select=lambda results: (results.get_numbers("coverage"), results.has_truth),
    ),
    *RISK_METRICS,
    Metric("dice_less_brier", "Dice minus Brier score"),
    Metric("share", "Fraction"),
)


class NoduleDefinition(ClassificationDefinition):
    """Segmentation, calibrated malignancy risk and triage of lung nodules on CT."""

    options = NoduleOptions
    study_keys = ("target", "training.patch_size", "loss.label_smoothing", "loss.heteroscedastic")
    default_strategy = "adaptive"
    needs_calibration = True
    selection_metric = "dice_less_brier"
    headline_metrics = ("dice", "auc")
    summary_columns = ("nodules", "dice", "hd95_mm", "positives", "auc", "auc_interval", "ece")
    row_keys = ("nodule",)
    subgroups = SUBGROUPS
    create_plan = staticmethod(planner.create_plan)

    def validate_study(self, study: Study) -> Iterator[ValidationIssue]:
        if study.modality == "MR":
            yield ValidationIssue("modality", "the task 'nodule' is for CT", "Choose another task.")

    def get_data_spec(self, study: Study) -> DataSpec:
        assert study.target
        return replace(
            super().get_data_spec(study),
            roi_formats=(RoiFormat.MASK, RoiFormat.POINT),
            target=LesionClassTarget(study.target),
        )

    def wrap_network(self, network: nn.Module, plan: Plan) -> nn.Module:
        """Complete a single-stage network with AGA-Net's other stage."""
        from fedrad_common.networks.nodule import build_two_stage

        stage = get_entry(NetworkEntry, plan.network.name).stage
        return build_two_stage(network, stage, plan.network.shape) if stage else network

    def get_metrics(self, study: Study) -> tuple[Metric, ...]:
        return _METRICS

    def summarize_sums(self, study: Study, sums: Sums) -> Summary | None:
        from fedrad_common.tasks.nodule.metrics import summarize_nodule_sums

        return summarize_nodule_sums(sums)

    def fit_calibration(self, study: Study, sums: Sums) -> Calibration:
        from fedrad_common.tasks.nodule.calibration import fit_calibration

        return fit_calibration(sums, get_triage_settings(study))

    def list_disclosures(self, study: Study) -> Iterator[Disclosure]:
        yield from super().list_disclosures(study)
        if not study.is_personalized:
            yield Disclosure(
                "Sent once, to set the triage thresholds: histograms of the validation nodules' "
                "risks."
            )

    def get_case_columns(self, study: Study) -> dict[str, str]:
        return {
            "nodule": "Nodule",
            "diameter_mm": "Diameter mm",
            **OVERLAP_CASE_COLUMNS,
            **super().get_case_columns(study),
            "aleatoric": "Aleatoric",
            "epistemic": "Epistemic",
            "triage": "Triage",
        }

    def describe_input(self, plan: Plan) -> str:
        return f"{plan.patch_size_text} windows of each scan's own voxels"

    def describe_output(self, study: Study) -> str:
        return f"each nodule's mask and the risk of {study.target}"

    def describe_metrics(self, study: Study) -> str:
        from fedrad_common.reporting.classification import describe_auc

        return (
            "Dice is the mask's overlap with the reference, where 1 is best, and HD95 is the 95th "
            f"percentile of the distance between their surfaces. {describe_auc(study.target)} ECE "
            "is the mean gap between confidence and accuracy: 0 is best, and sampling noise "
            "inflates it below a few hundred nodules."
        )

    def build_score_tables(self, study: Study, results: StatisticalResults) -> list[Table]:
        from fedrad_common.reporting.classification import build_risk_tables
        from fedrad_common.reporting.comparison import build_mean_table

        mask_table = build_mean_table(study, results, "outlines", "Segmentation scores")
        return [mask_table, *build_risk_tables(study, results)]

    def build_report_sections(self, study: Study, results: ReportResults) -> list[ReportSection]:
        from fedrad_common.tasks.nodule.report import build_nodule_sections

        return build_nodule_sections(study, results)
