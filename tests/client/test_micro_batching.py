import copy

import pytest
import torch
from torch import nn

from fedrad_client.training.device import Device
from fedrad_client.training.dp_sgd import PrivateGradients
from fedrad_client.training.loop import Schedule, Trainer
from fedrad_client.training.optimizer import OptimizerSettings
from fedrad_client.training.strategies import FedAvg
from fedrad_common.networks.weights import get_weights

CPU = Device.from_name("cpu", mixed_precision=False)


def create_loss(max_size, sizes, *, fails_in_backward=False):
    """Return a loss that appends each batch size to `sizes`, and fails above `max_size`."""

    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    def compute_loss(network, batch):
        sizes.append(len(batch["image"]))
        features = network[0](batch["image"])
        if sizes[-1] > max_size and fails_in_backward:
            features.register_hook(raise_out_of_memory)  # after the last layer has its gradient
        elif sizes[-1] > max_size:
            raise_out_of_memory()
        return (network[1](features) - batch["target"]).square().mean() / 100

    return compute_loss


def create_network_and_batches(batch_size):
    torch.manual_seed(0)
    batches = [
        {"image": torch.randn(batch_size, 4), "target": torch.randn(batch_size, 2)}
        for _ in range(2)
    ]
    return nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 2)), batches


class PlainSgd(FedAvg):
    """Unlike Adam's, its steps depend on the scale of the gradient."""

    def create_optimizer(self, *_):
        return torch.optim.SGD(self.network.parameters())


def train_copy(network, batches, loss, strategy_class=PlainSgd):
    network = copy.deepcopy(network)
    trainer = Trainer(
        strategy_class(network), CPU, Schedule(100.0, 1), OptimizerSettings("adamw", 0)
    )
    mean_loss = trainer.train_round(1, get_weights(network), batches, len(batches), loss)
    return mean_loss, nn.utils.parameters_to_vector(network.parameters())


@pytest.mark.parametrize("fails_in_backward", [False, True])
@pytest.mark.parametrize(
    ("batch_size", "max_size", "expected_sizes"),
    [(8, 2, [8, 4, *[2] * 8]), (6, 3, [6, *[3] * 4]), (5, 4, [5, *[1] * 10])],
)
def test_micro_batches_give_the_weights_of_whole_batches(
    caplog, batch_size, max_size, expected_sizes, fails_in_backward
):
    network, batches = create_network_and_batches(batch_size)
    sizes = []
    limited_loss = create_loss(max_size, sizes, fails_in_backward=fails_in_backward)
    loss, weights = train_copy(network, batches, limited_loss)
    expected_loss, expected_weights = train_copy(network, batches, create_loss(batch_size, []))
    assert sizes == expected_sizes
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    assert torch.allclose(weights, expected_weights, atol=1e-6)
    assert f"out of memory at batch size {batch_size}" in caplog.text


def test_a_single_sample_that_does_not_fit_is_an_error_with_a_remedy():
    with pytest.raises(torch.OutOfMemoryError, match=r"batch size 1\..*training\.patch_size"):
        train_copy(*create_network_and_batches(2), create_loss(0, []))


def test_a_loss_that_compares_samples_is_not_split():
    class Pairwise(PlainSgd):
        supports_micro_batches = False

    with pytest.raises(torch.OutOfMemoryError, match="batch size 4"):
        train_copy(*create_network_and_batches(4), create_loss(2, []), Pairwise)


@pytest.mark.parametrize("clip", [1e-3, 1e3])
def test_dp_sgd_clips_a_patient_after_accumulating_the_micro_batches(clip):
    network, patients = create_network_and_batches(3)
    gradients = []
    for max_size in (1, 3):
        PrivateGradients(clip, 0, 2)(FedAvg(network), create_loss(max_size, []), patients)
        gradients.append(torch.cat([each.grad.flatten() for each in network.parameters()]))
    assert torch.allclose(*gradients, rtol=1e-4, atol=1e-9)
