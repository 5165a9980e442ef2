"""pFedMe (Dinh et al. 2020): a personal model, regularised toward a copy of the shared model."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import nn

from fedrad_client.training.optimizer import OptimizerSettings
from fedrad_client.training.strategies.fedavg import FedAvg, TrainingStep


class PFedMe(FedAvg):
    """`network` is the personal model, and the site sends its local copy of the shared model.

    `pull` is the paper's lambda. `beta` is an option of the server.
    """

    personal = True

    def __init__(
        self, network: nn.Module, pull: float, inner_steps: int, outer_rate: float, beta: float
    ) -> None:
        super().__init__(network)
        self._proximal_weight = pull
        self._inner_step_count = inner_steps
        self._outer_rate = outer_rate

    def create_optimizer(self, settings: OptimizerSettings) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.network.parameters())

    def begin_round(self, shared: Mapping[str, np.ndarray], *, first: bool) -> None:
        super().begin_round(shared, first=first)
        self._shared_copy = self.copy_parameters(shared)

    def run_step(self, step: TrainingStep) -> torch.Tensor | None:
        pairs = list(zip(self.network.parameters(), self._shared_copy, strict=True))
        # With a larger weight, a step would overshoot the copy.
        proximal_weight = min(self._proximal_weight, 1 / step.learning_rate)
        losses = []
        for _ in range(self._inner_step_count):
            losses.append(step.backward())
            for personal, copy in pairs:
                if personal.grad is not None:
                    personal.grad.add_(personal.data - copy, alpha=proximal_weight)
            step.step_optimizer()
        for personal, copy in pairs:
            copy.lerp_(personal.data, min(self._outer_rate * self._proximal_weight, 1))
        return losses[0]

    def end_round(self) -> dict[str, np.ndarray]:
        copies = zip(self.network.named_parameters(), self._shared_copy, strict=True)
        return super().end_round() | {name: copy.cpu().numpy() for (name, _), copy in copies}
