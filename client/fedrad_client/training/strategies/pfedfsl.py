"""pFedFSL (Zhao et al. 2022): a few-shot embedding, mixed with the best-fitting peer models."""

import copy
from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import nn

from fedrad_client.training.strategies.fedavg import Local, TrainingStep
from fedrad_common.aggregation.array_prefixes import GIVEN_PREFIX, SUMMED_PREFIX, select_by_prefix
from fedrad_common.networks.probes import capture_embedding
from fedrad_common.networks.weights import load_weights


def compute_episode_loss(
    embeddings: torch.Tensor, truth: torch.Tensor, patients: torch.Tensor
) -> torch.Tensor:
    """Return the few-shot loss with each image as a query, and other patients' as its support set.

    A query is excluded if its support set lacks a class.
    """
    classes = torch.stack([truth == 0, truth == 1], dim=1).float()
    is_other_patient = (patients[:, None] != patients).float()
    support_counts = is_other_patient @ classes
    distances = torch.cdist(embeddings, embeddings) * is_other_patient
    class_distances = distances @ classes / support_counts.clamp(min=1)
    losses = -((-class_distances).log_softmax(dim=1) * classes).sum(dim=1)
    is_valid = (support_counts > 0).all(dim=1)
    return (losses * is_valid).sum() / is_valid.sum().clamp(min=1)


class PFedFSL(Local):
    """Mixes in up to `peers` models at the start of a round, with an L1 penalty of `sparsity`."""

    supports_micro_batches = False

    def __init__(self, network: nn.Module, peers: int, sparsity: float) -> None:
        super().__init__(network)
        self._max_peer_count = peers
        self._sparsity = sparsity

    def begin_round(self, shared: Mapping[str, np.ndarray], *, first: bool) -> None:
        super().begin_round(shared, first=first)
        peer_models = (
            select_by_prefix(f"{GIVEN_PREFIX}{index}/", shared)
            for index in range(self._max_peer_count)
        )
        self._peer_models = [weights for weights in peer_models if weights]
        self._mixing_weights = np.zeros(1 + self._max_peer_count, np.float32)

    def run_step(self, step: TrainingStep) -> torch.Tensor | None:
        self._batch = step.batch
        if not self._mixing_weights.any():
            self._mix_models(step.task_loss)
        return super().run_step(step)

    def compute_loss(self, task_loss: Callable[[nn.Module], torch.Tensor]) -> torch.Tensor:
        return self._run_episode(self.network, task_loss)

    def correct_gradients(self) -> None:
        for parameter in self.network.parameters():
            if parameter.grad is not None:
                parameter.grad.add_(parameter.data.sign(), alpha=self._sparsity)

    def end_round(self) -> dict[str, np.ndarray]:
        return super().end_round() | {f"{SUMMED_PREFIX}mixing": self._mixing_weights}

    def _run_episode(
        self, network: nn.Module, task_loss: Callable[[nn.Module], torch.Tensor]
    ) -> torch.Tensor:
        embeddings = capture_embedding(network, task_loss)[1]
        return compute_episode_loss(embeddings, self._batch["truth"], self._batch["patient"])

    @torch.no_grad()
    def _mix_models(self, task_loss: Callable[[nn.Module], torch.Tensor]) -> None:
        """Average the local and peer models, weighted by their losses on the current batch."""
        losses = [self._run_episode(self.network, task_loss)]
        peer_network = copy.deepcopy(self.network)
        for model in self._peer_models:
            load_weights(peer_network, model)
            losses.append(self._run_episode(peer_network, task_loss))
        local_weight, *peer_weights = (-torch.stack(losses)).softmax(dim=0).tolist()
        self._mixing_weights[: len(losses)] = local_weight, *peer_weights
        for parameter in self.network.parameters():
            parameter.mul_(local_weight)
        for weight, model in zip(peer_weights, self._peer_models, strict=True):
            pairs = zip(self.network.parameters(), self.copy_parameters(model), strict=True)
            for parameter, peer_parameter in pairs:
                parameter.add_(peer_parameter, alpha=weight)
