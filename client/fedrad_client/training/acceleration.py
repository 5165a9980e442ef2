"""Selection of the fastest execution mode for a training loss: eager, CUDA graph or compiled."""

import logging

import torch
from torch import nn

from fedrad_client.training.cuda_graph import CudaGraphLoss, get_shapes
from fedrad_client.training.device import Device
from fedrad_client.training.loop import Batch, TaskLoss

log = logging.getLogger("fedrad")

# Larger batches saturate a GPU, and a graph would also hold their memory during validation.
MAX_GRAPH_BATCH_VOXELS = 2**20
# On an H100, compilation takes about a minute and saves about 6 ns for each voxel of a step.
MIN_COMPILED_RUN_VOXELS = 10**10


def accelerate_loss(loss: TaskLoss, device: Device, batch_voxels: int, step_count: int) -> TaskLoss:
    """Return the fastest equivalent of `loss` for a run of `step_count` batches.

    `loss` must launch the same kernels for every batch of a given shape.
    """
    if not device.is_gpu:
        return loss
    if batch_voxels <= MAX_GRAPH_BATCH_VOXELS:
        # float16 underflows without a loss scale, which a captured backward pass does not have.
        return loss if device.mixed_dtype == torch.float16 else CudaGraphLoss(loss)
    if batch_voxels * step_count >= MIN_COMPILED_RUN_VOXELS:
        return CompiledLoss(loss)
    return loss


class CompiledLoss:
    """A loss under torch.compile, which logs a warning and runs eagerly if compilation fails."""

    def __init__(self, loss: TaskLoss) -> None:
        self._eager_loss = loss
        self._compiled_loss: TaskLoss | None = None
        self._compiled_shapes: dict[str, torch.Size] | None = None
        self.has_failed = False

    def __call__(self, network: nn.Module, batch: Batch) -> torch.Tensor:
        if not self.has_failed and get_shapes(batch) != self._compiled_shapes:
            self._compile_passes(network, batch)
        return (self._compiled_loss or self._eager_loss)(network, batch)

    def _compile_passes(self, network: nn.Module, batch: Batch) -> None:
        """Run a trial step, because torch compiles the backward pass only when it first runs."""
        log.info("Compiling the training step, which takes about a minute.")
        parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
        try:
            self._compiled_loss = torch.compile(self._eager_loss, dynamic=False)
            loss = self._compiled_loss(network, batch)
            torch.autograd.grad(loss.sum(), parameters, allow_unused=True)
            self._compiled_shapes = get_shapes(batch)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Dynamo, Inductor and Triton share no exception class.
            self._compiled_loss, self.has_failed = None, True
            log.warning(
                "torch.compile failed, so training continues uncompiled and slower. It needs a C "
                "compiler, Python's headers and a temporary directory that allows execution. "
                "%s: %s",
                type(error).__name__,
                error,
            )
