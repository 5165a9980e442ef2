"""MONAI's SegResNet, as wide as the plan says."""

from monai.networks.nets import SegResNet
from torch import nn

from fedrad_common.networks.shape import NetworkShape


def build(shape: NetworkShape) -> nn.Module:
    return SegResNet(
        in_channels=shape.in_channels,
        out_channels=shape.out_channels,
        init_filters=shape.widths[0],
        blocks_down=(1, 2, 2),
        blocks_up=(1, 1),
    )
