"""A server and its sites as separate processes, driven from the command line."""

import json
import subprocess
import sys

import numpy as np
import pytest

from fedrad_common.models.directory import Model
from fedrad_common.transport.address import find_free_port
from tests.support import scans
from tests.support.processes import run_fedrad, wait_until

PATIENT_NAME = "Zebediah"


class Consortium:
    def __init__(self, directory, start_command, case_counts):
        self.directory = directory
        self.server = directory / "server"
        self._start_command = start_command
        (directory / "study.yaml").write_text(
            scans.STUDY_TEXT + "training: {samples_per_case: 1}\n"
        )
        run_fedrad("server", "init", self.server, "--host", "localhost", "--port", find_free_port())
        for seed, (site, count) in enumerate(case_counts.items()):
            scans.write_site(directory / site / "data", count, seed, prefix=PATIENT_NAME)
            run_fedrad("server", "invite", self.server, site, "--out", directory / site / "invite")

    def start_server(self, run, *settings):
        options = [f"--set={setting}" for setting in settings]
        return self._start_command(
            "server",
            "start",
            self.server,
            self.directory / "study.yaml",
            "--out",
            self.directory / run,
            *options,
        )

    def start_site(self, site):
        environment = {
            f"FEDRAD_{name.upper()}": str(self.directory / site / name)
            for name in ("invite", "data", "state")
        }
        return self._start_command("client", "start", **environment)

    def get_status(self):
        return json.loads(run_fedrad("server", "status", self.server, "--json"))

    def read_metrics(self, run):
        return json.loads((self.directory / run / "metrics.json").read_text())


def wait_for_output(process, text):
    wait_until(lambda: text in process.output())


def test_a_study_recovers_from_invalid_data_and_kills_with_identical_weights(
    tmp_path, start_command
):
    consortium = Consortium(tmp_path, start_command, {"a": 50, "b": 12, "c": 10})
    mask = tmp_path / f"c/data/labels/{PATIENT_NAME}-03.nii.gz"
    mask.rename(tmp_path / "removed-mask")
    sites = {site: consortium.start_site(site) for site in "abc"}
    server = consortium.start_server("interrupted", "rounds=6")
    assert sites["c"].wait(120) == 2
    assert f"{PATIENT_NAME}-03: it has no mask" in sites["c"].output()
    wait_for_output(server, "c has problems with its data")
    assert "problems with its data" in consortium.get_status()["sites"]["c"]
    second_server = (
        "server",
        "start",
        consortium.server,
        tmp_path / "study.yaml",
        "--out",
        tmp_path / "x",
    )
    assert "Another server" in run_fedrad(*second_server, expected_status=2)

    (tmp_path / "removed-mask").rename(mask)
    consortium.start_site("c")
    wait_for_output(server, "Round 1/6")
    sites["b"].kill()
    consortium.start_site("b")
    wait_for_output(server, "Round 3/6")
    server.kill()
    server.wait()
    assert consortium.get_status()["state"] == "interrupted"
    assert Model.load(tmp_path / "interrupted/model").description.round >= 1
    assert consortium.start_server("interrupted", "rounds=6").wait(120) == 0
    assert consortium.start_server("uninterrupted", "rounds=6").wait(120) == 0
    assert consortium.get_status()["state"] == "finished"

    metrics = consortium.read_metrics("interrupted")
    assert [entry["round"] for entry in metrics["rounds"]] == [1, 2, 3, 4, 5, 6]
    run_fedrad("client", "results", "--state", tmp_path / "b/state", "--out", tmp_path / "results")
    interrupted, *others = (
        Model.load(tmp_path / name / "model").weights
        for name in ("interrupted", "uninterrupted", "results")
    )
    assert all(
        np.array_equal(array, other[name])
        for other in others
        for name, array in interrupted.items()
    )

    # b and c have one test patient each, so a's scores would reveal theirs.
    assert metrics["test"]["pooled"]["cases"] == 7
    assert metrics["test"]["sites"] == {"a": None, "b": None, "c": None}
    assert PATIENT_NAME in (tmp_path / "results/report.html").read_text()
    stored = [path for name in ("server", "interrupted") for path in (tmp_path / name).rglob("*.*")]
    assert not any(PATIENT_NAME.encode() in path.read_bytes() for path in stored)
    assert PATIENT_NAME not in server.output()


@pytest.mark.slow
def test_a_study_continues_without_a_revoked_site_and_the_next_needs_approval(
    tmp_path, start_command
):
    consortium = Consortium(tmp_path, start_command, {"a": 30, "b": 30})
    for site in "ab":
        (tmp_path / site / "state").mkdir()
        (tmp_path / site / "state/site.yaml").write_text("policy: {require_masking: false}")
    a, b = (consortium.start_site(site) for site in "ab")
    server = consortium.start_server("first", "rounds=25")
    wait_for_output(server, "Round 1/25")
    run_fedrad("server", "revoke", consortium.server, "b")
    assert (server.wait(300), b.wait(20)) == (0, 2)
    assert "revoked" in b.output()
    first, *_, last = consortium.read_metrics("first")["rounds"]
    assert (first["trained"], last["trained"]) == (["a", "b"], ["a"])
    assert not (tmp_path / "b/state/studies/tiny/model").exists()

    server = consortium.start_server("second", "rounds=1", "name=other")
    wait_for_output(server, "a has to approve")
    assert "fedrad client approve" in a.output()
    run_fedrad("client", "approve", "--state", tmp_path / "a/state", "other")
    assert server.wait(120) == 0


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("server status nowhere", "not a server directory"),
        ("server init s --host https://a:1", "not a host name"),
        ("simulate missing.yaml --site a=b --out r", "missing.yaml: No such file"),
        ("init pancreas", "Did you mean 'pancreas-parts'"),
        ("client results --state s --out r", "No study has finished"),
        ("report .", "not a run directory"),
    ],
)
def test_a_user_error_exits_2_without_a_traceback(tmp_path, arguments, expected_message):
    assert expected_message in run_fedrad(*arguments.split(), expected_status=2, cwd=tmp_path)


def test_help_and_status_load_no_heavy_library():
    code = "import sys, fedrad.cli, fedrad_server.reporting.status\n"
    code += "print({'torch', 'flwr', 'scipy'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_converting_and_splitting_load_no_torch():
    code = "import sys, fedrad.split, fedrad_client.conversion; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
