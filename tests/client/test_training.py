import copy

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from torch import nn

from fedrad_client.site.local_trainer import LocalTrainer
from fedrad_client.training import loop, strategies
from fedrad_client.training.optimizer import OptimizerSettings
from fedrad_common.models.directory import build_network
from fedrad_common.networks.weights import get_weights
from tests.support import scans
from tests.support.datasets import open_site
from tests.support.devices import FLOAT32


@pytest.mark.parametrize("mu", [0, 5.0])
def test_two_rounds_match_a_plain_torch_loop(mu):
    torch.manual_seed(0)
    network, inputs = nn.Linear(4, 2), torch.randn(2, 8, 6, 4)
    plain, starts = copy.deepcopy(network), [nn.Linear(4, 2) for _ in range(2)]

    def task_loss(model, batch):
        return (model(batch["x"]) - 1).square().mean()

    strategy = strategies.FedProx(network, mu) if mu else strategies.FedAvg(network)
    trainer = loop.Trainer(
        strategy, FLOAT32, loop.Schedule(0.05, rounds=2), OptimizerSettings("adamw", 0.01)
    )
    optimiser = torch.optim.AdamW(plain.parameters(), betas=(0.9, 0.99), weight_decay=0.01)
    for index, start in enumerate(starts):
        batches = [{"x": x} for x in inputs[index]]
        trainer.train_round(index + 1, get_weights(start), batches, 8, task_loss)
        plain.load_state_dict(start.state_dict())
        for step, batch in enumerate(batches, start=8 * index):
            cosine = np.cos(np.pi / 2 * (step + 0.5) / 16) ** 2
            optimiser.param_groups[0]["lr"] = 0.05 * min(1, (step + 1) / 10) * cosine
            pairs = zip(plain.parameters(), start.parameters(), strict=True)
            penalty = sum((w - g.detach()).square().sum() for w, g in pairs)
            optimiser.zero_grad()
            (task_loss(plain, batch) + mu / 2 * penalty).backward()
            nn.utils.clip_grad_norm_(plain.parameters(), 1)
            optimiser.step()
    assert torch.allclose(network.weight, plain.weight, atol=1e-5)


@pytest.mark.parametrize("strategy", ["fedavg", "local"])
def test_a_restart_or_a_repeated_round_gives_the_same_weights(tmp_path, strategy):
    scans.write_site(tmp_path / "data", 4)
    task, data, plan = open_site(tmp_path, strategy=strategy, training={"samples_per_case": 2})
    shared = get_weights(build_network(task.study, plan))

    def create_local_trainer():
        return LocalTrainer(task, plan, data, [], site="a", study_directory=tmp_path, run_id="1")

    def train_flat_weights(site, number):
        return np.concatenate(
            [array.ravel() for array in site.train_round(number, shared)[0].values()]
        )

    uninterrupted = create_local_trainer()
    *_, before, last = (train_flat_weights(uninterrupted, number) for number in (1, 2, 3, 4))
    assert not np.array_equal(before, last)
    assert np.array_equal(train_flat_weights(uninterrupted, 4), last)
    assert np.array_equal(train_flat_weights(create_local_trainer(), 4), last)
    assert len(list((tmp_path / "runs/1").glob("round-*"))) == 2


def test_every_site_takes_the_planned_number_of_steps(tmp_path):
    step_counts = []
    for case_count in (3, 9):
        directory = tmp_path / str(case_count)
        scans.write_site(directory / "data", case_count)
        task, data, plan = open_site(directory)
        plan.schedule.steps_per_round = 5
        site = LocalTrainer(task, plan, data, [], site="a", study_directory=directory, run_id="1")
        site.train_round(1, get_weights(build_network(task.study, plan)))
        step_counts.append(int(load_file(directory / "runs/1/round-1.safetensors")["loop/steps"]))
    assert step_counts == [5, 5]


def test_the_learning_rate_is_constant_and_then_falls_linearly():
    schedule = loop.Schedule(1.0, rounds=10, decay_start=0.4)
    learning_rates = [schedule.get_learning_rate(number, 0, 1) for number in (1, 4, 5, 10)]
    assert np.allclose(learning_rates, [1, 1, 5.5 / 6, 0.5 / 6])
