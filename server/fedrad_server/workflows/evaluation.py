"""The evaluation workflow: tests several methods on the same patients, in a run without rounds."""

import hashlib
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from fedrad_common.aggregation.array_prefixes import CLASSIFIER_PREFIX, add_prefix
from fedrad_common.aggregation.groups import create_reporting_groups
from fedrad_common.aggregation.masking import get_min_threshold
from fedrad_common.config.study import Study
from fedrad_common.models.directory import Model, ModelDescription
from fedrad_common.protocol.messages import CandidateModel, EvaluationSpec
from fedrad_common.protocol.requests import EvaluateModelRequest
from fedrad_common.statistics.design import ComparisonDesign
from fedrad_common.transport.records import encode_array_record
from fedrad_server.federation.coordinator import SiteCoordinator
from fedrad_server.federation.summaries import get_site_constraints
from fedrad_server.run.directory import RunDirectory
from fedrad_server.run.metrics import Scores
from fedrad_server.transport.base import Transport
from fedrad_server.workflows import stages
from fedrad_server.workflows.workflow import Stage, StopWorkflow, Workflow

ModelDirectories = Mapping[str, Path]  # by the run IDs that a `ComparisonDesign` lists

_TRAINING_KEYS = ("sites", "validation_only", "quorum", "privacy", "dirichlet")


@dataclass(kw_only=True)
class EvaluationState(stages.RunState):
    """The state of the evaluation workflow."""

    models: ModelDirectories
    is_optional: bool


def remove_training_settings(study: Study, overrides: Mapping[str, object]) -> Study:
    """Return `study` without its site and privacy settings, and with `overrides` applied."""
    return Study.from_dict(study.model_dump() | dict.fromkeys(_TRAINING_KEYS), overrides)


def open_evaluation(
    parent_directory: Path,
    study: Study,
    sites: Sequence[str],
    design: ComparisonDesign,
    models: ModelDirectories,
    *,
    simulated: bool,
) -> RunDirectory:
    """Open or create an evaluation's run directory under `parent_directory`.

    An evaluation with identical inputs resumes, and any other is new.
    """
    candidates = {
        run_id: CandidateModel(**dict(ModelDescription.load(directory / "model.json")))
        for run_id, directory in models.items()
    }
    evaluation = EvaluationSpec(design=design, models=candidates)
    study = remove_training_settings(study, {"sites": sorted(sites)})
    inputs = _serialize_inputs(evaluation, study)
    path = parent_directory / "evaluations" / hashlib.sha256(inputs.encode()).hexdigest()[:16]
    # Another release may have serialized the same inputs differently, and so named it differently.
    for record_file in sorted(path.parent.glob("*/run.json")):
        run = RunDirectory(record_file.parent)
        if run.record.evaluation and _serialize_inputs(run.record.evaluation, run.study) == inputs:
            path = run.path
    return RunDirectory.open_or_create(path, study, simulated=simulated, evaluation=evaluation)


def _serialize_inputs(evaluation: EvaluationSpec, study: Study) -> str:
    return evaluation.model_dump_json() + study.model_dump_json(exclude={"deadline"})


def run_evaluation(
    transport: Transport,
    run: RunDirectory,
    models: ModelDirectories,
    *,
    requires_all_sites: bool = False,
    is_optional: bool = False,
) -> None:
    """Run or resume the evaluation workflow.

    It waits for a majority of the sites, or for all with `requires_all_sites`. With `is_optional`
    it waits only for the usual timeout, and stays unfinished if no site joins.
    """
    run.events.record_event("started", f"Evaluating at {', '.join(run.study.sites or ())}")
    state = EvaluationState(
        coordinator=SiteCoordinator(transport, run),
        requires_all_sites=requires_all_sites,
        models=models,
        is_optional=is_optional,
    )
    EVALUATION_WORKFLOW.run_stages(state)
    state.coordinator.send_finish_requests()


def _wait_for_majority(state: EvaluationState) -> None:
    coordinator = state.coordinator
    if not state.is_optional:
        coordinator.wait_for_sites(get_min_threshold(len(coordinator.sites)))
    if not coordinator.ready_sites:
        text = "No site joined the evaluation"
        state.run.events.record_event("failed", text, level=logging.WARNING)
        raise StopWorkflow


def _test_models(state: EvaluationState) -> None:
    """Send each model to the sites. Only a site that has tested all of them is included."""
    coordinator = state.coordinator
    evaluation = state.run.record.evaluation
    assert evaluation
    tested_sites = set(coordinator.ready_sites)
    for index, run_id in enumerate(evaluation.models):
        text = f"Testing model {index + 1} of {len(state.models)}"
        state.run.events.record_event("testing", text)
        model = Model.load(state.models[run_id])
        arrays = model.weights | add_prefix(CLASSIFIER_PREFIX, model.classifier)
        record = encode_array_record(arrays.items())
        requests = [
            coordinator.create_message(site, EvaluateModelRequest(model_index=index), record)
            for site in sorted(tested_sites)
        ]
        tested_sites &= set(map(coordinator.get_sender, coordinator.exchange_messages(requests)))
    constraints = get_site_constraints(coordinator, "test")
    state.test_groups = create_reporting_groups(
        {site: constraint for site, constraint in constraints.items() if site in tested_sites}
    )
    absent_sites = [site for site in coordinator.sites if site not in tested_sites]
    state.test_scores = Scores(absent=absent_sites)


EVALUATION_WORKFLOW = Workflow[EvaluationState](
    [
        Stage("join", stages.join_sites),
        Stage("wait for a majority", _wait_for_majority),
        Stage("test", _test_models),
        Stage("statistics", stages.compute_statistics),
        Stage("finish", stages.finish_run),
    ]
)
