"""The training loop of every task and strategy."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from fedrad_client.training.device import Device
from fedrad_client.training.micro_batching import MicroBatcher
from fedrad_client.training.optimizer import OptimizerSettings
from fedrad_client.training.strategies import FedAvg, TrainingStep
from fedrad_common.networks.weights import get_weights, load_weights

Batch = dict[str, torch.Tensor]
TaskLoss = Callable[..., torch.Tensor]  # (network, batch=...)
GradientFunction = Callable[[FedAvg, TaskLoss, Any], torch.Tensor | None]

WARMUP_STEPS = 10
MAX_GRADIENT_NORM = 1.0


@dataclass(frozen=True)
class Schedule:
    """The learning rate by the fraction of the run, so that it is the same at every site.

    It is constant until `decay_start` and then falls linearly or, without that, follows a cosine.
    """

    peak_learning_rate: float
    rounds: int
    decay_start: float | None = None

    def get_learning_rate(self, round_number: int, step_index: int, step_count: int) -> float:
        """Return the learning rate in the middle of that step, before warm-up."""
        progress = (round_number - 1 + (step_index + 0.5) / step_count) / self.rounds
        if self.decay_start is None:
            return self.peak_learning_rate * (1 + math.cos(math.pi * progress)) / 2
        return self.peak_learning_rate * min(1, (1 - progress) / (1 - self.decay_start))


class Trainer:
    """Runs a strategy's steps. The optimizer's moments persist between rounds."""

    def __init__(
        self, strategy: FedAvg, device: Device, schedule: Schedule, optimizer: OptimizerSettings
    ) -> None:
        self.strategy, self.network = strategy, strategy.network
        self._schedule = schedule
        self._optimizer = strategy.create_optimizer(optimizer)
        self._scaler = torch.amp.GradScaler(
            device.torch_device.type, enabled=device.mixed_dtype == torch.float16
        )
        self.micro_batcher = MicroBatcher(can_split=strategy.supports_micro_batches)
        self._completed_step_count, self._has_gradients = 0, False

    def train_round(
        self,
        round_number: int,
        shared: Mapping[str, np.ndarray],
        batches: Iterable[Any],
        step_count: int,
        task_loss: TaskLoss,
        gradients: GradientFunction | None = None,
    ) -> float:
        """Run `step_count` steps, and return their mean loss.

        `gradients` replaces the backward pass. If it returns no loss, the mean is NaN.
        """
        self.strategy.begin_round(shared, first=not self._completed_step_count)
        self.network.train()
        losses = []
        for step_index, batch in zip(range(step_count), batches, strict=True):
            self._completed_step_count += 1
            warmup = min(1, self._completed_step_count / WARMUP_STEPS)
            learning_rate = warmup * self._schedule.get_learning_rate(
                round_number, step_index, step_count
            )
            for group in self._optimizer.param_groups:
                group["lr"] = learning_rate
            backward = partial(
                self._compute_gradients, gradients or self._run_backward, task_loss, batch
            )
            loss = self.strategy.run_step(
                TrainingStep(
                    batch,
                    learning_rate,
                    partial(task_loss, batch=batch),
                    backward,
                    self._step_optimizer,
                )
            )
            if loss is not None:
                losses.append(loss)  # read after the loop, so that the GPU is not synchronized
        return float(torch.stack(losses).mean()) if losses else math.nan

    def _compute_gradients(
        self, gradients: GradientFunction, task_loss: TaskLoss, batch: Any
    ) -> torch.Tensor | None:
        if self._has_gradients:
            self._clear_gradients()
        loss, self._has_gradients = gradients(self.strategy, task_loss, batch), True
        self.strategy.correct_gradients()
        nn.utils.clip_grad_norm_(self.network.parameters(), MAX_GRADIENT_NORM, foreach=True)
        return loss

    def _step_optimizer(self) -> None:
        self._scaler.step(self._optimizer)
        self._clear_gradients()

    def _clear_gradients(self) -> None:
        self._scaler.update()
        self._optimizer.zero_grad()
        self._has_gradients = False

    def _run_backward(self, strategy: FedAvg, task_loss: TaskLoss, batch: Batch) -> torch.Tensor:
        def accumulate_gradients(micro_batches: Sequence[Batch]) -> torch.Tensor:
            self._optimizer.zero_grad()  # a failed attempt leaves partial gradients
            losses = []
            for micro_batch in micro_batches:
                loss = strategy.compute_loss(partial(task_loss, batch=micro_batch))
                self._scaler.scale(loss / len(micro_batches)).backward()
                losses.append(loss.detach())
            return torch.stack(losses).mean()

        mean_loss = self.micro_batcher.run_with_retries(accumulate_gradients, batch)
        self._scaler.unscale_(self._optimizer)
        return mean_loss

    def get_state(self) -> dict[str, np.ndarray]:
        """Return the arrays from which `restore_state` continues training exactly."""
        tensors = {f"strategy/{name}": value for name, value in self.strategy.state.items()}
        for index, moments in self._optimizer.state_dict()["state"].items():
            tensors |= {f"optimiser/{index}/{name}": value for name, value in moments.items()}
        state = {name: value.cpu().contiguous().numpy() for name, value in tensors.items()}
        if self.strategy.personal:
            state |= {f"network/{name}": array for name, array in get_weights(self.network).items()}
        return state | {"loop/steps": np.array(self._completed_step_count)}

    def restore_state(self, state: Mapping[str, np.ndarray]) -> None:
        """Restore the result of `get_state`."""
        sections: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
        for key, array in state.items():
            section, name = key.split("/", 1)
            sections[section][name] = array
        moments: dict[int, dict[str, torch.Tensor]] = defaultdict(dict)
        for key, array in sections["optimiser"].items():
            index, name = key.split("/")
            moments[int(index)][name] = torch.tensor(array)
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": moments})
        device = next(self.network.parameters()).device
        self.strategy.state = {
            name: torch.tensor(array, device=device) for name, array in sections["strategy"].items()
        }
        if self.strategy.personal:
            load_weights(self.network, sections["network"])
        self._completed_step_count = int(sections["loop"]["steps"])
