"""The training workflow: join, fingerprint, plan, initialise, rounds, calibrate and test."""

import logging
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import cached_property

from flwr.app import ArrayRecord

from fedrad_common.aggregation.sums import Sums
from fedrad_common.errors import UserError, format_count, format_os_error
from fedrad_common.planning.capacity import select_capacity
from fedrad_common.planning.plan import Plan, create_plan
from fedrad_common.protocol.requests import FinalTestRequest
from fedrad_common.statistics.design import MODEL_METHOD, ComparisonDesign
from fedrad_common.transport.records import decode_array_record
from fedrad_server.federation.coordinator import SiteCoordinator
from fedrad_server.federation.summaries import (
    EvaluationRound,
    aggregate_calibration,
    aggregate_fingerprint,
)
from fedrad_server.run.directory import RunDirectory
from fedrad_server.transport.base import Transport
from fedrad_server.workflows import stages
from fedrad_server.workflows.evaluation import open_evaluation, run_evaluation
from fedrad_server.workflows.initial_weights import start_weight_initializer
from fedrad_server.workflows.rounds import Checkpoint, restore_checkpoint, run_rounds
from fedrad_server.workflows.workflow import Stage, Workflow


@dataclass(kw_only=True)
class TrainingState(stages.RunState):
    """The state of the training workflow."""

    resources: ExitStack  # closed when the workflow ends
    # Set by the planning stages, unless the run already has a plan.
    save_initial_weights: Callable[[Plan], None] = field(init=False)
    fingerprint: Sums = field(init=False)
    plan: Plan = field(init=False)

    @cached_property
    def best_checkpoint(self) -> Checkpoint:
        """The best round's strategy and model. It is cached, so read it after the last round."""
        return restore_checkpoint(self.coordinator, self.run.metrics.best_round)

    def get_best_model(self, site: str) -> ArrayRecord:
        """Return the model that `site` had in the best round."""
        strategy, model = self.best_checkpoint
        return strategy.get_site_model(site, model)


def run_training(transport: Transport, run: RunDirectory, *, has_more_runs: bool = False) -> None:
    """Run or resume the training workflow, and record any failure in the event log.

    `has_more_runs` tells the sites to stay connected for the next run of a comparison.
    """
    _log_start(run)
    try:
        coordinator = SiteCoordinator(transport, run)
        with ExitStack() as resources:
            state = TrainingState(
                coordinator=coordinator,
                resources=resources,
                requires_all_sites=not run.study.quorum and not run.has_started,
            )
            TRAINING_WORKFLOW.run_stages(state)
        coordinator.send_finish_requests(has_more_runs=has_more_runs)
    except UserError as error:
        run.events.record_event("failed", str(error), level=logging.DEBUG)
        raise
    except OSError as error:
        with suppress(OSError):
            run.events.record_event("failed", format_os_error(error), level=logging.DEBUG)
        raise


def _log_start(run: RunDirectory) -> None:
    study = run.study
    if run.metrics.rounds:
        text = f"Resuming {study.name} after round {len(run.metrics.rounds)}"
    else:
        text = f"Starting {study.name}"
    run.events.record_event("started", text)
    if not study.is_masked and not run.record.simulated:
        reason = study.unmaskable_reason or "it turns secure aggregation off"
        text = f"The study is not masked: {reason}. Each site's policy must allow that."
        run.events.record_event("unmasked", text, level=logging.WARNING)


def _has_plan(state: TrainingState) -> bool:
    return state.run.plan is not None


def _start_initializer(state: TrainingState) -> None:
    state.save_initial_weights = state.resources.enter_context(start_weight_initializer(state.run))


def _collect_fingerprint(state: TrainingState) -> None:
    coordinator = state.coordinator
    channel_counts = {site: data.channels for site, data in coordinator.site_metadata.items()}
    if len(set(channel_counts.values())) > 1:
        details = ", ".join(
            f"{site} has {format_count(count, 'channel')}" for site, count in channel_counts.items()
        )
        raise UserError(
            f"The scans differ: {details}. All sites need the same channels, in the same order."
        )
    state.fingerprint = coordinator.retry_operation(lambda: aggregate_fingerprint(coordinator))


def _create_plan(state: TrainingState) -> None:
    site_metadata = state.coordinator.site_metadata
    capacities = {site: metadata.capacity for site, metadata in site_metadata.items()}
    try:
        capacity = select_capacity(capacities, state.run.study.training.plan_for)
        state.plan = create_plan(state.run.study, state.fingerprint, capacity, len(site_metadata))
    except UserError:
        state.run.journal.clear()  # corrected data or settings then start a new run
        raise


def _initialize_model(state: TrainingState) -> None:
    # The plan is stored last, because it marks the planning stages as complete.
    state.save_initial_weights(state.plan)
    state.run.set_plan(state.plan)
    state.run.events.record_event("planned", f"Plan: {state.plan.describe(state.run.study)}")


def _should_skip_calibration(state: TrainingState) -> bool:
    study = state.run.study
    is_required = study.task_definition.needs_calibration and not study.is_personalized
    return not is_required or state.run.metrics.calibration is not None


def _calibrate_model(state: TrainingState) -> None:
    coordinator = state.coordinator
    best_round = state.run.metrics.best_round
    calibration = coordinator.retry_operation(
        lambda: aggregate_calibration(coordinator, best_round, state.get_best_model)
    )
    assert calibration, "A task with `needs_calibration` must implement `fit_calibration`."
    state.run.set_calibration(calibration)


def _publish_model(state: TrainingState) -> None:
    strategy, model = state.best_checkpoint
    state.run.publish_model(decode_array_record(model))
    strategy.finish_training()


def _test_model(state: TrainingState) -> None:
    coordinator = state.coordinator
    metrics = state.run.metrics
    state.run.events.record_event(
        "testing", "Testing the best model at each site", round=metrics.best_round
    )

    def run_attempt() -> None:
        request = FinalTestRequest(round=metrics.best_round, calibration=metrics.calibration)
        evaluation = EvaluationRound(coordinator, request)
        requests = evaluation.create_requests(state.get_best_model)
        state.test_scores = evaluation.collect_scores(coordinator.exchange_messages(requests))
        state.test_groups = evaluation.groups

    coordinator.retry_operation(run_attempt)


def _publish_test_scores(state: TrainingState) -> None:
    state.run.publish_model(decode_array_record(state.best_checkpoint.model), state.test_scores)


def _validate_externally(state: TrainingState) -> None:
    run = state.run
    design = ComparisonDesign(methods={MODEL_METHOD: [run.record.id]})
    models = {run.record.id: run.model_directory}
    sites = run.study.validation_only
    evaluation = open_evaluation(
        run.path, run.study, sites, design, models, simulated=run.record.simulated
    )
    run.set_external_evaluation(evaluation)
    if not evaluation.finished:
        run_evaluation(state.coordinator.transport, evaluation, models, is_optional=True)


TRAINING_WORKFLOW = Workflow[TrainingState](
    [
        Stage("start the initialiser", _start_initializer, skip_if=_has_plan),
        Stage("join", stages.join_sites, skip_if=_has_plan),
        Stage("fingerprint", _collect_fingerprint, skip_if=_has_plan),
        Stage("plan", _create_plan, skip_if=_has_plan),
        Stage("initialise", _initialize_model, skip_if=_has_plan),
        Stage("join with the plan", stages.join_sites),
        Stage("rounds", lambda state: run_rounds(state.coordinator)),
        Stage("calibrate", _calibrate_model, skip_if=_should_skip_calibration),
        Stage("publish the model", _publish_model),
        Stage("test", _test_model),
        Stage("statistics", stages.compute_statistics),
        Stage("publish the test scores", _publish_test_scores),
        Stage(
            "external validation",
            _validate_externally,
            skip_if=lambda state: not state.run.study.validation_only,
        ),
        Stage("finish", stages.finish_run),
    ]
)
