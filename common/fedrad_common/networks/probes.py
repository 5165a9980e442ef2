"""Extracts intermediate activations from an outcome network with forward hooks."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

BATCH_SIZE = 64


def capture_embedding(
    network: nn.Module, run_forward: Callable[[nn.Module], torch.Tensor]
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return `run_forward(network)` and the input that the network's `head` received."""
    head_inputs: list[torch.Tensor] = []
    head = network.get_submodule("head")
    with head.register_forward_pre_hook(lambda _, inputs: head_inputs.append(inputs[0])):
        return run_forward(network), head_inputs[0].float()


def compute_log_odds(network: nn.Module, *inputs: torch.Tensor) -> torch.Tensor:
    """Return the log-odds of the positive class, with shape (batch,)."""
    logits = network(*inputs).float()
    return logits[:, 1] - logits[:, 0]


def compute_embeddings(network: nn.Module, *inputs: torch.Tensor) -> torch.Tensor:
    """Return the input of the network's `head`, with shape (batch, feature)."""
    return capture_embedding(network, lambda _: network(*inputs))[1]


def compute_kernel_features(network: nn.Module, *inputs: torch.Tensor) -> torch.Tensor:
    """Return each kernel's mean output followed by the log-odds, with shape (batch, kernel + 1).

    Shortcut convolutions and the second call of CBAM's shared layers are excluded.
    """
    means: dict[nn.Module, torch.Tensor] = {}

    def record_mean(layer: nn.Module, _: Any, output: torch.Tensor) -> None:
        means.setdefault(layer, output.float().mean((2, 3)))

    with ExitStack() as hooks:
        for name, layer in network.named_modules():
            if isinstance(layer, nn.Conv2d) and "shortcut" not in name:
                hooks.enter_context(layer.register_forward_hook(record_mean))
        log_odds = compute_log_odds(network, *inputs)
    return torch.cat([*means.values(), log_odds[:, None]], dim=1)


@torch.no_grad()
def run_in_batches(
    probe: Callable[..., torch.Tensor], network: nn.Module, inputs: Sequence[torch.Tensor]
) -> torch.Tensor:
    """Return `probe(network, *inputs)`, computed in evaluation mode on `BATCH_SIZE` rows a time."""
    network.eval()
    batches = zip(*(tensor.split(BATCH_SIZE) for tensor in inputs), strict=True)
    return torch.cat([probe(network, *batch) for batch in batches])
