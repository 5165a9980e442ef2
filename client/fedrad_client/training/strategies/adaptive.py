"""AGA-Net's training: a proximal term, and loss weights that adapt to the recent losses."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import nn

from fedrad_client.training.strategies.fedavg import FedProx, TrainingStep
from fedrad_common.aggregation.array_prefixes import LOSS_MOMENTS_KEY
from fedrad_common.networks.nodule import LOSS_WEIGHTS

MEAN_DECAY = 0.9
SLOPE_STEP_COUNT = 10
SLOPE_GAIN = 0.1
VARIANCE_GAIN = 0.2
# The proximal term is zero at the start of each round, and the uncertainty loss crosses zero.
FACTOR_BOUNDS = (1e-4, 10.0)
PROXIMAL_WEIGHT = 0.1


class Adaptive(FedProx):
    """Scales each term of the task's loss vector, and the proximal term, by an adaptive factor.

    A DP-SGD step reports no loss, so under patient-level DP the factors stay at one. `variance` is
    an option of the server, which then requests the moments of the sites' losses.
    """

    def __init__(
        self, network: nn.Module, mu: float, magnitude: bool, convergence: bool, variance: bool
    ) -> None:
        super().__init__(network, mu)
        self._base_mu = mu
        self._uses_magnitude = magnitude
        self._uses_convergence = convergence

    def begin_round(self, shared: Mapping[str, np.ndarray], *, first: bool) -> None:
        super().begin_round(shared, first=first)
        self._sends_moments = LOSS_MOMENTS_KEY in shared
        self._losses: list[torch.Tensor] = []
        mean, mean_square = shared.get(LOSS_MOMENTS_KEY, np.zeros(2)).tolist()
        self._heterogeneity_factor = 1 + VARIANCE_GAIN * max(mean_square - mean**2, 0)

    def compute_loss(self, task_loss: Callable[[nn.Module], torch.Tensor]) -> torch.Tensor:
        terms = task_loss(self.network)
        factors = self.state.get("factors", terms.new_ones(len(terms) + 1))
        self._terms = terms.detach()
        self._mu = self._base_mu * self._heterogeneity_factor * factors[-1]
        return terms @ factors[:-1]

    def run_step(self, step: TrainingStep) -> torch.Tensor | None:
        if super().run_step(step) is None:
            return None
        terms = torch.cat([self._terms, self._compute_proximal_term()[None]])
        self._update_factors(terms / terms.new_tensor([*LOSS_WEIGHTS, PROXIMAL_WEIGHT]))
        self._losses.append(self._terms.sum())
        return self._losses[-1]

    def end_round(self) -> dict[str, np.ndarray]:
        if not self._sends_moments:
            return super().end_round()
        loss = float(torch.stack(self._losses).mean())
        return super().end_round() | {LOSS_MOMENTS_KEY: np.array([loss, loss**2], np.float32)}

    @torch.no_grad()
    def _compute_proximal_term(self) -> torch.Tensor:
        pairs = zip(self.network.parameters(), self._anchors, strict=True)
        distance = nn.utils.get_total_norm([local - shared for local, shared in pairs])
        return self._base_mu / 2 * distance.square()

    def _update_factors(self, terms: torch.Tensor) -> None:
        means = self.state.get("means", torch.ones_like(terms)).lerp(terms.abs(), 1 - MEAN_DECAY)
        history = self.state.get("history", terms.expand(SLOPE_STEP_COUNT, -1))
        factors = 1 + SLOPE_GAIN * self._uses_convergence * (terms - history[0]) / SLOPE_STEP_COUNT
        if self._uses_magnitude:
            factors = factors / means
        self.state["means"] = means
        self.state["history"] = torch.cat([history[1:], terms[None]])
        self.state["factors"] = factors.clamp(*FACTOR_BOUNDS)
