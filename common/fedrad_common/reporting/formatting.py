"""Titles and text formats of scores, for reports and the terminal."""

from collections.abc import Mapping
from typing import Any

from fedrad_common.config.study import Study
from fedrad_common.metrics.summary import Summary
from fedrad_common.reporting.document import get_format_spec


def get_title(study: Study, name: str) -> str:
    """Return the title of the task's metric `name`, or `name` capitalised if it declares none."""
    metrics = study.task_definition.get_metrics(study)
    return next((metric.title for metric in metrics if metric.name == name), name.capitalize())


def get_summary_columns(study: Study) -> dict[str, str]:
    """Return the titles, by name, of the scores in a table of summaries."""
    definition = study.task_definition
    names = definition.summary_columns or (definition.selection_metric,)
    return {name: get_title(study, name) for name in names}


def get_headline_metrics(study: Study) -> tuple[str, ...]:
    """Return the names of the scores that open a report."""
    definition = study.task_definition
    return definition.headline_metrics or (definition.selection_metric,)


def format_score(scores: Mapping[str, Any], name: str) -> str:
    """Return the count, interval or score `name` as text, or a dash if it is undefined."""
    value = scores.get(name)
    if value is None:
        return "-"
    if isinstance(value, int):
        return str(value)
    if name.endswith("_interval"):
        return "{:.2f} to {:.2f}".format(*value)
    return format(value, get_format_spec(name))


def get_detail_rows(summary: Mapping[str, Any]) -> dict[str, Summary]:
    """Return the nested summaries of the labels and baselines, by name."""
    return summary.get("parts", {}) | summary.get("baselines", {})
