"""Time of a training step under the plan for a GPU, on generated scans, in each execution mode.

The network, loss, optimiser and augmentation are those that the planner selects.
"""

import argparse
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedrad.demo import lesions, nodules, phantoms
from fedrad_client.data.cache import Sample
from fedrad_client.data.dataset import SiteDataset
from fedrad_client.site.local_trainer import create_trainer
from fedrad_client.sources.directory import DirectorySource
from fedrad_client.tasks.base import Task, create_task
from fedrad_client.training.acceleration import CompiledLoss
from fedrad_client.training.cuda_graph import CudaGraphLoss
from fedrad_client.training.device import Device
from fedrad_client.training.loop import TaskLoss
from fedrad_client.training.prefetch import prefetch_batches
from fedrad_common.config.study import Study
from fedrad_common.models.directory import build_network
from fedrad_common.networks.weights import get_weights
from fedrad_common.planning.fingerprint import compute_fingerprint
from fedrad_common.planning.plan import Capacity, Plan, create_plan

PATCH_SIZES = {"small": [48, 64, 48], "large": [128, 128, 128]}
WARMUP_STEPS, PROFILED_STEPS = 5, 3
MODES: dict[str, Callable[[TaskLoss], TaskLoss]] = {
    "eager": lambda loss: loss,
    "graph": CudaGraphLoss,
    "compiled": CompiledLoss,
    "compiled-graph": lambda loss: CudaGraphLoss(CompiledLoss(loss)),
}


class StepTimer:
    """Trains a new network with `loss`, and times its steps."""

    def __init__(self, task: Task, plan: Plan, samples: Sequence[Sample], loss: TaskLoss) -> None:
        self._task, self._plan, self._samples, self._loss = task, plan, samples, loss
        torch.manual_seed(0)
        network = task.device.prepare_network(build_network(task.study, plan))
        self._trainer, self._weights = create_trainer(task, plan, network), get_weights(network)
        self._rng = np.random.default_rng(0)
        self.mean_loss = float("nan")

    def time_steps(self, step_count: int, *, reuse_batch: bool = False) -> float:
        """Return the mean seconds per step of one round, including its loading of the weights."""
        rows = self._rng.integers(len(self._samples), size=(step_count, self._plan.batch_size))
        draws = ([self._samples[index] for index in row] for row in rows)
        created = self._task.create_batches(draws, self._plan, self._rng)
        batches = [next(created)] * step_count if reuse_batch else prefetch_batches(created)
        start_time = time.perf_counter()
        # Reading the mean loss synchronises with the GPU.
        self.mean_loss = self._trainer.train_round(
            1, self._weights, batches, step_count, self._loss
        )
        return (time.perf_counter() - start_time) / step_count


def _write_study(workload: str, site_directory: Path) -> Study:
    keys: dict[str, Any]
    if workload == "nodule":
        nodules.write_site(site_directory, 0, 20)
        keys = {"task": workload, "modality": "CT", "target": nodules.TARGET}
    elif workload == "outcome":
        lesions.write_site(site_directory, 0, {"": (30, 12)})
        keys = {"task": workload, "modality": "CT", "target": lesions.TARGET}
    else:
        patch_size = PATCH_SIZES[workload]
        side = max(patch_size) + 16
        phantoms.write_site(site_directory, 0, 3, (side,) * 3, (288 / side,) * 3)
        keys = {"task": "segmentation", "modality": "MR", "labels": phantoms.LABELS}
        keys["training"] = {"patch_size": patch_size, "batch_size": 2}
    return Study.from_dict({"name": workload} | keys)


def _open_workload(
    workload: str, device: Device, scratch: Path
) -> tuple[Task, Plan, Sequence[Sample]]:
    study = _write_study(workload, scratch / "site")
    task = create_task(study, device)
    files = {"cache_directory": scratch / "cache", "splits_file": scratch / "splits.json"}
    dataset = SiteDataset(DirectorySource(scratch / "site"), task.study, task, **files)
    fingerprint = compute_fingerprint(dataset.profiles.values())
    plan = create_plan(study, fingerprint, Capacity(device="cuda", memory_gb=80), 1)
    return task, plan, dataset.get_samples("train", plan)


def _print_profile(timer: StepTimer) -> None:
    with torch.profiler.profile() as profile:
        timer.time_steps(PROFILED_STEPS, reuse_batch=True)
    print(f"Profile of {PROFILED_STEPS} steps:")
    print(profile.key_averages().table("self_device_time_total", 25, max_name_column_width=50))


def main() -> None:
    """Print the step time of each mode as soon as it is known."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_step", description=__doc__)
    parser.add_argument("workload", choices=[*PATCH_SIZES, "nodule", "outcome"])
    parser.add_argument("modes", nargs="*", help=f"of {', '.join(MODES)} (default: the first 3)")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--float32", action="store_true", help="disable mixed precision")
    parser.add_argument("--profile", action="store_true", help="list the last mode's top kernels")
    arguments = parser.parse_args()
    modes = arguments.modes or ["eager", "graph", "compiled"]
    if unknown_modes := set(modes) - MODES.keys():
        parser.error(f"unknown modes: {', '.join(unknown_modes)}")

    device = Device.from_name(mixed_precision=not arguments.float32)
    with tempfile.TemporaryDirectory() as scratch:
        task, plan, samples = _open_workload(arguments.workload, device, Path(scratch))
        print(f"{device}: {plan.describe(task.study)}")
        for mode in modes:
            timer = StepTimer(task, plan, samples, MODES[mode](task.compute_loss))
            first_step_s = timer.time_steps(1)
            timer.time_steps(min(WARMUP_STEPS, arguments.steps))
            step_ms = 1000 * timer.time_steps(arguments.steps)
            reused_ms = 1000 * timer.time_steps(arguments.steps, reuse_batch=True)
            print(
                f"{mode}: {step_ms:.1f} ms a step, {reused_ms:.1f} ms without batch creation, "
                f"{first_step_s:.0f} s for the first; loss {timer.mean_loss:.3f}",
                flush=True,
            )
        if arguments.profile:
            _print_profile(timer)


if __name__ == "__main__":
    main()
