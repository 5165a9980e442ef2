"""A loss and its gradients, captured as one CUDA graph.

On small patches a GPU finishes each kernel before Python has launched the next. A graph launches
all of them with one call.
"""

from typing import Any

import torch
from torch import nn

from fedrad_client.training.loop import Batch, TaskLoss


def get_shapes(batch: Batch) -> dict[str, torch.Size]:
    """Return the shape of each tensor. A graph is valid only for batches of the same shapes."""
    return {name: tensor.shape for name, tensor in batch.items()}


class CudaGraphLoss:
    """A loss that is captured at its first call and replayed afterwards.

    The backward pass of each call must run before the next call. The network must launch the same
    kernels whatever the values in a batch are.
    """

    def __init__(self, loss: TaskLoss) -> None:
        self._loss = loss
        self._capture: _GraphCapture | None = None

    def __call__(self, network: nn.Module, batch: Batch) -> torch.Tensor:
        with torch.cuda.device(batch["image"].device):
            if self._capture is None or not self._capture.is_valid_for(network, batch):
                self._capture = None  # frees the previous graph's memory for the new one
                self._capture = _GraphCapture(self._loss, network, batch)
            return _GraphReplay.apply(self._capture, batch, *self._capture.parameters)


class _GraphCapture:
    """A graph with its static inputs (`batch`) and outputs (`loss` and `gradients`)."""

    def __init__(self, loss: TaskLoss, network: nn.Module, batch: Batch) -> None:
        self.network = network
        self.batch = {name: tensor.clone() for name, tensor in batch.items()}
        self.parameters = [each for each in network.parameters() if each.requires_grad]
        self.graph = torch.cuda.CUDAGraph()
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self._compute_gradients(loss)  # warm-up: cuDNN cannot benchmark kernels in a capture
        # The prefetch thread uses CUDA during the capture.
        with torch.cuda.graph(self.graph, stream=stream, capture_error_mode="thread_local"):
            self._compute_gradients(loss)

    def is_valid_for(self, network: nn.Module, batch: Batch) -> bool:
        return network is self.network and get_shapes(batch) == get_shapes(self.batch)

    def _compute_gradients(self, loss: TaskLoss) -> None:
        value = loss(self.network, self.batch)
        self.gradients = torch.autograd.grad(value, self.parameters, allow_unused=True)
        self.loss = value.detach()


class _GraphReplay(torch.autograd.Function):
    """Replays both passes in `forward`, so that `backward` only scales the stored gradients."""

    @staticmethod
    def forward(ctx: Any, capture: _GraphCapture, batch: Batch, *_: torch.Tensor) -> torch.Tensor:
        for name, tensor in batch.items():
            capture.batch[name].copy_(tensor)
        capture.graph.replay()
        ctx.gradients = capture.gradients
        return capture.loss.clone()

    @staticmethod
    def backward(ctx: Any, loss_gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        defined = [gradient for gradient in ctx.gradients if gradient is not None]
        scaled = iter(torch._foreach_mul(defined, loss_gradient))
        gradients = [None if gradient is None else next(scaled) for gradient in ctx.gradients]
        return None, None, *gradients
