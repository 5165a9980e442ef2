"""The `TaskDefinition` of `segmentation`."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from fedrad_common.aggregation.sums import Sums
from fedrad_common.config.study import Study
from fedrad_common.errors import ValidationIssue, suggest_alternative
from fedrad_common.metrics.summary import Summary
from fedrad_common.statistics.metrics import OVERLAP_CASE_COLUMNS, OVERLAP_METRICS, Metric
from fedrad_common.tasks.definition import TaskDefinition
from fedrad_common.tasks.segmentation import planner
from fedrad_common.tasks.segmentation.metrics import MEAN_METRICS, summarize_label_sums

if TYPE_CHECKING:
    from fedrad_common.reporting.document import Cell, ReportSection, Table
    from fedrad_common.reporting.results import ReportResults
    from fedrad_common.statistics.results import StatisticalResults


class SegmentationDefinition(TaskDefinition):
    """Segmentation of the study's `labels`, scored for each label and as their mean."""

    study_keys = (
        "preprocessing.normalisation",
        "preprocessing.spacing",
        "preprocessing.position_channels",
        "training.patch_size",
        "loss.part_weights",
    )
    selection_metric = "dice"
    summary_columns = (*MEAN_METRICS, "missed", "spurious")
    row_keys = ("part",)
    create_plan = staticmethod(planner.create_plan)

    def validate_study(self, study: Study) -> Iterator[ValidationIssue]:
        label_names, weights = study.label_names, study.loss.part_weights
        for name in weights:
            if name not in label_names:
                remedy = suggest_alternative(name, label_names)
                yield ValidationIssue(f"loss.part_weights.{name}", "no label has that name", remedy)
        if label_names and not any(weights.get(name, 1) for name in label_names):
            yield ValidationIssue("loss.part_weights", "all are zero", "Raise one.")

    def get_metrics(self, study: Study) -> list[Metric]:
        label_names = tuple(study.label_names)
        return [replace(metric, label_names=label_names) for metric in OVERLAP_METRICS]

    def summarize_sums(self, study: Study, sums: Sums) -> Summary | None:
        return summarize_label_sums(study.label_names, sums)

    def get_case_columns(self, study: Study) -> dict[str, str]:
        return {"part": "Label", **OVERLAP_CASE_COLUMNS}

    def describe_output(self, study: Study) -> str:
        return f"the segmentation of {', '.join(study.label_names)}"

    def describe_metrics(self, study: Study) -> str:
        return (
            "Dice, IoU, precision and recall measure overlap with the reference: 1 is best. ASSD "
            "and HD95 are the mean and the 95th percentile of the distance between the two "
            "surfaces: 0 is best. A missed or spurious label counts with no overlap, and with the "
            "scan's diagonal as its distance."
        )

    def describe_validation(self, study: Study) -> str:
        return "Validation is faster than the test: it uses the planned grid and fewer windows."

    def build_score_tables(self, study: Study, results: StatisticalResults) -> list[Table]:
        from fedrad_common.reporting.comparison import build_mean_table

        return [build_mean_table(study, results, "outlines", "Segmentation scores")]

    def build_report_sections(self, study: Study, results: ReportResults) -> list[ReportSection]:
        from fedrad_common.reporting.comparison import build_method_header, build_method_rows
        from fedrad_common.reporting.document import ReportSection, Table

        # The results table of a single model already has a row for each label.
        if results.summary or not results.statistics or len(study.label_names) < 2:
            return []
        rows: list[list[Cell]] = [
            [label_name, *row]
            for label_name in study.label_names
            for row in build_method_rows(results.statistics, MEAN_METRICS, part=label_name)
        ]
        header = ["Label", *build_method_header(study, MEAN_METRICS)]
        table = Table("by-part", "Scores of each label", header, rows, label_column_count=2)
        return [ReportSection("Labels", [table])]
