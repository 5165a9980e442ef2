"""HarmoFL (Jiang et al. 2022): amplitude normalisation and weight perturbation."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import nn

from fedrad_client.training.strategies.fedavg import FedAvg, TrainingStep
from fedrad_common.networks.amplitude import compute_amplitudes

AMPLITUDE_MOMENTUM = 0.1


class HarmoFL(FedAvg):
    """Takes each gradient at weights moved uphill by `alpha`, which favours flat minima.

    The planner has already applied `window` to the shape of the network's amplitude buffer.
    """

    def __init__(self, network: nn.Module, alpha: float, window: int) -> None:
        super().__init__(network)
        self._alpha = alpha

    def begin_round(self, shared: Mapping[str, np.ndarray], *, first: bool) -> None:
        super().begin_round(shared, first=first)
        # The amplitude is frozen once the server has averaged it over the sites.
        self._momentum = 0.0 if shared["amplitude"].any() else 1.0

    def run_step(self, step: TrainingStep) -> torch.Tensor | None:
        if self._momentum:
            amplitude = self.network.get_buffer("amplitude")
            batch_amplitude = compute_amplitudes(step.batch["image"], amplitude.shape).mean(dim=0)
            amplitude.lerp_(batch_amplitude, self._momentum)
            self._momentum = AMPLITUDE_MOMENTUM
        loss = step.backward()
        pairs = [
            (parameter.data, parameter.grad)
            for parameter in self.network.parameters()
            if parameter.grad is not None
        ]
        gradient_norm = nn.utils.get_total_norm([gradient for _, gradient in pairs])
        originals = [value.clone() for value, _ in pairs]
        for value, gradient in pairs:
            value += gradient * (self._alpha / (gradient_norm + 1e-12))
        step.backward()
        for (value, _), original in zip(pairs, originals, strict=True):
            value.copy_(original)
        step.step_optimizer()
        return loss
