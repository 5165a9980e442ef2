"""End-to-end segmentation studies through `simulate`."""

import json
import os
import re
import shutil

import numpy as np
import psutil
import pytest
import torch
from torch import nn

import fedrad
from fedrad_common.models.directory import Model, read_weights
from fedrad_common.networks.weights import load_weights
from fedrad_server.reporting.run_report import write_report
from fedrad_server.run.directory import RunDirectory
from tests.support import processes, scans

PLUGIN = """
from torch import nn
from fedrad_common.registry import NetworkEntry

def build(shape):
    return nn.Sequential(
        nn.Conv3d(shape.in_channels, 4, 1), nn.BatchNorm3d(4), nn.Conv3d(4, shape.out_channels, 1)
    )

ENTRIES = [NetworkEntry(name="batch-normed", build="lab:build", tasks=("segmentation",))]
"""


def format_site_options(sites):
    return [f"--site={name}={directory}" for name, directory in sites.items()]


def test_a_run_learns_and_keeps_its_best_round(finished_run):
    metrics = json.loads((finished_run.path / "metrics.json").read_text())
    scores = [entry["validation"]["pooled"]["dice"] for entry in metrics["rounds"]]
    assert [entry["round"] for entry in metrics["rounds"]] == [1, 2, 3, 4, 5]
    model = Model.load(finished_run.path / "model")
    assert model.description.round == len(scores) - np.argmax(scores[::-1])  # the latest, if tied
    test = metrics["test"]
    assert test["pooled"]["dice"] > 0.9
    by_site = [(site["dice"], site["cases"]) for site in test["sites"].values()]
    assert test["pooled"]["dice"] == pytest.approx(
        sum(dice * count for dice, count in by_site) / sum(count for _, count in by_site)
    )
    for site in test["sites"]:
        site_model = Model.load(finished_run.path / "sites" / site / "studies/tiny/model")
        assert all(
            np.array_equal(site_model.weights[name], array) for name, array in model.weights.items()
        )
    assert len(list(finished_run.path.glob("checkpoints/round-*"))) <= 2


def test_a_finished_run_is_not_tested_again_nor_overwritten(finished_run, two_sites):
    before = finished_run.events.read_events()
    repeated = fedrad.simulate(scans.create_study(rounds=5), two_sites, finished_run.path)
    assert (repeated.metrics, repeated.events.read_events()) == (finished_run.metrics, before)
    with pytest.raises(fedrad.UserError, match="differs in: rounds"):
        fedrad.simulate(scans.create_study(rounds=6), two_sites, finished_run.path)
    swapped = dict(zip(two_sites, reversed(two_sites.values()), strict=True))
    with pytest.raises(fedrad.UserError, match="other directories"):
        fedrad.simulate(scans.create_study(rounds=5), swapped, finished_run.path)


def test_the_report_is_self_contained_and_escapes_names(finished_run, tmp_path):
    shutil.copytree(finished_run.path, tmp_path / "run")
    for name in ("study.yaml", "metrics.json"):
        text = (tmp_path / "run" / name).read_text()
        (tmp_path / "run" / name).write_text(text.replace("tail", "<script>$a_$</script>"))
    page = write_report(RunDirectory(tmp_path / "run")).read_text()
    assert "<script" not in page
    assert page.count("&lt;script&gt;$a_$") >= 4
    assert page.count("<svg") == 3
    assert f"{finished_run.metrics.test.pooled['dice']:.3f}" in page
    assert not re.search(r'(src|href)="(?!#|data:)', page)


def test_central_trains_one_site_on_all_the_same_splits(finished_run, two_sites, tmp_path):
    run = fedrad.simulate(scans.create_study(rounds=3, strategy="central"), two_sites, tmp_path)
    assert run.metrics.rounds[0].trained == ["north"]
    assert run.metrics.test.sites["south"]["dice"] > 0.8
    for splits in tmp_path.glob("sites/*/studies/tiny/splits.json"):
        assert splits.read_text() == (finished_run.path / splits.relative_to(tmp_path)).read_text()
    (checkpoint,) = tmp_path.glob("sites/*/studies/tiny/runs/*/round-3.safetensors")
    steps = read_weights(checkpoint)["loop/steps"]
    assert steps == 3 * 2 * run.plan.schedule.steps_per_round


def test_local_training_stores_the_best_model_of_each_site(two_sites, tmp_path):
    run = fedrad.simulate(scans.create_study(rounds=4, strategy="local"), two_sites, tmp_path)
    assert not (tmp_path / "model").exists()
    assert run.metrics.test.pooled["dice"] > 0.8
    models = {s: Model.load(tmp_path / "sites" / s / "studies/tiny/model") for s in two_sites}
    for site, model in models.items():
        scores = [entry.validation.sites[site]["dice"] for entry in run.metrics.rounds]
        assert scores[model.description.round - 1] == max(scores)
    assert not np.array_equal(*(next(iter(model.weights.values())) for model in models.values()))


def test_a_plugin_network_with_batch_norm_under_fedprox_and_sampling(two_sites, tmp_path):
    (tmp_path / "lab.py").write_text(PLUGIN)
    (tmp_path / "lab-1.dist-info").mkdir()
    (tmp_path / "lab-1.dist-info/METADATA").write_text("Name: lab\nVersion: 1\n")
    (tmp_path / "lab-1.dist-info/entry_points.txt").write_text(
        "[fedrad.plugins]\nlab = lab:ENTRIES"
    )
    extra_settings = "network: batch-normed\nstrategy: fedprox\nparticipation: 0.5\n"
    (tmp_path / "study.yaml").write_text(scans.STUDY_TEXT + extra_settings)
    arguments = (
        tmp_path / "study.yaml",
        *format_site_options(two_sites),
        "--out",
        tmp_path / "run",
    )
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    processes.run_fedrad("simulate", *arguments, "--set", "rounds=6", env=environment)

    rounds = json.loads((tmp_path / "run/metrics.json").read_text())["rounds"]
    assert {tuple(entry["trained"]) for entry in rounds} == {("north",), ("south",)}
    weights = read_weights(tmp_path / "run/model/model.safetensors")
    counter = weights["1.num_batches_tracked"]
    assert (counter.shape, counter.dtype, counter) == ((), np.int64, 0)
    assert (weights["1.running_var"] > 0).all()
    assert (weights["1.running_var"] != 1).all()
    layers = nn.Sequential(nn.Conv3d(1, 4, 1), nn.BatchNorm3d(4), nn.Conv3d(4, 3, 1)).eval()
    load_weights(layers, weights)
    assert layers(torch.randn(1, 1, 4, 4, 4)).isfinite().all()


def test_all_sites_problems_are_reported_before_training_and_the_fixed_run_starts(tmp_path):
    sites = {name: scans.write_site(tmp_path / name, 4, seed) for seed, name in enumerate("ab")}
    (tmp_path / "a/labels/case-01.nii.gz").unlink()
    (tmp_path / "b/images/case-02.nii.gz").write_bytes(b"")
    (tmp_path / "study.yaml").write_text(scans.STUDY_TEXT + "rounds: 1")
    arguments = (
        "simulate",
        tmp_path / "study.yaml",
        *format_site_options(sites),
        "--out",
        tmp_path / "run",
    )
    error = processes.run_fedrad(*arguments, expected_status=2)
    assert "case case-01: it has no mask" in error
    assert "case-02.nii.gz cannot be read" in error
    assert not (tmp_path / "run/plan.json").exists()
    scans.write_site(tmp_path / "a", 4, 0)
    (tmp_path / "run/sites/b/site.yaml").write_text(
        "policy: {min_patients: 1}\nstudies: {tiny: {exclude: [case-02]}}"
    )
    assert "Test scores" in processes.run_fedrad(*arguments)


def test_a_killed_site_ends_the_simulation_and_leaves_no_process(
    two_sites, tmp_path, start_command
):
    (tmp_path / "study.yaml").write_text(scans.STUDY_TEXT + "rounds: 500")
    process = start_command(
        "simulate",
        tmp_path / "study.yaml",
        *format_site_options(two_sites),
        "--out",
        tmp_path / "run",
    )
    processes.wait_until(lambda: "Round 1/" in process.output())
    children = psutil.Process(process.pid).children(recursive=True)
    max(children, key=lambda child: len(child.parents())).kill()
    assert process.wait(60) == 2
    assert "ended with code -9" in process.output()
    assert not psutil.wait_procs(children, timeout=20)[1]
