"""The report sections of `nodule`: triage, malignancy and segmentation."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from fedrad_common.config.study import Study
from fedrad_common.errors import format_count
from fedrad_common.metrics.calibration import Calibration
from fedrad_common.metrics.summary import Summary
from fedrad_common.reporting import comparison, plotting
from fedrad_common.reporting.classification import build_risk_sections
from fedrad_common.reporting.document import Block, Plot, Plots, ReportSection, Table, Text
from fedrad_common.reporting.formatting import format_score, get_title
from fedrad_common.reporting.results import ModelResults, ReportResults
from fedrad_common.reporting.subgroups import count_group_cases
from fedrad_common.statistics.results import StatisticalResults
from fedrad_common.statistics.risk_metrics import THRESHOLD_METRIC_NAMES
from fedrad_common.tasks.nodule.metrics import DECISION_THRESHOLD, MASK_METRICS
from fedrad_common.tasks.nodule.subgroups import SUBGROUPS
from fedrad_common.tasks.nodule.triage import (
    ZONES,
    count_required_cancer_patients,
    get_triage_settings,
)


def build_nodule_sections(study: Study, results: ReportResults) -> list[ReportSection]:
    """Return the risk curves, then one model's details or the triage of several methods."""
    sections = build_risk_sections(study, results)
    if results.summary:
        model_results = ModelResults(results.summary, results.statistics)
        if "zones" in results.summary:
            sections += [
                _build_triage_section(study, results.summary, results.calibration),
                _build_malignancy_section(study, model_results),
            ]
        if results.summary.get("outlined"):
            sections.append(_build_segmentation_section(study, model_results))
    elif results.statistics:
        sections.append(ReportSection("Triage", [_build_triage_table(study, results.statistics)]))
    if results.statistics and results.is_pooled:
        sections.append(ReportSection("Nodule size", [_build_size_plot(results.statistics)]))
    return sections


def _build_summary_table(
    study: Study,
    name: str,
    caption: str,
    row_title: str,
    columns: Sequence[str],
    summaries: Mapping[str, Summary],
    note: str = "",
) -> Table:
    header = [row_title, *(get_title(study, column) for column in columns)]
    rows = [
        [title, *map(ModelResults(summary, None).get_cell, columns)]
        for title, summary in summaries.items()
    ]
    return Table(name, caption, header, rows, note=note)


def _build_single_row_table(
    study: Study,
    name: str,
    caption: str,
    columns: Sequence[str],
    results: ModelResults,
    note: str = "",
) -> Table:
    header = [get_title(study, column) for column in columns]
    row = list(map(results.get_cell, columns))
    return Table(name, caption, header, [row], label_column_count=0, note=note)


def _format_percent(fraction: float) -> str:
    return f"{100 * fraction:.3g}%"


def _build_triage_section(
    study: Study, summary: Summary, calibration: Calibration | None
) -> ReportSection:
    table = _build_summary_table(
        study,
        "triage",
        "Nodules in each triage zone",
        "Zone",
        ("nodules", "share", "accuracy", "positives"),
        summary["zones"],
        "Under auto-accept, the fraction is the workload saved, and the positives are missed.",
    )
    return ReportSection("Triage", [Text(_describe_thresholds(study, calibration)), table])


def _describe_thresholds(study: Study, calibration: Calibration | None) -> str:
    settings = get_triage_settings(study)
    confidence = _format_percent(settings.confidence)
    miss_rate = _format_percent(settings.missed_cancers)
    if not calibration:
        acceptance = "Each site has fitted its own thresholds, which are in its own report."
    elif calibration.accept_below:
        acceptance = (
            f"A nodule is auto-accepted if its risk is under {calibration.accept_below:.3f} and "
            f"its epistemic uncertainty under {settings.accept_epistemic}. Based on "
            f"{calibration.cancer_patients} validation patients with cancer, and with {confidence} "
            f"confidence, that accepts a cancer in at most {miss_rate} of such patients."
        )
    elif not settings.missed_cancers:
        acceptance = "Nothing is auto-accepted, because the study allows no missed cancer."
    else:
        acceptance = (
            f"Nothing is auto-accepted. Showing with {confidence} confidence that at most "
            f"{miss_rate} of cancers are missed requires "
            f"{count_required_cancer_patients(settings)} "
            f"validation patients with cancer, and there were {calibration.cancer_patients}. Add "
            "patients, or increase split.validation."
        )
    return (
        f"{acceptance} A risk over {settings.refer_risk}, or an epistemic uncertainty over "
        f"{settings.refer_epistemic}, gives priority."
    )


def _build_triage_table(study: Study, results: StatisticalResults) -> Table:
    names = [f"{metric}/{zone}" for zone in ZONES for metric in ("share", "accuracy")]
    names += ["missed_cancers", "coverage"]
    return Table(
        "triage",
        "The fraction of nodules in each zone",
        comparison.build_method_header(study, names),
        [row for row in comparison.build_method_rows(results, names) if row[1]],
        note="The auto-accepted fraction is the workload saved, and missed cancers are the "
        "fraction of all cancers that are auto-accepted. Nothing is auto-accepted unless enough "
        "validation patients had cancer. Coverage is how often the 90% label set contained the "
        "true class.",
    )


def _build_malignancy_section(study: Study, results: ModelResults) -> ReportSection:
    summary = results.summary
    caption = f"Classification at a risk threshold of {DECISION_THRESHOLD}"
    benign_row, malignant_row = summary["confusion"]
    uncertainty_columns = ["nodules", "epistemic"]
    if study.loss.heteroscedastic is not False:
        uncertainty_columns.append("aleatoric")
    blocks: list[Block] = [
        _build_single_row_table(
            study, "malignancy", caption, (*THRESHOLD_METRIC_NAMES, "brier"), results
        ),
        Table(
            "confusion",
            "Confusion matrix",
            ["True class", "Predicted benign", "Predicted malignant"],
            [["Benign", *benign_row], ["Malignant", *malignant_row]],
        ),
        Text(
            f"The 90% label sets contained the true class for "
            f"{_format_percent(summary['coverage'])} "
            f"of nodules, and a single class for {_format_percent(summary['single_label'])}."
        ),
        _build_summary_table(
            study,
            "uncertainty",
            "Mean uncertainty of right and wrong predictions",
            "Prediction",
            uncertainty_columns,
            summary["uncertainty"],
            "Epistemic uncertainty is the disagreement between the models, and aleatoric "
            "uncertainty is the error that they expect in any case.",
        ),
    ]
    return ReportSection("Malignancy", blocks)


def _build_segmentation_section(study: Study, results: ModelResults) -> ReportSection:
    summary = results.summary
    caption = f"Segmentation of the {format_count(summary['outlined'], 'nodule')} with a mask"
    note = (
        "Recall is the sensitivity by voxel. Specificity counts the voxels within 5 mm of the "
        "nodule's bounding box."
    )
    blocks: list[Block] = [
        _build_single_row_table(study, "outline", caption, MASK_METRICS, results, note)
    ]
    if not results.statistics:  # otherwise the section on subgroups has these, with intervals
        columns = ("nodules", "dice", "positives", "auc")
        blocks += [
            _build_summary_table(study, f"by-{name}", f"By {name}", name.title(), columns, groups)
            for name, groups in summary["subgroups"].items()
        ]
    if "settled_dice" in summary:
        format_value = partial(format_score, summary)
        blocks.append(
            Text(
                "To test the geometric attention, it was given the true sphere, shifted by one "
                f"radius and enlarged by half. Dice was then {format_value('disturbed_dice')}. "
                "After two iterations of fitting the sphere to the predicted mask, Dice was "
                f"{format_value('settled_dice')}, the centre error was "
                f"{format_value('centre_error_mm')} mm, and the radius error "
                f"{format_value('radius_error_mm')} mm."
            )
        )
    return ReportSection("Segmentation", blocks)


def _build_size_plot(results: StatisticalResults) -> Plots:
    groups = list(count_group_cases(results, "size", SUBGROUPS["size"], "dice"))

    def draw_dice_by_size(axes: Any) -> None:
        methods = comparison.list_methods(results)[: plotting.MAX_SERIES_COUNT]
        for index, method in enumerate(methods):
            estimates = (results.of(method, "dice", subgroup="size", group=g) for g in groups)
            values = [estimate.value if estimate else np.nan for estimate in estimates]
            color, label = plotting.get_series_color(index), plotting.truncate_label(method)
            axes.plot(groups, values, marker="o", color=color, label=label)
        axes.set(title="Dice by nodule size", ylabel="Dice")
        axes.grid(axis="y", alpha=0.3)
        plotting.add_legend(axes)

    return Plots([Plot("dice-by-size", plotting.render_svg(draw_dice_by_size))] if groups else [])
