import os
import subprocess
from pathlib import Path

import pytest
from hypothesis import settings

import fedrad
from tests.support import scans
from tests.support.processes import build_command

settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_data_directory():
    if not os.environ.get("FEDRAD_TEST_DATA"):
        pytest.skip("FEDRAD_TEST_DATA does not name a directory of public scans")
    return Path(os.environ["FEDRAD_TEST_DATA"])


@pytest.fixture(scope="session")
def two_sites(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sites")
    return {
        "north": scans.write_site(directory / "north", 12, seed=1),
        "south": scans.write_site(directory / "south", 8, seed=2, spacing=(1.2, 1.2, 1.5)),
    }


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory, two_sites):
    return fedrad.simulate(scans.create_study(rounds=5), two_sites, tmp_path_factory.mktemp("run"))


@pytest.fixture
def start_command(tmp_path):
    """Start fedrad commands in the background. A process's `output()` returns its output so far."""
    processes = []

    def start_process(*arguments, **overrides):
        log = tmp_path / f"process-{len(processes)}.log"
        environment = os.environ | {"OMP_NUM_THREADS": "1"} | overrides
        with log.open("wb") as file:
            process = subprocess.Popen(
                build_command(*arguments), stdout=file, stderr=file, env=environment
            )
        process.output = log.read_text
        processes.append(process)
        return process

    yield start_process
    for process in processes:
        process.kill()
        process.wait()
        print(process.args[3:5], process.output())
