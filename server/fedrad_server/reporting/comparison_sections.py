"""Report sections about a comparison's training: curves, cost, privacy and heterogeneity."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean, stdev
from typing import Any

import numpy as np

from fedrad_common.config.study import Study
from fedrad_common.privacy.accounting import format_epsilon
from fedrad_common.reporting.document import (
    Block,
    Cell,
    Plot,
    Plots,
    ReportSection,
    Score,
    Table,
    Text,
)
from fedrad_common.reporting.formatting import get_headline_metrics, get_title
from fedrad_common.reporting.plotting import (
    MAX_SERIES_COUNT,
    add_legend,
    get_series_color,
    render_svg,
    truncate_label,
)
from fedrad_common.statistics.results import StatisticalResults, Statistics
from fedrad_server.reporting.curves import format_round_axes
from fedrad_server.run.comparison import DIRICHLET_KEY, EPSILON_KEY, MethodRecord
from fedrad_server.run.directory import RunDirectory

CONVERGENCE_TOLERANCE = 0.01
MIN_EPSILONS_TO_FIT = 4

RunsByMethod = Mapping[str, Sequence[RunDirectory]]
SweepLine = list[tuple[float | None, Score | None]]  # (parameter, score); None: it is disabled


@dataclass(frozen=True)
class _Sweep:
    """A numeric study key that a comparison may vary."""

    key: str
    title: str
    disabled_label: str
    get_value: Callable[[Study], float | None]


_EPSILON_SWEEP = _Sweep(
    EPSILON_KEY,
    "epsilon",
    "no DP",
    lambda study: study.privacy.dp.epsilon if study.privacy.dp else None,
)
_DIRICHLET_SWEEP = _Sweep(
    DIRICHLET_KEY, "Dirichlet alpha", "original sites", lambda study: study.dirichlet
)


def get_best_validation_score(runs: Sequence[RunDirectory]) -> float | None:
    """Return the mean of the runs' best validation scores, or None if none has a score."""
    return _compute_mean([run.study.get_score(run.metrics.best.validation.pooled) for run in runs])


def build_training_section(study: Study, runs_by_method: RunsByMethod) -> ReportSection:
    """Plot each method's validation curves, and tabulate its rounds, time and traffic."""
    validated_metrics = {
        metric
        for runs in runs_by_method.values()
        for result in runs[0].metrics.rounds
        for metric in result.validation.pooled or ()
    }
    plots = [
        Plot(f"training-{metric}", render_svg(partial(_draw_curves, study, metric, runs_by_method)))
        for metric in get_headline_metrics(study)
        if metric in validated_metrics
    ]
    rows: list[list[Cell]] = [
        [
            method,
            Score.from_optional(get_best_validation_score(runs)),
            _average_runs(runs, lambda run: len(run.metrics.rounds), ".0f"),
            _average_runs(runs, _count_rounds_to_converge, ".3g"),
            _average_runs(runs, lambda run: run.metrics.minutes, ",.1f"),
            _average_runs(runs, partial(_get_megabytes_per_site, direction="down"), ",.1f"),
            _average_runs(runs, partial(_get_megabytes_per_site, direction="up"), ",.1f"),
        ]
        for method, runs in runs_by_method.items()
    ]
    table = Table(
        "traffic-and-time",
        "Means over each method's runs",
        [
            *(
                "Method",
                f"Best validation {get_title(study, study.task_definition.selection_metric)}",
                "Rounds",
            ),
            *("Rounds to converge", "Minutes", "MB down per site", "MB up per site"),
        ],
        rows,
        note=f"A run has converged once its validation score is within {CONVERGENCE_TOLERANCE} of "
        "its best. Minutes are those of the rounds.",
    )
    return ReportSection("Training, traffic and time", [Plots(plots), table])


def build_run_variance_table(study: Study, runs_by_method: RunsByMethod) -> Table:
    """Tabulate the variation between seeds and folds, which intervals over patients omit."""
    metrics = get_headline_metrics(study)
    rows = []
    for method, runs in runs_by_method.items():
        if len(runs) < 2:
            continue
        summaries = [run.metrics.test.pooled or {} for run in runs if run.metrics.test]
        row: list[Cell] = [method, len(runs)]
        for metric in metrics:
            values = [summary[metric] for summary in summaries if metric in summary]
            row += [Score.from_optional(_compute_mean(values)), _compute_deviation(values)]
        rows.append(row)
    header = ["Method", "Runs"]
    for metric in metrics:
        header += [f"Mean {get_title(study, metric)}", f"SD of {get_title(study, metric)}"]
    return Table("runs", "Test scores of the single runs, over folds and repeats", header, rows)


def build_privacy_section(
    study: Study,
    methods: Sequence[MethodRecord],
    runs_by_method: RunsByMethod,
    pooled: StatisticalResults,
) -> ReportSection:
    """Tabulate each method's privacy mechanisms, and plot its scores against any varied epsilon."""
    rows: list[list[Cell]] = [
        [
            method,
            _describe_masking(runs[0]),
            _describe_epsilon(runs[0]),
            *_get_headline_scores(study, pooled, method),
        ]
        for method, runs in runs_by_method.items()
    ]
    metrics = get_headline_metrics(study)
    header = [
        "Method",
        "Updates",
        "Epsilon of one run",
        *(get_title(study, name) for name in metrics),
    ]
    note = "Each run's own report lists everything that left the sites."
    if any(runs[0].study.privacy.dp for runs in runs_by_method.values()):
        note += (
            " Runs on the same patients add up, and each site's ledger has its total. Epsilon does "
            "not cover validation and test patients, and under folds each patient is one of those."
        )
    blocks: list[Block] = [Table("privacy", "Privacy mechanisms by method", header, rows, 3, note)]
    lines_by_metric = _collect_sweep_lines(_EPSILON_SWEEP, study, methods, runs_by_method, pooled)
    for metric, lines in lines_by_metric.items():
        blocks += _describe_epsilon_fits(study, metric, lines)
    return ReportSection("Privacy", [*blocks, _plot_sweep(study, _EPSILON_SWEEP, lines_by_metric)])


def build_heterogeneity_section(
    study: Study,
    methods: Sequence[MethodRecord],
    runs_by_method: RunsByMethod,
    statistics: Statistics,
) -> ReportSection:
    """Relate the scores to the skew between sites. The section is empty without `dirichlet`."""
    pooled = statistics.pooled
    if not (pooled and any(runs[0].study.dirichlet for runs in runs_by_method.values())):
        return ReportSection("", [])
    metrics = get_headline_metrics(study)
    rows: list[list[Cell]] = []
    for method, runs in runs_by_method.items():
        estimates = [site.of(method, metrics[0]) for site in statistics.sites.values()]
        rows.append(
            [
                method,
                _average_runs(runs, partial(_compute_skew, of_classes=False), ".2f"),
                _average_runs(runs, partial(_compute_skew, of_classes=True), ".2f"),
                *_get_headline_scores(study, pooled, method),
                _compute_deviation([estimate.value for estimate in estimates if estimate]),
                _average_runs(runs, _count_rounds_to_converge, ".3g"),
            ]
        )
    header = [
        "Method",
        "Skew of sizes",
        "Skew of classes",
        *(get_title(study, name) for name in metrics),
    ]
    header += [f"SD of {get_title(study, metrics[0])} between sites", "Rounds to converge"]
    table = Table(
        "heterogeneity",
        "Skew between sites",
        header,
        rows,
        note="The training patients were assigned to the sites by a Dirichlet draw for each class: "
        "a lower alpha gives more skew. Skew is the coefficient of variation of the sites' "
        "training patient counts, and of their fractions of positives. Validation and test "
        "patients were not moved. A low alpha also concentrates patients at one site, whose longer "
        "rounds can benefit a short run.",
    )
    lines_by_metric = _collect_sweep_lines(_DIRICHLET_SWEEP, study, methods, runs_by_method, pooled)
    return ReportSection(
        "Heterogeneity", [table, _plot_sweep(study, _DIRICHLET_SWEEP, lines_by_metric)]
    )


def _compute_mean(values: Sequence[float | None]) -> float | None:
    known_values = [value for value in values if value is not None]
    return fmean(known_values) if known_values else None


def _compute_deviation(values: Sequence[float]) -> Score | None:
    return Score(stdev(values)) if len(values) > 1 else None


def _average_runs(
    runs: Sequence[RunDirectory],
    get_value: Callable[[RunDirectory], float | None],
    format_spec: str,
) -> Score | None:
    return Score.from_optional(_compute_mean([get_value(run) for run in runs]), format_spec)


def _get_headline_scores(study: Study, pooled: StatisticalResults, method: str) -> list[Cell]:
    return [
        Score.from_estimate(pooled.of(method, metric)) for metric in get_headline_metrics(study)
    ]


def _get_megabytes_per_site(run: RunDirectory, direction: str) -> float | None:
    site_traffic = run.metrics.traffic.values()
    return _compute_mean([getattr(traffic, direction) / 1e6 for traffic in site_traffic])


def _count_rounds_to_converge(run: RunDirectory) -> int | None:
    scores = {}
    for result in run.metrics.rounds:
        score = run.study.get_score(result.validation.pooled)
        if score is not None:
            scores[result.round] = score
    threshold = max(scores.values(), default=0) - CONVERGENCE_TOLERANCE
    return next((number for number, score in scores.items() if score >= threshold), None)


def _compute_skew(run: RunDirectory, *, of_classes: bool) -> float | None:
    """Return the coefficient of variation of the sites' patient counts or positive fractions."""
    sites = run.record.sites.values()
    values = np.array([metadata.patients["train"] for metadata in sites], float)
    if of_classes:
        values = np.array([metadata.positive_patients for metadata in sites], float) / values
    return float(values.std() / values.mean()) if values.sum() > 0 else None


def _describe_epsilon(run: RunDirectory) -> str:
    dp = run.study.privacy.dp
    if not dp:
        return "no DP"
    epsilon = max((site.epsilon for site in run.metrics.privacy.sites.values()), default=0)
    return f"{format_epsilon(epsilon)} for each {dp.unit}, at delta {dp.delta:g}"


def _describe_masking(run: RunDirectory) -> str:
    if not run.study.strategy_entry.sends_model:
        return "none sent"
    if run.study.strategy_entry.pools_data:
        return "scans are pooled"
    return "masked" if run.metrics.privacy.secure_aggregation else "not masked"


def _collect_sweep_lines(
    sweep: _Sweep,
    study: Study,
    methods: Sequence[MethodRecord],
    runs_by_method: RunsByMethod,
    pooled: StatisticalResults,
) -> dict[str, dict[str, SweepLine]]:
    """Return, by headline metric, one line per set of methods that differ only in `sweep.key`."""
    lines_by_metric = {}
    for metric in get_headline_metrics(study):
        lines = defaultdict(list)
        for method in methods:
            if sweep.key not in method.settings:
                continue
            label = ", ".join(value for key, value in method.settings.items() if key != sweep.key)
            parameter = sweep.get_value(runs_by_method[method.name][0].study)
            score = Score.from_estimate(pooled.of(method.name, metric))
            lines[label].append((parameter, score))
        lines_by_metric[metric] = {
            label: line
            for label, line in lines.items()
            if any(parameter and score for parameter, score in line)
        }
    return lines_by_metric


def _plot_sweep(
    study: Study, sweep: _Sweep, lines_by_metric: Mapping[str, Mapping[str, SweepLine]]
) -> Plots:
    return Plots(
        [
            Plot(
                f"{metric}-by-{sweep.key.rpartition('.')[2]}",
                render_svg(partial(_draw_sweep, sweep, lines, get_title(study, metric))),
                "Bars are 95% intervals.",
            )
            for metric, lines in lines_by_metric.items()
            if lines
        ]
    )


def _describe_epsilon_fits(study: Study, metric: str, lines: Mapping[str, SweepLine]) -> list[Text]:
    """Fit each line with a quadratic in 1 / epsilon, which is 0 without DP."""
    texts = []
    for label, line in lines.items():
        points = [(1 / epsilon if epsilon else 0, score.value) for epsilon, score in line if score]
        if len(points) < MIN_EPSILONS_TO_FIT:
            continue
        inverses, scores = np.transpose(points)
        constant, linear, quadratic = np.polynomial.polynomial.polyfit(inverses, scores, 2)
        formula = f"{constant:.3f} {linear:+.3f} / epsilon {quadratic:+.3f} / epsilon²"
        scope = f", for {label}" if label else ""
        texts.append(Text(f"By least squares{scope}: {get_title(study, metric)} = {formula}."))
    return texts


def _draw_sweep(
    sweep: _Sweep, lines: Mapping[str, SweepLine], metric_title: str, axes: Any
) -> None:
    for index, (label, line) in enumerate(list(lines.items())[:MAX_SERIES_COUNT]):
        color = get_series_color(index)
        points = [(parameter, score) for parameter, score in line if parameter and score]
        points.sort(key=lambda point: point[0])
        parameters = [parameter for parameter, _ in points]
        values, lower_bounds, upper_bounds = np.array(
            [(score.value, score.low, score.high) for _, score in points], float
        ).T
        axes.plot(
            parameters, values, "o-", color=color, label=truncate_label(label or metric_title)
        )
        axes.vlines(parameters, lower_bounds, upper_bounds, color=color)
        for parameter, score in line:
            if score and not parameter:
                text = ", ".join(filter(None, (truncate_label(label), sweep.disabled_label)))
                axes.axhline(score.value, color=color, linestyle="--", linewidth=1, label=text)
    ticks = sorted({parameter for line in lines.values() for parameter, _ in line if parameter})
    axes.set(title=f"{metric_title} by {sweep.title}", xscale="log")
    axes.set(xlabel=sweep.title.capitalize(), ylabel=f"Test {metric_title}")
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.minorticks_off()
    add_legend(axes)


def _draw_curves(study: Study, metric: str, runs_by_method: RunsByMethod, axes: Any) -> None:
    for index, (method, runs) in enumerate(list(runs_by_method.items())[:MAX_SERIES_COUNT]):
        results_by_round = zip(*(run.metrics.rounds for run in runs), strict=False)
        means = [
            _compute_mean([(result.validation.pooled or {}).get(metric) for result in results])
            for results in results_by_round
        ]
        axes.plot(
            range(1, len(means) + 1),
            np.array(means, float),
            label=truncate_label(method),
            color=get_series_color(index),
            marker="o" if len(means) == 1 else None,
        )
    format_round_axes(axes, f"Validation {get_title(study, metric)}")
