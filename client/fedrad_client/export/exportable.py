"""Loads a model for export."""

from pathlib import Path

from torch import nn

from fedrad_client.tasks.base import Task, create_task
from fedrad_client.training.device import Device
from fedrad_common.errors import UserError
from fedrad_common.models.directory import Model, ModelDescription


def load_exportable_model(directory: Path) -> tuple[Task, ModelDescription, nn.Module]:
    """Return the model's task, its description and its network, on the CPU.

    Raises `UserError` if its strategy wraps the network in code that no exported format contains.
    """
    model = Model.load(directory)
    study = model.description.study
    if study.strategy_entry.network_wrapper:
        raise UserError(
            f"{directory} cannot be exported: the strategy '{study.strategy.name}' adds a step to "
            "the network that only fedrad has. Use `fedrad predict`."
        )
    task = create_task(study, Device.from_name("cpu", mixed_precision=False))
    return task, model.description, model.load_network()
