"""The convolutional block attention module (CBAM, Woo et al. 2018), in 2D or 3D."""

from typing import NamedTuple

import torch
from torch import nn

CHANNEL_REDUCTION = 16
SPATIAL_KERNEL_SIZE = 7


class AttentionOutput(NamedTuple):
    """The output of an attention module."""

    features: torch.Tensor
    spatial_attention: torch.Tensor | None = None
    auxiliary_logits: torch.Tensor | None = None  # of a module that also segments its input


class AttentionGates(nn.Module):
    """A channel gate and a spatial gate, which a subclass combines.

    `channel` maps pooled features (batch, channel, 1, ...) to logits of the same shape. `spatial`
    is a convolution from two channels to one.
    """

    def __init__(self, channel: nn.Module, spatial: nn.Module) -> None:
        super().__init__()
        self.channel = channel
        self.spatial = spatial

    def compute_spatial_attention(self, features: torch.Tensor) -> torch.Tensor:
        """Return a weight between 0 and 1 for each position, with shape (batch, 1, *spatial)."""
        pooled = torch.stack([features.mean(1), features.max(1).values], dim=1)
        return self.spatial(pooled).sigmoid()


class Cbam(AttentionGates):
    """Channel attention followed by spatial attention."""

    def forward(self, features: torch.Tensor) -> AttentionOutput:
        axes = tuple(range(2, features.ndim))
        mean_logits = self.channel(features.mean(axes, keepdim=True))
        max_logits = self.channel(features.amax(axes, keepdim=True))
        features = features * (mean_logits + max_logits).sigmoid()
        attention = self.compute_spatial_attention(features)
        return AttentionOutput(features * attention, attention)
