"""MOON (Li et al. 2021): model-contrastive federated learning."""

import copy
from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from fedrad_client.training.strategies.fedavg import FedAvg
from fedrad_common.networks.probes import capture_embedding


class Moon(FedAvg):
    """Adds a contrastive loss on embeddings, with weight `mu`.

    The positive example is the shared model's, and the negative is the previous local model's.
    """

    def __init__(self, network: nn.Module, mu: float, temperature: float) -> None:
        super().__init__(network)
        self._mu = mu
        self._temperature = temperature

    def begin_round(self, shared: Mapping[str, np.ndarray], *, first: bool) -> None:
        super().begin_round(shared, first=first)
        self._references = []  # the shared model, then the previous local model
        if self.state:  # without a previous model, the contrastive term is constant
            self._references = [copy.deepcopy(self.network).eval() for _ in range(2)]
            self._references[1].load_state_dict(self.state)

    def compute_loss(self, task_loss: Callable[[nn.Module], torch.Tensor]) -> torch.Tensor:
        loss, embedding = capture_embedding(self.network, task_loss)
        if not self._references:
            return loss
        with torch.no_grad():
            references = torch.stack(
                [capture_embedding(network, task_loss)[1] for network in self._references]
            )
        similarity = functional.cosine_similarity(embedding, references, dim=-1) / self._temperature
        return loss - self._mu * similarity.log_softmax(dim=0)[0].mean()

    def end_round(self) -> dict[str, np.ndarray]:
        self.state = {name: value.clone() for name, value in self.network.state_dict().items()}
        return super().end_round()
