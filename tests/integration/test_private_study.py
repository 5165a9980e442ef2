"""End-to-end private studies: the data that reaches the server, and the privacy report."""

import json
import logging
import stat

import nibabel
import numpy as np
import pytest
from opacus.accountants import PRVAccountant

import fedrad
from fedrad_common.protocol.messages import MessageType, RejectionCode
from fedrad_common.transport import frames
from fedrad_server.transport.spool import SpoolPool
from tests.support import dicom_files, processes, scans
from tests.support.site import SiteHarness

NAME, ID = "Zebediah", "73519026481"


def write_sites_with_identifiers(directory):
    sites = {name: directory / f"{NAME}-{name}" for name in ("files", "table", "dicom")}
    scans.write_site(sites["files"], 5, seed=1, prefix=f"{NAME}-{ID}")
    for path in sites["files"].glob("*/*.nii.gz"):
        image = nibabel.load(path, mmap=False)
        image.header["descrip"] = f"{NAME} {ID}"
        nibabel.Nifti1Image(np.asarray(image.dataobj), None, image.header).to_filename(path)
    scans.write_site(sites["table"], 6, seed=2)
    rows = [f"case-{n:02},{ID}{n // 2},{NAME}" for n in range(6)]
    (sites["table"] / "cases.csv").write_text("\n".join([f"case_id,patient_id,{NAME}", *rows]))
    for index in range(4):
        scan, mask = scans.generate_case(index)
        series = dicom_files.make_series(
            scan.voxels[0].T.clip(0),
            PatientID=f"{ID}{index}",
            PatientName=f"{NAME}^{NAME}",
            SeriesDescription=NAME,
            AccessionNumber=f"{index}{ID}",
        )
        dicom_files.write_series(sites["dicom"] / f"{NAME}{index}", series)
        masks = {name: label == mask.voxels[0].T for label, name in scans.LABELS.items()}
        dicom_files.save_dataset(
            dicom_files.make_seg(series, masks), sites["dicom"] / f"{ID}-{index}"
        )
    return sites


@pytest.fixture(scope="module")
def private_run(tmp_path_factory):
    """A masked run with DP, and every byte of the sites' replies."""
    directory = tmp_path_factory.mktemp("private")
    received, receive = [], SpoolPool.receive_upload

    def record_upload(self, header, chunks):
        chunks = list(chunks)
        received.append(b"".join([header.SerializeToString(), *chunks]))
        return receive(self, header, chunks)

    study = scans.create_study(rounds=2, strategy="fedprox", privacy={"dp": {"epsilon": 3}})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SpoolPool, "receive_upload", record_upload)
        return fedrad.simulate(
            study, write_sites_with_identifiers(directory), directory / "run"
        ), received


def test_no_name_or_id_reaches_the_server(private_run):
    run, received = private_run
    # sources.json is the researcher's list of site directories, and exists only in a simulation.
    stored = [
        path.read_bytes()
        for path in run.path.rglob("*")
        if path.is_file() and path.relative_to(run.path).parts[0] not in ("sites", "sources.json")
    ]
    assert len(received) > 50 and len(stored) > 7
    for marker in (NAME, ID):
        for encoded in (
            marker.encode(),
            marker.encode("utf-16-le"),
            marker.encode().hex().encode(),
        ):
            assert not any(encoded.lower() in data.lower() for data in received + stored)
        assert marker.lower() in "".join(
            path.read_text().lower() for path in run.path.glob("sites/*/studies/*/splits.json")
        )


def test_an_exceptions_text_never_leaves_the_site(tmp_path, monkeypatch):
    site = SiteHarness(tmp_path, prefix=NAME)
    monkeypatch.setattr(
        "fedrad_client.sources.directory.DirectorySource.list_cases", lambda *_, **__: {}[NAME]
    )
    reply = site.send_request(MessageType.JOIN)
    assert (reply.error.code, NAME in site.last_error) == (RejectionCode.FAILED, True)
    assert NAME.encode() not in b"".join(frames.serialize_to_buffers(reply))


def test_epsilon_can_be_recomputed_from_the_metrics(private_run):
    run, _ = private_run
    metrics = json.loads((run.path / "metrics.json").read_text())
    assert metrics["privacy"]["secure_aggregation"]
    assert metrics["privacy"]["sites"].keys() == {"files", "table", "dicom"}
    for site in metrics["privacy"]["sites"].values():
        accountant = PRVAccountant()
        accountant.history = [tuple(steps) for steps in site["history"]]
        assert 2.97 < accountant.get_epsilon(site["delta"]) == site["epsilon"] <= 3
    assert [result["loss"] for result in metrics["rounds"]] == [None, None]
    page = (run.path / "report.html").read_text()
    assert "protects each training patient" in page
    assert "Epsilon does not cover" in page


def test_site_state_has_owner_only_permissions_and_readable_records(private_run):
    state = private_run[0].path / "sites/table"
    assert not [
        path
        for path in (state, *state.rglob("*"))
        if stat.S_IMODE(path.stat().st_mode) & 0o077 and path.suffix != ".lock"
    ]
    assert "each patient" in processes.run_fedrad("client", "budget", "--state", state)
    assert json.loads(processes.run_fedrad("client", "audit", "--state", state, "--json"))["intact"]
    log = state / "audit.jsonl"
    log.write_text(log.read_text().replace('"train"', '"test"', 1))
    assert "is broken" in processes.run_fedrad(
        "client", "audit", "--state", state, expected_status=2
    )


def test_a_model_with_position_channels_predicts_and_exports(private_run, tmp_path):
    model = private_run[0].path / "model"
    scans.write_site(tmp_path / "new", 1)
    assert len(fedrad.predict(model, tmp_path / "new", tmp_path / "out")) == 1
    processes.run_fedrad("export", model, "--format", "onnx", "--out", tmp_path / "model.onnx")


def test_simulate_adapts_the_policies_and_logs_the_required_permissions(
    two_sites, tmp_path, caplog
):
    study = scans.create_study(rounds=2, privacy={"dp": {"epsilon": 1, "unit": "site"}})
    with caplog.at_level(logging.INFO, "fedrad"):
        run = fedrad.simulate(study, two_sites, tmp_path)
    assert "(north, south) would have to put `require_masking: false`" in caplog.text
    assert run.metrics.privacy.sites["north"].history == [(run.plan.dp.noise_multiplier, 1, 2)]
    page = (run.path / "report.html").read_text()
    assert "NOT masked" in page
    assert "training data as a whole" in page
