"""`fedrad.predict` and `fedrad.evaluate`: apply a model directory to files."""

from dataclasses import replace
from pathlib import Path
from typing import get_args

from fedrad_client.data.cases import Case, map_cases
from fedrad_client.data.source import CaseListing
from fedrad_client.inference.evaluation import score_cases
from fedrad_client.inference.writers import OutputFormat, PredictionWriter
from fedrad_client.settings import load_source_options
from fedrad_client.sources.directory import DirectorySource
from fedrad_client.tasks.base import Task, create_task
from fedrad_client.tasks.prediction import PostprocessorState, Predictor, ResultRows
from fedrad_client.training.device import Device
from fedrad_common.errors import UserError, ValidationIssuesError
from fedrad_common.metrics.summary import Summary
from fedrad_common.models.directory import Model, ModelDescription
from fedrad_common.spreadsheet import write_table
from fedrad_common.storage import StrPath, require_empty_directory


def predict(
    model: StrPath,
    images: StrPath,
    out: StrPath,
    *,
    output_format: OutputFormat = "nifti",
    state: StrPath | None = None,
    device: str = "auto",
) -> ResultRows:
    """Write each scan's overlay and any label map to `out`, and return `predictions.csv`'s rows.

    `images` is a file, a DICOM tree, a directory of images or a site's data directory. `state` is
    a directory with a `site.yaml`. Unusable scans do not stop the others: they are raised together
    at the end, as a `ValidationIssuesError`.
    """
    images, out = Path(images), Path(out)
    if output_format not in get_args(OutputFormat):
        raise UserError(f"Unknown format '{output_format}'. Use nifti or dicom-seg.")
    description, task, predictor = _load_model(Path(model), device)
    if output_format == "dicom-seg" and not task.predicts_label_map:
        raise UserError(
            f"The task '{task.study.task}' predicts no mask to write as a SEG. Omit `--format`."
        )
    listing = _list_cases(images, description, state, labeled=False)
    writer = PredictionWriter(out, output_format, task.study.name)
    for case in listing.cases:
        writer.check_overwrite(case)

    def predict_and_write(case: Case) -> ResultRows:
        writer.check_format(case)
        return writer.write_prediction(predictor.predict_case(case), case)

    results, case_issues = map_cases("Predicting", listing.cases, predict_and_write)
    rows = [{"case_id": case_id, **row} for case_id, rows in results.items() for row in rows]
    if rows:
        write_table(out / "predictions.csv", rows)
    issues = listing.issues + case_issues
    if issues:
        raise ValidationIssuesError(f"{len(results)} predicted; {images}", issues)
    return rows


def evaluate(
    model: StrPath,
    data: StrPath,
    out: StrPath,
    *,
    state: StrPath | None = None,
    device: str = "auto",
) -> Summary | None:
    """Score a model on every case in `data`, write the results to `out`, and return the summary.

    `out` must be empty or hold an earlier evaluation. Raises `ValidationIssuesError` if any case is
    unusable.
    """
    data, out = Path(data), Path(out)
    description, task, predictor = _load_model(Path(model), device)
    if not (out / "scores.csv").exists():
        require_empty_directory(out)  # a run directory has its own report.html and metrics.json
    listing = _list_cases(data, description, state, labeled=True)
    if listing.issues:
        _, case_issues = map_cases("Checking", listing.cases, task.profile_case)
        raise ValidationIssuesError(str(data), listing.issues + case_issues)
    return score_cases(task, predictor, description, listing.cases, out).summary


def load_predictor(model: Model, device: Device) -> tuple[Task, Predictor]:
    """Return the task of `model`, and a predictor on `device` with its stored postprocessors."""
    task = create_task(model.description.study, device)
    network = device.prepare_network(model.load_network())
    postprocessor = PostprocessorState.from_model(model)
    return task, task.create_predictor(network, model.description.plan, postprocessor)


def _load_model(directory: Path, device_name: str) -> tuple[ModelDescription, Task, Predictor]:
    model = Model.load(directory)
    mixed_precision = model.description.study.training.mixed_precision
    device = Device.from_name(device_name, mixed_precision=mixed_precision)
    return model.description, *load_predictor(model, device)


def _list_cases(
    path: Path, model: ModelDescription, state: StrPath | None, *, labeled: bool
) -> CaseListing:
    spec = replace(
        model.study.data_spec,
        requires_ground_truth=labeled,
        modality=model.plan.modality,
        channel_count=model.plan.scan_channels,
        covariates=(),  # a model directory does not store the clinical baseline
    )
    listing = DirectorySource(path, load_source_options(model.study, state)).list_cases(spec)
    listing.log_skipped()
    return listing
