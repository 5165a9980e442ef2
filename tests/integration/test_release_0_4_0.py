"""Files written by release 0.4.0 still open. `tests/released/README.md` describes them."""

import csv
import hashlib
import json
import shutil
import tarfile
import threading
from pathlib import Path

import nibabel
import numpy as np
import pytest
from typer.testing import CliRunner

import fedrad
from fedrad.cli import app
from fedrad_client.site.app import create_app
from fedrad_client.site.start import start_site
from fedrad_common.aggregation import masking
from fedrad_common.models.directory import build_network
from fedrad_common.networks.weights import get_weights
from fedrad_common.planning.plan import Plan
from fedrad_common.protocol.messages import MessageType
from fedrad_common.transport.address import find_free_port
from fedrad_common.transport.invitation import Invitation
from fedrad_server.membership.server_directory import ServerDirectory
from fedrad_server.workflows.launch import start_server
from tests.support import lesions, nodules, scans

STUDY_FACTORIES = {
    "segmentation": scans.create_study,
    "nodule": nodules.create_study,
    "outcome": lesions.create_study,
}
ARCHIVE = Path(__file__).parents[1] / "released/0.4.0/files.tar.xz"
SITES = ("a", "b", "c")
SITE_EXIT_TIMEOUT_S = 60


@pytest.fixture(scope="module")
def extracted_archive(tmp_path_factory):
    directory = tmp_path_factory.mktemp("release")
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(directory, filter="data")
    return directory


@pytest.fixture
def release(extracted_archive, tmp_path):
    """Return a writable copy of the archive's contents."""
    return shutil.copytree(extracted_archive, tmp_path / "release")


def read_json(path):
    return json.loads(path.read_bytes())


def update_json(path, **fields):
    path.write_text(json.dumps(read_json(path) | fields))


def invoke_cli(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def parse_cell(text):
    try:
        return float(text)
    except ValueError:
        return text


def read_predictions(directory):
    with (directory / "predictions.csv").open(encoding="utf-8-sig") as file:
        return [
            {column: parse_cell(text) for column, text in row.items()}
            for row in csv.DictReader(file)
        ]


@pytest.mark.parametrize(
    "name",
    [
        "segmentation-nyul",
        "segmentation-zscore",
        "segmentation-ct",
        "segmentation-dp",
        "nodule",
        "outcome",
    ],
)
def test_model_reproduces_its_predictions(extracted_archive, tmp_path, name):
    paths = read_json(extracted_archive / "predictions/index.json")[name]
    expected_directory = extracted_archive / "predictions" / name
    fedrad.predict(
        extracted_archive / paths["model"],
        extracted_archive / paths["input"],
        tmp_path,
        device="cpu",
    )
    # The tolerances allow for a few voxels that round differently on another processor.
    for row, expected_row in zip(
        read_predictions(tmp_path), read_predictions(expected_directory), strict=True
    ):
        assert row == {
            column: pytest.approx(value, rel=2e-3, abs=5e-3) if isinstance(value, float) else value
            for column, value in expected_row.items()
        }
    for expected_path in expected_directory.glob("*.nii.gz"):
        mask, expected_mask = map(nibabel.load, (tmp_path / expected_path.name, expected_path))
        np.testing.assert_allclose(mask.affine, expected_mask.affine)
        assert np.count_nonzero(mask.get_fdata() != expected_mask.get_fdata()) <= 2


def test_networks_keep_their_weight_keys_and_shapes(extracted_archive, tmp_path, subtests):
    for name, expected in read_json(extracted_archive / "weight-keys.json").items():
        with subtests.test(name):
            (tmp_path / "plan.json").write_text(json.dumps(expected["plan"]))
            strategy = "harmofl" if name.endswith("harmofl") else "fedavg"
            study = STUDY_FACTORIES[name.partition("/")[0]](strategy=strategy)
            weights = get_weights(build_network(study, Plan.load(tmp_path / "plan.json")))
            shapes = {key: list(array.shape) for key, array in weights.items()}
            digest = hashlib.sha256(json.dumps(shapes, sort_keys=True).encode()).hexdigest()
            assert (len(shapes), digest) == (expected["key_count"], expected["sha256"])


@pytest.mark.parametrize(
    "path",
    [
        "runs/segmentation",
        "runs/nodule",
        "runs/outcome",
        "deployment/private-run",
        "deployment/interrupted-run",
        "comparison",
    ],
)
def test_report_is_written_from_stored_results(release, path):
    invoke_cli("report", release / path)
    assert "<table" in (release / path / "report.html").read_text(encoding="utf-8")


def test_server_directory_keeps_its_members_and_invitations(release):
    deployment = release / "deployment"
    update_json(deployment / "server/server.json", run=str(deployment / "interrupted-run"))
    server = ServerDirectory(deployment / "server")
    assert [site for site, member in server.load_members().items() if member.revoked] == ["e"]
    assert server.check_certificate(Invitation.load(deployment / "d.invite").certificate_pem) == "d"
    status = json.loads(invoke_cli("server", "status", deployment / "server", "--json"))
    assert status["study"] == "tiny"


def test_site_state_keeps_its_budget_audit_log_and_results(release, tmp_path):
    state_directory = release / "deployment/sites/a"
    budget = json.loads(invoke_cli("client", "budget", "--state", state_directory, "--json"))
    assert 2.9 < budget["epsilon"] < 3.1
    assert [(run["study"], run["unit"]) for run in budget["runs"]] == [
        ("private", "patient"),
        ("tiny", None),
    ]
    audit = json.loads(invoke_cli("client", "audit", "--state", state_directory, "--json"))
    assert audit["lines"] == len((state_directory / "audit.jsonl").read_bytes().splitlines())
    invoke_cli("client", "results", "--state", state_directory, "--out", tmp_path / "results")
    assert (tmp_path / "results/model/model.json").exists()


def test_interrupted_masked_run_finishes_the_same_sum(release):
    """Covers the journal, masking keys, key derivation, unmasking guards and checkpoints."""
    deployment, port = release / "deployment", find_free_port()
    update_json(deployment / "server/server.json", port=port)
    (guard_file,) = deployment.glob("sites/a/studies/tiny/runs/*/sums/train-2")
    expected_guard = guard_file.read_text()
    splits_file = deployment / "sites/a/studies/tiny/splits.json"
    expected_splits = read_json(splits_file)["patients"]
    threads = []
    for site in SITES:
        invitation_file = deployment / f"{site}.invite"
        update_json(invitation_file, address=f"127.0.0.1:{port}")
        arguments = (invitation_file, release / "data" / site, deployment / "sites" / site)
        options = {"device": "cpu", "once": True, "app": create_app()}
        threads.append(
            threading.Thread(target=start_site, args=arguments, kwargs=options, daemon=True)
        )
        threads[-1].start()

    run_directory = deployment / "interrupted-run"
    study = fedrad.Study.load(run_directory / "study.yaml")
    start_server(deployment / "server", study, run_directory)
    for thread in threads:
        thread.join(SITE_EXIT_TIMEOUT_S)
        assert not thread.is_alive()

    metrics = read_json(run_directory / "metrics.json")
    rounds, expected_rounds = (
        metrics["rounds"],
        read_json(deployment / "resumed-metrics.json")["rounds"],
    )
    assert [(each["masked"], each["trained"]) for each in rounds] == [(True, list(SITES))] * 3
    # Round 2 is integer arithmetic on the journal, so it is exact on every processor.
    for key in ("loss", "largest_change"):
        assert rounds[1][key] == expected_rounds[1][key]
    assert metrics["test"]["pooled"]["dice"] > 0.6
    assert read_json(splits_file)["patients"] == expected_splits
    # Every site's guard file has the name and the contents that 0.4.0 gave it.
    guard_files = deployment.glob("sites/*/studies/tiny/runs/*/sums/train-2")
    assert [path.read_text() for path in guard_files] == [expected_guard] * 3
    for site in SITES:
        invoke_cli("client", "audit", "--state", deployment / "sites" / site)


@pytest.mark.slow
def test_comparison_reuses_its_finished_runs_and_evaluation(release):
    directory = release / "comparison"
    sites = {site: str((release / "data" / site).resolve()) for site in SITES}
    update_json(directory / "sources.json", folders=sites)
    expected_metrics = {path: path.read_bytes() for path in directory.glob("runs/*/metrics.json")}
    (evaluation,) = directory.glob("evaluations/*")
    comparison = fedrad.compare(
        directory / "study.yaml",
        sites,
        directory,
        vary={"strategy": ["fedavg", "scaffold"]},
        folds=2,
    )
    metrics = {path: path.read_bytes() for path in directory.glob("runs/*/metrics.json")}
    assert len(metrics) == 4 and metrics == expected_metrics
    assert list(directory.glob("evaluations/*")) == [evaluation]
    assert comparison.statistics.pooled


def test_message_types_keep_their_persisted_names_and_values():
    """Names appear in journal and unmasking guard file names, and values in masking contexts."""
    expected = {
        "fingerprint": "query.fingerprint",
        "release": "query.release",
        "train": "train.round",
        "validate": "evaluate.validation",
        "calibrate": "evaluate.calibration",
        "test": "evaluate.test",
        "tally": "evaluate.tally",
        "spread": "evaluate.spread",
    }
    actual = {member.stored_name: member.value for member in MessageType}
    assert actual.items() >= expected.items()


def test_key_derivation_labels_are_unchanged():
    """Recovering a dropped site's masks uses the labels that the interrupted run does not."""
    vector = read_json(ARCHIVE.with_name("masked-sum.json"))
    values = {"values": np.array(vector["masked_sum"], np.int32)}
    offers = {site: masking.MaskOffer(**offer) for site, offer in vector["offers"].items()}
    masking.remove_masks(values, SITES, 2, offers, ["a", "b"], vector["revealed"])
    assert values["values"].tolist() == [2, 4, 6]
