"""Files from releases before 0.4.0 still open. `tests/released/README.md` describes them."""

import json
import re
import shutil
from pathlib import Path

import pytest

import fedrad
from fedrad_client.privacy.identity import Identity
from fedrad_common.models.directory import Model
from fedrad_server.reporting.run_report import write_report
from fedrad_server.run.directory import RunDirectory
from tests.support import scans
from tests.support.federation import ThreadFederation


@pytest.fixture
def old_run(tmp_path):
    return shutil.copytree(Path(__file__).parents[1] / "released/0.1.0/run", tmp_path / "run")


def test_model_predicts_and_report_states_that_the_run_was_not_masked(old_run, tmp_path):
    images = scans.write_site(tmp_path / "scans", 1)
    assert len(fedrad.predict(old_run / "model", images, tmp_path / "predictions")) == 1
    assert "NOT masked" in write_report(RunDirectory(old_run)).read_text()


def test_run_resumes_with_masking(old_run, tmp_path):
    sites = {site: scans.write_site(tmp_path / site, 4, seed) for seed, site in enumerate("abc")}
    directories = {site: str(path) for site, path in sites.items()}
    (old_run / "sources.json").write_text(json.dumps({"version": 1, "folders": directories}))
    (first_round,) = json.loads((old_run / "metrics.json").read_text())["rounds"]
    run = fedrad.simulate(old_run / "study.yaml", sites, old_run)
    assert run.metrics.rounds[0].validation.pooled == first_round["validation"]["pooled"]
    assert [each.masked for each in run.metrics.rounds] == [False, True]
    assert not run.metrics.privacy.secure_aggregation
    assert Model.load(old_run / "sites/a/studies/tiny/model").description.plan == run.plan


def test_version_1_identity_keeps_its_key(tmp_path):
    federation = ThreadFederation(tmp_path, "abc", rounds=1)
    federation.run()
    for site in "abc":
        federation.threads.pop(site).join()
    path = tmp_path / "a/identity.json"
    fields = json.loads(path.read_text()) | {"version": 1}
    del fields["authority_pem"]
    path.write_text(json.dumps(fields))
    shutil.rmtree(tmp_path / "run")
    assert federation.run().metrics.privacy.secure_aggregation
    assert Identity.load(path).key_pem == fields["key_pem"]


def test_finished_run_without_statistics_keeps_its_scores(finished_run, tmp_path):
    run_directory = shutil.copytree(finished_run.path, tmp_path / "run")
    (run_directory / "statistics.json").unlink()
    dice = finished_run.metrics.test.pooled["dice"]
    assert (
        f"Dice <strong>{dice:.3f}</strong> on"
        in write_report(RunDirectory(run_directory)).read_text()
    )


def test_version_1_invitation_and_member_allow_training(tmp_path):
    federation = ThreadFederation(tmp_path, "abc", rounds=1)
    for path in (tmp_path / "a.invite", tmp_path / "server/members.json"):
        text = re.sub(r'\s*"validation_only": false,', "", path.read_text())
        assert text != path.read_text()
        path.write_text(json.dumps(json.loads(text) | {"version": 1}))
    assert federation.run().metrics.rounds[0].trained == ["a", "b", "c"]
