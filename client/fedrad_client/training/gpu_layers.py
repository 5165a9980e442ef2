"""Layers that keep activations channels-last under torch.compile, and are unchanged otherwise.

cuDNN's tensor-core convolutions work channels-last, and transpose any other layout. Eager
instance normalisation is channels-first, so only a compiled graph gains from the layout. The
parameters stay contiguous for the optimiser and for eager inference.
"""

from typing import Any

import torch
from torch import nn
from torch.nn import functional

SPATIAL_AXES = (2, 3, 4)


def adapt_to_gpu(network: nn.Module) -> None:
    """Replace the classes of the supported layers in place. The state dict is unchanged."""
    for layer in network.modules():
        if type(layer) in _REPLACEMENTS:
            layer.__class__ = _REPLACEMENTS[type(layer)]


def _to_channels_last(weight: torch.Tensor) -> torch.Tensor:
    return weight.clone(memory_format=torch.channels_last_3d)


class _Conv3d(nn.Conv3d):
    """A channels-last weight makes cuDNN return a channels-last output for any input."""

    def _conv_forward(
        self, input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        if torch.compiler.is_compiling():
            weight = _to_channels_last(weight)
        return super()._conv_forward(input, weight, bias)


class _ConvTranspose3d(nn.ConvTranspose3d):
    def forward(self, input: torch.Tensor, output_size: Any = None) -> torch.Tensor:
        if output_size is not None or not torch.compiler.is_compiling():
            return super().forward(input, output_size)
        return functional.conv_transpose3d(
            input,
            _to_channels_last(self.weight),
            self.bias,
            self.stride,
            self.padding,  # type: ignore[arg-type]  # a transposed convolution has no string padding
            self.output_padding,
            self.groups,
            self.dilation,
        )


class _InstanceNorm3d(nn.InstanceNorm3d):
    """torch's version merges the batch and channel axes, which forces a channels-first copy."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if self.track_running_stats or not torch.compiler.is_compiling():
            return super().forward(input)
        values = input.float()
        variance, mean = torch.var_mean(values, SPATIAL_AXES, correction=0, keepdim=True)
        output = (values - mean) * torch.rsqrt(variance + self.eps)
        if self.weight is not None:
            output = output * self.weight.view(-1, 1, 1, 1)
        if self.bias is not None:
            output = output + self.bias.view(-1, 1, 1, 1)
        return output.to(input.dtype)


_REPLACEMENTS: dict[type, type[nn.Module]] = {
    nn.Conv3d: _Conv3d,
    nn.ConvTranspose3d: _ConvTranspose3d,
    nn.InstanceNorm3d: _InstanceNorm3d,
}
