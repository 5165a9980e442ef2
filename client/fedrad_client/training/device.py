"""The compute device of a site, and its floating-point precision."""

import logging
import os
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import nn

from fedrad_client.training.cpu_layers import adapt_to_cpu
from fedrad_client.training.gpu_layers import adapt_to_gpu
from fedrad_common.errors import UserError

log = logging.getLogger("fedrad")

DEVICE_FILE_DIRECTORY = Path("/dev")
AMPERE_MAJOR_CAPABILITY, TURING_MAJOR_CAPABILITY = 8, 7


@dataclass(frozen=True)
class Device:
    """A torch device and the dtype of its mixed precision, which is None for plain float32."""

    torch_device: torch.device
    mixed_dtype: torch.dtype | None

    @classmethod
    def from_name(cls, name: str = "auto", *, mixed_precision: bool = True) -> Self:
        """Return the device named `auto`, `cpu`, `cuda` or `cuda:N`.

        Raises UserError if the name is unknown or the GPU cannot run a kernel. `auto` raises it
        too, because a site that fell back to its CPU would slow the whole federation.
        """
        name = name.strip().lower()
        if name == "auto":
            name = _detect_device_name()
        if not re.fullmatch(r"cpu|cuda(:(0|[1-9]\d?))?", name):
            raise UserError(f"Unknown device '{name}'. Use auto, cpu, cuda or cuda:N.")
        device = torch.device(name)
        if device.type == "cuda":
            _check_gpu(device)
            torch.backends.cudnn.benchmark = True
        return cls(device, _select_mixed_dtype(device) if mixed_precision else None)

    @property
    def is_gpu(self) -> bool:
        return self.torch_device.type == "cuda"

    def __str__(self) -> str:
        name = torch.cuda.get_device_name(self.torch_device) if self.is_gpu else "CPU"
        return f"{name}, {str(self.mixed_dtype or torch.float32).removeprefix('torch.')}"

    def disable_float16(self) -> Self:
        """Return this device with float32 in place of float16.

        float16 needs a loss scale that depends on the data, which DP does not allow.
        """
        return replace(self, mixed_dtype=None) if self.mixed_dtype == torch.float16 else self

    def autocast(self) -> AbstractContextManager[object]:
        """Return a context in which operations use the mixed precision, if there is one."""
        enabled = self.mixed_dtype is not None
        return torch.autocast(self.torch_device.type, self.mixed_dtype, enabled)

    def prepare_network(self, network: nn.Module) -> nn.Module:
        """Move `network` to this device, and switch its layers to equivalent, faster ones."""
        if self.is_gpu:
            adapt_to_gpu(network)
        else:
            adapt_to_cpu(network)
        return network.to(self.torch_device)

    def to_tensor(self, array: np.ndarray) -> torch.Tensor:
        """Return `array` as a tensor on this device. On a CPU, the two may share memory."""
        tensor = torch.from_numpy(np.require(array, requirements=["C", "W"]))
        if self.is_gpu:
            return tensor.pin_memory().to(self.torch_device, non_blocking=True)
        return tensor

    def sample_normal(self, shape: Sequence[int], rng: np.random.Generator) -> torch.Tensor:
        """Return standard normal values, generated on this device from a seed drawn from `rng`."""
        generator = torch.Generator(self.torch_device).manual_seed(int(rng.integers(2**63)))
        return torch.randn(shape, generator=generator, device=self.torch_device)


def _detect_device_name() -> str:
    # torch.cuda.is_available() is False for a faulty or outdated driver. device_count() asks NVML
    # instead, and the device files exist even when NVML fails.
    has_device_file = any(DEVICE_FILE_DIRECTORY.glob("nvidia[0-9]*"))
    is_visibility_restricted = "CUDA_VISIBLE_DEVICES" in os.environ
    if not torch.cuda.device_count() and (is_visibility_restricted or not has_device_file):
        return "cpu"
    if not torch.backends.cuda.is_built():
        log.warning(
            "This machine has an NVIDIA GPU, but torch %s is built without CUDA, so the CPU is "
            "used. Install a CUDA build of torch, or pass `--device cpu`.",
            torch.__version__,
        )
        return "cpu"
    return "cuda"


def _check_gpu(device: torch.device) -> None:
    """Run one kernel on `device`, and raise UserError with the cause if that fails."""

    def create_error(cause: str, remedy: str) -> UserError:
        return UserError(f"Device {device} is unusable: {cause}. {remedy}, or pass `--device cpu`.")

    build = f"torch {torch.__version__}"
    if not torch.backends.cuda.is_built():
        raise create_error(f"{build} is built without CUDA", "Install a CUDA build of torch")
    try:
        torch.cuda.init()
    except RuntimeError as error:
        remedy = f"Install an NVIDIA driver that supports CUDA {torch.version.cuda}"
        raise create_error(f"CUDA failed to start ({_summarize_error(error)})", remedy) from error
    gpu_count = torch.cuda.device_count()
    if (device.index or 0) >= gpu_count:
        raise create_error(f"the GPU count is {gpu_count}", "Use a lower index")
    try:
        torch.ones(1, device=device).item()
    except RuntimeError as error:
        name = torch.cuda.get_device_name(device)
        if "no kernel image" not in str(error):
            cause = f"a test kernel failed on the {name} ({_summarize_error(error)})"
            raise create_error(cause, "Check the GPU with nvidia-smi") from error
        major, minor = torch.cuda.get_device_capability(device)
        architectures = ", ".join(torch.cuda.get_arch_list())
        cause = f"the {name} is sm_{major}{minor}, and {build} has kernels only for {architectures}"
        raise create_error(cause, "Use a GPU of one of those architectures") from error


def _summarize_error(error: Exception) -> str:
    """Return the first sentence. The rest of a CUDA error is generic debugging advice."""
    return re.split(r"\. |\n", str(error), maxsplit=1)[0]


def _select_mixed_dtype(device: torch.device) -> torch.dtype | None:
    """Return a 16-bit dtype if the hardware has one. Emulation is slower than float32."""
    if device.type == "cuda":
        major_capability = torch.cuda.get_device_capability(device)[0]
        if major_capability >= AMPERE_MAJOR_CAPABILITY:
            return torch.bfloat16
        return torch.float16 if major_capability == TURING_MAJOR_CAPABILITY else None
    capabilities = torch.cpu.get_capabilities()
    has_bfloat16 = capabilities.get("avx512_bf16") or capabilities.get("amx_bf16")
    return torch.bfloat16 if has_bfloat16 else None
