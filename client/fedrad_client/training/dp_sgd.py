"""Patient-level DP-SGD, and the Gaussian mechanism for a site's whole update."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import nn

from fedrad_client.training.loop import Batch, TaskLoss
from fedrad_client.training.micro_batching import MicroBatcher
from fedrad_client.training.secure_random import BackgroundRandomBits, add_noise
from fedrad_client.training.strategies import FedAvg

NORM_MARGIN = 1 + 1e-5  # so that rounding cannot leave a clipped norm above the bound


def clip_norm(values: torch.Tensor, max_norm: float) -> torch.Tensor:
    """Scale `values` in place to an L2 norm of at most `max_norm`, and return them.

    Non-finite values become zero, because raising an error would leak information about the data.
    """
    norm = values.square().sum().sqrt()  # Tensor.norm accumulates less accurately on a CPU
    return values.mul_((max_norm / (norm * NORM_MARGIN)).clamp(max=1)).nan_to_num_(0, 0, 0)


@dataclass(frozen=True)
class PrivateGradients:
    """Sets each parameter's gradient to the noisy mean of the patients' clipped gradients.

    Each patient has a separate forward and backward pass. That works for any network, cannot mix
    patients, and holds one patient's activations at a time. Opacus's hooks are not used: they fail
    on DynUNet and Swin UNETR, clip by row instead of by patient, and are slower on a CPU.

    `expected_patients` is the mean size of a Poisson sample. The actual size is secret.
    """

    clip: float
    noise_multiplier: float
    expected_patients: float
    micro_batcher: MicroBatcher = field(default_factory=MicroBatcher)

    def __call__(self, strategy: FedAvg, task_loss: TaskLoss, patients: Iterable[Batch]) -> None:
        parameters = [each for each in strategy.network.parameters() if each.requires_grad]
        sizes = [parameter.numel() for parameter in parameters]
        total = parameters[0].new_zeros(sum(sizes))
        # On a CPU, the patients' passes already use every core.
        pending_bits = BackgroundRandomBits(len(total), pin_memory=True) if total.is_cuda else None

        def compute_flat_gradient(batch: Batch) -> torch.Tensor:
            loss = strategy.compute_loss(partial(task_loss, batch=batch))
            gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
            return torch.cat([gradient.reshape(-1) for gradient in gradients])

        def compute_patient_gradient(micro_batches: Sequence[Batch]) -> torch.Tensor:
            gradient = compute_flat_gradient(micro_batches[0])
            for count, micro_batch in enumerate(micro_batches[1:], start=2):
                gradient.lerp_(compute_flat_gradient(micro_batch), 1 / count)  # running mean
            return gradient

        for batch in patients:
            patient_gradient = self.micro_batcher.run_with_retries(compute_patient_gradient, batch)
            total += clip_norm(patient_gradient, self.clip)
        random_bits = pending_bits.wait_for_bits() if pending_bits else None
        add_noise(total, self.noise_multiplier * self.clip, random_bits)
        total /= self.expected_patients
        for parameter, gradient in zip(parameters, total.split(sizes), strict=True):
            parameter.grad = torch.empty_like(parameter).copy_(gradient.view(parameter.shape))


def privatize_update(
    local: Mapping[str, np.ndarray],
    shared: Mapping[str, np.ndarray],
    clip: float,
    noise_multiplier: float,
) -> dict[str, np.ndarray]:
    """Return `shared` plus the clipped and noised difference between `local` and `shared`.

    Two clipped updates can differ by `2 * clip`, so that is the sensitivity. Integer arrays keep
    their values from `shared`.
    """
    names = [name for name, array in shared.items() if array.dtype.kind == "f"]
    differences = [np.ravel(local[name] - shared[name]) for name in names]
    update = clip_norm(torch.from_numpy(np.concatenate(differences, dtype=np.float32)), clip)
    add_noise(update, noise_multiplier * 2 * clip)
    result = dict(shared)
    sizes = [difference.size for difference in differences]
    for name, difference in zip(names, update.split(sizes), strict=True):
        start = shared[name]
        result[name] = np.asarray(start + difference.numpy().reshape(start.shape), start.dtype)
    return result


def find_dp_incompatibility(network: nn.Module, private_step: Callable[[], object]) -> str | None:
    """Run `private_step`, and return the reason why DP-SGD cannot train `network`, or None."""
    for name, layer in network.named_modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            return f"its layer '{name}' is a batch norm"
    initial_buffers = {name: buffer.clone() for name, buffer in network.named_buffers()}
    try:
        private_step()
    except torch.OutOfMemoryError:  # not a property of the network
        raise
    except RuntimeError as error:
        return f"a private step fails with: {error}"
    for name, buffer in network.named_buffers():
        if name not in initial_buffers or not torch.equal(buffer, initial_buffers[name]):
            return f"its buffer '{name}' is updated from the data without noise"
    return None
