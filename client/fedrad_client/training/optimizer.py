"""The optimizers that a plan can name: AdamW, and Muon with AdamW for the remaining parameters."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn
from torch.optim.adamw import adamw

ADAM_BETAS = (0.9, 0.99)
ADAM_EPSILON = 1e-8
MUON_MOMENTUM = 0.95
# Muon's updates have a constant size, so kernels need more decay than AdamW's parameters.
MUON_WEIGHT_DECAY_FACTOR = 5
MUON_UPDATE_RMS = 0.2  # about that of AdamW, so that one learning rate serves both
MIN_MUON_CHANNEL_COUNT = 8
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
NEWTON_SCHULZ_STEP_COUNT = 5

_KERNEL_LAYERS = (nn.Linear, nn.Conv2d, nn.Conv3d, nn.ConvTranspose3d)


@dataclass(frozen=True)
class OptimizerSettings:
    """The optimizer that the plan and the study request."""

    name: Literal["adamw", "muon"]
    weight_decay: float

    def create_optimizer(self, network: nn.Module) -> torch.optim.Optimizer:
        """Return the optimizer of `network`. The training loop sets its learning rate."""
        if self.name == "muon":
            return Muon(network, self.weight_decay)
        return torch.optim.AdamW(
            network.parameters(), betas=ADAM_BETAS, weight_decay=self.weight_decay, fused=True
        )


def orthogonalize_matrices(matrices: torch.Tensor) -> torch.Tensor:
    """Move the singular values of each matrix in (count, rows, columns) to about 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize_matrices(matrices.mT).mT
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    matrices = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=1e-7)
    for _ in range(NEWTON_SCHULZ_STEP_COUNT):
        gram = matrices @ matrices.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=linear)
    return matrices


class Muon(torch.optim.Optimizer):
    """Muon for the hidden layers' kernels, flattened to matrices, and AdamW for the rest.

    `torch.optim.Muon` accepts only 2D parameters, and always iterates in bfloat16, which most
    CPUs emulate slowly.
    """

    def __init__(self, network: nn.Module, weight_decay: float) -> None:
        layers = [layer for layer in network.modules() if isinstance(layer, _KERNEL_LAYERS)]
        kernels = [
            layer.weight
            for layer in layers[1:-1]
            if min(layer.weight.shape[:2]) >= MIN_MUON_CHANNEL_COUNT
        ]
        kernel_ids = set(map(id, kernels))
        others = [each for each in network.parameters() if id(each) not in kernel_ids]
        groups: list[dict[str, Any]] = [
            {"params": kernels, "weight_decay": MUON_WEIGHT_DECAY_FACTOR * weight_decay},
            # With "fused", `load_state_dict` puts the step counts on the parameters' device.
            {"params": others, "weight_decay": weight_decay, "fused": True},
        ]
        super().__init__(groups, {"lr": 0.0})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        """Update every parameter that has a gradient."""
        kernel_group, other_group = self.param_groups
        self._update_kernels(kernel_group)
        self._update_with_adamw(other_group)

    def _update_kernels(self, group: dict[str, Any]) -> None:
        kernels_by_shape = defaultdict(list)
        for kernel in group["params"]:
            if kernel.grad is not None:
                kernels_by_shape[kernel.shape].append(kernel)
        for kernels in kernels_by_shape.values():
            directions = torch.stack([self._advance_momentum(each).flatten(1) for each in kernels])
            if directions.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False):
                directions = directions.bfloat16()
            scale = MUON_UPDATE_RMS * max(directions.shape[1:]) ** 0.5
            for kernel, update in zip(kernels, orthogonalize_matrices(directions), strict=True):
                kernel.mul_(1 - group["lr"] * group["weight_decay"])
                kernel.sub_(update.reshape(kernel.shape), alpha=group["lr"] * scale)

    def _advance_momentum(self, kernel: torch.Tensor) -> torch.Tensor:
        """Add the gradient to the momentum, and return the Nesterov direction."""
        assert kernel.grad is not None
        state = self.state[kernel]
        if not state:
            state["momentum"] = torch.zeros_like(kernel)
        state["momentum"].lerp_(kernel.grad, 1 - MUON_MOMENTUM)
        return kernel.grad.lerp(state["momentum"], MUON_MOMENTUM)

    def _update_with_adamw(self, group: dict[str, Any]) -> None:
        parameters = [each for each in group["params"] if each.grad is not None]
        states = [self.state[each] for each in parameters]
        for parameter, state in zip(parameters, states, strict=True):
            if not state:
                state["step"] = parameter.new_zeros(())
                state["exp_avg"] = torch.zeros_like(parameter)
                state["exp_avg_sq"] = torch.zeros_like(parameter)
        adamw(
            parameters,
            [each.grad for each in parameters],
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [],
            [state["step"] for state in states],
            fused=True,
            amsgrad=False,
            beta1=ADAM_BETAS[0],
            beta2=ADAM_BETAS[1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=ADAM_EPSILON,
            maximize=False,
        )
