"""End-to-end outcome studies, with one process per site."""

import json
import logging
import shutil

import numpy as np
import pytest

import fedrad
from fedrad_client.data.table import read_table
from fedrad_client.export.onnx_model import export_onnx
from fedrad_client.privacy.policy import Policy
from fedrad_common.models.directory import Model
from fedrad_common.protocol.messages import MessageType, RejectionCode
from fedrad_server.run.directory import RunDirectory
from tests.support import lesions, scans
from tests.support.site import SiteHarness

SMALL_RFLM = {"name": "rflm", "gan_steps": 3, "images": 20}


@pytest.fixture(scope="module")
def uneven_sites(tmp_path_factory):
    counts = {"usual": (24, 10), "rare": (20, 2), "never": (12, 0)}
    return lesions.write_sites(tmp_path_factory.mktemp("sites"), counts)


@pytest.fixture(scope="module")
def rflm_run(tmp_path_factory, uneven_sites):
    study = lesions.create_study(
        strategy=SMALL_RFLM,
        rounds=3,
        clinical="t_stage",
        split={"test": 0.3},
        **lesions.SMALL_SETTINGS,
    )
    return fedrad.simulate(study, uneven_sites, tmp_path_factory.mktemp("run"))


def test_sites_with_few_events_get_wide_intervals_or_no_auc(rflm_run):
    sites = rflm_run.metrics.test.sites
    assert sites["never"]["positives"] == 0 and "auc" not in sites["never"]
    assert np.diff(sites["rare"]["auc_interval"]) > 0.5
    assert "auc" in sites["usual"]["baselines"]["clinical columns alone"]
    page = (rflm_run.path / "report.html").read_text()
    assert (
        "Mixing weights between sites" in page
        and "Adaptive features" in page
        and "Dice" not in page
    )
    site_report = (rflm_run.path / "sites/never/studies/tiny/results/report.html").read_text()
    assert "AUC is undefined" in site_report and "no classifier of its own" in site_report
    json.loads((rflm_run.path / "metrics.json").read_text(), parse_constant=pytest.fail)


def test_a_sites_model_is_personalized_and_reproduces_its_test_risks(
    rflm_run, uneven_sites, tmp_path
):
    directory = rflm_run.path / "sites/usual/studies/tiny"
    model = Model.load(directory / "model")
    state = rflm_run.load_strategy_state(rflm_run.metrics.best_round)
    assert all(np.array_equal(w, state[f"model/usual/{n}"]) for n, w in model.weights.items())
    assert model.classifier and not Model.load(rflm_run.path / "model").classifier

    unlabelled = shutil.copytree(uneven_sites["usual"], tmp_path / "new")
    (unlabelled / "cases.csv").unlink()
    rows = fedrad.predict(directory / "model", unlabelled, tmp_path / "out")
    risks = {row["case_id"]: row["probability"] for row in rows}
    for row in read_table(directory / "results/scores.csv"):
        assert risks[row.cells["case_id"]] == pytest.approx(
            float(row.cells["probability"]), abs=1e-5
        )
    assert len(list((tmp_path / "out/overlays").iterdir())) == 24
    assert (
        fedrad.evaluate(directory / "model", uneven_sites["rare"], tmp_path / "e")["positives"] == 2
    )
    with pytest.raises(fedrad.UserError, match="cannot be exported"):
        export_onnx(directory / "model", tmp_path / "model.onnx")


def test_rflm_needs_two_permissions_and_without_its_gan_one():
    def list_required_permissions(**options):
        study = lesions.create_study(strategy={"name": "rflm", **options}, sites=list("abc"))
        return [violation.key for violation in Policy().find_violations(study)]

    assert list_required_permissions() == ["allow_single_models", "allow_generated_images"]
    assert list_required_permissions(gan=False) == ["allow_single_models"]


def test_a_site_rejects_an_image_release_that_the_study_does_not_declare(tmp_path):
    site = SiteHarness(tmp_path, allow_generated_images=True)
    assert site.send_request(MessageType.RELEASE).error.code == RejectionCode.POLICY


@pytest.mark.slow
def test_an_interrupted_rflm_run_ends_with_the_same_models(rflm_run, uneven_sites, tmp_path):
    commit_round = RunDirectory.commit_round

    def crash(self, finished, state):
        if finished.round == 2:
            raise KeyboardInterrupt
        commit_round(self, finished, state)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RunDirectory, "commit_round", crash)
        fedrad.simulate(rflm_run.study, uneven_sites, tmp_path)
    run = fedrad.simulate(rflm_run.study, uneven_sites, tmp_path)
    actual, expected = run.load_strategy_state(3), rflm_run.load_strategy_state(3)
    assert all(np.array_equal(actual[name], expected[name]) for name in expected)
    assert run.metrics.test == rflm_run.metrics.test


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"strategy": "pfedfsl", "participation": 0.7},
        {"strategy": {"name": "rflm", "gan": False, "graph": "learned"}, "participation": 0.7},
        {"strategy": "moon", "classifier": "elm"},
        {"privacy": {"dp": {"epsilon": 8}}, "training": {}, "split": {"validation": 0.4}},
    ],
    ids=str,
)
def test_other_settings_run_to_the_end(uneven_sites, tmp_path, settings):
    study = lesions.create_study(
        **lesions.SMALL_SETTINGS | {"rounds": 3, "split": {"test": 0.3}} | settings
    )
    run = fedrad.simulate(study, uneven_sites, tmp_path / "run")
    assert all(run.metrics.test.sites.values()) and not (run.path / "representatives").exists()
    assert run.metrics.privacy.secure_aggregation == study.strategy_entry.works_on_sums


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["scaffold", "harmofl", "pfedme"])
def test_a_baseline_strategy_learns_to_segment(two_sites, tmp_path, strategy):
    run = fedrad.simulate(
        scans.create_study(strategy=strategy, rounds=3), two_sites, tmp_path / "run"
    )
    assert run.metrics.test.pooled["dice"] > 0.7
    assert len(fedrad.predict(run.path / "model", two_sites["south"], tmp_path / "out")) == 8


@pytest.mark.slow
def test_the_graph_finds_two_conflicting_groups_and_each_learns_its_texture(tmp_path, caplog):
    caplog.set_level(logging.INFO, "fedrad")
    sites = lesions.write_sites(tmp_path, dict.fromkeys("abcd", (60, 30)), reversed_sites="cd")
    strategy = {"name": "rflm", "gan_steps": 60, "images": 50}
    study = lesions.create_study(strategy=strategy, rounds=10, split={"test": 0.3})
    run = fedrad.simulate(study, sites, tmp_path / "run")
    graph = run.metrics.rounds[-1].graph
    for site, similar_site in zip("abcd", "badc", strict=True):
        assert graph[site][site] + graph[site][similar_site] > 0.75
    assert np.mean([scores["auc"] for scores in run.metrics.test.sites.values()]) > 0.9
    assert "`allow_generated_images: true`" in caplog.text
