"""The model directory, which contains everything that prediction needs."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from fedrad_common import __version__
from fedrad_common.config.study import Study
from fedrad_common.errors import UserError
from fedrad_common.metrics.calibration import Calibration
from fedrad_common.metrics.summary import Summary
from fedrad_common.models.card import render_model_card
from fedrad_common.planning.plan import Plan
from fedrad_common.registry import NetworkEntry, get_entry
from fedrad_common.storage import (
    Migrations,
    VersionedModel,
    add_fields,
    try_hard_link,
    write_atomically,
    write_text,
)

if TYPE_CHECKING:
    from torch import nn

Weights = dict[str, np.ndarray]


class ModelDescription(VersionedModel):
    """The contents of `model.json`."""

    migrations: ClassVar[Migrations] = {
        1: add_fields(has_classifier=False, calibration=None),
        2: add_fields(test=None),
        3: add_fields(),  # only the plan changed
    }
    version: int = 4
    fedrad: str = __version__
    study: Study
    plan: Plan
    round: int
    validation: Summary | None = None
    test: Summary | None = None  # pooled in a run directory; at a site, that site's scores
    has_classifier: bool = False
    calibration: Calibration | None = None


@dataclass
class Model:
    """A trained model. `source` names its origin in error messages."""

    description: ModelDescription
    weights: Weights
    classifier: Weights = field(default_factory=dict)  # fitted at a site, on the network's features
    source: str = "the model that was sent"

    def load_network(self) -> nn.Module:
        """Return the network in evaluation mode. Raises `UserError` if the weights do not match."""
        from fedrad_common.networks.weights import load_weights  # imports torch

        network = build_network(self.description.study, self.description.plan)
        try:
            load_weights(network, self.weights)
        except ValueError:
            raise UserError(
                f"In {self.source}, model.safetensors does not match model.json. "
                "Copy both from the same run."
            ) from None
        return network.eval()

    def save(self, directory: Path, identical_weights_path: Path | None = None) -> None:
        """Write the model's files, hard-linking to `identical_weights_path` where possible.

        During a run, writing the checkpoint's weights again would take a tenth of an empty round.
        """
        self.description.has_classifier = bool(self.classifier)
        if self.classifier:
            save_weights(directory / "classifier.safetensors", self.classifier)
        weights_path = directory / "model.safetensors"
        if not (identical_weights_path and try_hard_link(weights_path, identical_weights_path)):
            save_weights(weights_path, self.weights)
        self.description.save(directory / "model.json")
        write_text(directory / "MODEL_CARD.md", render_model_card(self))

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Read a model directory. Raises `UserError` if it is not one, or a file is corrupt."""
        if not (directory / "model.json").is_file():
            subdirectory = directory / "model"
            remedy = "Give the `model` directory of a run."
            if subdirectory.is_dir():
                remedy = f"Did you mean {subdirectory}?"
            raise UserError(f"{directory} has no model.json, so it is not a model. {remedy}")
        description = ModelDescription.load(directory / "model.json")
        weights = read_weights(directory / "model.safetensors")
        model = cls(description, weights, source=str(directory))
        if description.has_classifier:
            model.classifier = read_weights(directory / "classifier.safetensors")
        return model


def build_network(study: Study, plan: Plan) -> nn.Module:
    """Return the planned network with random weights, in the task's and the strategy's wrappers."""
    build = resolve_name(get_entry(NetworkEntry, plan.network.name).build)
    network = build(plan.network.shape, **plan.network.options)
    network = study.task_definition.wrap_network(network, plan)
    strategy_wrapper = study.strategy_entry.network_wrapper
    if strategy_wrapper:
        network = resolve_name(strategy_wrapper)(network, plan, **study.strategy.options)
    return network


def save_weights(path: Path, weights: Weights) -> None:
    """Write `weights` atomically in safetensors format. Raises `OSError` if writing fails."""
    with write_atomically(path) as temporary_path:
        try:
            save_file(weights, temporary_path)
        except SafetensorError as error:  # errno is available only in the message
            match = re.search(r"os error (\d+)", str(error))
            if not match:
                raise
            error_number = int(match[1])
            raise OSError(error_number, os.strerror(error_number)) from error


def read_weights(path: Path) -> Weights:
    """Read a safetensors file. Raises `UserError` if it is corrupt."""
    try:
        return load_file(path, backend="pread")  # a memory-mapped file would add to resident memory
    except SafetensorError as error:
        raise UserError(f"{path} is damaged ({error}). Restore it from a copy.") from None
