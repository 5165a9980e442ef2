"""A trial training step, which shows whether the device can run the study's network."""

import math
import tempfile
import time
from pathlib import Path
from typing import TypedDict

import numpy as np

from fedrad_client.data.cache import CaseCache
from fedrad_client.data.cases import Case
from fedrad_client.site.capacity import measure_capacity
from fedrad_client.site.private_trainer import check_dp_compatibility
from fedrad_client.tasks.base import create_task
from fedrad_client.training.device import Device
from fedrad_client.training.loop import Schedule, Trainer
from fedrad_client.training.optimizer import OptimizerSettings
from fedrad_client.training.strategies import FedAvg
from fedrad_common.config.study import Study
from fedrad_common.errors import UserError
from fedrad_common.models.directory import build_network
from fedrad_common.networks.weights import get_weights
from fedrad_common.planning.capacity import select_capacity
from fedrad_common.planning.fingerprint import compute_fingerprint
from fedrad_common.planning.plan import create_plan


class TrialStepResult(TypedDict):
    """The `training` section of the check's JSON."""

    device: str
    plan: str
    loss: float
    seconds: float


def run_trial_step(study: Study, case: Case, device: Device) -> TrialStepResult:
    """Train one step on `case`, with the plan for a single site whose cases are all like it.

    Raises `UserError` if no plan is possible, the network is incompatible with the study's DP, or
    the loss is not finite.
    """
    task = create_task(study, device)
    fingerprint = compute_fingerprint([task.profile_trial_case(case)])
    capacity = select_capacity({"site": measure_capacity(device)}, study.training.plan_for)
    plan = create_plan(study, fingerprint, capacity, 1)
    network = device.prepare_network(build_network(study, plan))
    with tempfile.TemporaryDirectory() as cache_directory:
        sample = CaseCache(Path(cache_directory)).get_sample(case, task.get_preprocessor(plan))
        if study.has_patient_dp:
            check_dp_compatibility(task, plan, sample)
        batches = task.create_batches([[sample] * plan.batch_size], plan, np.random.default_rng(0))
        schedule = Schedule(plan.learning_rate, plan.rounds)
        optimizer = OptimizerSettings(plan.schedule.optimizer, weight_decay=0)
        trainer = Trainer(FedAvg(network), task.device, schedule, optimizer)
        start_time = time.monotonic()
        loss = trainer.train_round(1, get_weights(network), batches, 1, task.compute_loss)
    if not math.isfinite(loss):
        raise UserError(f"the loss is {loss} on {device}. Try another `--device`.")
    return TrialStepResult(
        device=str(device),
        plan=plan.describe(study),
        loss=round(loss, 4),
        seconds=round(time.monotonic() - start_time, 2),
    )
