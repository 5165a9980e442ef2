"""A run's initial weights and its published model."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from fedrad_common.models.directory import Model
from fedrad_server.run.directory import RunDirectory
from fedrad_server.run.metrics import RoundResult, Scores
from fedrad_server.workflows.initial_weights import start_weight_initializer

SCRIPT_WITHOUT_TORCH = """
import sys
from pathlib import Path
import fedrad_server.workflows.launch
from fedrad_server.run.directory import RunDirectory
from fedrad_server.workflows.initial_weights import start_weight_initializer

run = RunDirectory(Path(sys.argv[1]))
with start_weight_initializer(run) as save_weights:
    save_weights(run.plan)
assert "torch" not in sys.modules
"""


@pytest.fixture
def run(tmp_path, finished_run):
    run = RunDirectory.open_or_create(tmp_path / "run", finished_run.study)
    run.set_plan(finished_run.plan)
    return run


def test_the_child_process_creates_identical_weights_and_the_server_imports_no_torch(run):
    subprocess.run([sys.executable, "-c", SCRIPT_WITHOUT_TORCH, run.path], check=True)
    child_weights = run.load_weights(0)
    with start_weight_initializer(run) as save_weights:
        save_weights(run.plan)
    assert child_weights and all(
        np.array_equal(child_weights[name], array) for name, array in run.load_weights(0).items()
    )


@pytest.mark.parametrize("has_links", [True, False])
def test_the_model_outlives_its_checkpoint_and_is_finally_not_a_hard_link(
    run, monkeypatch, has_links
):
    def raise_permission_error(*_):
        raise PermissionError

    if not has_links:
        monkeypatch.setattr(Path, "hardlink_to", raise_permission_error)
    weights_path = run.path / "model/model.safetensors"
    for round_number in (1, 2):
        weights = {"w": np.full(3, round_number, "f4")}
        run.save_weights(round_number, weights)
        fields = {"trained": [], "loss": None, "seconds": 1, "validation": Scores()}
        run.commit_round(RoundResult(round=round_number, best_round=round_number, **fields), {})
        assert round_number == 1 or Model.load(weights_path.parent).weights["w"][0] == 1
        run.publish_model(weights)
        assert weights_path.stat().st_nlink == 1 + has_links
    run.publish_model(weights, Scores())
    assert (weights_path.stat().st_nlink, Model.load(weights_path.parent).weights["w"][0]) == (1, 2)
    assert not list(weights_path.parent.glob(".*"))
