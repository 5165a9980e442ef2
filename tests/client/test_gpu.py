"""Every task, network and strategy on CUDA, with the plan that a GPU gets. Skipped without one."""

import copy

import numpy as np
import pytest
import torch
from scipy import stats

import fedrad
from fedrad.demo import nodules as demo_nodules
from fedrad_client.data.dataset import SiteDataset
from fedrad_client.sources.directory import DirectorySource
from fedrad_client.tasks.base import create_task
from fedrad_client.training.acceleration import CompiledLoss
from fedrad_client.training.cuda_graph import CudaGraphLoss
from fedrad_client.training.device import Device
from fedrad_client.training.prefetch import prefetch_batches
from fedrad_client.training.secure_random import BackgroundRandomBits, add_noise
from fedrad_common.models.directory import build_network
from fedrad_common.planning.fingerprint import compute_fingerprint
from fedrad_common.planning.plan import Capacity, create_plan
from fedrad_common.registry import NetworkEntry, StrategyEntry, list_entries
from tests.support import lesions, nodules, scans

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

STUDIES = {
    "segmentation": scans.create_study,
    "nodule": nodules.create_study,
    "outcome": lesions.create_study,
}
NETWORKS = [(task, entry.name) for entry in list_entries(NetworkEntry) for task in entry.tasks]
STRATEGIES = [
    ((entry.tasks or ("segmentation",))[0], {"strategy": entry.name})
    for entry in list_entries(StrategyEntry)
    if entry.name != "rflm"
] + [("outcome", {"strategy": {"name": "rflm", "gan_steps": 3, "images": 20}})]
PRIVATE = [(task, {"privacy": {"dp": {"epsilon": 8}}}) for task in STUDIES]


@pytest.fixture(scope="module")
def site_directories(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sites")
    return {
        "segmentation": scans.write_site(directory / "scans", 12),
        "nodule": demo_nodules.write_site(directory / "nodules", 0, 20),
        "outcome": lesions.write_sites(directory, {"lesions": (30, 12)})["lesions"],
    }


def open_training_data(study, directory, scratch, device):
    task = create_task(study, device)
    data = SiteDataset(
        DirectorySource(directory),
        task.study,
        task,
        cache_directory=scratch / "cache",
        splits_file=scratch / "splits.json",
    )
    capacity = Capacity(device="cuda", memory_gb=8)
    plan = create_plan(study, compute_fingerprint(data.profiles.values()), capacity, 1)
    return task, plan, data.get_samples("train", plan)


def compute_gradient(task, network, batch):
    network = task.device.prepare_network(copy.deepcopy(network)).eval()
    batch = {name: each.to(task.device.torch_device) for name, each in batch.items()}
    return compute_flat_gradient(task.compute_loss(network, batch), network)


def compute_flat_gradient(loss, network):
    parameters = [each for each in network.parameters() if each.requires_grad]
    gradients = torch.autograd.grad(loss.sum(), parameters, materialize_grads=True)
    return torch.cat([each.flatten() for each in gradients]).cpu().double()


@pytest.mark.parametrize(("name", "network"), NETWORKS)
def test_gpu_and_cpu_gradients_agree(site_directories, tmp_path, name, network):
    torch.manual_seed(0)
    study, gpu = STUDIES[name](network=network), Device.from_name("cuda")
    task, plan, samples = open_training_data(study, site_directories[name], tmp_path, gpu)
    (batch,) = task.create_batches([samples[:2]], plan, np.random.default_rng(0))
    initial_network = build_network(task.study, plan)
    expected = compute_gradient(
        create_task(study, Device.from_name("cpu", mixed_precision=False)), initial_network, batch
    )
    assert (
        torch.cosine_similarity(compute_gradient(task, initial_network, batch), expected, dim=0)
        > 0.9
    )


@pytest.mark.parametrize(("name", "changes"), STRATEGIES + PRIVATE, ids=str)
def test_a_model_trained_on_a_gpu_gives_the_same_predictions_on_a_cpu(
    site_directories, tmp_path, name, changes
):
    study = STUDIES[name](rounds=2, **changes)
    run = fedrad.simulate(study, {"a": site_directories[name]}, tmp_path / "run", device="cuda")
    assert run.plan.sized_for.device == "cuda"
    model, scan = run.path / "sites/a/studies/tiny/model", site_directories[name]
    on_gpu, on_cpu = (
        fedrad.predict(model, scan, tmp_path / device, device=device) for device in ("cuda", "cpu")
    )
    for actual, expected in zip(on_gpu, on_cpu, strict=True):
        for key in {"probability", "head_ml", "tail_ml"} & {*expected}:
            assert actual[key] == pytest.approx(expected[key], abs=0.05)


@pytest.mark.parametrize("network", [each for task, each in NETWORKS if task == "segmentation"])
def test_a_cuda_graph_loss_tracks_the_batches_and_the_weights(site_directories, tmp_path, network):
    float32 = Device.from_name("cuda", mixed_precision=False)
    task, plan, samples = open_training_data(
        scans.create_study(network=network), site_directories["segmentation"], tmp_path, float32
    )
    network = float32.prepare_network(build_network(task.study, plan))

    graph_loss = CudaGraphLoss(task.compute_loss)
    draws = [samples[index : index + 2] for index in range(4)]
    for batch in prefetch_batches(task.create_batches(draws, plan, np.random.default_rng(0))):
        losses = [3 * loss(network, batch) for loss in (graph_loss, task.compute_loss)]
        actual, expected = (compute_flat_gradient(loss, network) for loss in losses)
        assert losses[0].item() == pytest.approx(losses[1].item(), rel=1e-3)
        assert (actual - expected).norm() < 0.02 * expected.norm()
        for parameter in network.parameters():
            parameter.data += 0.02 * torch.randn_like(parameter)


def test_a_compiled_loss_has_the_eager_gradient(site_directories, tmp_path):
    device = Device.from_name("cuda")
    task, plan, samples = open_training_data(
        scans.create_study(), site_directories["segmentation"], tmp_path, device
    )
    network = device.prepare_network(build_network(task.study, plan))
    (batch,) = task.create_batches([samples[:2]], plan, np.random.default_rng(0))
    compiled = CompiledLoss(task.compute_loss)
    actual, expected = (
        compute_flat_gradient(loss(network, batch), network)
        for loss in (compiled, task.compute_loss)
    )
    assert not compiled.has_failed
    assert torch.cosine_similarity(actual, expected, dim=0) > 0.95


@pytest.mark.parametrize("in_background", [False, True])
def test_noise_generated_on_a_gpu_is_gaussian(in_background):
    values = torch.zeros(1_200_000, device="cuda")
    bits = BackgroundRandomBits(len(values), pin_memory=True).wait_for_bits()
    add_noise(values, 3, bits if in_background else None)
    assert stats.kstest(values.cpu(), stats.norm(scale=3).cdf).pvalue > 1e-9
