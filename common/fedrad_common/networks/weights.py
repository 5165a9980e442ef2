"""Converts between a torch network and the named arrays that are transmitted and stored."""

import warnings
from collections.abc import Mapping
from itertools import chain

import numpy as np
import torch
from torch import nn

from fedrad_common.aggregation.array_prefixes import select_network_weights


def _get_tensors(network: nn.Module) -> dict[str, torch.Tensor]:
    """Return the state dict without aliases. DynUNet's lists every layer under two names."""
    stored = network.state_dict().keys()
    named = chain(network.named_parameters(), network.named_buffers())
    return {name: tensor.detach() for name, tensor in named if name in stored}


def get_weights(network: nn.Module) -> dict[str, np.ndarray]:
    """Return the parameters and persistent buffers. On a CPU, they share the network's memory."""
    return {
        name: tensor.cpu().contiguous().numpy() for name, tensor in _get_tensors(network).items()
    }


def load_weights(network: nn.Module, weights: Mapping[str, np.ndarray]) -> None:
    """Copy `weights` into `network`. Raises `ValueError` if their names or shapes differ."""
    tensors = _get_tensors(network)
    weights = select_network_weights(weights)
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    if shapes != {name: array.shape for name, array in weights.items()}:
        raise ValueError("the names or shapes of the weights do not match the network")
    with warnings.catch_warnings():
        # Arrays from a message are read-only, and are only read here.
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        for name, tensor in tensors.items():
            tensor.copy_(torch.from_numpy(weights[name]))
