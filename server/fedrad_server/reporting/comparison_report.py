"""The `report.html` of a comparison, or of an evaluation of finished models."""

import shlex
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from markupsafe import Markup

from fedrad_common.config.study import Study
from fedrad_common.errors import UserError, format_count
from fedrad_common.privacy.statement import describe_evaluation_disclosures
from fedrad_common.reporting.comparison import (
    build_difference_tables,
    build_site_tables,
    list_method_pairs,
    list_methods,
)
from fedrad_common.reporting.document import (
    Bullets,
    Cell,
    Plot,
    Plots,
    ReportSection,
    Score,
    Table,
    Text,
)
from fedrad_common.reporting.formatting import get_headline_metrics, get_title
from fedrad_common.reporting.glossary import ALL_SITES, build_statistics_section
from fedrad_common.reporting.page import write_report_page
from fedrad_common.reporting.plotting import render_svg, truncate_label
from fedrad_common.reporting.results import ReportResults, build_result_sections, format_score_html
from fedrad_common.statistics.design import MODEL_METHOD
from fedrad_common.statistics.results import Estimate, StatisticalResults, Statistics
from fedrad_server.reporting.comparison_sections import (
    RunsByMethod,
    build_heterogeneity_section,
    build_privacy_section,
    build_run_variance_table,
    build_training_section,
    get_best_validation_score,
)
from fedrad_server.reporting.sections import (
    build_external_section,
    build_sites_table,
    describe_excluded_sites,
    format_site_count,
)
from fedrad_server.run.comparison import ComparisonDirectory
from fedrad_server.run.directory import RunDirectory

SIGNIFICANCE_LEVEL = 0.05
MIN_PATIENTS_FOR_INTERVALS = 10  # with fewer, the report warns that the intervals are too narrow


def write_comparison_report(comparison: ComparisonDirectory) -> Path:
    """Write the report, its exports and `statistics.json`, and return the page's path.

    Raises `UserError` if the comparison has not finished.
    """
    record, study = comparison.record, comparison.study
    evaluation = comparison.open_evaluation(record.internal or record.external)
    if not evaluation:
        raise UserError(
            f"{comparison.path} has not finished. The command that started it resumes it, and "
            "each finished run in its `runs` directory has its own report."
        )
    statistics = evaluation.load_statistics()
    statistics.save(comparison.path / "statistics.json")
    runs_by_method = {
        method.name: comparison.open_runs(method) for method in record.methods if method.runs
    }
    if runs_by_method:
        sites_table = build_sites_table([run for runs in runs_by_method.values() for run in runs])
    else:
        sites_table = _build_test_sites_table(evaluation)
    sections = [
        _build_summary_section(comparison, statistics, runs_by_method),
        ReportSection("Participating sites", [sites_table, describe_excluded_sites(evaluation)]),
        *_build_test_sections(study, statistics, runs_by_method),
    ]
    if record.internal:
        sections.append(build_external_section(comparison.open_evaluation(record.external)))
    if runs_by_method and statistics.pooled:
        sections += [
            build_privacy_section(study, record.methods, runs_by_method, statistics.pooled),
            build_heterogeneity_section(study, record.methods, runs_by_method, statistics),
        ]
    if runs_by_method:
        sections.append(build_training_section(study, runs_by_method))
    else:
        sections.append(ReportSection("Privacy", [Bullets(describe_evaluation_disclosures(study))]))
    sections.append(build_statistics_section(study))
    sections.append(_build_reproduction_section(comparison, evaluation, runs_by_method))
    return write_report_page(comparison.path, study, sections)


def _build_test_sections(
    study: Study, statistics: Statistics, runs_by_method: RunsByMethod
) -> list[ReportSection]:
    pooled, sites = statistics.pooled, statistics.sites
    if not pooled:
        return []
    pairs = list_method_pairs(pooled)
    local_methods = {
        name
        for name, runs in runs_by_method.items()
        if not runs[0].study.strategy_entry.sends_model
    }
    pairs_against_local = [
        (method, reference)
        for method, reference in pairs
        if reference in local_methods and method not in local_methods
    ]
    run_curves = {}
    for name, runs in runs_by_method.items():
        run_results = [run.load_statistics().pooled for run in runs]
        run_curves[name] = [
            results.curves[MODEL_METHOD]
            for results in run_results
            if results and MODEL_METHOD in results.curves
        ]
    return [
        ReportSection(
            "All scores",
            [
                *study.task_definition.build_score_tables(study, pooled),
                build_run_variance_table(study, runs_by_method),
            ],
        ),
        ReportSection(
            "Differences between methods", build_difference_tables(study, {"": pooled}, pairs)
        ),
        ReportSection("Sites", build_site_tables(study, sites)),
        ReportSection(
            "Gain over local training",
            build_difference_tables(
                study, {ALL_SITES: pooled} | sites, pairs_against_local, "gain"
            ),
        ),
        *build_result_sections(study, ReportResults(pooled, sites, run_curves=run_curves)),
    ]


def _build_summary_section(
    comparison: ComparisonDirectory, statistics: Statistics, runs_by_method: RunsByMethod
) -> ReportSection:
    record, study, pooled = comparison.record, comparison.study, statistics.pooled
    estimated_metrics = {estimate.measure for estimate in pooled.figures} if pooled else set()
    metrics = [name for name in get_headline_metrics(study) if name in estimated_metrics]
    if not (pooled and metrics):
        lead = "There is no test score: the sites have too few test patients, or only one class."
        return ReportSection("", [Text(lead, "lead")])
    leads = [Text(_describe_best_method(study, pooled, metric), "lead") for metric in metrics]

    sites = format_site_count(len(statistics.included), simulated=record.simulated)
    sentences = [
        f"Each was tested on the same {format_count(pooled.patients, 'patient')} at {sites}."
    ]
    if record.internal:
        sentences.append("No model was tested on a patient used for its training or selection.")
    else:
        sentences.append("None of them took part in training.")
    sentences += [_describe_significance(study, pooled, metric) for metric in metrics]
    if pooled.patients < MIN_PATIENTS_FOR_INTERVALS:
        sentences.append("With so few patients, the intervals are too narrow.")
    sentences += _describe_baselines(runs_by_method)
    sentences.append(_describe_validation_winner(runs_by_method))

    size_inches = (6.2 if len(metrics) == 1 else 4.6, 1 + 0.24 * len(list_methods(pooled)))
    plots = [
        Plot(
            f"test-{metric}", render_svg(partial(_draw_ranking, study, pooled, metric), size_inches)
        )
        for metric in metrics
    ]
    return ReportSection("", [*leads, Text(" ".join(filter(None, sentences))), Plots(plots)])


def _list_estimates(pooled: StatisticalResults, metric: str) -> list[Estimate]:
    estimates = [pooled.of(method, metric) for method in list_methods(pooled)]
    return [estimate for estimate in estimates if estimate]


def _describe_best_method(study: Study, pooled: StatisticalResults, metric: str) -> Markup:
    estimates = _list_estimates(pooled, metric)
    best = max(estimates, key=lambda estimate: estimate.value)
    verb = f"had the highest of {len(estimates)}, with test" if len(estimates) > 1 else "has test"
    score = format_score_html(get_title(study, metric), Score.from_estimate(best))
    return Markup("<strong>{}</strong> {} {}.").format(best.method, verb, score)


def _describe_significance(study: Study, pooled: StatisticalResults, metric: str) -> str:
    differences = [
        pooled.of(method, metric, against=reference)
        for method, reference in list_method_pairs(pooled)
    ]
    p_values = [
        difference.p_holm
        for difference in differences
        if difference and difference.p_holm is not None
    ]
    if not p_values:
        return ""
    significant_count = sum(p_value < SIGNIFICANCE_LEVEL for p_value in p_values)
    return (
        f"Of {format_count(len(p_values), 'paired difference')} in {get_title(study, metric)}, "
        f"{significant_count or 'none'} {'is' if significant_count < 2 else 'are'} statistically "
        f"significant (Holm-adjusted p below {SIGNIFICANCE_LEVEL})."
    )


def _describe_baselines(runs_by_method: RunsByMethod) -> list[str]:
    entries = [runs[0].study.strategy_entry for runs in runs_by_method.values()]
    sentences = [
        f"Under the strategy {entry.name}, each site trains alone."
        for entry in entries
        if not entry.sends_model
    ]
    sentences += [
        f"Under {entry.name}, the scans are pooled, which only a simulation can do."
        for entry in entries
        if entry.pools_data
    ]
    return list(dict.fromkeys(sentences))


def _describe_validation_winner(runs_by_method: RunsByMethod) -> str:
    scores = {}
    for name, runs in runs_by_method.items():
        score = get_best_validation_score(runs)
        if score is not None:
            scores[name] = score
    if len(scores) < 2:
        return ""
    return (
        "Selecting a method by its test score biases that score upward: on the validation "
        f"patients, the best was '{max(scores, key=scores.__getitem__)}'."
    )


def _draw_ranking(study: Study, pooled: StatisticalResults, metric: str, axes: Any) -> None:
    estimates = _list_estimates(pooled, metric)
    intervals = [(estimate.value, estimate.low, estimate.high) for estimate in estimates]
    values, lower_bounds, upper_bounds = np.array(intervals, float).T
    positions = np.arange(len(estimates))
    axes.hlines(positions, lower_bounds, upper_bounds, color="C0")
    axes.plot(values, positions, "o", color="C0")
    axes.set_yticks(positions, [truncate_label(estimate.method) for estimate in estimates])
    axes.secondary_yaxis("right").set_yticks(positions, [f"{value:.3f}" for value in values])
    axes.set(
        xlabel=f"Test {get_title(study, metric)}, with its 95% interval",
        ylim=(len(estimates) - 0.4, -0.6),
    )
    axes.grid(axis="x", alpha=0.3)


def _build_test_sites_table(evaluation: RunDirectory) -> Table:
    rows: list[list[Cell]] = [
        [site, metadata.device_name, metadata.cases["test"]]
        for site, metadata in evaluation.record.sites.items()
    ]
    return Table("sites", "The sites", ["Site", "Device", "Test cases"], rows, label_column_count=2)


def _build_reproduction_section(
    comparison: ComparisonDirectory, evaluation: RunDirectory, runs_by_method: RunsByMethod
) -> ReportSection:
    record, spec = comparison.record, evaluation.record.evaluation
    assert spec
    rows: list[list[Cell]] = []
    for method in record.methods:
        if method.runs:
            first_run = runs_by_method[method.name][0]
            plan, strategy = first_run.plan, first_run.study.strategy.name
            directories = ", ".join(map(str, method.runs))
        else:
            model = spec.models[spec.design.methods[method.name][0]]
            plan, strategy = model.plan, model.study.strategy.name
            if model.study.is_personalized:
                strategy += ", tested without the sites' own models"
            directories = str(method.model)
        assert plan
        batches = f"batches of {plan.batch_size} at {plan.learning_rate}"
        description = f"{plan.describe(comparison.study)}; {strategy}; {batches}"
        rows.append([method.name, description, directories])
    header = ["Method", "Plan", "Directory"]
    paths = [comparison.path / name for name in ("study.yaml", "methods.yaml")]
    return ReportSection(
        "Reproduction",
        [
            Text(f"With fedrad {record.fedrad}, in this report's directory:"),
            Text(shlex.join([*record.command, "--out=again"]), "code"),
            Table("methods", "The methods", header, rows, label_column_count=3),
            *(
                Text(path.read_text(encoding="utf-8"), collapsed_title=path.name)
                for path in paths
                if path.exists()
            ),
        ],
    )
