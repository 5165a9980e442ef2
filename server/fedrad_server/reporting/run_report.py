"""A run's `report.html`."""

from pathlib import Path

from markupsafe import Markup

from fedrad_common.errors import UserError, format_count
from fedrad_common.reporting.document import Cell, Plots, ReportSection, Score, Table, Text
from fedrad_common.reporting.formatting import get_title
from fedrad_common.reporting.glossary import ALL_SITES, build_statistics_section
from fedrad_common.reporting.page import write_report_page
from fedrad_common.reporting.results import (
    ModelResults,
    ReportResults,
    build_result_sections,
    build_results_table,
)
from fedrad_common.statistics.results import Statistics
from fedrad_server.reporting.curves import plot_training_curves
from fedrad_server.reporting.personalization import build_personalization_sections
from fedrad_server.reporting.sections import (
    build_external_section,
    build_privacy_section,
    build_sites_table,
    format_site_count,
)
from fedrad_server.run.directory import RunDirectory


def write_report(run: RunDirectory) -> Path:
    """Write the report and its exports, and return the page's path.

    The run may be unfinished. Raises `UserError` if it has no finished round.
    """
    if not run.metrics.rounds:
        raise UserError(f"No round has finished in {run.path}, so there is nothing to report yet.")
    statistics = run.load_statistics()
    sections = [
        _build_summary_section(run, statistics),
        ReportSection("Participating sites", [build_sites_table([run])]),
        *_build_test_sections(run, statistics),
        build_external_section(run.open_external_evaluation()),
        _build_training_section(run),
        *build_personalization_sections(run),
        build_privacy_section(run),
        _build_traffic_section(run),
    ]
    if statistics.pooled:
        sections.append(build_statistics_section(run.study))
    sections.append(_build_reproduction_section(run))
    return write_report_page(run.path, run.study, sections)


def _build_summary_section(run: RunDirectory, statistics: Statistics) -> ReportSection:
    study, metrics, plan = run.study, run.metrics, run.plan
    assert plan
    round_count = len(metrics.rounds)
    if not metrics.test:
        lead = f"Not finished: {round_count} of {plan.rounds} rounds are done, with no test yet."
    elif metrics.test.pooled:
        summary = metrics.test.pooled
        lead = Markup("{} {} on {} used for neither training nor model selection.").format(
            "Mean test" if "parts" in summary else "Test",
            ModelResults(summary, statistics.pooled).format_headline(study),
            format_count(summary["cases"], "case"),
        )
    else:
        lead = "There is no test score: the sites have too few test patients to report on."
    sites = format_site_count(len(run.record.sites), simulated=run.record.simulated)
    sentences = [
        f"{plan.network.name} trained by {study.strategy.name} at {sites}, for "
        f"{format_count(round_count, 'round')} in {metrics.minutes:.1f} minutes."
    ]
    if not study.strategy_entry.shared_model:
        sentences.append("Each site kept its own best model, and is scored with that.")
    elif metrics.rounds[-1].validation.pooled:
        title = get_title(study, study.task_definition.selection_metric)
        sentences.append(
            f"Round {metrics.best_round} had the best validation {title}, and was kept."
        )
    else:
        sentences.append("No validation score was available, so the last model was kept.")
    if study.strategy_entry.shared_model and study.is_personalized:
        sentences.append(
            "Each site is scored with its personal model, which stays in its state directory. "
            "This run's model directory has only the shared network, and these are not its scores."
        )
    note = Text(run.record.note, "note") if run.record.note else None
    return ReportSection("", [note, Text(lead, "lead"), Text(" ".join(sentences))])


def _build_test_sections(run: RunDirectory, statistics: Statistics) -> list[ReportSection]:
    study, test, pooled = run.study, run.metrics.test, statistics.pooled
    if not (test and test.pooled):
        return []
    pooled_results = ModelResults(test.pooled, pooled)
    site_results = {
        site: ModelResults(summary, statistics.sites.get(site))
        for site, summary in test.sites.items()
        if summary
    }
    withheld_sites = [
        site
        for site in test.sites
        if site not in site_results and run.record.sites[site].cases["test"]
    ]
    remark = None
    if withheld_sites:
        names = ", ".join(withheld_sites)
        remark = Text(f"Not disclosed, because of too few test patients: {names}.", "quiet")
    table = build_results_table(study, {ALL_SITES: pooled_results} | site_results)
    results = ReportResults(pooled, statistics.sites, test.pooled, run.metrics.calibration)
    return [ReportSection("Test results", [table, remark]), *build_result_sections(study, results)]


def _build_training_section(run: RunDirectory) -> ReportSection:
    note = run.study.task_definition.describe_validation(run.study)
    curves = plot_training_curves(run)
    remark = Text(note, "quiet") if note and curves else None
    return ReportSection("Training", [Plots.from_svgs("training", curves), remark])


def _build_traffic_section(run: RunDirectory) -> ReportSection:
    rows: list[list[Cell]] = [
        [site, *(Score(size / 1e6, format_spec=",.1f") for size in (traffic.down, traffic.up))]
        for site, traffic in sorted(run.metrics.traffic.items())
    ]
    caption = f"Traffic over the whole run, whose rounds took {run.metrics.minutes:.1f} minutes"
    table = Table("traffic", caption, ["Site", "MB down", "MB up"], rows)
    return ReportSection("Traffic and time", [table])


def _build_reproduction_section(run: RunDirectory) -> ReportSection:
    plan = run.plan
    assert plan
    batch = "patches per sampled patient:" if run.study.has_patient_dp else "batches of"
    description = (
        f"{plan.modality} scans, normalised by {plan.preprocessing.normalisation}; "
        f"{plan.describe(run.study)}; "
        f"{batch} {plan.batch_size}, peak learning rate {plan.learning_rate}. "
        f"The run started under fedrad {run.record.fedrad}. To measure the gain over local "
        "training, pass the same study to the compare command, with "
        f"--vary strategy=local,{run.study.strategy.name}."
    )
    files = [
        Text((run.path / file_name).read_text(encoding="utf-8"), collapsed_title=title)
        for title, file_name in (("The study", "study.yaml"), ("The plan", "plan.json"))
    ]
    return ReportSection("Reproduction", [Text(description), *files])
