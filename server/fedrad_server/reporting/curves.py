"""A run's training curves as SVG, for the report and the dashboard."""

from collections.abc import Mapping, Sequence
from typing import Any

from markupsafe import Markup

from fedrad_common.reporting.colors import get_label_colors
from fedrad_common.reporting.formatting import get_title
from fedrad_common.reporting.plotting import add_legend, render_svg, truncate_label
from fedrad_server.run.directory import RunDirectory

MAX_COLORED_SERIES = 10  # with more, colours repeat and the legend hides the plot

Series = Mapping[str, Sequence[float | None]]  # one value per round, by name


def plot_training_curves(run: RunDirectory) -> list[Markup]:
    """Plot the validation scores by label, metric and site, and the loss. Omit empty plots."""
    study, rounds = run.study, run.metrics.rounds
    summaries = [result.validation.pooled or {} for result in rounds]
    overall = {"All": [study.get_score(summary) for summary in summaries]}
    by_label = {
        label: [study.get_score(summary.get("parts", {}).get(label)) for summary in summaries]
        for label in study.label_names
    }
    by_metric = {
        get_title(study, name): [summary.get(name) for summary in summaries]
        for name in study.task_definition.headline_metrics
    }
    by_site = {
        site: [study.get_score(result.validation.sites.get(site)) for result in rounds]
        for site in run.record.sites
    }
    title = f"Validation {get_title(study, study.task_definition.selection_metric)}"
    best_round = run.metrics.best_round if study.strategy_entry.shared_model else None
    plots = []
    if any("parts" in summary for summary in summaries):
        colors = ["#" + bytes(rgb).hex() for rgb in get_label_colors(study.label_names)]
        plots.append(_plot_series(f"{title} by label", overall, by_label, best_round, colors))
    plots += [
        _plot_series("Validation", {}, by_metric, best_round),
        _plot_series(f"{title} by site", overall, by_site, best_round),
        _plot_series("Training loss", {"All": [result.loss for result in rounds]}, {}, best_round),
    ]
    return [plot for plot in plots if plot]


def _plot_series(
    title: str,
    primary: Series,
    secondary: Series,
    best_round: int | None,
    secondary_colors: Sequence[str] = (),
) -> Markup | None:
    colors = dict(zip(secondary, secondary_colors, strict=False))
    primary = _remove_empty_series(primary)
    secondary = _remove_empty_series(secondary)

    def draw_plot(axes: Any) -> None:
        for name, values in secondary.items():
            if len(secondary) > MAX_COLORED_SERIES:
                _draw_line(axes, values, color="0.7")
            else:
                _draw_line(axes, values, color=colors.get(name), label=truncate_label(name))
        for name, values in primary.items():
            _draw_line(axes, values, color="black", linewidth=2, label=name)
        if best_round:
            axes.axvline(best_round, color="0.5", linestyle=":", label=f"kept: round {best_round}")
        format_round_axes(axes, title)

    return render_svg(draw_plot) if primary or secondary else None


def format_round_axes(axes: Any, title: str) -> None:
    """Add the title, integer round ticks, grid and legend to Matplotlib `axes`."""
    axes.set(title=title, xlabel="Round")
    axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    axes.grid(axis="y", alpha=0.3)
    add_legend(axes)


def _remove_empty_series(series: Series) -> Series:
    return {
        name: values
        for name, values in series.items()
        if any(value is not None for value in values)
    }


def _draw_line(axes: Any, values: Sequence[float | None], **style: object) -> None:
    points = [(number, value) for number, value in enumerate(values, start=1) if value is not None]
    axes.plot(*zip(*points, strict=True), marker="o" if len(points) == 1 else None, **style)
