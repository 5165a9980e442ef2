"""One DP-SGD step on eight patients, against Opacus's hooks and optimiser as its guide sets up.

Both sides use the same network, loss, clipping and AdamW. Only fedrad's noise is cryptographic.
"""

import math
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median

import torch
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer
from torch import nn

from benchmarks.harness import Comparison
from fedrad_client.tasks.segmentation.loss import SegmentationLoss
from fedrad_client.training.acceleration import accelerate_loss
from fedrad_client.training.device import Device
from fedrad_client.training.dp_sgd import PrivateGradients
from fedrad_client.training.loop import Batch, Schedule, Trainer
from fedrad_client.training.optimizer import OptimizerSettings
from fedrad_client.training.strategies import FedAvg
from fedrad_common.memory import retain_freed_memory
from fedrad_common.networks import segmentation
from fedrad_common.networks.shape import NetworkShape
from fedrad_common.networks.weights import get_weights

PATIENT_COUNT, PATCH_SIZE = 8, (48, 64, 48)
CPU_STEP_COUNT, GPU_STEP_COUNT, REPEAT_COUNT = 2, 20, 3
CLIP = NOISE_MULTIPLIER = 1.0
WIDTHS = {"unet": [16, 32, 64, 128, 256], "compact_unet": [12, 24, 48]}


def _build_network(name: str) -> nn.Module:
    level_count = len(WIDTHS[name])
    strides = [[1, 1, 1], *[[2, 2, 2]] * (level_count - 1)]
    shape = NetworkShape(1, 3, WIDTHS[name], strides, [[3, 3, 3]] * level_count)
    return getattr(segmentation, name)(shape)


def _prepare_fedrad(name: str, device: Device, batch: Batch, steps: int) -> Callable[[], object]:
    network = device.prepare_network(_build_network(name))
    criterion = SegmentationLoss([1, 1], cross_entropy_weight=1).to(device.torch_device)
    trainer = Trainer(FedAvg(network), device, Schedule(1e-3, 1), OptimizerSettings("adamw", 0.01))
    patients = [
        {key: tensor[index : index + 1] for key, tensor in batch.items()}
        for index in range(PATIENT_COUNT)
    ]
    gradients = PrivateGradients(CLIP, NOISE_MULTIPLIER, PATIENT_COUNT)
    weights = get_weights(network)

    def compute_loss(network: nn.Module, batch: Batch) -> torch.Tensor:
        with device.autocast():
            logits = network(batch["image"])
        return criterion(logits, batch["labels"])

    loss = accelerate_loss(compute_loss, device, math.prod(PATCH_SIZE), steps * PATIENT_COUNT)
    return lambda: trainer.train_round(1, weights, [patients] * steps, steps, loss, gradients)


def _prepare_opacus(name: str, device: Device, batch: Batch, steps: int) -> Callable[[], object]:
    network = GradSampleModule(_build_network(name).to(device.torch_device))
    criterion = SegmentationLoss([1, 1], cross_entropy_weight=1).to(device.torch_device)
    optimizer = DPOptimizer(
        torch.optim.AdamW(network.parameters(), fused=True),
        noise_multiplier=NOISE_MULTIPLIER,
        max_grad_norm=CLIP,
        expected_batch_size=PATIENT_COUNT,
    )

    def run_steps() -> None:
        for _ in range(steps):
            logits, labels = network(batch["image"]).split(1), batch["labels"].split(1)
            torch.stack(list(map(criterion, logits, labels, strict=True))).mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    return run_steps


def run_comparisons(scratch: Path, data_directory: Path | None) -> Iterator[Comparison]:
    """Yield the seconds per step of each network, in float32 and in any mixed precision."""
    retain_freed_memory()
    warnings.filterwarnings("ignore", "Full backward hook")
    float32, mixed = Device.from_name(mixed_precision=False), Device.from_name()
    steps = GPU_STEP_COUNT if float32.is_gpu else CPU_STEP_COUNT
    batch = {
        "image": torch.randn(PATIENT_COUNT, 1, *PATCH_SIZE, device=float32.torch_device),
        "labels": torch.randint(3, (PATIENT_COUNT, *PATCH_SIZE), device=float32.torch_device),
    }
    for name in WIDTHS:
        fedrad_runs = {each: _prepare_fedrad(name, each, batch, steps) for each in (float32, mixed)}
        runs = {"peer": _prepare_opacus(name, float32, batch, steps), **fedrad_runs}
        seconds: dict[object, list[float]] = {side: [] for side in runs}
        for _ in range(REPEAT_COUNT + 1):  # the first is a warm-up
            for side, run_steps in runs.items():
                start_time = time.perf_counter()
                run_steps()
                if float32.is_gpu:
                    torch.cuda.synchronize()
                seconds[side].append((time.perf_counter() - start_time) / steps)
        for device in fedrad_runs:
            yield Comparison(
                f"DP step, {name}, {device}",
                "Opacus, float32",
                ours=median(seconds[device][1:]),
                theirs=median(seconds["peer"][1:]),
                unit="s",
            )
