"""A site's own reports. They contain case ids and images, so they are never transmitted."""

import base64
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from markupsafe import Markup

from fedrad_common.config.study import Study
from fedrad_common.metrics.summary import Summary
from fedrad_common.models.directory import ModelDescription
from fedrad_common.reporting import comparison, document
from fedrad_common.reporting.document import (
    Bullets,
    Cell,
    ReportSection,
    Score,
    Table,
    Text,
    get_format_spec,
)
from fedrad_common.reporting.glossary import build_statistics_section
from fedrad_common.reporting.page import write_report_page
from fedrad_common.reporting.results import (
    ModelResults,
    ReportResults,
    build_result_sections,
    build_results_table,
)
from fedrad_common.statistics.analysis import compute_local_results
from fedrad_common.statistics.case_results import ResultRow
from fedrad_common.statistics.design import ComparisonDesign
from fedrad_common.statistics.results import StatisticalResults

OVERLAYS_PER_SECTION = 3
_PRIVACY_NOTE = Text(
    "This page contains case ids and images. Store it as securely as the scans.", "note"
)


class CaseOverlay(NamedTuple):
    """The overlay file of one case, and its caption in the report."""

    caption: str
    file: Path


def write_cases_report(
    output_directory: Path,
    model: ModelDescription,
    summary: Summary | None,
    statistics: StatisticalResults,
    rows: Sequence[ResultRow],
    overlays: Sequence[CaseOverlay],
    note: str | None,
) -> None:
    """Write the report of one model. `overlays` are sorted from the worst case to the best."""
    study, model_name = model.study, f"the model of round {model.round}"
    if not summary:
        lead = Text(f"There were no test cases here, so {model_name} has no score.", "lead")
        write_report_page(output_directory, study, [ReportSection("", [lead])], export_files=False)
        return
    results = ModelResults(summary, statistics)
    lead = Text(
        Markup("On these cases, {}: {}").format(model_name, results.format_headline(study)), "lead"
    )
    worst, others = overlays[:OVERLAYS_PER_SECTION], overlays[OVERLAYS_PER_SECTION:]
    sections = [
        ReportSection("", [_PRIVACY_NOTE, lead, Text(note) if note else None]),
        ReportSection("Results", [build_results_table(study, {"Here": results})]),
        ReportSection("The worst cases", list(map(_embed_overlay, worst))),
        ReportSection(
            "The best cases", list(map(_embed_overlay, others[::-1][:OVERLAYS_PER_SECTION]))
        ),
        *build_result_sections(
            study,
            ReportResults(
                statistics, summary=summary, calibration=model.calibration, is_pooled=False
            ),
        ),
        ReportSection("Every case", [_build_case_table(study, rows)]),
        build_statistics_section(study, is_pooled=False),
    ]
    write_report_page(output_directory, study, sections, export_files=False)


def write_evaluation_report(
    output_directory: Path,
    study: Study,
    design: ComparisonDesign,
    rows_by_run: Mapping[str, Sequence[ResultRow]],
    report_urls: Mapping[str, Sequence[str]],
) -> None:
    """Write the comparison of several methods.

    `rows_by_run` has the scored rows, and `report_urls` the links to each method's run reports.
    """
    statistics = compute_local_results(study, design, rows_by_run)
    link = Markup('<a href="{}">run {}</a>')
    links = [
        Markup("{}: {}").format(
            method,
            Markup(", ").join(link.format(url, number) for number, url in enumerate(urls, 1)),
        )
        for method, urls in report_urls.items()
    ]
    lead = f"Each method on this site's own {statistics.patients} test patients."
    sections = [
        ReportSection(
            "", [Text(lead, "lead"), *study.task_definition.build_score_tables(study, statistics)]
        ),
        ReportSection("Overlays and worst cases", [Bullets(links)]),
        ReportSection(
            "Differences",
            comparison.build_difference_tables(study, {"": statistics}, design.all_pairs),
        ),
        *build_result_sections(study, ReportResults(statistics, is_pooled=False)),
        build_statistics_section(study, is_pooled=False),
    ]
    write_report_page(output_directory, study, sections)


def _embed_overlay(overlay: CaseOverlay) -> document.Picture:
    return document.Picture(overlay.caption, base64.b64encode(overlay.file.read_bytes()).decode())


def _build_case_table(study: Study, rows: Sequence[ResultRow]) -> Table:
    def format_cell(row: ResultRow, name: str) -> Cell:
        value = row.get(name)
        return (
            Score(value, format_spec=get_format_spec(name)) if isinstance(value, float) else value
        )

    titles = {"case_id": "Case", **study.task_definition.get_case_columns(study)}
    names = [name for name in titles if any(name in row for row in rows)]
    header = [titles[name] for name in names]
    cells = [[format_cell(row, name) for name in names] for row in rows]
    misclassified = {
        number
        for number, row in enumerate(rows)
        if "truth" in row and row["truth"] != row.get("predicted", row["probability"] >= 0.5)
    }
    caption = "Each case, with misclassifications in bold" if misclassified else "Each case"
    return Table(
        "cases",
        caption,
        header,
        cells,
        label_column_count=1 + ("part" in names),
        bold_rows=misclassified,
    )
