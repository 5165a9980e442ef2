"""Report sections for a personalised strategy: its mixing weights and its feature analysis."""

from functools import partial
from typing import Any

import numpy as np
from markupsafe import Markup

from fedrad_common.reporting.document import Block, Plots, ReportSection, Text
from fedrad_common.reporting.plotting import render_svg
from fedrad_server.run.directory import RunDirectory
from fedrad_server.run.feature_analysis import MAX_SITES_SHOWN, FeatureAnalysis, FeatureSet

_FEATURES_TEXT = (
    "Every site's model was evaluated on the same generated images. Its five common features are "
    "those most correlated with the other sites' features. Its five adaptive features are "
    "correlated with its own, and least with theirs. The distance is the root mean square "
    "difference of standardised features: 0 is identical, 1.41 uncorrelated and 2 opposite."
)


def build_personalization_sections(run: RunDirectory) -> list[ReportSection]:
    """Return the sections for which the run's strategy has stored data."""
    sections = []
    graph_svgs = _plot_mixing_weights(run)
    if graph_svgs:
        text = (
            "After each round, a site's model is a weighted mean of the sites' models. Sites with "
            "similar data give each other more weight"
        )
        if run.study.strategy_entry.shared_model:
            text += ", and larger sites have more weight"
        blocks: list[Block] = [Text(f"{text}."), Plots.from_svgs("site-graph", graph_svgs)]
        sections.append(ReportSection("Mixing weights between sites", blocks))
    if run.features_file.exists():
        feature_svgs = [
            render_svg(partial(_draw_correlations, run.study.target, feature_set), (4.6, 3.8))
            for feature_set in FeatureAnalysis.load(run.features_file).sets
        ]
        blocks = [Text(_FEATURES_TEXT), Plots.from_svgs("features", feature_svgs)]
        sections.append(ReportSection("Common and adaptive features", blocks))
    return sections


def _plot_mixing_weights(run: RunDirectory) -> list[Markup]:
    """Plot the mean weights over the second half of the rounds, and the weights in each round."""
    sites = list(run.record.sites)
    graphs = [result.graph or {} for result in run.metrics.rounds]
    if not any(graphs) or len(sites) < 2:
        return []
    weights = np.array(  # (round, recipient, source)
        [
            [[graph.get(recipient, {}).get(source, 0) for source in sites] for recipient in sites]
            for graph in graphs
        ]
    )
    mean_weights = weights[len(weights) // 2 :].sum(axis=0)
    mean_weights /= np.maximum(mean_weights.sum(axis=1, keepdims=True), 1e-9)
    svgs = [render_svg(partial(_draw_weight_matrix, sites, mean_weights))]
    if len(sites) <= MAX_SITES_SHOWN:
        svgs.append(render_svg(partial(_draw_weights_by_round, sites, weights)))
    return svgs


def _draw_weight_matrix(sites: list[str], weights: np.ndarray, axes: Any) -> None:
    axes.imshow(weights, cmap="Blues", vmin=0, vmax=1.6 * weights.max(), aspect="auto")
    axes.set(title="Mean over the second half of the rounds", xlabel="From", ylabel="To")
    if len(sites) <= MAX_SITES_SHOWN:
        axes.set_xticks(range(len(sites)), sites, rotation=30, ha="right")
        axes.set_yticks(range(len(sites)), sites)
        for (row, column), weight in np.ndenumerate(weights):
            axes.text(column, row, f"{weight:.2f}", ha="center", va="center", fontsize=7)


def _draw_weights_by_round(sites: list[str], weights: np.ndarray, axes: Any) -> None:
    """Draw one stacked band per recipient, divided by the weight of each source."""
    round_edges = np.arange(len(weights) + 1) + 0.5
    for row in range(len(sites)):
        boundaries = row + 0.9 * np.cumsum(np.pad(weights[:, row], ((0, 0), (1, 0))), axis=1)
        for column, source in enumerate(sites):
            axes.fill_between(
                round_edges,
                [*boundaries[:, column], 0],
                [*boundaries[:, column + 1], 0],
                step="post",
                linewidth=0,
                color=f"C{column}",
                label=f"from {source}" if row == 0 else None,
            )
    axes.set_yticks(np.arange(len(sites)) + 0.45, sites)
    axes.set(title="By round", xlabel="Round", ylim=(len(sites), 0))
    axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    axes.figure.legend(frameon=False, ncols=3, fontsize=8, loc="outside lower center")


def _draw_correlations(target: str | None, feature_set: FeatureSet, axes: Any) -> None:
    image = axes.imshow(feature_set.correlations, cmap="RdBu_r", vmin=-1, vmax=1)
    axes.figure.colorbar(image, label="Correlation")
    kernel_counts = np.array([len(kernels) for kernels in feature_set.kernels.values()])
    centers = kernel_counts.cumsum() - kernel_counts / 2 - 0.5
    axes.set_xticks(centers, feature_set.kernels, rotation=30, ha="right")
    axes.set_yticks(centers, feature_set.kernels)
    axes.set_title(
        f"{feature_set.kind.capitalize()} features, {target} = {feature_set.target}\n"
        f"distance between sites {feature_set.distance:.2f}"
    )
