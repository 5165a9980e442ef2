"""Exports a model as one ONNX file, with `model.json` in its metadata."""

import logging
import warnings
from importlib.util import find_spec
from pathlib import Path

import torch

from fedrad_client.export.exportable import load_exportable_model
from fedrad_client.tasks.export_specs import OnnxGraph
from fedrad_common.errors import UserError
from fedrad_common.storage import write_atomically

MAX_PROBABILITY_ERROR = 1e-2


def export_onnx(model: Path, out: Path) -> None:
    """Write the model in the directory `model` to the new file `out`, and verify it.

    Raises `UserError` if the task has no ONNX graph, or ONNX Runtime's results differ from torch's.
    """
    if not all(map(find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise UserError("ONNX export needs more packages: pip install onnx onnxruntime onnxscript")
    if out.exists():
        raise UserError(f"--out ({out}) already exists. Specify a new file, such as model.onnx.")
    task, description, network = load_exportable_model(model)
    graph = task.create_onnx_graph(network, description)
    if graph is None:
        raise UserError(
            f"{model} cannot be exported: the task '{description.study.task}' has no ONNX graph. "
            "Use `fedrad predict`."
        )
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            graph.module,
            graph.example_inputs,
            input_names=graph.input_names,
            output_names=graph.output_names,
            dynamic_shapes=graph.dynamic_shapes,
            verbose=False,
        )
    assert program
    program.model.metadata_props["fedrad"] = description.model_dump_json()
    with write_atomically(out) as temporary_path:
        program.save(temporary_path, external_data=False)
        if not _matches_module(temporary_path, graph):
            raise UserError(
                f"The ONNX graph of {description.plan.network.name} gives different results from "
                "the network. Use another --format, or `fedrad predict`."
            )


@torch.no_grad()
def _matches_module(path: Path, graph: OnnxGraph) -> bool:
    """Return whether the file at `path` reproduces `graph.module` on all of its test inputs."""
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    for inputs in graph.test_inputs:
        pairs = zip(graph.input_names, inputs, strict=True)
        outputs = session.run(None, {name: tensor.numpy() for name, tensor in pairs})
        actual = [torch.from_numpy(output) for output in outputs]
        expected = graph.module(*inputs)
        if isinstance(expected, torch.Tensor):
            expected = [expected]
        error = graph.to_probabilities(actual) - graph.to_probabilities(expected)
        if not error.abs().max() < MAX_PROBABILITY_ERROR:  # also true for NaN
            return False
    return True
