"""The guides' commands and Python as printed, with placeholders filled and fewer rounds."""

import subprocess
import sys

import numpy as np
import pytest

from fedrad_common.transport.address import find_free_port
from tests.support import dicom_files, scans
from tests.support.guides import (
    read_code_blocks,
    read_commands,
    run_guide_command,
    start_guide_command,
)
from tests.support.processes import wait_until

pytestmark = pytest.mark.slow


def test_the_researchers_guide(tmp_path):
    scans.write_site(tmp_path / "data", 24)
    scans.write_site(tmp_path / "scans", 2, seed=1)
    placeholders = {"DATA": "data", "IMAGES": "scans", "OTHER_SITE": "scans"}
    for command in read_commands("researcher.md"):
        run_guide_command(tmp_path, command, placeholders)
    smaller_grid = {"unet,attention-unet": "unet", "fedprox,": "", "--folds 5": "--folds 2"}
    run_guide_command(tmp_path, read_commands("compare.md")[0], smaller_grid)
    for result in ("run", "scores", "out"):
        assert (tmp_path / result / "report.html").exists()
    assert (tmp_path / "predictions/case-01.nii.gz").exists()

    python_directory = tmp_path / "python"
    python_directory.mkdir()
    # After one round both methods may still score 0, which leaves no difference to test.
    (python_directory / "study.yaml").write_text(scans.STUDY_TEXT + "rounds: 3")
    for name in ("sites", "scans"):
        (python_directory / name).symlink_to(tmp_path / name)
    (program,) = read_code_blocks("researcher.md", "python")
    program = program.replace('"rounds": 20', '"rounds": 1')
    program += read_code_blocks("compare.md", "python")[0].replace("folds=5", "folds=2")
    output = subprocess.check_output([sys.executable, "-c", program], cwd=python_directory)
    dice, gain, low, high, p_value = map(float, output.split())
    assert 0 <= dice <= 1 and low <= gain <= high and 0 <= p_value <= 1
    assert (python_directory / "scores/scores.csv").exists()


def test_the_coordinators_and_the_hospitals_guides(tmp_path):
    init, invite, template, start, *coordinator_commands = read_commands("coordinator.md")
    check, join, *hospital_commands = read_commands("hospital.md")
    sites = {}
    for seed, site in enumerate(("north", "south", "west")):
        directory = scans.write_site(tmp_path / site, 8, seed)
        sites[site] = {"north": site, "/scans": directory, "/var/lib/fedrad": f"state-{site}"}
    run_guide_command(tmp_path, init, {"fl.example.org": "127.0.0.1", "8443": find_free_port()})
    for placeholders in sites.values():
        run_guide_command(tmp_path, invite, placeholders)
    run_guide_command(tmp_path, template, {})

    server = start_guide_command(tmp_path, start, {})
    processes = [server]
    try:
        processes += [
            start_guide_command(tmp_path, join, sites[site]) for site in ("south", "west")
        ]
        wait_until(lambda: (tmp_path / "state-west/identity.json").exists())
        run_guide_command(tmp_path, check, sites["north"])
        processes.append(start_guide_command(tmp_path, join, sites["north"]))
        assert server.wait(300) == 0
        compare, evaluate, invite_external = read_commands("compare.md")[1:4]
        run_guide_command(tmp_path, compare, {})
        run_guide_command(
            tmp_path, evaluate, {"run-1/model run-2/model": "run/model", "out out": "out tested"}
        )
        run_guide_command(tmp_path, invite_external, {})
    finally:
        for process in processes:
            process.terminate()
            process.wait()

    voxels = scans.generate_case()[0].voxels[0].T.astype(np.int16)
    dicom_files.write_series(tmp_path / "dicom", dicom_files.make_series(voxels))
    for command in coordinator_commands + hospital_commands:
        run_guide_command(tmp_path, command, sites["north"] | {"STUDY": "next", "SCANS": "dicom"})
    assert (tmp_path / "results/model/model.safetensors").exists()
    assert list(tmp_path.glob("predictions/*.dcm"))
