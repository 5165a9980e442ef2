"""AGA-Net's components, each against a reference implementation of its formula."""

import math
from itertools import product

import numpy as np
import pytest
import torch
from scipy import ndimage
from scipy.stats import ks_2samp
from torch import nn

from fedrad_client.tasks.nodule.inference import predict_nodule
from fedrad_client.tasks.nodule.loss import compute_nodule_losses
from fedrad_client.tasks.nodule.windows import (
    AUGMENTATION,
    Region,
    sample_training_window,
    sample_window,
    snap_to_grid,
)
from fedrad_client.training.augmentation import Augmenter
from fedrad_client.training.device import Device
from fedrad_client.training.dp_sgd import PrivateGradients
from fedrad_client.training.loop import Schedule, Trainer
from fedrad_client.training.optimizer import OptimizerSettings
from fedrad_client.training.strategies.adaptive import Adaptive
from fedrad_common.aggregation.array_prefixes import LOSS_MOMENTS_KEY
from fedrad_common.models.directory import build_network
from fedrad_common.networks.amplitude import add_amplitude_normalization
from fedrad_common.networks.gcam import Gcam, fit_sphere
from fedrad_common.networks.nodule import NoduleOutput, SegmentationOutput, compute_risks
from fedrad_common.networks.weights import get_weights
from fedrad_common.planning.fingerprint import SIZE_BINS
from fedrad_common.planning.plan import Capacity, create_plan
from tests.support import nodules

SPACING = torch.tensor([[0.7, 0.7, 2.5], [1.0, 0.5, 1.0]])


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def build_planned_network(network_setting, device="cpu"):
    sums = dict.fromkeys(("cases", "outlined", "positive", "negative"), 100)
    sums["spacing_mm"] = np.stack([np.isclose(SIZE_BINS, 1) * 1.0] * 3)
    plan = create_plan(
        nodules.create_study(network=network_setting), sums, Capacity(device=device, memory_gb=8), 3
    )
    return build_network(nodules.create_study(), plan), plan


def create_batch(size=(16, 16, 8)):
    image = torch.rand(2, 1, *size)
    ones = torch.ones(2)
    return {
        "image": image,
        "mask": (image > 0.7).float(),
        "truth": torch.tensor([0.0, 1]),
        "has_mask": ones,
        "has_label": ones,
    }


def compute_losses(output, batch):
    return compute_nodule_losses(output, batch, gamma=2, smoothing=0.1, heteroscedastic=True)


def test_gcam_matches_reference_formulas():
    gcam, features = Gcam(8), torch.randn(2, 8, 6, 5, 4)
    gcam.guess.bias.data.zero_()
    with torch.no_grad():
        output = gcam(features, SPACING).features
        for sample, spacing, result in zip(features, SPACING.numpy(), output, strict=True):
            means = sample.mean((1, 2, 3))
            pooled = torch.stack([sample.mean(0), sample.amax(0)])
            spatial = nn.functional.conv3d(
                pooled, gcam.spatial.weight, gcam.spatial.bias, padding=3
            )
            probabilities = gcam.guess(sample).sigmoid()[0].numpy()
            gradients = np.gradient(np.pad(probabilities, 1, "edge"), *spacing)
            weights = probabilities * np.exp(
                -np.square(gradients).sum(0)[1:-1, 1:-1, 1:-1] / (2 * 0.5**2)
            )
            center = np.array(ndimage.center_of_mass(weights))
            radii = [
                (3 * probabilities.sum() * spacing.prod() / (4 * math.pi)) ** (1 / 3),
                max(float(gcam.radius(means)) + 4, 0),
            ]
            sigma = max(0.7 * np.mean(radii) + 0.2 * np.std(radii) + 0.1, 1)
            sphere = torch.zeros(sample.shape[1:])
            for voxel in product(*map(range, sphere.shape)):
                distance = np.linalg.norm((voxel - center) * spacing)
                sphere[voxel] = math.exp(-(distance**2) / (2 * sigma**2))
            by_channel = gcam.channel(means[None]).sigmoid().view(-1, 1, 1, 1)
            gates = 0.4 * spatial.sigmoid() + 0.3 * by_channel
            expected = sample * (gates + 0.3 * gcam.gate(sample).sigmoid() * sphere)
            torch.testing.assert_close(result, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("spacing", [(0.5, 0.5, 0.5), (0.7, 0.7, 2.5)])
def test_fitted_sphere_is_independent_of_spacing(spacing):
    positions = (np.moveaxis(np.indices((48, 48, 48)), 0, -1) - 23.5) * spacing
    ball = torch.tensor(np.linalg.norm(positions - (2, -1, 3), axis=-1) < 7).float()
    sphere = fit_sphere(ball[None, None], torch.tensor([spacing]))
    assert sphere.center_mm[0].tolist() == pytest.approx([2, -1, 3], abs=0.2)
    assert float(sphere.radius_mm) == pytest.approx(7, abs=0.1)


ABLATIONS = [
    *({"attention": kind} for kind in ("gcam", "cbam", "none")),
    *({key: False} for key in ("geometry", "adaptive_radius", "weighted_centre")),
    *({key: False} for key in ("learned_fusion", "multi_scale")),
    {"ensemble": 1},
    {"samples": 1},
]


@pytest.mark.parametrize(
    "network_setting",
    [
        *({"name": "aga-net", **options} for options in ABLATIONS),
        *("unet", "attention-unet", "dynunet", "resnet50", "densenet121", "efficientnet-b3"),
    ],
    ids=str,
)
def test_every_network_has_gradients_and_treats_cases_independently(network_setting):
    network, batch = build_planned_network(network_setting)[0], create_batch()
    for name, value in network.named_parameters():
        if name.endswith(("out.bias", "conv.bias")) and value.numel() <= 2:
            value.data.zero_()  # so that there is a nonempty mask to classify
    blank = network.members[0](torch.zeros(1, 2, 16, 16, 8), torch.zeros(1))
    (compute_losses(network(batch["image"], SPACING), batch).sum() + blank.sum()).backward()
    trainable = [value for value in network.parameters() if value.requires_grad]
    assert all(value.grad is not None and value.grad.isfinite().all() for value in trainable)
    assert not any(isinstance(layer, nn.BatchNorm3d) for layer in network.modules())
    with torch.no_grad():
        batched, single = (
            network.eval()(batch["image"], SPACING),
            network(batch["image"][1:], SPACING[1:]),
        )
    torch.testing.assert_close(
        batched.segmentation.logits[1:], single.segmentation.logits, atol=1e-3, rtol=0
    )
    torch.testing.assert_close(
        compute_risks(batched)[0][1:], compute_risks(single)[0], atol=1e-3, rtol=0
    )


def test_each_ablation_changes_output_or_parameter_count():
    image, recorded = torch.rand(2, 1, 16, 16, 8), set()
    for options in ABLATIONS:
        torch.manual_seed(0)
        network = build_planned_network({"name": "aga-net", **options})[0].eval()
        network.outliner.out.bias.data.zero_()
        output = network(image, SPACING)
        parameter_count = sum(
            value.numel() for value in network.parameters() if value.requires_grad
        )
        recorded.add(
            (parameter_count, output.segmentation.logits.sum().item(), output.log_odds.sum().item())
        )
    assert len(recorded) == len(ABLATIONS)


def test_private_gradients_match_per_patient_loop():
    network = build_planned_network({"name": "aga-net", "samples": 1, "width": 4})[0]
    network.outliner.out.bias.data.zero_()
    patients, expected = [create_batch(), create_batch()], 0

    def loss(network, batch):
        return compute_losses(network(batch["image"], SPACING), batch)

    for patient in patients:
        output = torch.autograd.grad(loss(network, patient).sum(), list(network.parameters()))
        expected += 0.01 * nn.functional.normalize(torch.cat([g.flatten() for g in output]), dim=0)
    strategy = Adaptive(network, 0.02, magnitude=True, convergence=True, variance=True)
    strategy.begin_round(get_weights(network), first=True)
    PrivateGradients(0.01, 0, 1)(strategy, loss, patients)
    actual = torch.cat([value.grad.flatten() for value in network.parameters()])
    assert (actual - expected).norm() < 2e-3 * expected.norm()


def test_gpu_plan_has_published_network_size():
    _, plan = build_planned_network("aga-net", "cuda")
    assert plan.patch_size == (64, 64, 64) and plan.network.shape.widths == [32, 64, 128, 256, 512]


def test_fixed_dropout_samples_match_distribution_of_full_passes():
    network = build_planned_network({"name": "aga-net", "samples": 400, "ensemble": 2})[0]
    first, second = network.members
    assert not torch.equal(first.head.weight, second.head.weight)
    views, radius = torch.rand(1, 2, 8, 8, 8), torch.tensor([4.0])
    with torch.no_grad():
        shared = first.eval()(views, radius)[0, :, 0]
        full_pass = [first.train()(views, radius)[0, 0, 0] for _ in range(400)]
    assert shared.std() > 0 and ks_2samp(shared, full_pass).pvalue > 0.05


def test_losses_match_formulas_and_skip_missing_annotations():
    batch = create_batch((4, 4, 2)) | {
        "has_mask": torch.tensor([1.0, 0]),
        "has_label": torch.tensor([0.0, 1]),
    }
    output = NoduleOutput(
        SegmentationOutput(torch.randn(2, 1, 4, 4, 2)), torch.randn(2, 1, 1), -torch.rand(2, 1, 1)
    )
    p, y = output.segmentation.logits[0].sigmoid().numpy(), batch["mask"][0].numpy()
    true_class_probability = np.where(y, p, 1 - p)
    focal = np.mean(
        -np.where(y, 0.25, 0.75)
        * (1 - true_class_probability) ** 2
        * np.log(true_class_probability)
    )
    dice = (2 * (p * y).sum() + 1e-5) / (p.sum() + y.sum() + 1e-5)
    risk, z = float(output.log_odds[1].sigmoid()), float(output.log_variance[1])
    smoothed = -0.95 * math.log(risk) - 0.05 * math.log(1 - risk)
    het, cal = (1 - risk) ** 2 / (2 * math.exp(z)) + z / 2, (1 - risk) ** 2 / math.exp(z) + z
    expected = [
        1 - dice + focal - 2 * np.log(true_class_probability).mean(),
        0.8 * smoothed,
        0.3 * (0.6 * het + 0.4 * cal),
    ]
    assert compute_losses(output, batch).tolist() == pytest.approx(expected, abs=1e-5)


def create_adaptive_trainer():
    network = nn.Linear(3, 1, bias=False)
    strategy = Adaptive(network, 0.02, magnitude=True, convergence=True, variance=True)
    shared = {name: array.copy() for name, array in get_weights(network).items()}
    return Trainer(
        strategy, Device.from_name("cpu"), Schedule(0.05, 1), OptimizerSettings("adamw", 0)
    ), shared


def test_adaptive_factors_track_losses_and_are_restored():
    (trainer, shared), recorded = create_adaptive_trainer(), []
    shared[LOSS_MOMENTS_KEY] = np.array([2, 7], np.float32)

    def compute_terms(network, batch):
        recorded.append((network.weight[0] - 2).square() * torch.tensor([1, 0.8, 0.3]))
        return recorded[-1]

    loss = trainer.train_round(1, shared, range(15), 15, compute_terms)
    unweighted = torch.stack(recorded).detach().numpy() / [1, 0.8, 0.3]
    mean = np.ones(3)
    for item in unweighted:
        mean = 0.9 * mean + 0.1 * item
    expected = (1 + 0.1 * (unweighted[-1] - unweighted[-11]) / 10) / mean
    strategy = trainer.strategy
    assert strategy.state["factors"][:3].tolist() == pytest.approx(expected, rel=1e-4)
    assert strategy.end_round()[LOSS_MOMENTS_KEY] == pytest.approx([loss, loss**2])
    assert loss == pytest.approx(float(torch.stack(recorded).detach().sum(1).mean()))

    strategy.compute_loss(lambda network: 0 * network.weight[0]).backward()
    strategy.correct_gradients()
    mu = 0.02 * (1 + 0.2 * (7 - 2**2)) * strategy.state["factors"][3]
    displacement = strategy.network.weight - torch.tensor(shared["weight"])
    torch.testing.assert_close(strategy.network.weight.grad, mu * displacement)
    (restarted, _) = create_adaptive_trainer()
    restarted.restore_state(trainer.get_state())
    assert all(torch.equal(restarted.strategy.state[k], v) for k, v in strategy.state.items())


def test_adaptive_factors_are_constant_under_patient_dp():
    trainer, shared = create_adaptive_trainer()
    private = PrivateGradients(clip=1, noise_multiplier=1, expected_patients=2)
    trainer.train_round(1, shared, [[0, 1]] * 3, 3, lambda net, batch: net.weight[0] ** 2, private)
    assert not trainer.strategy.state and LOSS_MOMENTS_KEY not in trainer.strategy.end_round()


def test_sample_window_matches_scipy_interpolation():
    rng = np.random.default_rng(0)
    values, spacing, size = rng.random((9, 12, 7)), np.array([0.7, 0.9, 2.5]), (6, 5, 4)
    axes, center = rng.normal(size=(3, 3)), np.array([4.0, 1, 9])
    positions = (np.moveaxis(np.indices(size), 0, -1) - np.subtract(size, 1) / 2) @ axes.T + center
    expected = ndimage.map_coordinates(
        values, np.moveaxis(positions / spacing, -1, 0), order=1, mode="grid-constant"
    )
    assert sample_window([values], spacing, center, axes, size)[0].numpy() == pytest.approx(
        expected, abs=1e-5
    )
    sample = sample_window(
        [values], spacing, snap_to_grid(np.array([3, 5, 8]), spacing, size), np.diag(spacing), size
    )
    assert sample[0].numpy() == pytest.approx(values[2:8, 4:9, 2:6], abs=1e-5)


def test_augmentation_preserves_mask_alignment_and_volume():
    mask, spacing, rng = (
        np.zeros((60, 60, 20), bool),
        np.array([0.7, 0.7, 2]),
        np.random.default_rng(0),
    )
    mask[15:45, 22:38, 7:13] = True
    box = np.array([[14.5, 21.5, 6.5], [44.5, 37.5, 12.5]]) * spacing
    region = Region(mask.astype("f2"), spacing, box.mean(0), box, mask, 1)
    augmenter = Augmenter(
        AUGMENTATION.select_kinds(["rotate", "zoom"]), Device.from_name("cpu"), rng
    )
    drawn = (sample_training_window(region, (32, 32, 16), augmenter) for _ in range(20))
    windows = [{name: tensor.numpy() for name, tensor in item.items()} for item in drawn]
    for window in windows:
        assert np.array_equal(window["image"], window["mask"])
    volumes = [window["mask"].sum() * window["spacing_mm"].prod() for window in windows]
    assert np.median(volumes) == pytest.approx(mask.sum() * spacing.prod(), rel=0.02)
    assert len({round(window["spacing_mm"][0], 2) for window in windows}) > 2


@pytest.mark.parametrize("is_harmonized", [False, True])
def test_predict_nodule_matches_full_network_on_final_window(is_harmonized):
    network, plan = build_planned_network("aga-net")
    if is_harmonized:
        add_amplitude_normalization(network, (1, 3, 3, 3))
        network.amplitude.uniform_(0.1, 0.5)
    image, origin_mm = np.random.default_rng(0).random((40, 40, 20), "f4"), np.array([20.0, 20, 10])
    region = Region(image, np.ones(3), origin_mm, np.array([origin_mm] * 2))
    prediction = predict_nodule(
        network, region, plan, Device.from_name("cpu", mixed_precision=False)
    )
    window = sample_window(
        [image],
        region.spacing_mm,
        prediction.center_mm,
        np.diag(prediction.spacing_mm),
        plan.patch_size,
    )
    with torch.no_grad():
        full_pass = network(window[None], prediction.inputs[1])
        assert torch.allclose(
            network.outliner(*prediction.inputs).logits, full_pass.segmentation.logits
        )
    assert torch.allclose(prediction.segmentation.logits, full_pass.segmentation.logits)
    assert prediction.risk == pytest.approx([float(item) for item in compute_risks(full_pass)])
