"""What the exporters need of a segmentation model: its ONNX graph and its MONAI bundle.

A bundle contains copies of fedrad's own preprocessing and inference, so their results are the same.
"""

from dataclasses import asdict
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from torch import nn

from fedrad_client.tasks.export_specs import BundleSpec, OnnxGraph
from fedrad_common.models.directory import ModelDescription
from fedrad_common.planning.plan import Plan
from fedrad_common.registry import NetworkEntry, get_entry

_NETWORKS_MODULE = "fedrad_common.networks.segmentation"
_SCRIPTS = {
    "__init__": "fedrad_client.tasks.segmentation.bundle_scripts",
    "steps": "fedrad_client.tasks.segmentation.bundle_scripts.steps",
    "preprocessing": "fedrad_client.imaging.preprocessing",
    **{
        name: f"fedrad_client.tasks.segmentation.{name}"
        for name in ("inference", "blending", "components", "resizing")
    },
    "networks": _NETWORKS_MODULE,
}
_README = """\
# {name}

A segmentation model trained with fedrad. Research software, not a medical device.

In this directory, with MONAI, nibabel, SciPy, einops and fire installed:

    python -m monai.bundle run --config_file configs/inference.json \\
        --dataset_dir DIRECTORY_OF_NIFTI_SCANS --output_dir predictions

`configs/metadata.json` names the labels. Several channels go in one 4D file.
"""


def create_segmentation_graph(network: nn.Module, plan: Plan) -> OnnxGraph:
    """Return the graph from a preprocessed `image` (1, channel, x, y, z) to `logits`."""

    def create_inputs(size: np.ndarray) -> tuple[torch.Tensor]:
        return (torch.randn(1, plan.network.shape.in_channels, *size.tolist()),)

    patch_size = np.array(plan.patch_size)
    multiple = np.array(plan.patch_multiple or 0)
    dynamic_axes = (2, 3, 4) if plan.patch_multiple else ()
    return OnnxGraph(
        module=network,
        input_names=["image"],
        output_names=["logits"],
        example_inputs=create_inputs(np.maximum(patch_size, 2 * multiple)),
        test_inputs=[create_inputs(patch_size), create_inputs(patch_size + multiple)],
        to_probabilities=lambda outputs: outputs[0].softmax(1),
        dynamic_shapes=(dict.fromkeys(dynamic_axes, torch.export.Dim.AUTO),),
    )


def create_segmentation_bundle(description: ModelDescription) -> BundleSpec:
    """Return a bundle that converts NIfTI scans to label maps."""
    return BundleSpec(
        inference_config=_create_inference_config(description),
        metadata=_create_metadata(description),
        scripts=_SCRIPTS,
        readme=_README.format(name=description.study.name),
    )


def _create_inference_config(description: ModelDescription) -> dict[str, Any]:
    # No user input may go in here, because a bundle evaluates strings that start with `$`.
    network = description.plan.network
    builder = get_entry(NetworkEntry, network.name).build.replace(
        _NETWORKS_MODULE, "scripts.networks"
    )
    return {
        "imports": ["$import glob", "$import torch"],
        "bundle_root": ".",
        "dataset_dir": "images",
        "output_dir": "$@bundle_root + '/predictions'",
        "datalist": "$sorted(glob.glob(glob.escape(@dataset_dir) + '/*.nii*'))",
        "device": "$torch.device('cuda' if torch.cuda.is_available() else 'cpu')",
        "description": {
            "_target_": "scripts.steps.read_description",
            "bundle_root": "@bundle_root",
        },
        "network_def": {
            "_target_": "scripts.steps.build_network",
            "builder": builder,
            "description": "@description",
        },
        "network": "$@network_def.to(@device).eval()",
        "preprocessing": {"_target_": "LoadImage", "ensure_channel_first": True},
        "inferer": {"_target_": "scripts.steps.Segmenter", "description": "@description"},
        "postprocessing": {
            "_target_": "SaveImage",
            "output_dir": "@output_dir",
            "output_postfix": "",
            "output_dtype": "uint16",
            "separate_folder": False,
        },
        "initialize": [
            "$@network.load_state_dict("
            "torch.load(@bundle_root + '/models/model.pt', weights_only=True))"
        ],
        "run": [
            "$[@postprocessing(@inferer(@preprocessing(path), lambda x: @network(x.to(@device))))"
            ".shape for path in @datalist]"
        ],
    }


def _create_metadata(description: ModelDescription) -> dict[str, Any]:
    study, plan, shape = description.study, description.plan, asdict(description.plan.network.shape)
    patch = {
        "type": "image",
        "spatial_shape": plan.patch_size,
        "dtype": "float32",
        "is_patch_data": True,
    }
    return {
        "required_packages_version": {
            name: version(name) for name in ("nibabel", "scipy", "einops")
        },
        "task": "Segmentation",
        "label_values": study.labels,
        "network_data_format": {
            "inputs": {
                "image": patch
                | {
                    "format": "magnitude",
                    "modality": plan.modality,
                    "num_channels": shape["in_channels"],
                    "value_range": [],
                    "channel_def": dict(enumerate(plan.channel_names)),
                }
            },
            "outputs": {
                "pred": patch
                | {
                    "format": "segmentation",
                    "num_channels": shape["out_channels"],
                    "value_range": [],
                    "channel_def": dict(enumerate(["background", *study.label_names])),
                }
            },
        },
    }
