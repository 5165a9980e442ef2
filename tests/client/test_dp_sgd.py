"""DP-SGD against plain loops and Opacus, and its noise and sampling against their distributions."""

import copy
import subprocess
import sys

import numpy as np
import pytest
import torch
from opacus import GradSampleModule
from scipy import optimize, stats
from torch import nn

from fedrad_client.tasks.segmentation.loss import SegmentationLoss
from fedrad_client.training import dp_sgd
from fedrad_client.training.device import Device
from fedrad_client.training.dp_sgd import PrivateGradients
from fedrad_client.training.secure_random import draw_poisson_sample
from fedrad_client.training.strategies import FedAvg
from fedrad_common.models.directory import build_network
from fedrad_common.privacy.accounting import (
    GaussianSteps,
    calibrate_noise_multiplier,
    compute_epsilon,
)
from fedrad_common.registry import NetworkEntry, list_entries
from tests.support import scans
from tests.support.plans import create_profile, create_test_plan

CRITERION = SegmentationLoss([1, 1], cross_entropy_weight=1)


def compute_task_loss(network, batch):
    return CRITERION(network(batch["image"]), batch["labels"])


def get_flat_gradient(network):
    return torch.cat(
        [
            (parameter.grad if parameter.grad is not None else 0 * parameter).flatten()
            for parameter in network.parameters()
        ]
    )


def compute_private_gradient(network, patients, clip, noise=0, loss=compute_task_loss):
    PrivateGradients(clip, noise, expected_patients=2)(FedAvg(network), loss, patients)
    return get_flat_gradient(network)


def create_network_and_patients(name, patch_counts):
    torch.manual_seed(0)
    plan = create_test_plan(
        create_profile((16, 16, 16), (1, 1, 1)), network=name, privacy={"dp": {"epsilon": 1}}
    )
    size, channels = plan.patch_size, plan.network.shape.in_channels
    patients = [
        {
            "image": torch.randn(patch_count, channels, *size),
            "labels": torch.randint(3, (patch_count, *size)),
        }
        for patch_count in patch_counts
    ]
    return build_network(scans.create_study(), plan), patients


@pytest.mark.parametrize(
    "name", [entry.name for entry in list_entries(NetworkEntry) if "segmentation" in entry.tasks]
)
def test_each_network_matches_a_loop_over_single_patients(name):
    reference_network, patients = create_network_and_patients(name, patch_counts=(1, 2, 1))
    network = Device.from_name("cpu", mixed_precision=False).prepare_network(
        copy.deepcopy(reference_network)
    )
    gradients = []
    for patient in patients:
        reference_network.zero_grad()
        compute_task_loss(reference_network, patient).backward()
        gradients.append(get_flat_gradient(reference_network).detach().double())
    clip = float(np.median([each.norm() for each in gradients]))  # some are clipped, and some not
    expected = sum(each * min(1, clip / each.norm()) for each in gradients) / 2
    assert (
        compute_private_gradient(network, patients, clip) - expected
    ).norm() < 2e-3 * expected.norm()
    assert not dp_sgd.find_dp_incompatibility(
        network, lambda: compute_private_gradient(network, patients[:1], 1)
    )


def test_the_gradients_are_those_of_opacus_where_it_works():
    network, patients = create_network_and_patients("unet", patch_counts=(1, 1, 1))
    opacus_network = GradSampleModule(copy.deepcopy(network), loss_reduction="sum")
    logits = opacus_network(torch.cat([each["image"] for each in patients]).requires_grad_())
    sum(
        map(CRITERION, logits.split(1), (each["labels"] for each in patients), strict=True)
    ).backward()
    rows = torch.cat(
        [parameter.grad_sample.flatten(1) for parameter in opacus_network.parameters()], dim=1
    )
    expected = (0.01 * rows / rows.norm(dim=1, keepdim=True)).sum(0) / 2
    assert (
        compute_private_gradient(network, patients, 0.01) - expected
    ).norm() < 2e-3 * expected.norm()


@pytest.mark.parametrize("value", [1e3, 1e30, np.inf, np.nan])
def test_one_patient_changes_the_sum_by_at_most_the_clip_norm(value):
    def loss(network, batch):
        return network(batch).sum()

    network, other_patients = nn.Linear(1000, 3), [torch.randn(2, 1000)]
    gradient_without = compute_private_gradient(network, other_patients, 0.5, loss=loss)
    gradient_with = compute_private_gradient(
        network, [*other_patients, torch.full((9, 1000), value)], 0.5, loss=loss
    )
    assert 2 * (gradient_with - gradient_without).norm() <= 0.5


def test_an_empty_draw_gives_gaussian_noise_that_no_seed_repeats():
    def sample_noise():
        torch.manual_seed(0)
        np.random.seed(0)
        return compute_private_gradient(nn.Linear(500, 400), [], clip=0.5, noise=3).numpy()

    first = sample_noise()
    assert stats.kstest(first, stats.norm(scale=3 * 0.5 / 2).cdf).pvalue > 1e-9
    assert abs(np.corrcoef(first, sample_noise())[0, 1]) < 0.02


def test_patients_are_drawn_independently_at_the_rate():
    draws = [draw_poisson_sample(20, 0.25) for _ in range(20_000)]
    assert np.allclose(np.bincount(np.concatenate(draws).astype(int)) / 20_000, 0.25, atol=0.02)
    assert np.var([len(each) for each in draws]) == pytest.approx(20 * 0.25 * 0.75, rel=0.08)


def test_a_whole_update_is_clipped_as_one_and_noised_for_twice_the_clip():
    shared = {"a": np.ones((300, 300), "f4"), "b": np.array(1, "f4"), "count": np.array(3)}
    local = {"a": shared["a"] + 0.01, "b": np.array(5, "f4"), "count": np.array(9)}
    noiseless = dp_sgd.privatize_update(local, shared, clip=2, noise_multiplier=0)
    assert np.allclose(noiseless["a"], 1 + 0.01 * 2 / 5)
    assert (noiseless["b"], noiseless["count"]) == (pytest.approx(1 + 4 * 2 / 5, rel=1e-4), 3)
    noisy = dp_sgd.privatize_update(local, shared, clip=2, noise_multiplier=3)
    assert noisy["a"].std() == pytest.approx(12, rel=0.02)


class InputAccumulator(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.input_sum = nn.Buffer(torch.zeros(2))

    def forward(self, values):
        self.input_sum += values.sum(0)
        return super().forward(values)


@pytest.mark.parametrize(
    ("layers", "expected_reason"),
    [
        ([nn.Linear(2, 2), nn.BatchNorm1d(2, affine=False)], "'1' is a batch norm"),
        ([InputAccumulator()], "'0.input_sum' is updated from the data"),
        ([nn.Linear(2, 2), nn.Sigmoid(), nn.ReLU(inplace=True)], "inplace operation"),
    ],
)
def test_a_trial_step_detects_an_incompatible_network(layers, expected_reason):
    network = nn.Sequential(*layers)

    def run_step():
        compute_private_gradient(
            network, [torch.ones(3, 2)], 1, loss=lambda net, batch: net(batch).sum()
        )

    assert expected_reason in dp_sgd.find_dp_incompatibility(network, run_step)


def test_epsilon_without_sampling_is_that_of_one_gaussian():
    """Balle and Wang 2018, theorem 8. Gaussians compose into one, with their precisions added."""
    mu = (50 / 4.0**2 + 10 / 9.0**2) ** 0.5

    def compute_delta(epsilon):
        phi = stats.norm.cdf
        return phi(mu / 2 - epsilon / mu) - np.exp(epsilon) * phi(-mu / 2 - epsilon / mu)

    exact = optimize.brentq(lambda epsilon: compute_delta(epsilon) - 1e-5, 0, 50)
    history = [GaussianSteps(4.0, 1, 20), GaussianSteps(9.0, 1, 10), GaussianSteps(4.0, 1, 30)]
    assert exact <= compute_epsilon(history, 1e-5) <= exact + 0.025


@pytest.mark.parametrize("epsilon", [0.1, 8])
def test_the_noise_uses_the_budget_and_no_more(epsilon):
    noise = calibrate_noise_multiplier(epsilon, 1e-5, 0.25, 40)
    assert 0.99 * epsilon < compute_epsilon([GaussianSteps(noise, 0.25, 40)], 1e-5) <= epsilon


def test_the_accountant_does_not_configure_the_root_logger():
    code = "import logging, fedrad_common.privacy.accounting as a\n"
    code += (
        "a.compute_epsilon([a.GaussianSteps(5, 1, 1)], 1e-5)\n"
        "print(logging.root.handlers, logging.root.level)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[] 30\n"
