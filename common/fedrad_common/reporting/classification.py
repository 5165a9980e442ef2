"""Tables and plots for any binary classifier: discrimination, calibration and net benefit."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from fedrad_common.config.study import Study
from fedrad_common.metrics.classification import RELIABILITY_BIN_COUNT
from fedrad_common.reporting.comparison import (
    ResultsBySite,
    build_method_header,
    build_method_rows,
    get_test_cells,
    list_methods,
)
from fedrad_common.reporting.document import Cell, Plot, Plots, ReportSection, Score, Table
from fedrad_common.reporting.glossary import ALL_SITES
from fedrad_common.reporting.plotting import (
    MAX_SERIES_COUNT,
    add_legend,
    get_series_color,
    render_svg,
    truncate_label,
)
from fedrad_common.reporting.results import ReportResults
from fedrad_common.statistics.curves import FALSE_POSITIVE_RATES, THRESHOLDS
from fedrad_common.statistics.results import Curves, StatisticalResults
from fedrad_common.statistics.risk_metrics import THRESHOLD_METRIC_NAMES

MAX_PLOTTED_SITES = 8
PLOT_SIZE_INCHES = (4.6, 3.4)


def describe_auc(target: str | None) -> str:
    """Return the explanation of the AUC for the column `target`."""
    return (
        f"AUC is the probability that a positive case ({target} = 1) gets a higher risk than a "
        "negative one: 0.5 is chance level, and 1 is best."
    )


def build_risk_tables(study: Study, results: StatisticalResults, note: str = "") -> list[Table]:
    """Return every method's classification scores, with `note`, and its confusion matrix."""
    names = ("auc", *THRESHOLD_METRIC_NAMES, "brier")
    rows = build_method_rows(results, names)
    for method, row in zip(list_methods(results), rows, strict=True):
        curves = results.curves.get(method)
        row.append(Score(curves.ece) if curves else None)
    header = [*build_method_header(study, names), "ECE"]
    scores = Table("risks", "Classification scores", header, rows, note=note)
    return [scores, _build_confusion_table(results)]


def build_risk_sections(study: Study, results: ReportResults) -> list[ReportSection]:
    """Return the ROC, decision and reliability curves, or nothing unless both classes occur."""
    statistics, sites = results.statistics, results.sites
    if not statistics or not statistics.curves:
        return []
    target = truncate_label(str(study.target))
    roc_caption = "Closer to the top left is better."
    if any(len(curves) > 1 for curves in results.run_curves.values()):
        roc_caption += " Bands are one standard deviation over the folds and repeats."
    plot_specs = {
        "roc": (partial(_draw_roc, "ROC", statistics, results.run_curves), roc_caption),
        "decision-curve": (
            partial(_draw_decision_curve, "Decision curve", statistics),
            "The model has a net benefit at the thresholds where its curve lies above both "
            "treating all and treating none.",
        ),
        "reliability": (
            partial(_draw_reliability, target, statistics),
            "Well calibrated risks lie on the diagonal. A marker's area shows its case count.",
        ),
        "risks-by-class": (
            partial(_draw_risk_histogram, target, statistics),
            "Less overlap between the two classes is better.",
        ),
    }
    plots = [
        Plot(name, render_svg(draw, PLOT_SIZE_INCHES), caption)
        for name, (draw, caption) in plot_specs.items()
    ]
    return [
        ReportSection("Risks", [Plots(plots), _build_class_table(statistics, sites)]),
        ReportSection("Risks at each site", [Plots(_build_site_plots(sites))]),
    ]


def _build_site_plots(sites: ResultsBySite) -> list[Plot]:
    if not 1 < len(sites) <= MAX_PLOTTED_SITES:
        return []
    plots = []
    for number, (site, results) in enumerate(sites.items(), start=1):
        if results.curves:
            label = truncate_label(site)
            for name, draw in (
                ("roc", partial(_draw_roc, f"ROC at {label}", results, {})),
                (
                    "decision-curve",
                    partial(_draw_decision_curve, f"Decision curve at {label}", results),
                ),
            ):
                plots.append(Plot(f"{name}-site-{number}", render_svg(draw, PLOT_SIZE_INCHES)))
    return plots


def _build_confusion_table(results: StatisticalResults) -> Table:
    rows = []
    for method in list_methods(results):
        row: list[Cell] = [method]
        for name in ("sensitivity", "specificity"):
            estimate = results.of(method, name)
            rate, count = (estimate.value, estimate.count) if estimate else (0, 0)
            row += [Score(round(n, 1), format_spec="g") for n in (rate * count, (1 - rate) * count)]
        rows.append(row)
    header = ["Method", "True positives", "False negatives", "True negatives", "False positives"]
    return Table("confusion", "Confusion matrix", header, rows)


def _build_class_table(pooled: StatisticalResults, sites: ResultsBySite) -> Table:
    # Rows for each site would make the table too long for more than a model and its baseline.
    has_site_column = len(sites) > 1 and len(pooled.curves) <= 2
    results_by_site = {ALL_SITES: pooled, **sites} if has_site_column else {ALL_SITES: pooled}
    label_titles = ["Method", "Site"] if has_site_column else ["Method"]
    rows: list[list[Cell]] = [
        [
            *[method, site][: len(label_titles)],
            Score.from_estimate(results.of(method, "risk_of_negatives")),
            Score.from_estimate(results.of(method, "risk_of_positives")),
            *get_test_cells(results.of(method, "separation"))[:2],
        ]
        for method in list_methods(pooled)
        for site, results in results_by_site.items()
    ]
    header = [*label_titles, "Negatives", "Positives", "Difference", "p"]
    caption = "The mean risk in each class, with Welch's t-test"
    return Table("risks-by-class", caption, header, rows, label_column_count=len(label_titles))


def _list_series(results: StatisticalResults) -> list[tuple[str, Curves, Any]]:
    """Return the name, curves and colour of each method that is plotted."""
    items = list(results.curves.items())[:MAX_SERIES_COUNT]
    return [(name, curves, get_series_color(index)) for index, (name, curves) in enumerate(items)]


def _draw_roc(
    title: str, results: StatisticalResults, run_curves: Mapping[str, Sequence[Curves]], axes: Any
) -> None:
    rates = np.append(0, FALSE_POSITIVE_RATES)
    for method, curves, color in _list_series(results):
        auc, sensitivity = results.of(method, "auc"), np.append(0, curves.sensitivity)
        assert auc
        label = f"{truncate_label(method)}: AUC {auc.value:.3f}"
        axes.plot(rates, sensitivity, color=color, label=label)
        runs = run_curves.get(method, ())
        if len(runs) > 1:
            std = np.append(0, np.std([run.sensitivity for run in runs], axis=0, ddof=1))
            band = (sensitivity - std).clip(0, 1), (sensitivity + std).clip(0, 1)
            axes.fill_between(rates, *band, color=color, alpha=0.15, linewidth=0)
    axes.plot([0, 1], [0, 1], color="0.6", linestyle=":")
    axes.set(title=title, xlabel="1 - specificity", ylabel="Sensitivity")
    add_legend(axes)


def _draw_decision_curve(title: str, results: StatisticalResults, axes: Any) -> None:
    for method, curves, color in _list_series(results):
        axes.plot(THRESHOLDS, curves.net_benefit, color=color, label=truncate_label(method))
    prevalence = curves.prevalence
    treat_all_benefit = prevalence - (1 - prevalence) * THRESHOLDS / (1 - THRESHOLDS)
    axes.plot(THRESHOLDS, treat_all_benefit, color="0.5", linestyle="--", label="treat all")
    axes.axhline(0, color="black", linewidth=1, label="treat none")
    axes.set(title=title, xlabel="Threshold probability", ylabel="Net benefit")
    axes.set(xlim=(0, 1), ylim=(-0.2 * prevalence, 1.1 * prevalence))
    add_legend(axes)


def _draw_reliability(target: str, results: StatisticalResults, axes: Any) -> None:
    for method, curves, color in _list_series(results):
        counts, risks, positive_fractions = np.transpose(curves.reliability)
        axes.plot(risks, positive_fractions, color=color, linewidth=1, label=truncate_label(method))
        marker_areas = 4 + 250 * counts / counts.sum()
        axes.scatter(risks, positive_fractions, marker_areas, color=color, alpha=0.6, linewidth=0)
    axes.plot([0, 1], [0, 1], color="0.6", linestyle=":")
    axes.set(title="Reliability", xlabel="Predicted risk", ylabel=f"Fraction with {target} = 1")
    add_legend(axes)


def _draw_risk_histogram(target: str, results: StatisticalResults, axes: Any) -> None:
    """Draw the first method's risks in each class."""
    method, curves = next(iter(results.curves.items()))
    counts, risks, positive_fractions = np.transpose(curves.reliability)
    left_edges = np.floor(risks * RELIABILITY_BIN_COUNT) / RELIABILITY_BIN_COUNT
    for label, fractions, color in (
        (0, 1 - positive_fractions, "0.6"),
        (1, positive_fractions, "C3"),
    ):
        positions = left_edges + 0.03 + 0.04 * label
        axes.bar(positions, counts * fractions, 0.04, color=color, label=f"{target} = {label}")
    title = f"Risks by class: {truncate_label(method)}"
    axes.set(title=title, xlabel="Predicted risk", ylabel="Cases", xlim=(0, 1))
    axes.locator_params(axis="y", integer=True)
    add_legend(axes)
