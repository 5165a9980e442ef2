"""A 3x3x3 convolution of stride 1, for small feature maps on AVX2 processors.

oneDNN has no dedicated AVX2 kernel for the weight gradient. On small maps, its generic kernel takes
twice as long as three matrix products.
"""

from typing import Any

import torch
from torch.nn import functional

_ONES = [1, 1, 1]


class Avx2Convolution(torch.autograd.Function):
    """Convolves one channels-last float32 sample of shape (1, channel, x, y, z), with padding 1."""

    @staticmethod
    def forward(
        ctx: Any, input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        ctx.save_for_backward(input, weight)
        return _convolve(input, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        input, weight = ctx.saved_tensors
        gradient = gradient.contiguous(memory_format=torch.channels_last_3d)
        needs_input, needs_weight, needs_bias = ctx.needs_input_grad
        return (
            _convolve(gradient, weight.transpose(0, 1).flip(2, 3, 4)) if needs_input else None,
            _compute_weight_gradient(input[0], gradient[0]) if needs_weight else None,
            gradient.sum((0, 2, 3, 4)) if needs_bias else None,
        )


def _convolve(
    input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    return torch.mkldnn_convolution(input, weight, bias, _ONES, _ONES, _ONES, 1)


def _compute_weight_gradient(input: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    """Return the weight gradient from an input and an output gradient of shape (channel, x, y, z).

    The input is shifted along z, the gradient along y, and the rows of their product along x.
    """
    output_channels, x, y, z = gradient.shape
    padded = functional.pad(input.movedim(0, -1), (0, 0, 1, 1, 0, 0, 1, 1))
    along_z = padded.unfold(2, 3, 1).transpose(-1, -2).reshape(x + 2, y * z, -1)
    padded = functional.pad(gradient.movedim(0, -1), (0, 0, 0, 0, 1, 1))
    along_y = torch.cat([padded[:, k : k + y] for k in (2, 1, 0)], -1).view(x * y * z, -1)
    products = torch.stack([along_y.T @ along_z[k : k + x].flatten(0, 1) for k in range(3)])
    return products.view(3, 3, output_channels, 3, -1).permute(2, 4, 0, 1, 3)
