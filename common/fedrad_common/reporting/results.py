"""The test results in a report, for the coordinator and for a site."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from markupsafe import Markup

from fedrad_common.config.study import Study
from fedrad_common.metrics.calibration import Calibration
from fedrad_common.metrics.summary import Summary
from fedrad_common.reporting.comparison import ResultsBySite
from fedrad_common.reporting.document import Cell, ReportSection, Score, Table, get_format_spec
from fedrad_common.reporting.formatting import (
    get_detail_rows,
    get_headline_metrics,
    get_summary_columns,
    get_title,
)
from fedrad_common.reporting.glossary import describe_metrics
from fedrad_common.reporting.subgroups import build_subgroup_section
from fedrad_common.statistics.design import BASELINE_METHOD, MODEL_METHOD
from fedrad_common.statistics.results import Curves, StatisticalResults


@dataclass(frozen=True)
class ReportResults:
    """The input of `TaskDefinition.build_report_sections`."""

    statistics: StatisticalResults | None  # None in a run of a release without statistics
    sites: ResultsBySite = field(default_factory=dict)
    summary: Summary | None = None  # set in the report of one model, None in a comparison
    calibration: Calibration | None = None  # of that model
    run_curves: Mapping[str, Sequence[Curves]] = field(default_factory=dict)  # by method
    is_pooled: bool = True  # False in a site's own report


def build_result_sections(study: Study, results: ReportResults) -> list[ReportSection]:
    """Return the task's sections, followed by the results by subgroup."""
    sections = study.task_definition.build_report_sections(study, results)
    if not results.statistics:
        return sections
    subgroups = build_subgroup_section(study, results.statistics, is_pooled=results.is_pooled)
    return [*sections, subgroups]


class ModelResults(NamedTuple):
    """The results of one model on one set of patients."""

    summary: Summary
    statistics: StatisticalResults | None  # None in a run of a release without statistics

    def get_cell(self, name: str, detail: str = "") -> Cell:
        """Return the score `name`, of the label or baseline `detail` if that is given.

        The interval by patient is used only if it covers the same cases as the summary.
        """
        scores = get_detail_rows(self.summary)[detail] if detail else self.summary
        value = scores.get(name)
        if value is None or isinstance(value, int):
            return value
        is_baseline = detail in self.summary.get("baselines", ())
        method, label_name = (BASELINE_METHOD, "") if is_baseline else (MODEL_METHOD, detail)
        if self.statistics:
            estimate = self.statistics.of(method, name, part=label_name)
            if estimate and estimate.matches_value(value):
                return Score.from_estimate(estimate)
        low, high = scores.get(f"{name}_interval", (None, None))
        return Score(value, low, high, get_format_spec(name))

    def format_headline(self, study: Study) -> Markup:
        """Return the headline scores with their intervals, as part of a sentence."""
        return Markup(" and ").join(
            format_score_html(get_title(study, name), self.get_cell(name))
            for name in get_headline_metrics(study)
        )


def format_score_html(title: str, score: Cell) -> Markup:
    """Return a titled score with its interval, as part of a sentence."""
    if not isinstance(score, Score):
        return Markup("{} is undefined").format(title)
    interval = f" (95% interval {score.interval})" if score.interval else ""
    return Markup("{} <strong>{}</strong>{}").format(title, score.text, interval)


def build_results_table(study: Study, results_by_site: Mapping[str, ModelResults]) -> Table:
    """Return one model's scores at each site, with a further row for each label or baseline."""
    columns = {n: t for n, t in get_summary_columns(study).items() if not n.endswith("_interval")}
    first_summary = next(iter(results_by_site.values())).summary
    details = ["", *get_detail_rows(first_summary)]
    has_labels = "parts" in first_summary
    detail_title, overall_name = ("Label", "mean") if has_labels else ("Method", MODEL_METHOD)
    label_titles = ["Site", detail_title] if len(details) > 1 else ["Site"]
    rows: list[list[Cell]] = [
        [
            *[site, detail or overall_name][: len(label_titles)],
            results.summary["cases"],
            *(results.get_cell(name, detail) for name in columns),
        ]
        for site, results in results_by_site.items()
        for detail in details
    ]
    return Table(
        "results",
        "Scores on the test cases",
        [*label_titles, "Cases", *columns.values()],
        rows,
        label_column_count=len(label_titles),
        note=describe_metrics(study),
        bold_rows=range(0, len(rows), len(details)) if len(details) > 1 else [0],
    )
