"""Selection of a loss's execution mode, and compilation on a CPU. `test_gpu.py` runs on a GPU."""

import copy
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd

from fedrad_client.site.local_trainer import create_training_loss
from fedrad_client.training.acceleration import CompiledLoss, accelerate_loss
from fedrad_client.training.cuda_graph import CudaGraphLoss
from fedrad_client.training.device import Device
from fedrad_client.training.gpu_layers import adapt_to_gpu
from fedrad_common import registry
from tests.support import nodules, scans

GPU = Device(torch.device("cuda"), torch.bfloat16)
SMALL_BATCH_VOXELS, LARGE_BATCH_VOXELS = 2 * 40**3, 2 * 128**3


def compute_loss(network, batch):
    return (network(batch["image"]) - batch["image"]).square().mean()


@pytest.mark.parametrize(
    ("device", "batch_voxels", "step_count", "expected_type"),
    [
        (GPU, SMALL_BATCH_VOXELS, 10, CudaGraphLoss),
        (GPU, LARGE_BATCH_VOXELS, 10_000, CompiledLoss),
        (GPU, LARGE_BATCH_VOXELS, 500, type(compute_loss)),
        (replace(GPU, mixed_dtype=torch.float16), SMALL_BATCH_VOXELS, 10, type(compute_loss)),
        (Device.from_name("cpu"), LARGE_BATCH_VOXELS, 10_000, type(compute_loss)),
    ],
)
def test_the_mode_depends_on_device_and_run_size(device, batch_voxels, step_count, expected_type):
    assert type(accelerate_loss(compute_loss, device, batch_voxels, step_count)) is expected_type


def test_only_studies_whose_entries_are_all_static_are_accelerated(monkeypatch):
    def create_loss(study):
        task = SimpleNamespace(study=study, device=GPU, compute_loss=compute_loss)
        plan = SimpleNamespace(batch_size=2, patch_size=[40] * 3, rounds=2, samples_per_case=4)
        plan.schedule = SimpleNamespace(steps_per_round=None)
        return create_training_loss(task, plan, 10)

    plugins = [
        registry.NetworkEntry(name="mine", build="", tasks=("segmentation",)),
        registry.StrategyEntry(name="mine", server="", site=""),
    ]
    built_in = registry.list_entries(registry.Entry)
    monkeypatch.setattr(registry, "_load_entries", lambda: built_in + plugins)
    assert isinstance(create_loss(scans.create_study()), CudaGraphLoss)
    assert create_loss(scans.create_study(network="mine")) is compute_loss
    assert create_loss(scans.create_study(strategy="mine")) is compute_loss
    assert create_loss(nodules.create_study()) is compute_loss


@pytest.fixture
def set_backend(monkeypatch):
    """Replace Inductor, which would need a C++ compiler and a minute."""
    compile_function = torch.compile
    yield lambda backend: monkeypatch.setattr(
        torch, "compile", partial(compile_function, backend=backend, fullgraph=True)
    )
    torch.compiler.reset()


def check_compiled_loss(loss):
    """Assert that two calls of `loss` on GPU layers match the eager loss on torch's layers."""
    torch.manual_seed(0)
    original = nn.Sequential(
        nn.Conv3d(2, 4, 3, 2, 1, bias=False),
        nn.InstanceNorm3d(4, affine=True),
        nn.ConvTranspose3d(4, 2, 3, 2, 1, output_padding=1, bias=False),
        nn.InstanceNorm3d(2),
    )
    for parameter in original[1].parameters():
        nn.init.normal_(parameter)
    adapted = copy.deepcopy(original)
    adapt_to_gpu(adapted)
    for _ in range(2):
        batch = {"image": torch.randn(2, 2, 6, 8, 4) + 3}
        loss(adapted, batch).backward()
        compute_loss(original, batch).backward()
    for actual, expected in zip(adapted.parameters(), original.parameters(), strict=True):
        assert actual.is_contiguous() and actual.grad.is_contiguous()
        assert torch.allclose(actual.grad, expected.grad, atol=1e-5)


def test_a_compiled_loss_is_channels_last_and_matches_the_eager_one(set_backend):
    layouts = []

    def record_layouts(graph, _):
        for node in graph.graph.nodes:
            if node.target is torch.ops.aten.convolution.default:
                layouts.append(node.meta["val"].is_contiguous(memory_format=torch.channels_last_3d))
        return make_boxed_func(graph)

    set_backend(aot_autograd(fw_compiler=record_layouts))
    loss = CompiledLoss(compute_loss)
    check_compiled_loss(loss)
    assert not loss.has_failed
    assert layouts == [True, True]


@pytest.mark.parametrize("failing_compiler", ["fw_compiler", "bw_compiler"])
def test_a_compilation_failure_falls_back_with_one_warning(set_backend, caplog, failing_compiler):
    def fail(*_):
        raise OSError("Failed to find C compiler")

    compilers = dict.fromkeys(
        ("fw_compiler", "bw_compiler"), lambda graph, _: make_boxed_func(graph)
    )
    set_backend(aot_autograd(**compilers | {failing_compiler: fail}))
    check_compiled_loss(CompiledLoss(compute_loss))
    (warning,) = (record for record in caplog.records if "torch.compile failed" in record.msg)
    assert "Failed to find C compiler" in warning.getMessage()
