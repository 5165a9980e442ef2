"""FedAvg, the base class of every site strategy, with FedProx and local training."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from fedrad_client.training.optimizer import OptimizerSettings
from fedrad_common.networks.weights import get_weights, load_weights


@dataclass(frozen=True)
class TrainingStep:
    """The operations that the training loop offers a strategy for one batch."""

    batch: Any
    learning_rate: float
    task_loss: Callable[[nn.Module], torch.Tensor]
    backward: Callable[[], torch.Tensor | None]  # computes clipped gradients; returns the loss
    step_optimizer: Callable[[], None]


class FedAvg:
    """Trains from the shared model. Other strategies override its hooks.

    The study's options for the strategy arrive as keyword arguments.
    """

    # True: the site validates, tests and keeps its own network, which persists between rounds.
    personal = False
    # False if the loss compares the samples of a batch, which then cannot be split to save memory.
    supports_micro_batches = True

    def __init__(self, network: nn.Module, **server_options: Any) -> None:
        self.network = network
        # This state is checkpointed, and restored after a restart.
        self.state: dict[str, torch.Tensor] = {}

    def begin_round(self, shared: Mapping[str, np.ndarray], *, first: bool) -> None:
        """Prepare the network. `first` is True in the site's first round."""
        load_weights(self.network, shared)

    def create_optimizer(self, settings: OptimizerSettings) -> torch.optim.Optimizer:
        """Return the optimizer. The training loop sets its learning rate before each step."""
        return settings.create_optimizer(self.network)

    def run_step(self, step: TrainingStep) -> torch.Tensor | None:
        """Train on one batch, and return its loss if it may be disclosed."""
        loss = step.backward()
        step.step_optimizer()
        return loss

    def compute_loss(self, task_loss: Callable[[nn.Module], torch.Tensor]) -> torch.Tensor:
        """Return the scalar to minimize. A task may return its loss as several terms."""
        return task_loss(self.network).sum()

    def correct_gradients(self) -> None:
        """Modify the gradients after the backward pass, before they are clipped."""

    def end_round(self) -> dict[str, np.ndarray]:
        """Return the site's version of the shared arrays."""
        return get_weights(self.network)

    def copy_parameters(self, arrays: Mapping[str, np.ndarray]) -> list[torch.Tensor]:
        """Return copies of `arrays` on the network's device, in the order of its parameters."""
        named = self.network.named_parameters()
        return [torch.tensor(arrays[name], device=value.device) for name, value in named]


class FedProx(FedAvg):
    """Adds (mu / 2) * ||w - shared||^2 to the loss, by adding its gradient."""

    def __init__(self, network: nn.Module, mu: float) -> None:
        super().__init__(network)
        self._mu: float | torch.Tensor = mu

    def begin_round(self, shared: Mapping[str, np.ndarray], *, first: bool) -> None:
        super().begin_round(shared, first=first)
        self._anchors = self.copy_parameters(shared)

    @torch.no_grad()
    def correct_gradients(self) -> None:
        for parameter, anchor in zip(self.network.parameters(), self._anchors, strict=True):
            if parameter.grad is not None:
                parameter.grad.add_((parameter - anchor).mul_(self._mu))


class Local(FedAvg):
    """The baseline of training alone, from the same starting weights."""

    personal = True

    def begin_round(self, shared: Mapping[str, np.ndarray], *, first: bool) -> None:
        if first:
            super().begin_round(shared, first=first)
