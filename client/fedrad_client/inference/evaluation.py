"""Scores a model on labelled cases, and writes the per-case results that stay with the data."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from fedrad_client.data.cases import Case, map_cases
from fedrad_client.data.subgroups import get_subgroups
from fedrad_client.inference.report import CaseOverlay, write_cases_report
from fedrad_client.inference.writers import get_overlay_path
from fedrad_client.tasks.base import Task
from fedrad_client.tasks.overlay import save_overlay
from fedrad_client.tasks.prediction import CaseResult, Predictor
from fedrad_common.aggregation.sums import Sums, add_sums
from fedrad_common.errors import ValidationIssuesError
from fedrad_common.metrics.summary import Summary
from fedrad_common.models.directory import ModelDescription
from fedrad_common.spreadsheet import write_table
from fedrad_common.statistics.analysis import compute_local_results
from fedrad_common.statistics.design import MODEL_METHOD, ComparisonDesign
from fedrad_common.storage import VersionedModel, write_text

_RUN_ID = "0" * 16  # a placeholder: the statistics group rows by run, and there is only one


class ScoredRows(VersionedModel):
    """The rows of `scores.csv` with their patients and subgroups, kept for later comparisons."""

    NAME: ClassVar[str] = "tested.json"
    private = True

    rows: list[dict[str, Any]] = []  # noqa: RUF012


class EvaluationResult(NamedTuple):
    """The scores of one model. `summary` is None if there were no cases."""

    patient_sums: list[Sums]
    summary: Summary | None
    scored_rows: ScoredRows


def score_cases(
    task: Task,
    predictor: Predictor,
    model: ModelDescription,
    cases: list[Case],
    output_directory: Path,
) -> EvaluationResult:
    """Score `cases`, and write `scores.csv`, `metrics.json`, `overlays/` and `report.html`.

    Raises `ValidationIssuesError` if any case is unusable.
    """
    study = task.study
    overlay_paths = {}

    def score_case(case: Case) -> CaseResult:
        prediction = predictor.predict_case(case, labeled=True)
        if prediction.overlay:
            overlay_paths[case.id] = get_overlay_path(output_directory, case.id)
            save_overlay(overlay_paths[case.id], prediction.overlay)
        return task.score_prediction(prediction, case)

    results, issues = map_cases("Testing", cases, score_case)
    if issues:
        raise ValidationIssuesError("The data", issues)

    sums_by_patient = defaultdict(list)
    scored = ScoredRows()
    for case in cases:
        sums_by_patient[case.patient_key].append(results[case.id].sums)
        keys = {"case_id": case.id, "patient": case.patient_key} | get_subgroups(case, study)
        scored.rows += [row | keys for row in results[case.id].rows]
    patient_sums = list(map(add_sums, sums_by_patient.values()))
    summary = study.summarize_sums(add_sums(patient_sums))
    design = ComparisonDesign(
        methods={MODEL_METHOD: [_RUN_ID]}, baseline="baselines" in (summary or {})
    )
    statistics = compute_local_results(study, design, {_RUN_ID: scored.rows})
    statistics.update_summary_intervals(summary)

    rows = [{"case_id": case.id, **row} for case in cases for row in results[case.id].rows]
    write_table(output_directory / "scores.csv", rows)
    metrics = {"version": 1, "test": {"pooled": summary}}
    write_text(output_directory / "metrics.json", json.dumps(metrics, indent=2))

    ranks = {case_id: task.rank_case(results[case_id]) for case_id in overlay_paths}
    ranked = sorted((rank, case_id) for case_id, rank in ranks.items() if rank)
    overlays = [
        CaseOverlay(f"{case_id}: {caption}", overlay_paths[case_id])
        for (_, caption), case_id in ranked
    ]
    note = predictor.postprocessor.description
    write_cases_report(output_directory, model, summary, statistics, scored.rows, overlays, note)
    return EvaluationResult(patient_sums, summary, scored)
