import copy

import numpy as np
import torch
from torch import nn

from fedrad_client.training.optimizer import (
    MUON_WEIGHT_DECAY_FACTOR,
    Muon,
    orthogonalize_matrices,
)


def create_network():
    torch.manual_seed(0)
    return nn.Sequential(*map(nn.Linear, (4, 16, 24, 16, 24), (16, 24, 16, 24, 2), strict=True))


def test_orthogonalization_keeps_the_singular_vectors_and_levels_the_values():
    matrices = np.random.default_rng(0).normal(size=(2, 40, 9)) * np.geomspace(1, 20, 9)
    left, _, right = np.linalg.svd(matrices, full_matrices=False)
    result = orthogonalize_matrices(torch.tensor(matrices)).numpy()
    diagonal = left.mT @ result @ right.mT
    values = np.diagonal(diagonal, axis1=1, axis2=2)
    assert np.allclose(diagonal, values[:, None] * np.eye(9))
    assert 0.65 < values.min() < values.max() < 1.25


def test_muon_matches_torchs_muon_on_hidden_kernels_and_adamw_elsewhere():
    network, reference, initial = create_network(), create_network(), create_network()
    optimizer = Muon(network, weight_decay=0.1)
    for group in optimizer.param_groups:
        group["lr"] = 0.02
    kernels = [layer.weight for layer in reference[1:-1]]
    others = [each for each in reference.parameters() if all(each is not k for k in kernels)]
    reference_optimizers = [
        torch.optim.Muon(
            kernels, 0.02, 0.1 * MUON_WEIGHT_DECAY_FACTOR, adjust_lr_fn="match_rms_adamw"
        ),
        torch.optim.AdamW(others, 0.02, (0.9, 0.99), weight_decay=0.1),
    ]
    for _ in range(5):
        for actual, expected in zip(network.parameters(), reference.parameters(), strict=True):
            actual.grad = torch.randn_like(actual)
            expected.grad = actual.grad.clone()
        for each in (optimizer, *reference_optimizers):
            each.step()
    networks = (network, reference, initial)
    for actual, expected, start in zip(*(each.parameters() for each in networks), strict=True):
        # torch's Muon iterates in bfloat16.
        assert (actual - expected).norm() < 0.04 * (expected - start).norm()


def test_a_convolution_kernel_is_updated_as_its_flattened_matrix():
    linear = nn.Sequential(nn.Linear(1, 1), nn.Linear(8 * 27, 12), nn.Linear(1, 1))
    convolutional = copy.deepcopy(linear)
    convolutional[1] = nn.Conv3d(8, 12, 3)
    convolutional[1].weight.data = linear[1].weight.detach().clone().view(12, 8, 3, 3, 3)
    gradient = torch.randn(12, 8 * 27)
    for network in (linear, convolutional):
        optimizer = Muon(network, weight_decay=0)
        optimizer.param_groups[0]["lr"] = 0.1
        network[1].weight.grad = gradient.view_as(network[1].weight)
        optimizer.step()
    assert torch.allclose(convolutional[1].weight.flatten(1), linear[1].weight)
