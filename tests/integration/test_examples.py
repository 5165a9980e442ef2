"""The examples' commands make valid grids, and their data script makes site directories."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import openpyxl
import pytest
from typer.testing import CliRunner

import fedrad
from fedrad.cli import app, comparison_options
from fedrad.split import split_dataset
from fedrad_server.workflows.comparison.grid import ParameterGrid
from tests.support import scans

EXAMPLES = Path(__file__).parents[2] / "examples"
README = (EXAMPLES / "README.md").read_text()
COMMANDS = [
    *(
        f"{name} {size} sites out"
        for name in re.findall(r"`([\w-]+/\w+)`", README)
        for size in ("cpu", "full")
    ),
    *re.findall(r"^examples/run (.*)", README, re.MULTILINE),
]


@pytest.mark.parametrize("command", COMMANDS)
def test_each_experiment_is_a_grid_of_different_studies(command, tmp_path, monkeypatch):
    for site in "abc":
        (tmp_path / "sites" / site).mkdir(parents=True)
    (tmp_path / "fedrad").write_text('#!/bin/sh\nprintf "%s\\n" "$@"')
    (tmp_path / "fedrad").chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    arguments = subprocess.check_output(
        [EXAMPLES / "run", *shlex.split(command)], cwd=tmp_path, env=environment, text=True
    )
    expanded_methods = []

    def record_methods(study, sites, output_directory, *, vary, methods, folds, repeats, **options):
        expanded_methods.extend(
            ParameterGrid(vary, methods, folds, repeats).expand_methods(
                study.with_sites(list(sites))
            )
        )

    monkeypatch.setattr(fedrad, "compare", record_methods, raising=False)
    monkeypatch.setattr(comparison_options, "print_comparison", lambda comparison: None)
    CliRunner().invoke(app, arguments.splitlines(), catch_exceptions=False)
    assert (
        len({method.studies[0].model_dump_json() for method in expanded_methods})
        == len(expanded_methods)
        >= 3
    )


def run_arrange_script(kind, source, files):
    generated = scans.write_site(source.parent / "made", len(files))
    for index, destinations in enumerate(files):
        for subdirectory, destination in zip(("images", "labels"), destinations, strict=True):
            (source / destination).parent.mkdir(parents=True, exist_ok=True)
            (generated / subdirectory / f"case-{index:02}.nii.gz").rename(source / destination)
    output_directory = source.parent / "arranged"
    subprocess.run(
        [sys.executable, EXAMPLES / "arrange.py", kind, source, output_directory], check=True
    )
    return output_directory


def test_pansegdata_is_split_by_centre(tmp_path):
    names = ("NYU_0001", "nyu7", "Northwestern_3")
    files = [(f"imagesTr/{name}_0000.nii.gz", f"labelsTr/{name}.nii.gz") for name in names]
    sites = split_dataset(
        run_arrange_script("pansegdata", tmp_path / "t1", files), tmp_path / "sites", by="centre"
    )
    assert {site: len(cases) for site, cases in sites.items()} == {"NU": 1, "NYU": 2}


def test_lidc_cases_have_patient_ids_and_labels(tmp_path):
    (tmp_path / "clone/data").mkdir(parents=True)
    workbook = openpyxl.Workbook()
    workbook.active.append(["patient_id", "nodule_id", "coordX", "diameter_mm", "Diagnosis_value"])
    for row in (["P-1", 1, 3.5, 9.1, 1], ["P-1", 4, 1.5, 4.2, 0], ["P-2", 1, 0, 5, 0]):
        workbook.active.append(row)
    workbook.save(tmp_path / "clone/data/MetadatabyNoduleMaxVoting.xlsx")
    files = [
        [f"data/VOIs/{kind}/P-1_R_{n}.nii.gz" for kind in ("image", "nodule_mask")] for n in (1, 4)
    ]
    (cases,) = split_dataset(
        run_arrange_script("lidc", tmp_path / "clone", files), tmp_path / "sites", sites=1
    ).values()
    assert [(case.patient_id, case.cells["malignant"]) for case in cases] == [
        ("P-1", "1"),
        ("P-1", "0"),
    ]
