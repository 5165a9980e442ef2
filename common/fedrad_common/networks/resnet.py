"""RFLM's network: ResNet18 with one CBAM after its last stage, and lesion size features.

Every network for the outcome task takes `(image, size)`, and ends in a linear layer named `head`.
"""

import math

import torch
from torch import nn

from fedrad_common.networks.cbam import CHANNEL_REDUCTION, SPATIAL_KERNEL_SIZE, Cbam
from fedrad_common.networks.shape import NetworkShape

SIZE_FEATURE_COUNT = 3
HIGH_PASS_GAIN = 4
CENTER_GAIN = 3
CENTER_SIGMA = 0.3  # relative to half of the image's side


def _build_conv_norm(
    in_channels: int, out_channels: int, kernel: int, stride: int
) -> nn.Sequential:
    # Batch norm would mix patients, and its statistics would be specific to one scanner.
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, kernel, stride, kernel // 2, bias=False),
        nn.GroupNorm(math.gcd(out_channels, 4), out_channels),
    )


def _expand_input(image: torch.Tensor) -> torch.Tensor:
    """Concatenate the image, a high-pass copy and a centre-weighted copy.

    Without them, the filters need thousands of steps to respond to texture as well as brightness,
    or to the lesion's central position.
    """
    high_pass = image - nn.functional.avg_pool2d(image, 3, 1, 1, count_include_pad=False)
    squares = torch.linspace(-1, 1, image.shape[-1], device=image.device) ** 2
    center = (image + 1) * torch.exp(-(squares[:, None] + squares) / (2 * CENTER_SIGMA**2))
    return torch.cat([image, HIGH_PASS_GAIN * high_pass, CENTER_GAIN * center], dim=1)


def _build_cbam(channels: int) -> Cbam:
    hidden_size = max(channels // CHANNEL_REDUCTION, 2)
    return Cbam(
        nn.Sequential(
            nn.Conv2d(channels, hidden_size, 1, bias=False),
            nn.ReLU(),
            nn.Conv2d(hidden_size, channels, 1, bias=False),
        ),
        nn.Conv2d(2, 1, SPATIAL_KERNEL_SIZE, padding=SPATIAL_KERNEL_SIZE // 2, bias=False),
    )


class _ResidualBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        self.first = _build_conv_norm(in_channels, out_channels, 3, stride)
        self.second = _build_conv_norm(out_channels, out_channels, 3, 1)
        self.shortcut = (
            _build_conv_norm(in_channels, out_channels, 1, 2) if stride > 1 else nn.Identity()
        )

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return (self.second(self.first(features).relu()) + self.shortcut(features)).relu()


class ResNet18(nn.Module):
    """Maps images (batch, channel, x, y) and sizes (batch, 3) to class logits.

    The planner has already applied `width` to `shape`.
    """

    def __init__(self, shape: NetworkShape, width: int | None = None, cbam: bool = True) -> None:
        super().__init__()
        widths = shape.widths
        self.stem = nn.Sequential(
            _build_conv_norm(3 * shape.in_channels, widths[0], shape.kernels[0][0], 2),
            nn.ReLU(),
            nn.MaxPool2d(3, 2, 1) if shape.strides[0][0] > 2 else nn.Identity(),
        )
        self.stages = nn.Sequential(
            *(
                nn.Sequential(
                    _ResidualBlock(in_channels, out_channels, stride),
                    _ResidualBlock(out_channels, out_channels, 1),
                )
                for in_channels, out_channels, stride in zip(
                    [widths[0], *widths], widths, (1, 2, 2, 2), strict=False
                )
            )
        )
        self.attention = _build_cbam(widths[-1]) if cbam else None
        self.head = nn.Linear(widths[-1] + SIZE_FEATURE_COUNT, shape.out_channels)

    def forward(self, image: torch.Tensor, size: torch.Tensor) -> torch.Tensor:
        features = self.stages(self.stem(_expand_input(image)))
        if self.attention is not None:
            features = self.attention(features).features
        return self.head(torch.cat([features.mean((2, 3)), size], dim=1))
