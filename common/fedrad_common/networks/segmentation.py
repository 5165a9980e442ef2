"""The segmentation networks, built to a planned shape.

All use instance normalization: batch statistics would mix patients, and differ by scanner.
The `width` option is already part of the shape when it reaches a builder.

An exported bundle contains a copy of this file, so it must not import fedrad at run time.
"""

from __future__ import annotations

from itertools import pairwise
from typing import TYPE_CHECKING, Any

import torch
from monai.networks import nets
from torch import nn
from torch.nn import functional

if TYPE_CHECKING:
    from fedrad_common.networks.shape import NetworkShape

# Labelled voxels are rare. Starting from that prior saves the first rounds from learning it.
INITIAL_LABEL_LOGIT = -4.0
MAX_RESIDUAL_BLOCK_COUNT = 2


class ResidualUNet(nn.Module):
    """A U-Net with a residual encoder, additive skip connections and deep supervision.

    If the shape's first stride is over 1, no convolution runs at full resolution, and the output
    layer is a transposed convolution. In training mode the result is a list: the logits at full
    resolution, and those of the second level.
    """

    def __init__(self, shape: NetworkShape) -> None:
        super().__init__()
        widths, kernels = shape.widths, shape.kernels
        strides: Any = shape.strides
        input_widths = [shape.in_channels, *widths]
        first_depth = int(max(strides[0]) > 1)
        self.down = nn.ModuleList(map(_build_convolution, input_widths, widths, kernels, strides))
        self.encoder = nn.ModuleList(
            nn.ModuleList(
                _build_convolution(width, width, kernel)
                for _ in range(min(depth, MAX_RESIDUAL_BLOCK_COUNT))
            )
            for depth, (width, kernel) in enumerate(zip(widths, kernels, strict=True), first_depth)
        )
        self.up = nn.ModuleList(
            nn.ConvTranspose3d(coarse, fine, stride, stride, bias=False)
            for (fine, coarse), stride in zip(pairwise(widths), strides[1:], strict=True)
        )
        self.decoder = nn.ModuleList(map(_build_convolution, widths[:-1], widths, kernels))
        self.auxiliary = nn.Conv3d(widths[1], shape.out_channels, 1)
        self.out = nn.ConvTranspose3d(widths[0], shape.out_channels, strides[0], strides[0])

    def forward(self, image: torch.Tensor) -> torch.Tensor | list[torch.Tensor]:
        features, skips = image, []
        for down, blocks in zip(self.down, self.encoder, strict=True):
            features = functional.leaky_relu(down(features))
            for block in blocks.children():
                features = functional.leaky_relu(features + block(features))
            skips.append(features)
        for level in reversed(range(len(self.up))):
            coarse = features
            features = functional.leaky_relu(
                self.decoder[level](self.up[level](coarse) + skips[level])
            )
        logits = self.out(features)
        return [logits, self.auxiliary(coarse)] if self.training else logits


def residual_unet(shape: NetworkShape, width: int | None = None) -> nn.Module:
    """Build the default network."""
    return _set_label_prior(ResidualUNet(shape), "out.bias", "auxiliary.bias")


def dynunet(shape: NetworkShape, width: int | None = None) -> nn.Module:
    """Build MONAI's DynUNet, the network of nnU-Net."""
    network = nets.DynUNet(
        spatial_dims=3,
        in_channels=shape.in_channels,
        out_channels=shape.out_channels,
        kernel_size=shape.kernels,
        strides=shape.strides,
        upsample_kernel_size=shape.strides[1:],
        filters=shape.widths,
    )
    return _set_label_prior(network, "output_block.conv.conv.bias")


def unet(shape: NetworkShape, width: int | None = None) -> nn.Module:
    """Build MONAI's U-Net, with two residual units in each level."""
    network = nets.UNet(
        spatial_dims=3,
        in_channels=shape.in_channels,
        out_channels=shape.out_channels,
        channels=shape.widths,
        strides=shape.strides[1:],  # type: ignore[arg-type]  # MONAI also takes one per axis
        num_res_units=2,
    )
    return _set_label_prior(network, "model.2.1.conv.unit0.conv.bias")


def attention_unet(shape: NetworkShape, width: int | None = None) -> nn.Module:
    """Build MONAI's Attention U-Net, with instance normalization in place of batch norm."""
    network = nets.AttentionUnet(
        spatial_dims=3,
        in_channels=shape.in_channels,
        out_channels=shape.out_channels,
        channels=shape.widths,
        strides=shape.strides[1:],  # type: ignore[arg-type]
    )
    for name, layer in list(network.named_modules()):
        if isinstance(layer, nn.BatchNorm3d):
            network.set_submodule(name, nn.InstanceNorm3d(layer.num_features, affine=True))
    return _set_label_prior(network, "model.2.conv.bias")


class CompactUNet(nn.Module):
    """One convolution per level in the encoder and in the decoder, from the second level down.

    Under DP every weight gets noise, so few weights learn more than many, and the finest level
    would add more cost than detail.
    """

    def __init__(self, shape: NetworkShape) -> None:
        super().__init__()
        widths, kernels, strides = shape.widths[1:], shape.kernels[1:], shape.strides[1:]
        input_widths = [shape.in_channels, *widths]
        self.down = nn.ModuleList(
            map(_build_activated_convolution, input_widths, widths, kernels, strides)
        )
        joined = [fine + coarse for fine, coarse in pairwise(widths)]
        self.up = nn.ModuleList(map(_build_activated_convolution, joined, widths, kernels))
        self.out = nn.Conv3d(widths[0], shape.out_channels, 1)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        levels = [image]
        for block in self.down:
            levels.append(block(levels[-1]))
        features = levels.pop()
        for block in reversed(self.up):
            skip = levels.pop()
            features = block(torch.cat([skip, _upsample(features, skip)], dim=1))
        return _upsample(self.out(features), image)


def compact_unet(shape: NetworkShape, width: int | None = None) -> nn.Module:
    """Build the default network under patient-level DP."""
    return _set_label_prior(CompactUNet(shape), "out.bias")


def swin_unetr(
    shape: NetworkShape, feature_size: int | None = None, window_size: int = 7
) -> nn.Module:
    """Build MONAI's Swin UNETR, whose `feature_size` must be a multiple of 12."""
    network = nets.SwinUNETR(
        in_channels=shape.in_channels,
        out_channels=shape.out_channels,
        feature_size=feature_size or 12 * max(1, round(shape.widths[0] / 12 - 0.25)),
        window_size=window_size,
    )
    return _set_label_prior(network, "out.conv.conv.bias")


def _build_convolution(
    input_width: int, output_width: int, kernel: Any, stride: Any = 1
) -> nn.Sequential:
    padding: Any = [side // 2 for side in kernel]
    return nn.Sequential(
        nn.Conv3d(input_width, output_width, kernel, stride, padding, bias=False),
        nn.InstanceNorm3d(output_width, affine=True),
    )


def _build_activated_convolution(*arguments: Any) -> nn.Sequential:
    return _build_convolution(*arguments).append(nn.LeakyReLU())


def _upsample(coarse: torch.Tensor, fine: torch.Tensor) -> torch.Tensor:
    return functional.interpolate(coarse, fine.shape[2:], mode="trilinear")


@torch.no_grad()
def _set_label_prior(network: nn.Module, *bias_names: str) -> nn.Module:
    for name in bias_names:
        network.get_parameter(name)[1:] = INITIAL_LABEL_LOGIT
    return network
