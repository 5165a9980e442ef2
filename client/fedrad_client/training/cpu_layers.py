"""Layers that compute the same functions as torch's, but faster or more accurately on a CPU."""

import torch
from torch import nn

from fedrad_client.training.avx2_convolution import Avx2Convolution

MIN_BFLOAT16_SIDE = 3
# torch uses oneDNN for a single sample only if its channels and first two sides exceed this.
ONEDNN_ELEMENT_THRESHOLD = 20_480
_HAS_FAST_ONEDNN = (
    torch.backends.mkldnn.is_available() and "AVX" in torch.backends.cpu.get_cpu_capability()
)
_IS_AVX2 = torch.backends.cpu.get_cpu_capability() == "AVX2"


def adapt_to_cpu(network: nn.Module) -> None:
    """Replace the classes of the supported layers in place. The state dict is unchanged."""
    for layer in network.modules():
        if type(layer) is nn.InstanceNorm3d and not layer.track_running_stats:
            layer.__class__ = _ChannelsLastInstanceNorm
        elif type(layer) in _REPLACEMENTS:
            layer.__class__ = _REPLACEMENTS[type(layer)]


def _uses_float32_onednn(input: torch.Tensor) -> bool:
    return (
        _HAS_FAST_ONEDNN and input.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    )


def _to_channels_last(values: torch.Tensor) -> torch.Tensor:
    return values.contiguous(memory_format=torch.channels_last_3d)


class _ChannelsLastInstanceNorm(nn.InstanceNorm3d):
    """Normalises a single sample with batch norm, which is the same function.

    CPU convolutions work channels-last and torch's instance norm channels-first, which costs two
    copies for each layer. Batch norm needs none.
    """

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if len(input) > 1:
            return super().forward(input)
        return nn.functional.batch_norm(
            _to_channels_last(input), None, None, self.weight, self.bias, True, 0, self.eps
        )


class _ThinMapGuard(nn.Module):
    """Convolves feature maps with a side of one or two voxels in float32.

    On such maps, torch 2.13's native bfloat16 kernels can return wrong outputs and read
    uninitialised memory into their gradients. Later versions are unverified, since that needs a
    processor with BF16. The maps are tiny, so float32 costs little.
    """

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if min(input.shape[2:]) >= MIN_BFLOAT16_SIDE:
            return super().forward(input)
        with torch.autocast("cpu", enabled=False):
            return super().forward(input.float())


class _Conv3d(_ThinMapGuard, nn.Conv3d):
    """Selects the fastest float32 kernel.

    Gradients take half the time channels-last. For a single small sample, torch 2.15 bypasses
    oneDNN for a kernel that is up to seven times slower, unless the input is in oneDNN's layout.
    """

    def _supports_avx2_kernel(self, input: torch.Tensor) -> bool:
        return (
            {*self.stride, *self.dilation, *self.padding, self.groups} == {1}
            and (self.kernel_size, self.padding_mode) == ((3, 3, 3), "zeros")
            # On the smallest maps, transposing the weights costs more than the kernel saves.
            and input.shape[2:].numel() > 2 * self.in_channels
        )

    def _conv_forward(
        self, input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        if not (_uses_float32_onednn(input) and min(input.shape[-3:]) >= MIN_BFLOAT16_SIDE):
            return super()._conv_forward(input, weight, bias)
        if len(input) > 1 or input.shape[:4].numel() > ONEDNN_ELEMENT_THRESHOLD:
            return super()._conv_forward(_to_channels_last(input), weight, bias)
        if _IS_AVX2 and self._supports_avx2_kernel(input):
            return Avx2Convolution.apply(_to_channels_last(input), weight, bias)
        if (
            max(self.kernel_size) > 1
            and self.padding_mode == "zeros"
            and isinstance(self.padding, tuple)
        ):
            return super()._conv_forward(input.to_mkldnn(), weight, bias).to_dense()
        return super()._conv_forward(input, weight, bias)


class _ConvTranspose3d(_ThinMapGuard, nn.ConvTranspose3d):
    """Returns channels-last, since concatenation with a skip connection propagates the layout."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        output = super().forward(input)
        return _to_channels_last(output) if _uses_float32_onednn(input) else output


class _Conv2d(_ThinMapGuard, nn.Conv2d):
    pass


_REPLACEMENTS: dict[type, type[nn.Module]] = {
    nn.Conv2d: _Conv2d,
    nn.Conv3d: _Conv3d,
    nn.ConvTranspose3d: _ConvTranspose3d,
}
