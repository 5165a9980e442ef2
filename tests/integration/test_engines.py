"""The guide's commands for Ray and for a stock SuperLink give the default engine's model."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from fedrad_common.models.directory import Model
from tests.support import guides, processes, scans
from tests.support.superlink import run_flower_app

pytestmark = pytest.mark.slow

RAY_COMMAND, CLUSTER_COMMAND, *SITE_SETUP_COMMANDS, SUPERNODE_COMMAND, SUBMIT_COMMAND = (
    guides.read_commands("engines.md")
)
BIN = Path(sys.executable).parent
# The last bits of a sum depend on the number of threads.
ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1", "PATH": f"{BIN}:{os.environ['PATH']}"}
RECORD_ADDRESSES = """
import os, sys

def record_address(event, arguments):
    if event in ("socket.getaddrinfo", "socket.connect"):
        address = arguments[0] if event == "socket.getaddrinfo" else arguments[1]
        if event == "socket.getaddrinfo" or isinstance(address, tuple):
            with open(os.environ["ADDRESSES"], "a") as file:
                print(address[0] if isinstance(address, tuple) else address, file=file)

sys.addaudithook(record_address)
"""


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """A directory with a study, its three sites, and its run on the default engine."""
    directory = tmp_path_factory.mktemp("engines")
    extra_settings = "sites: [a, b, c]\nrounds: 2\ntraining: {samples_per_case: 1}\n"
    (directory / "study.yaml").write_text(scans.STUDY_TEXT + extra_settings)
    for seed, site in enumerate("abc"):
        scans.write_site(directory / site.upper(), 4 + seed, seed)
    subprocess.run(RAY_COMMAND.split()[:-2], cwd=directory, env=ENVIRONMENT, check=True)
    return directory


def assert_same_run(run, reference):
    actual, expected = (Model.load(path / "model").weights for path in (run, reference / "run"))
    assert all(np.array_equal(array, expected[name]) for name, array in actual.items())
    actual, expected = (
        json.loads((path / "metrics.json").read_text()) for path in (run, reference / "run")
    )
    assert actual["test"] == expected["test"]
    assert actual["privacy"]["secure_aggregation"]
    assert not (run / "authority.json").exists()


@pytest.mark.parametrize("cluster", [False, True])
def test_ray(reference, tmp_path, cluster):
    """Ray runs where only loopback exists, and must not even try any other address."""
    unshare = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--mount-proc"]
    if subprocess.run([*unshare, "ip", "link"], capture_output=True).returncode:
        pytest.skip("cannot make a network namespace to keep Ray in")
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}\n")
    (tmp_path / "sitecustomize.py").write_text(RECORD_ADDRESSES)
    command = RAY_COMMAND.replace("--out run", f"--out {tmp_path / 'run'}")
    steps = ["ip link set lo up"]
    if cluster:
        steps.append("ray start --head --port 6400 --num-cpus 2 --include-dashboard false")
        placeholders = {"fedrad simulate ... --engine ray": command, "HOST:6379": "127.0.0.1:6400"}
        command = guides.fill_placeholders(CLUSTER_COMMAND, placeholders)
    settings = {"HOME": tmp_path, "PYTHONPATH": tmp_path, "ADDRESSES": tmp_path / "addresses"}
    if cluster:
        settings |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": 0, "RAY_USAGE_STATS_ENABLED": 0}
        # `ray start` sends a report even with usage statistics off. fedrad uses `ray.init`.
        settings["RAY_USAGE_STATS_REPORT_URL"] = "http://127.0.0.1:9"
    result = subprocess.run(
        [*unshare, "--kill-child", "sh", "-ec", "; ".join([*steps, command])],
        cwd=reference,
        env=ENVIRONMENT | {name: str(value) for name, value in settings.items()},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Round 2/2" in result.stderr
    assert_same_run(tmp_path / "run", reference)
    addresses = set((tmp_path / "addresses").read_text().split())
    assert addresses and addresses <= {"127.0.0.1", "::1", "localhost"}


def test_a_stock_superlink_and_supernodes(reference, tmp_path):
    """The app and all settings are the guide's. The addresses and certificates are the test's."""
    node_configs = []
    for site in "abc":
        placeholders = {"north": site, "/scans": reference / site.upper(), "STUDY": "tiny"}
        placeholders["/var/lib/fedrad"] = tmp_path / site
        for command in SITE_SETUP_COMMANDS:
            guides.run_guide_command(tmp_path, command, placeholders)
        (tmp_path / site / "site.yaml").write_text("policy: {min_patients: 1}")
        node_configs.append(
            shlex.split(guides.fill_placeholders(SUPERNODE_COMMAND, placeholders))[-1]
        )
    paths = {"/srv/run": tmp_path / "run", "/srv": reference}
    _, _, app, *_, settings = shlex.split(guides.fill_placeholders(SUBMIT_COMMAND, paths))
    app = Path(__file__).parents[2] / app
    output = run_flower_app(
        tmp_path, app, settings, node_configs, use_fast_launchers=True, OMP_NUM_THREADS="1"
    )
    assert "Finished tiny" in output, output
    assert_same_run(tmp_path / "run", reference)
    assert (tmp_path / "run/report.html").exists()
    assert "is intact" in processes.run_fedrad("client", "audit", "--state", tmp_path / "a")
