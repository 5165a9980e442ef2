"""RFLM's site strategy: trains from a personalised model, with two proximal terms."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import nn

from fedrad_client.training.strategies.fedavg import FedProx
from fedrad_common.aggregation.array_prefixes import GIVEN_PREFIX, select_by_prefix


class Rflm(FedProx):
    """Adds (mu / 2) * (||w - personalised||^2 + ||w - shared||^2) to the loss.

    Its gradient is that of FedProx with 2 * mu, anchored at the midpoint of the two models.
    """

    def __init__(self, network: nn.Module, mu: float, **server_options: Any) -> None:
        super().__init__(network, 2 * mu)

    def begin_round(self, shared: Mapping[str, np.ndarray], *, first: bool) -> None:
        super().begin_round(shared, first=first)
        global_model = select_by_prefix(GIVEN_PREFIX, shared)
        if global_model:  # until the server sends one, the two models are equal
            pairs = zip(self._anchors, self.copy_parameters(global_model), strict=True)
            for anchor, global_parameter in pairs:
                anchor.lerp_(global_parameter, 0.5)
