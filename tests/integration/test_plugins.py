"""Plug-ins, loaded through their entry points by the command line."""

import csv
import os
import tomllib
from pathlib import Path

import nibabel
import numpy as np
import pytest

from fedrad_common.models.directory import read_weights
from fedrad_common.planning.plan import Plan
from fedrad_server.run.metrics import Metrics
from tests.support import processes, scans

ROOT = Path(__file__).parents[2]
EXAMPLE_PLUGIN = ROOT / "examples/plugin"
RELEASE_0_4_0_PLUGIN = ROOT / "tests/released/0.4.0/plugin"


def install_plugin(source_directory, metadata_directory):
    """Return the environment of a process that has the package in `source_directory` installed."""
    project = tomllib.loads((source_directory / "pyproject.toml").read_text())["project"]
    ((name, target),) = project["entry-points"]["fedrad.plugins"].items()
    dist_info = metadata_directory / "lab-1.dist-info"
    dist_info.mkdir()
    (dist_info / "METADATA").write_text("Name: lab\nVersion: 1")
    (dist_info / "entry_points.txt").write_text(f"[fedrad.plugins]\n{name} = {target}")
    paths = [str(metadata_directory), str(source_directory), os.environ.get("PYTHONPATH")]
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


def write_sites(directory, case_count):
    """Write the data of three sites, and return their `--site` options."""
    return [
        f"--site={site}={scans.write_site(directory / site, case_count, seed)}"
        for seed, site in enumerate("abc")
    ]


def test_example_plugin_adds_a_task_that_trains_reports_and_predicts(tmp_path):
    environment, run = install_plugin(EXAMPLE_PLUGIN, tmp_path), tmp_path / "run"
    (tmp_path / "study.yaml").write_text(
        scans.STUDY_TEXT.replace("segmentation", "volume")
        + "grid_size: 12\nstrategy: fedavgm\nrounds: 6"
    )
    processes.run_fedrad(
        "simulate",
        tmp_path / "study.yaml",
        *write_sites(tmp_path, 8),
        "--out",
        run,
        env=environment,
    )
    assert Plan.load(run / "plan.json").patch_size == (12, 12, 12)
    metrics = Metrics.load(run / "metrics.json")
    assert metrics.privacy.secure_aggregation and metrics.test.pooled["similarity"] > 0.8
    assert "Volume similarity low" in (run / "tables/results.csv").read_text()
    assert "the total volume of head, tail" in (run / "model/MODEL_CARD.md").read_text()

    new_site = scans.write_site(tmp_path / "new", 1, seed=9)
    processes.run_fedrad(
        "predict", run / "model", new_site, "--out", tmp_path / "predictions", env=environment
    )
    (row,) = csv.DictReader((tmp_path / "predictions/predictions.csv").read_text().splitlines())
    mask = nibabel.load(next(new_site.glob("labels/*")))
    expected_ml = np.count_nonzero(mask.get_fdata()) * np.prod(mask.header.get_zooms()) / 1000
    assert float(row["volume_ml"]) == pytest.approx(expected_ml, rel=0.4)


@pytest.mark.slow
def test_network_and_strategy_plugin_of_release_0_4_0_runs_unchanged(tmp_path):
    (tmp_path / "study.yaml").write_text(scans.STUDY_TEXT + "network: segresnet\nrounds: 2")
    processes.run_fedrad(
        *("compare", tmp_path / "study.yaml", *write_sites(tmp_path, 4), "--out", tmp_path / "out"),
        *("--set=training.samples_per_case=1", "--set=training.server_momentum=0"),
        "--vary=strategy=fedavg,fedavgm",
        env=install_plugin(RELEASE_0_4_0_PLUGIN, tmp_path),
    )
    runs = [tmp_path / "out/runs" / name for name in ("fedavgm", "fedavg")]
    metrics = Metrics.load(runs[0] / "metrics.json")
    assert metrics.privacy.secure_aggregation
    # Round 1 is identical in both. Momentum then adds half of its update to that of round 2.
    with_momentum, without_momentum = (
        read_weights(run / "checkpoints/round-2.safetensors") for run in runs
    )
    max_difference = max(
        abs(with_momentum[name] - without_momentum[name]).max() for name in with_momentum
    )
    # The tolerance covers the quantization of each model to one byte per weight.
    assert max_difference == pytest.approx(metrics.rounds[0].largest_change / 2, rel=0.03)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (
            "from fedrad_common.registry import TaskEntry\n"
            "ENTRIES = [TaskEntry(name='old', site='', planner='', summarise='', score='')]",
            "TaskEntry(definition=...)",
        ),
        ("from fedrad_client.task import Task", "The plug-in 'old' cannot be imported"),
    ],
    ids=["entry", "import"],
)
def test_task_plugin_of_release_0_4_0_fails_with_the_upgrade_step(tmp_path, source, message):
    (tmp_path / "old_plugin.py").write_text(source)
    (tmp_path / "pyproject.toml").write_text(
        '[project.entry-points."fedrad.plugins"]\nold = "old_plugin:ENTRIES"'
    )
    (tmp_path / "study.yaml").write_text(scans.STUDY_TEXT)
    output = processes.run_fedrad(
        *("simulate", tmp_path / "study.yaml", f"--site=a={tmp_path}", "--out", tmp_path / "run"),
        env=install_plugin(tmp_path, tmp_path),
        expected_status=2,
    )
    output = " ".join(output.split())
    assert message in output and "Upgrading a task plug-in" in output
