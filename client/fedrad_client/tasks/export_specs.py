"""What a task provides to the exporters."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn


@dataclass(frozen=True, kw_only=True)
class OnnxGraph:
    """A module to export to ONNX, with inputs on which to verify the exported file."""

    module: nn.Module
    input_names: list[str]
    output_names: list[str]
    example_inputs: tuple[torch.Tensor, ...]
    test_inputs: Sequence[tuple[torch.Tensor, ...]]
    # Converts the outputs to the probabilities on which torch and ONNX Runtime must agree.
    to_probabilities: Callable[[Sequence[torch.Tensor]], torch.Tensor]
    dynamic_shapes: Any = None  # as for `torch.export.export`


@dataclass(frozen=True, kw_only=True)
class BundleSpec:
    """The task-specific contents of a MONAI bundle."""

    inference_config: Mapping[str, Any]  # configs/inference.json
    metadata: Mapping[str, Any]  # added to the common keys of configs/metadata.json
    scripts: Mapping[str, str]  # the module to copy to each scripts/NAME.py
    readme: str
