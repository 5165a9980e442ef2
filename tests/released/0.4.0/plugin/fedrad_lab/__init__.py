"""What this package adds to fedrad. The code that an entry names is imported on first use."""

from typing import Annotated

from pydantic import Field

from fedrad_common.registry import NetworkEntry, StrategyEntry
from fedrad_common.settings_file import Section


class MomentumOptions(Section):
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.5


ENTRIES = [
    NetworkEntry(
        name="segresnet",
        build="fedrad_lab.network:build",
        tasks=("segmentation",),
        patch_multiple=4,  # it halves every axis twice
    ),
    StrategyEntry(
        name="fedavgm",
        server="fedrad_lab.strategy:FedAvgM",
        site="fedrad_client.training.strategies:FedAvg",  # the sites train as usual
        options=MomentumOptions,
    ),
]
