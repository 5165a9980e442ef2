"""RFLM's components, each against a reference implementation or published values."""

from itertools import product

import numpy as np
import pytest
import torch
from scipy import optimize, stats
from sklearn import metrics
from sklearn.linear_model import LogisticRegression

from fedrad_client.site.local_trainer import create_trainer
from fedrad_client.tasks.outcome import elm, grad_cam, representatives, wgan
from fedrad_client.tasks.outcome.loss import compute_focal_loss
from fedrad_client.training.dp_sgd import PrivateGradients
from fedrad_common.aggregation.sums import add_sums
from fedrad_common.metrics.classification import (
    compute_auc_interval,
    replace_histogram_with_auc,
    sum_risks,
    summarize_risks,
)
from fedrad_common.models.directory import build_network
from fedrad_common.networks.probes import compute_kernel_features
from fedrad_common.protocol.image_encoding import INTENSITY_LIMIT, decode_images
from fedrad_common.statistics import feature_selection
from fedrad_server.run.feature_analysis import analyze_features
from fedrad_server.strategies import site_graph
from tests.support import lesions


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    directory = tmp_path_factory.mktemp("lesions")
    lesions.write_sites(directory, {"data": (30, 4)})
    return directory


@pytest.mark.parametrize(("cbam", "count"), [(True, 4449), (False, 3904)])
def test_full_width_network_has_published_kernel_count(site, cbam, count):
    network = {"name": "resnet18", "width": 64, "cbam": cbam}
    plan = lesions.open_site(site, network=network, training={"image_size": 224})[2]
    network, inputs = (
        build_network(lesions.create_study(), plan),
        (torch.randn(2, 1, 224, 224), torch.zeros(2, 3)),
    )
    with torch.no_grad():
        actual = compute_kernel_features(network, *inputs)
        assert actual[:, :-1].shape == (2, count)
        assert torch.allclose(actual[:, -1], network(*inputs).diff()[:, 0])


def test_private_step_matches_per_patient_loop(site):
    task, data, plan = lesions.open_site(site, privacy={"dp": {"epsilon": 8}})
    network, rng = build_network(lesions.create_study(), plan), np.random.default_rng(0)
    patients, expected = (
        list(task.create_batches(data.get_samples_by_patient(plan)[:3], plan, rng)),
        0,
    )
    for batch in patients:
        gradients = torch.autograd.grad(
            task.compute_loss(network, batch), list(network.parameters())
        )
        flat = torch.cat([item.flatten() for item in gradients])
        expected += flat * 1e-3 / flat.norm() / 3
    PrivateGradients(1e-3, 0, 3)(
        create_trainer(task, plan, network).strategy, task.compute_loss, patients
    )
    actual = torch.cat([parameter.grad.flatten() for parameter in network.parameters()])
    assert (actual - expected).norm() < 1e-3 * expected.norm()


def test_focal_loss_matches_formula_and_has_finite_gradient_when_saturated():
    logits = torch.tensor([[0.3, -1], [2, 0.5], [90, -90]], requires_grad=True)
    truth, weights = torch.tensor([0, 1, 0]), torch.tensor([0.25, 0.75, 0.25])
    true_class_probability = logits.softmax(1)[range(3), truth]
    loss = compute_focal_loss(logits, truth, 0.5, weights)
    assert torch.isclose(
        loss, (-weights * (1 - true_class_probability) ** 0.5 * true_class_probability.log()).mean()
    )
    assert torch.autograd.grad(loss, logits)[0].isfinite().all()


def test_grad_cam_sign_matches_effect_on_risk():
    class BrightnessNetwork(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Conv2d(1, 2, 1, bias=False)
            self.layer.weight.data = torch.tensor([-1.0, 1]).view(2, 1, 1, 1)

        def forward(self, image, size):
            return self.layer(image).mean((2, 3))

    image = torch.zeros(1, 1, 8, 8)
    image[0, 0, 1, 6], image[0, 0, 5, 2] = 1, -1
    heatmap = grad_cam.compute_heatmaps(BrightnessNetwork(), image, None)
    assert heatmap == pytest.approx(image[0].numpy() * 2 / 64, abs=1e-6)


def test_classification_metrics_match_scikit_learn():
    rng = np.random.default_rng(0)
    truth = rng.random(300) < 0.3
    risk = 1 / (1 + np.exp(-rng.normal(truth, 1)))
    actual, predicted = summarize_risks(sum_risks(truth, risk, 0.6)), risk >= 0.6
    assert actual["auc"] == pytest.approx(metrics.roc_auc_score(truth, risk), abs=1e-3)
    assert [actual[name] for name in ("sensitivity", "specificity", "ppv", "npv")] == [
        score(truth, predicted, pos_label=label)
        for score, label in product((metrics.recall_score, metrics.precision_score), (1, 0))
    ]
    halves = [
        replace_histogram_with_auc(sum_risks(truth[s], risk[s], 0.6)) for s in np.s_[:100, 100:]
    ]
    aucs = [metrics.roc_auc_score(truth[s], risk[s]) for s in np.s_[:100, 100:]]
    total = add_sums([*halves, replace_histogram_with_auc(sum_risks([1], [0.5], 0.6))])
    assert summarize_risks(total)["auc"] == pytest.approx((aucs[0] + 2 * aucs[1]) / 3, abs=2e-3)
    single_class = summarize_risks(sum_risks([0, 0], [0, 0.2], 0.5))
    assert single_class == {"cases": 2, "positives": 0, "specificity": 1, "accuracy": 1, "npv": 1}


@pytest.mark.parametrize(("positives", "negatives", "auc"), [(4, 57, 0.9), (40, 70, 0.75)])
def test_auc_interval_has_nominal_coverage_with_few_positives(positives, negatives, auc):
    rng, shift, covered = np.random.default_rng(1), np.sqrt(2) * stats.norm.ppf(auc), []
    for _ in range(1000):
        actual = (rng.normal(shift, size=(positives, 1)) > rng.normal(size=negatives)).mean()
        low, high = compute_auc_interval(actual, positives, negatives)
        covered.append(low <= auc <= high)
    assert 0.93 < np.mean(covered) < 0.995
    assert compute_auc_interval(1, 4, 57)[0] < 0.8 and compute_auc_interval(0, 4, 57)[1] > 0.2


def test_mrmr_matches_greedy_mutual_information_loop():
    rng = np.random.default_rng(0)
    truth = rng.integers(2, size=90)
    table = rng.normal(size=(90, 4)) @ rng.normal(size=(4, 12)) + np.outer(truth, rng.random(12))
    bins, selected = (
        [np.digitize(x, np.quantile(x, [1 / 3, 2 / 3]), right=True) for x in table.T],
        [],
    )

    def compute_gain(column):
        shared = [metrics.mutual_info_score(bins[column], bins[other]) for other in selected]
        return metrics.mutual_info_score(bins[column], truth) - np.mean(shared or [0])

    for _ in range(6):
        selected.append(max(set(range(12)) - set(selected), key=compute_gain))
    assert feature_selection.select_mrmr_features(table, truth, 6) == selected
    noise = np.column_stack([np.ones(90), np.arange(90) % 7, truth + rng.normal(size=90)])
    assert feature_selection.rank_features(noise, truth, 5).tolist() == [2, 1]


def test_elm_finds_posterior_mode_and_prunes_irrelevant_weights():
    rng = np.random.default_rng(0)
    hidden = rng.normal(size=(400, 30))
    truth = (hidden[:, 0] - hidden[:, 1] + rng.logistic(size=400) / 2 > 0).astype(int)
    mode, variance = elm.estimate_posterior(hidden, truth, np.full(30, 2.0), np.zeros(30))
    reference = LogisticRegression(alpha=2, fit_intercept=False, tol=1e-9).fit(hidden, truth)
    assert mode == pytest.approx(reference.coef_[0], abs=1e-3)
    curvature = optimize.approx_fprime(
        mode, lambda w: hidden.T @ (1 / (1 + np.exp(-hidden @ w)) - truth) + 2 * w
    )
    assert variance == pytest.approx(np.diag(np.linalg.inv(curvature)), rel=1e-2)
    weights = elm.fit_sparse_weights(hidden, truth)
    assert weights[0] > 1 and weights[1] < -1 and np.count_nonzero(weights) < 15


@pytest.mark.parametrize("signal", [0, 2])
def test_elm_selects_kernel_features_only_if_informative(signal):
    rng = np.random.default_rng(0)
    truth = np.arange(300) % 2
    table = rng.normal(size=(300, 400))
    table[:, :4] += signal * truth[:, None]
    table[:, -1] += truth
    parameters = elm.fit_classifier(table[:100], 1, truth[:100], seed=0)
    assert (len(parameters["columns"]) > 1) == bool(signal)
    auc = metrics.roc_auc_score(truth[100:], elm.predict_risk(parameters, table[100:]))
    assert auc > (0.95 if signal else metrics.roc_auc_score(truth[100:], table[100:, -1]) - 0.01)
    assert elm.find_youden_threshold([0, 0, 1, 0, 1, 1, 1], np.arange(7.0)) == 3.5


def test_critic_loss_penalizes_gradient_norm_of_whole_image():
    torch.manual_seed(0)
    critic = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(32, 1))
    real, fake = torch.randn(2, 5, 2, 4, 4)
    expected = critic(fake).mean() - critic(real).mean() + 10 * (critic[1].weight.norm() - 1) ** 2
    assert torch.isclose(wgan.compute_critic_loss(critic, real, fake), expected)
    assert wgan.build_generator(3, 224, 32)(torch.randn(2, 100)).shape == (2, 3, 224, 224)


def release_images(site, directory, min_patients, step_count):
    task, data, plan = lesions.open_site(site, strategy={"name": "rflm", "gan_steps": step_count})
    patients = data.get_samples_by_patient(plan)
    real = np.concatenate([sample["images"] for (sample,) in patients]).astype("f4")
    return representatives.get_released_images(task, plan, patients, min_patients, directory), real


def test_released_images_resemble_real_ones_and_exclude_small_classes(site, tmp_path):
    released, real = release_images(site, tmp_path, min_patients=5, step_count=60)
    assert list(released) == ["0"]

    def compute_mean_distance(images):
        pairs = (torch.tensor(item, dtype=torch.float32).flatten(1) for item in (images, real))
        return torch.cdist(*pairs).amin(dim=1).mean()

    noise = np.random.default_rng(0).normal(real.mean(), real.std(), released["0"].shape)
    assert compute_mean_distance(decode_images(released["0"])) < 0.8 * compute_mean_distance(noise)
    assert np.array_equal(release_images(site, tmp_path, 1, step_count=1)[0]["0"], released["0"])


@pytest.mark.parametrize(("copy_count", "expected_counts"), [(20, [180, 180]), (120, [])])
def test_near_copies_and_memorizing_generators_are_withheld(
    site, tmp_path, monkeypatch, copy_count, expected_counts
):
    def generate_copies(real, count, **_):
        fakes = torch.rand(count, *real.shape[1:]) * 2 - 1
        fakes[:copy_count] = (
            real[0] + torch.randn(copy_count, *real.shape[1:]) * 0.1 / INTENSITY_LIMIT
        )
        return fakes

    monkeypatch.setattr(wgan, "generate_images", generate_copies)
    assert [
        len(item) for item in release_images(site, tmp_path, 1, step_count=1)[0].values()
    ] == expected_counts


def test_site_graph_follows_wasserstein_distances_and_is_learned():
    rng = np.random.default_rng(0)
    log_odds = [rng.normal(np.array([[1], [1], [-1], [-1]]) * kind, 1, (4, 80)) for kind in (2, -2)]
    distances = site_graph.compute_behavior_distances(log_odds)
    expected = np.mean([stats.wasserstein_distance(item[0], item[2]) for item in log_odds])
    assert distances[0, 2] == pytest.approx(expected)
    target, state = site_graph.compute_similarities(distances, 0.5), {}
    assert target[0, 1] == target[0, 0] > 5 * target[0, 2]
    for _ in range(8):
        adjacency, state = site_graph.learn_adjacency(target, list("abcd"), state)
    assert adjacency == pytest.approx(target, abs=0.05)
    assert site_graph.compute_mixing_matrix(target, [7] * 4, 0.5) == pytest.approx(
        (target + np.eye(4)) / 2
    )
    assert (
        site_graph.compute_mixing_matrix(np.ones((2, 2)), [1, 3], 1).tolist() == [[0.25, 0.75]] * 2
    )
    assert site_graph.compute_similarities(np.zeros((3, 3)), 1) == pytest.approx(1 / 3)
    assert (
        np.count_nonzero(site_graph.compute_mixing_matrix(rng.random((40, 40)), [1] * 40, 1))
        == 40 * 30
    )


def test_model_mixing_skips_integer_buffers():
    models = [{"w": np.array([n, 1], "f4"), "count": np.array(n)} for n in (2, 6)]
    actual = site_graph.mix_models(models, np.array([0.75, 0.25]))
    assert (actual["w"].tolist(), actual["w"].dtype, actual["count"]) == ([3, 1], "f4", 2)
    assert site_graph.compute_weight_distances(models)[0, 1] == 4


def test_feature_analysis_separates_common_and_adaptive_features():
    rng, truth = np.random.default_rng(0), np.arange(400) % 2
    shared, tables = rng.normal(size=(400, 1)), {}
    for site in "abc":
        tables[site] = 0.3 * rng.normal(size=(400, 16)) + truth[:, None]
        tables[site][:, :8] += shared
        tables[site][:, 8:] += rng.normal(size=(400, 1))
    for actual in analyze_features(tables, truth).sets:
        is_common = actual.kind == "common"
        assert {k < 8 for site_kernels in actual.kernels.values() for k in site_kernels} == {
            is_common
        }
        assert actual.distance == pytest.approx(0.41 if is_common else 1.41, abs=0.1)
