"""The round loop, for every task and strategy."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pkgutil import resolve_name
from typing import NamedTuple

from flwr.app import ArrayRecord, ConfigRecord

from fedrad_common.progress import track_progress
from fedrad_common.reporting.formatting import get_headline_metrics
from fedrad_common.transport.records import decode_array_record, encode_array_record
from fedrad_server.federation.coordinator import SiteCoordinator
from fedrad_server.run.directory import RunDirectory
from fedrad_server.run.metrics import RoundResult, Scores
from fedrad_server.strategies import FedAvg


class Checkpoint(NamedTuple):
    """The strategy, with its state, and the shared model after one round."""

    strategy: FedAvg
    model: ArrayRecord


def restore_checkpoint(coordinator: SiteCoordinator, round_number: int) -> Checkpoint:
    """Load the checkpoint of the latest or the best round. Round 0 is the initial model."""
    run = coordinator.run
    strategy_class: type[FedAvg] = resolve_name(run.study.strategy_entry.server)
    strategy = strategy_class(coordinator, **run.study.strategy.options)
    strategy.state = run.load_strategy_state(round_number)
    arrays = dict(strategy.initialize_arrays(run.load_weights(round_number)))
    # Each array is freed once it has been copied, so the model is never in memory twice.
    model = encode_array_record((name, arrays.pop(name)) for name in list(arrays))
    return Checkpoint(strategy, model)


def run_rounds(coordinator: SiteCoordinator) -> None:
    """Run the rounds from the first unfinished one to the plan's last, or to an early stop.

    Flower's `Strategy.start` is not used: it holds every reply in memory, and cannot resume.
    """
    run = coordinator.run
    assert run.plan
    round_count = run.plan.rounds
    validation_interval = run.plan.schedule.validation_interval
    finished_count = len(run.metrics.rounds)
    strategy, model = restore_checkpoint(coordinator, finished_count)

    def train_model(round_number: int, model: ArrayRecord) -> ArrayRecord:
        requests = strategy.configure_train(
            round_number, model, ConfigRecord(), coordinator.transport
        )
        next_model, _ = strategy.aggregate_train(
            round_number, coordinator.exchange_messages(requests)
        )
        return next_model or model

    def validate_model(round_number: int, model: ArrayRecord) -> Scores:
        requests = strategy.configure_evaluate(
            round_number, model, ConfigRecord(), coordinator.transport
        )
        strategy.aggregate_evaluate(round_number, coordinator.exchange_messages(requests))
        return strategy.validation

    with (
        track_progress("Rounds", round_count, finished_count, log_lines=False) as advance_progress,
        ThreadPoolExecutor(1) as writer,
    ):
        for round_number in range(finished_count + 1, round_count + 1):
            if _should_stop_early(run):
                break
            start_time = time.monotonic()
            coordinator.add_invited_sites()
            model = coordinator.retry_operation(partial(train_model, round_number, model))
            # The checkpoint is written while the sites validate.
            pending_write = writer.submit(
                run.save_weights, round_number, decode_array_record(model)
            )
            validation = Scores()
            # Counted back from the last round, whose model is usually the best.
            if (round_count - round_number) % validation_interval == 0:
                validate = partial(validate_model, round_number, model)
                validation = coordinator.retry_operation(validate)
            pending_write.result()

            is_best = _is_new_best(run, validation)
            result = RoundResult(
                **dict(strategy.training),
                round=round_number,
                seconds=round(time.monotonic() - start_time, 3),
                validation=validation,
                best_round=round_number if is_best else run.metrics.best_round,
            )
            run.commit_round(result, strategy.state)
            if is_best:
                run.publish_model(decode_array_record(model))
            _log_round(run, result, round_count)
            advance_progress()


def _should_stop_early(run: RunDirectory) -> bool:
    """Return whether the latest validation is too many rounds after the best, and log it if so."""
    assert run.plan
    limit, rounds = run.plan.schedule.early_stopping_rounds, run.metrics.rounds
    if not (limit and rounds and rounds[-1].validation.pooled):
        return False
    if len(rounds) - run.metrics.best_round < limit:
        return False
    run.events.record_event(
        "stopped_early",
        f"Stopping after round {len(rounds)}: validation has not improved since round "
        f"{run.metrics.best_round}. Set `rounds` in the study to train for a fixed length.",
    )
    return True


def _is_new_best(run: RunDirectory, validation: Scores) -> bool:
    """Return whether `validation` is at least as good as the best round's.

    The newer model wins a tie, and also wins if the best round has no score.
    """
    if not run.metrics.rounds:
        return True
    get_score = run.study.get_score
    best_validation = run.metrics.best.validation
    new_pooled = validation.pooled or {}
    best_pooled = best_validation.pooled or {}
    new_score = get_score(new_pooled)
    best_score = get_score(best_pooled)
    if best_score is None or new_score is None:
        return best_score is None
    if new_pooled["cases"] == best_pooled["cases"]:
        return new_score >= best_score
    # The sites have changed, so compare at those that scored both models on equally many cases.
    weighted_gain = 0.0
    for site, new_summary in validation.sites.items():
        best_summary = best_validation.sites.get(site)
        if new_summary and best_summary and new_summary["cases"] == best_summary["cases"]:
            gain = (get_score(new_summary) or 0) - (get_score(best_summary) or 0)
            weighted_gain += new_summary["cases"] * gain
    return weighted_gain >= 0


def _log_round(run: RunDirectory, result: RoundResult, round_count: int) -> None:
    pooled = result.validation.pooled or {}
    details = []
    if result.loss is not None:
        details.append(f"loss {result.loss:.3f}")
    for name in get_headline_metrics(run.study):
        if name in pooled:
            details.append(f"validation {name} {pooled[name]:.3f}")
    details.append(f"{result.seconds:.1f} s")
    if result.absent:
        details.append(f"without {', '.join(result.absent)}")
    run.events.record_event(
        "round",
        f"Round {result.round}/{round_count}: {', '.join(details)}",
        round=result.round,
        loss=result.loss,
        score=run.study.get_score(pooled),
    )
