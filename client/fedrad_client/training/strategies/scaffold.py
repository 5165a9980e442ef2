"""SCAFFOLD (Karimireddy et al. 2020): SGD with control variates against client drift."""

from collections.abc import Mapping

import numpy as np
import torch

from fedrad_client.training.optimizer import OptimizerSettings
from fedrad_client.training.strategies.fedavg import FedAvg, TrainingStep
from fedrad_common.aggregation.array_prefixes import (
    GIVEN_PREFIX,
    SUMMED_PREFIX,
    add_prefix,
    select_by_prefix,
)


class Scaffold(FedAvg):
    """Adds the server's control variate minus the site's to each gradient.

    `state` keeps the site's variate under `own/`, and its previous value under `before/`, which
    applies if the server did not aggregate the site's last update.
    """

    def create_optimizer(self, settings: OptimizerSettings) -> torch.optim.Optimizer:
        # The variate is derived from the weight change, which momentum or decay would distort.
        return torch.optim.SGD(self.network.parameters())

    def begin_round(self, shared: Mapping[str, np.ndarray], *, first: bool) -> None:
        super().begin_round(shared, first=first)
        self._server_controls = select_by_prefix(SUMMED_PREFIX, shared)
        self._aggregated_count = int(shared[f"{GIVEN_PREFIX}counted"])
        was_update_lost = int(self.state.get("sent", 0)) > self._aggregated_count
        stored_controls = select_by_prefix("before/" if was_update_lost else "own/", self.state)
        self._site_controls = {
            name: stored_controls.get(name, torch.zeros_like(parameter))
            for name, parameter in self.network.named_parameters()
        }
        pairs = zip(
            self.copy_parameters(self._server_controls), self._site_controls.values(), strict=True
        )
        self._corrections = [server - site for server, site in pairs]
        self._initial_parameters = self.copy_parameters(shared)
        self._learning_rate_sum = 0.0

    def run_step(self, step: TrainingStep) -> torch.Tensor | None:
        loss = step.backward()
        for parameter, correction in zip(self.network.parameters(), self._corrections, strict=True):
            parameter.grad = correction + (0 if parameter.grad is None else parameter.grad)
        step.step_optimizer()
        self._learning_rate_sum += step.learning_rate
        return loss

    @torch.no_grad()
    def end_round(self) -> dict[str, np.ndarray]:
        self.state = add_prefix("before/", self._site_controls)
        self.state["sent"] = torch.tensor(self._aggregated_count + 1)
        controls = dict(self._server_controls)
        for (name, parameter), initial, correction in zip(
            self.network.named_parameters(),
            self._initial_parameters,
            self._corrections,
            strict=True,
        ):
            control = (initial - parameter) / self._learning_rate_sum - correction
            self.state[f"own/{name}"] = control
            controls[name] = controls[name] + (control - self._site_controls[name]).cpu().numpy()
        return super().end_round() | add_prefix(SUMMED_PREFIX, controls)
