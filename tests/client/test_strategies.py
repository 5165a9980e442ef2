"""Each strategy against its update rule, computed on a model with two parameters."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from fedrad_client.site.local_trainer import LocalTrainer
from fedrad_client.training import loop
from fedrad_client.training.device import Device
from fedrad_client.training.strategies.harmofl import HarmoFL
from fedrad_client.training.strategies.moon import Moon
from fedrad_client.training.strategies.pfedfsl import PFedFSL, compute_episode_loss
from fedrad_client.training.strategies.pfedme import PFedMe
from fedrad_client.training.strategies.rflm import Rflm
from fedrad_client.training.strategies.scaffold import Scaffold
from fedrad_common.aggregation.array_prefixes import GIVEN_PREFIX, SUMMED_PREFIX, add_prefix
from fedrad_common.models.directory import build_network
from fedrad_common.networks.amplitude import (
    add_amplitude_normalization,
    compute_amplitudes,
    replace_amplitudes,
)
from fedrad_common.networks.weights import get_weights
from fedrad_server.run.metrics import TrainingResult
from fedrad_server.strategies import pfedfsl, summed
from tests.support import lesions
from tests.support.devices import FLOAT32
from tests.support.federation import ThreadFederation

LEARNING_RATE, STEP_COUNT = 0.1, 3
OPTIMUM, CURVATURE = np.array([0.3, -0.2], "f4"), np.array([1.0, 2.0], "f4")
INITIAL_WEIGHTS = np.array([0.1, 0.1], "f4")


class QuadraticModel(nn.Module):
    """Has a quadratic loss whose gradients are below the clipping norm."""

    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.zeros(2))


def compute_gradient(w):
    return CURVATURE * (w - OPTIMUM)


def compute_quadratic_loss(network, batch):
    return (torch.tensor(CURVATURE) * (network.w - torch.tensor(OPTIMUM)) ** 2).sum() / 2


@pytest.fixture
def train_round(monkeypatch):
    """Return a function that trains one round of plain SGD at a constant rate."""
    monkeypatch.setattr(loop, "WARMUP_STEPS", 1)

    def train_round(strategy, shared, loss=compute_quadratic_loss, batches=({},) * STEP_COUNT):
        if strategy.create_optimizer.__qualname__.startswith("FedAvg"):
            strategy.create_optimizer = lambda _: torch.optim.SGD(strategy.network.parameters())
        trainer = loop.Trainer(
            strategy, FLOAT32, SimpleNamespace(get_learning_rate=lambda *_: LEARNING_RATE), 0.5
        )
        trainer.train_round(1, shared, batches, len(batches), loss)
        return {name: array.copy() for name, array in strategy.end_round().items()}

    return train_round


@pytest.mark.parametrize("first_was_counted", [True, False])
def test_scaffold_corrects_gradients_and_updates_control_variate(train_round, first_was_counted):
    strategy, local = Scaffold(QuadraticModel()), np.zeros(2)
    for counted, control in ((0, [0.05, -0.1]), (int(first_was_counted), [-0.2, 0.1])):
        w, control = INITIAL_WEIGHTS, np.array(control, "f4")
        for _ in range(STEP_COUNT):
            w = w - LEARNING_RATE * (compute_gradient(w) - local + control)
        new = local - control + (INITIAL_WEIGHTS - w) / (STEP_COUNT * LEARNING_RATE)
        shared = {
            "w": INITIAL_WEIGHTS,
            f"{SUMMED_PREFIX}w": control,
            f"{GIVEN_PREFIX}counted": np.array(counted),
        }
        sent = train_round(strategy, shared)
        assert sent["w"] == pytest.approx(w, abs=1e-6)
        assert sent[f"{SUMMED_PREFIX}w"] - control == pytest.approx(new - local, abs=1e-5)
        local = new if first_was_counted else local


def test_pfedme_keeps_personal_model_and_sends_shared_copy(train_round):
    local = copy = INITIAL_WEIGHTS
    for _ in range(STEP_COUNT):
        for _ in range(4):
            local = local - LEARNING_RATE * (compute_gradient(local) + 5 * (local - copy))
        copy = copy - 0.03 * 5 * (copy - local)
    strategy = PFedMe(QuadraticModel(), pull=5, inner_steps=4, outer_rate=0.03, beta=1)
    assert train_round(strategy, {"w": INITIAL_WEIGHTS})["w"] == pytest.approx(copy, abs=1e-6)
    assert get_weights(strategy.network)["w"] == pytest.approx(local, abs=1e-6)


def test_rflm_is_regularized_toward_personalized_and_global_models(train_round):
    w, global_model = INITIAL_WEIGHTS, np.array([-0.1, 0.2], "f4")
    for _ in range(STEP_COUNT):
        w = w - LEARNING_RATE * (
            compute_gradient(w) + 0.7 * (w - INITIAL_WEIGHTS) + 0.7 * (w - global_model)
        )
    sent = train_round(
        Rflm(QuadraticModel(), mu=0.7, alpha=1),
        {"w": INITIAL_WEIGHTS, f"{GIVEN_PREFIX}w": global_model},
    )
    assert sent["w"] == pytest.approx(w, abs=1e-6)


def test_harmofl_perturbs_weights_and_updates_amplitude_in_first_round(train_round):
    network, w = QuadraticModel(), INITIAL_WEIGHTS
    add_amplitude_normalization(network, [1, 1, 1])
    batches = [{"image": torch.full((2, 1, 4, 4), value)} for value in (1.0, 2.0, -3.0)]
    for _ in range(STEP_COUNT):
        w = w - LEARNING_RATE * compute_gradient(
            w + 0.05 * compute_gradient(w) / np.linalg.norm(compute_gradient(w))
        )
    strategy = HarmoFL(network, alpha=0.05, window=0)
    sent = train_round(
        strategy, {"w": INITIAL_WEIGHTS, "amplitude": np.zeros((1, 1, 1), "f4")}, batches=batches
    )
    assert sent["w"] == pytest.approx(w, abs=1e-6)
    assert sent["amplitude"].item() == pytest.approx(0.9 * (0.9 * 1 + 0.1 * 2) - 0.1 * 3)
    assert train_round(strategy, sent, batches=batches)["amplitude"] == sent["amplitude"]


@pytest.mark.parametrize("size", [(8, 7), (6, 5, 4)])
def test_replace_amplitudes_keeps_phase_and_extra_channels(size):
    rng, axes, shape = np.random.default_rng(0), (-1, -2, -3)[: len(size)], [1, *[3] * len(size)]
    image, other = rng.random((2, 1, 2, *size), "f4")
    spectrum, other_spectrum = (np.fft.fftshift(np.fft.fftn(x[0, 0])) for x in (image, other))
    window = tuple(slice(n // 2 - 1, n // 2 + 2) for n in size)
    spectrum[window] *= np.abs(other_spectrum[window] / spectrum[window])
    expected = np.fft.ifftn(np.fft.ifftshift(spectrum), axes=axes).real
    actual = replace_amplitudes(
        torch.tensor(image), compute_amplitudes(torch.tensor(other), shape)[0]
    ).numpy()
    assert actual[0, 0] == pytest.approx(expected, abs=1e-5)
    assert np.array_equal(actual[0, 1], image[0, 1])


class Embedder(nn.Module):
    def __init__(self):
        super().__init__()
        self.w, self.head = nn.Parameter(torch.zeros(2)), nn.Identity()


POINTS = torch.tensor([[1.0, 0.2], [0.8, -0.5], [-0.3, 1.0], [0.1, 0.9], [0.4, 0.4]])
BATCH = {"truth": torch.tensor([0, 0, 1, 1, 1]), "patient": torch.tensor([1, 2, 3, 3, 4])}


def compute_embedder_loss(network, batch):
    return 0.1 * network.head(POINTS * network.w).mean()


def apply_sgd_step(w, loss):
    w = torch.tensor(w, requires_grad=True)
    return (w - LEARNING_RATE * torch.autograd.grad(loss(w), w)[0]).detach().numpy()


def test_moon_contrasts_shared_and_previous_models(train_round):
    strategy, shared = Moon(Embedder(), mu=0.3, temperature=0.5), np.array([1, 0.8], "f4")
    previous = train_round(
        strategy, {"w": np.array([0.4, 1.5], "f4")}, compute_embedder_loss, [{}]
    )["w"]

    def loss(w):
        total = 0.1 * (POINTS * w).mean()
        for point in POINTS:
            positive, negative = (
                torch.exp(torch.cosine_similarity(point * w, point * torch.tensor(other), 0) / 0.5)
                for other in (shared, previous)
            )
            total = total - 0.3 * torch.log(positive / (positive + negative)) / len(POINTS)
        return total

    expected = apply_sgd_step(apply_sgd_step(shared, loss), loss)
    sent = train_round(strategy, {"w": shared}, compute_embedder_loss, [{}, {}])
    assert sent["w"] == pytest.approx(expected, abs=1e-6)


def compute_reference_episode_loss(w):
    embeddings, losses = POINTS * torch.as_tensor(w), []
    cases = list(zip(embeddings, BATCH["truth"], BATCH["patient"], strict=True))
    for query, truth, patient in cases:
        means = [
            torch.stack([(query - e).norm() for e, t, p in cases if t == k and p != patient]).mean()
            for k in (0, 1)
        ]
        losses.append(-torch.log_softmax(-torch.stack(means), 0)[truth])
    return sum(losses) / len(losses)


def test_pfedfsl_mixes_peers_by_loss_and_uses_other_patients_as_support(train_round):
    models = np.array([[1, 1], [0.2, 2], [1.5, 0.1]], "f4")
    mixing_weights = torch.softmax(
        -torch.stack([compute_reference_episode_loss(w) for w in models]), 0
    ).numpy()
    expected = apply_sgd_step(
        mixing_weights @ models, lambda w: compute_reference_episode_loss(w) + 0.01 * w.abs().sum()
    )
    shared = {"w": models[0], f"{GIVEN_PREFIX}0/w": models[1], f"{GIVEN_PREFIX}1/w": models[2]}
    sent = train_round(
        PFedFSL(Embedder(), peers=3, sparsity=0.01), shared, compute_embedder_loss, [BATCH]
    )
    assert sent["w"] == pytest.approx(expected, abs=1e-5)
    assert sent[f"{SUMMED_PREFIX}mixing"] == pytest.approx([*mixing_weights, 0], abs=1e-6)
    assert compute_episode_loss(POINTS, torch.zeros(5), BATCH["patient"]) == 0


def test_pfedfsl_sends_peers_with_highest_affinity():
    server = pfedfsl.PFedFSL(None, peers=1)
    server.context = SimpleNamespace(
        plan=SimpleNamespace(rounds=20), site_metadata=dict.fromkeys("abc")
    )
    server.training = TrainingResult(trained=[], loss=None)

    def run_round(number, mixing):
        trained = {
            s: {"w": np.array(ord(s)), f"{SUMMED_PREFIX}mixing": np.array(mixing)} for s in "abc"
        }
        assert server.personalize_models(number, trained) == {}
        return server.get_site_arrays("a")

    assert run_round(1, [1, 0]) == {"w": ord("a"), f"{GIVEN_PREFIX}0/w": ord("b")}
    assert run_round(2, [0.4, 0.6])[f"{GIVEN_PREFIX}0/w"] == ord("b")
    assert run_round(3, [0.8, 0.2])[f"{GIVEN_PREFIX}0/w"] == ord("c")
    assert server.state["affinity/a/b"] == pytest.approx(0.2 - 0.6)


@pytest.mark.parametrize(
    "strategy", ["scaffold", "harmofl", {"name": "pfedme", "beta": 0.5}], ids=str
)
def test_server_aggregates_masked_updates_for_each_strategy(tmp_path, strategy):
    federation = ThreadFederation(tmp_path, "abcd", strategy=strategy, participation=0.75, rounds=2)
    run = federation.run()
    trained = [np.array([ord(s) - 96 for s in record.trained]) for record in run.metrics.rounds]
    change = sum(numbers.mean() for numbers in trained) / 1000
    if isinstance(strategy, dict):
        change = 0.5 * sum(np.average(numbers, weights=numbers) for numbers in trained) / 1000
    weights = run.load_weights(2)
    assert run.metrics.privacy.secure_aggregation
    assert weights["w"] == pytest.approx(change, abs=1e-5) and weights["n"] == 7
    if strategy == "scaffold":
        assert weights[f"{SUMMED_PREFIX}w"] == pytest.approx(change * 3 / 4, abs=1e-5)
        assert sum(run.load_strategy_state(2).values()) == 6


@pytest.mark.parametrize("strategy", ["scaffold", "moon", "harmofl", "pfedme", "pfedfsl"])
def test_restarted_site_matches_uninterrupted_training(tmp_path, strategy):
    lesions.write_sites(tmp_path, {"data": (8, 4)})
    task, data, plan = lesions.open_site(tmp_path, strategy=strategy, **lesions.SMALL_SETTINGS)
    shared = get_weights(build_network(task.study, plan))
    if strategy == "scaffold":
        shared = summed.Scaffold(None).initialize_arrays(shared) | add_prefix(
            GIVEN_PREFIX, {"counted": np.array(9)}
        )

    def train_flattened(site, number):
        return np.concatenate(
            [array.ravel() for array in site.train_round(number, shared)[0].values()]
        )

    def create_local_trainer():
        return LocalTrainer(task, plan, data, [], site="a", study_directory=tmp_path, run_id="1")

    task.device = Device.from_name("cpu")  # in mixed precision, where that is the default
    uninterrupted = create_local_trainer()
    first, second = train_flattened(uninterrupted, 1), train_flattened(uninterrupted, 2)
    assert np.array_equal(
        train_flattened(create_local_trainer(), 2), second
    ) and not np.array_equal(first, second)
