"""The entries that this package adds to fedrad. Their code is imported on first use."""

from typing import Annotated

from pydantic import Field

from fedrad_common.registry import NetworkEntry, StrategyEntry, TaskEntry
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
    TaskEntry(
        name="volume",
        definition="fedrad_lab.volume.definition:VolumeDefinition",
        site="fedrad_lab.volume.site:VolumeTask",
    ),
    NetworkEntry(name="volume-net", build="fedrad_lab.volume.network:build", tasks=("volume",)),
]
