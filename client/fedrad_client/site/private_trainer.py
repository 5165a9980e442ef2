"""A site's training rounds under differential privacy."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from fedrad_client.data.cache import Sample
from fedrad_client.privacy.ledger import PrivacyAccount
from fedrad_client.privacy.rejection import RequestRejectedError
from fedrad_client.site.local_trainer import LocalTrainer, create_trainer
from fedrad_client.tasks.base import Task
from fedrad_client.training.dp_sgd import (
    PrivateGradients,
    find_dp_incompatibility,
    privatize_update,
)
from fedrad_client.training.loop import Batch, TaskLoss, Trainer
from fedrad_client.training.prefetch import prefetch_batches
from fedrad_client.training.secure_random import draw_poisson_sample
from fedrad_common.aggregation.array_prefixes import add_prefix
from fedrad_common.aggregation.sums import OutOfRangeError
from fedrad_common.models.directory import Weights, build_network
from fedrad_common.networks.weights import get_weights
from fedrad_common.planning.plan import Plan
from fedrad_common.protocol.messages import RejectionCode

SamplesByPatient = Sequence[Sequence[Sample]]

# Keys in stored checkpoints, which must never change.
_STEP_COUNT_KEY = "private/steps"
_SHARED_DIGEST_KEY = "private/start"
_RESULT_PREFIX = "sent/"


def train_private_round(
    task: Task,
    plan: Plan,
    trainer: Trainer,
    patients: SamplesByPatient,
    round_: int,
    shared: Weights,
    compute_loss: TaskLoss,
) -> None:
    """Run one round of DP-SGD from `shared`, with one batch for each sampled patient."""
    assert plan.dp
    sample_rate, step_count = plan.dp.sample_rate, plan.dp.steps_per_round
    # With a known seed, one patient's presence would shift the patches of every later patient.
    rng = np.random.default_rng()
    torch.manual_seed(rng.integers(2**63))

    def draw_samples(patient_index: int) -> list[Sample]:
        samples = patients[patient_index]
        return [samples[i] for i in rng.integers(len(samples), size=plan.batch_size).tolist()]

    def draw_step_batches() -> Iterator[Batch]:
        draws = map(draw_samples, draw_poisson_sample(len(patients), sample_rate))
        return prefetch_batches(task.create_batches(draws, plan, rng))

    expected_patients = sample_rate * len(patients)
    gradients = PrivateGradients(
        plan.dp.clip, plan.dp.noise_multiplier, expected_patients, trainer.micro_batcher
    )
    step_batches = (draw_step_batches() for _ in range(step_count))
    trainer.train_round(round_, shared, step_batches, step_count, compute_loss, gradients)


def check_dp_compatibility(task: Task, plan: Plan, sample: Sample) -> None:
    """Run one DP-SGD step on a temporary network.

    Raises `RequestRejectedError` if the network cannot be trained with patient-level DP.
    """
    assert plan.dp
    one_step = plan.dp.model_copy(update={"sample_rate": 1, "steps_per_round": 1})
    trial_plan = plan.model_copy(update={"dp": one_step})
    network = task.device.prepare_network(build_network(task.study, plan))
    trainer = create_trainer(task, trial_plan, network)
    shared = get_weights(network)

    def run_trial_step() -> None:
        train_private_round(task, trial_plan, trainer, [[sample]], 1, shared, task.compute_loss)

    reason = find_dp_incompatibility(network, run_trial_step)
    if reason:
        raise RequestRejectedError(
            RejectionCode.UNSUITABLE,
            f"The network '{plan.network.name}' cannot be trained with patient-level DP: {reason}. "
            "Ask the coordinator to choose another network.",
        )


class PrivateTrainer(LocalTrainer):
    """A trainer that stores each round's noisy result, because new noise would cost more budget.

    A round is charged once its checkpoint exists: later rounds build on it, whether or not its
    update reaches the server. The ledger is updated before the result is returned.
    """

    def __init__(self, *args: Any, account: PrivacyAccount, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._account = account
        # After a crash, the ledger may be one round behind the checkpoints.
        step_counts = (
            self._checkpoints.read_state(round_)[_STEP_COUNT_KEY]
            for round_ in self._checkpoints.list_rounds()
        )
        account.record_steps(int(max(step_counts, default=0)))

    def load_stored_result(self, round_: int, shared: Weights) -> Weights | None:
        """Return the stored result of a round, if it was trained from the same `shared` model."""
        if round_ not in self._checkpoints.list_rounds():
            return None
        state = self._checkpoints.read_state(round_)
        if not np.array_equal(state[_SHARED_DIGEST_KEY], _compute_digest(shared)):
            return None
        return {name: state[_RESULT_PREFIX + name] for name in shared}

    def train_round(self, round_: int, shared: Weights) -> tuple[Weights, None]:
        """Return the round's noisy weights. The loss is None, because it has no noise."""
        local = self.load_stored_result(round_, shared)
        if local is not None:
            return local, None
        dp, study = self._plan.dp, self._task.study
        assert dp
        if study.has_patient_dp:
            self._begin_round(round_)
            train_private_round(
                self._task, self._plan, self._trainer, self._patients, round_, shared, self._loss
            )
            local = get_weights(self._network)
        else:
            try:
                local = self._run_training_steps(round_, shared)[0]
            except OutOfRangeError:  # reporting the divergence would leak information on the data
                self._restore_round(round_ - 1)
                local = shared
            local = privatize_update(local, shared, dp.clip, dp.noise_multiplier)
        step_count = self._account.step_count + dp.get_steps(study, 1).count
        extra_state = {
            _STEP_COUNT_KEY: np.array(step_count),
            _SHARED_DIGEST_KEY: _compute_digest(shared),
            **add_prefix(_RESULT_PREFIX, local),
        }
        self._commit_round(round_, extra_state)
        self._account.record_steps(step_count)
        return local, None


def _compute_digest(weights: Weights) -> np.ndarray:
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(weights[name].tobytes())
    return np.frombuffer(digest.digest(), np.uint8)
