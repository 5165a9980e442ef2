"""The four-line study on `pancreas-ct`, with three sites and test cases that peers can share."""

import csv
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

SITE_COUNT = 3
FOLD_COUNT = 4
STUDY_YAML = "name: pancreas\ntask: segmentation\nmodality: CT\nlabels: {1: pancreas}\n"


@dataclass(frozen=True)
class PancreasCase:
    id: str
    image: Path
    label: Path
    site: str
    is_test: bool


@dataclass(frozen=True)
class StudyResult:
    seconds: float
    dice_by_case: dict[str, float]

    @property
    def mean_dice(self) -> float:
        return sum(self.dice_by_case.values()) / len(self.dice_by_case)


def list_cases(dataset_directory: Path, fold: int = 0) -> list[PancreasCase]:
    """Assign cases to sites in round-robin order, with every fourth case of a site as a test case.

    `dataset_directory` holds NIfTI files with matching names in `images/` and `labels/`.
    """
    images = sorted((dataset_directory.resolve() / "images").glob("*.nii.gz"))
    if not images:
        sys.exit(f"{dataset_directory / 'images'} has no .nii.gz files.")
    return [
        PancreasCase(
            id=image.name.removesuffix(".nii.gz"),
            image=image,
            label=image.parent.with_name("labels") / image.name,
            site=f"site-{index % SITE_COUNT + 1}",
            is_test=index // SITE_COUNT % FOLD_COUNT == fold,
        )
        for index, image in enumerate(images)
    ]


def simulate_study(
    cases: Sequence[PancreasCase], output_directory: Path, overrides: Sequence[str] = ()
) -> StudyResult:
    """Run `fedrad simulate`, and return its time from launch to exit and its whole-scan test Dice.

    `overrides` are `KEY=VALUE` arguments of `--set`. fedrad takes its validation cases from the
    cases that are not test cases.
    """
    site_directories = _write_sites(cases, output_directory / "sites")
    study_file = output_directory / "study.yaml"
    study_file.write_text(STUDY_YAML)
    run_directory = output_directory / "run"
    command = [sys.executable, "-m", "fedrad", "simulate", str(study_file), "--no-dashboard"]
    command += [f"--out={run_directory}", *(f"--set={override}" for override in overrides)]
    command += [f"--site={directory.name}={directory}" for directory in site_directories]
    start_time = time.perf_counter()
    subprocess.run(command, check=True)
    seconds = time.perf_counter() - start_time

    dice_by_case = {}
    for scores_file in run_directory.glob("sites/*/studies/*/results/scores.csv"):
        with scores_file.open(encoding="utf-8-sig", newline="") as file:
            dice_by_case |= {row["case_id"]: float(row["dice"]) for row in csv.DictReader(file)}
    assert dice_by_case.keys() == {case.id for case in cases if case.is_test}, dice_by_case
    return StudyResult(seconds, dice_by_case)


def _write_sites(cases: Sequence[PancreasCase], output_directory: Path) -> list[Path]:
    site_directories = [output_directory / site for site in sorted({case.site for case in cases})]
    for directory in site_directories:
        (directory / "images").mkdir(parents=True)
        (directory / "labels").mkdir()
        rows = ["case_id,split"]
        for case in cases:
            if case.site == directory.name:
                shutil.copyfile(case.image, directory / "images" / case.image.name)
                shutil.copyfile(case.label, directory / "labels" / case.label.name)
                rows.append(f"{case.id},{'test' if case.is_test else ''}")
        (directory / "cases.csv").write_text("\n".join(rows) + "\n")
    return site_directories
