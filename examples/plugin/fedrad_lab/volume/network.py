"""Estimates the labelled fraction of a scan as the mean of per-voxel probabilities."""

from torch import nn

from fedrad_common.networks.shape import NetworkShape


def build(shape: NetworkShape) -> nn.Module:
    """Return a network from (batch, channel, x, y, z) to (batch,)."""
    return nn.Sequential(
        nn.Conv3d(shape.in_channels, shape.widths[0], 3, padding=1),
        nn.ReLU(),
        nn.Conv3d(shape.widths[0], 1, 1),
        nn.Sigmoid(),
        nn.AdaptiveAvgPool3d(1),
        nn.Flatten(start_dim=0),
    )
