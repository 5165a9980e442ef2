"""Exports a model as a MONAI bundle."""

import json
import shutil
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from fedrad_client.export.exportable import load_exportable_model
from fedrad_common.errors import UserError
from fedrad_common.models.directory import ModelDescription
from fedrad_common.storage import require_empty_directory, write_text

_LICENSE = "scripts/ is under Apache-2.0. The study's consortium licenses the weights.\n"


def export_bundle(model: Path, out: Path) -> None:
    """Write the model in the directory `model` as a bundle in the empty directory `out`.

    Raises `UserError` if the model's task has no bundle.
    """
    task, description, network = load_exportable_model(model)
    spec = task.create_bundle_spec(description)
    if spec is None:
        has_onnx_graph = task.create_onnx_graph(network, description) is not None
        raise UserError(
            f"{model} cannot be exported: the task '{description.study.task}' has no MONAI bundle. "
            + ("Use `--format onnx`." if has_onnx_graph else "Use `fedrad predict`.")
        )
    require_empty_directory(out)
    description.save(out / "configs" / "model.json")
    metadata = {**_create_common_metadata(description), **spec.metadata}
    for name, config in (("inference", spec.inference_config), ("metadata", metadata)):
        write_text(out / "configs" / f"{name}.json", json.dumps(config, indent=2) + "\n")
    write_text(out / "docs" / "README.md", spec.readme)
    write_text(out / "LICENSE", _LICENSE)
    for name in ("scripts", "models"):
        (out / name).mkdir()
    for name, module in spec.scripts.items():
        module_spec = find_spec(module)
        assert module_spec and module_spec.origin
        shutil.copyfile(module_spec.origin, out / "scripts" / f"{name}.py")
    torch.save(network.state_dict(), out / "models" / "model.pt")


def _create_common_metadata(description: ModelDescription) -> dict[str, Any]:
    study, plan = description.study, description.plan
    return {
        "version": "1.0.0",
        "changelog": {"1.0.0": f"Round {description.round} of the study"},
        "monai_version": version("monai"),
        "pytorch_version": version("torch"),
        "numpy_version": version("numpy"),
        "name": study.name,
        "description": f"{plan.describe(description.study)}. "
        f"Trained with fedrad {description.fedrad}.",
        "authors": f"The sites of the study {study.name}",
        "copyright": "See LICENSE",
        "intended_use": "Research only. Not a medical device.",
    }
