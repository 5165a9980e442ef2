"""Test Dice and GPU time of masked federated training against central nnU-Net v2.

Both sides use the same cases of `pancreas-ct`, the same GPU and the same test cases. fedrad's time
runs from launch to exit. nnU-Net's covers only training and prediction, without its imports,
planning and preprocessing.
"""

import argparse
import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import nibabel
import numpy as np

from benchmarks.pancreas_sites import (
    FOLD_COUNT,
    PancreasCase,
    StudyResult,
    list_cases,
    simulate_study,
)
from benchmarks.peers.environment import install_peer

REQUIREMENT = "nnunetv2==2.8.1"
DATASET_ID = 1
JOB_SCRIPT = Path(__file__).parent / "peers/nnunet_job.py"


def run_nnunet(
    cases: Sequence[PancreasCase], directory: Path, python: Path, planner: str, trainer: str
) -> StudyResult:
    """Train nnU-Net on all cases that are not test cases, and score it on the test cases."""
    _write_raw_dataset(cases, directory)
    paths = {f"nnUNet_{name}": str(directory / name) for name in ("raw", "preprocessed", "results")}
    command = [python, JOB_SCRIPT, directory, DATASET_ID, planner, trainer]
    subprocess.run([str(argument) for argument in command], env=os.environ | paths, check=True)
    timings = json.loads((directory / "timings.json").read_text())
    print("nnU-Net:", ", ".join(f"{stage} {seconds:.1f} s" for stage, seconds in timings.items()))
    dice_by_case = {
        case.id: _compute_dice(directory / "predictions" / f"{case.id}.nii.gz", case.label)
        for case in cases
        if case.is_test
    }
    return StudyResult(timings["training"] + timings["prediction"], dice_by_case)


def _write_raw_dataset(cases: Sequence[PancreasCase], directory: Path) -> None:
    dataset_directory = directory / "raw" / f"Dataset{DATASET_ID:03}_Pancreas"
    images, labels = dataset_directory / "imagesTr", dataset_directory / "labelsTr"
    test_images = directory / "test_images"
    for subdirectory in (images, labels, test_images):
        subdirectory.mkdir(parents=True)
    for case in cases:
        image_directory = test_images if case.is_test else images
        shutil.copyfile(case.image, image_directory / f"{case.id}_0000.nii.gz")
        if not case.is_test:
            shutil.copyfile(case.label, labels / f"{case.id}.nii.gz")
    description = {
        "channel_names": {"0": "CT"},
        "labels": {"background": 0, "pancreas": 1},
        "numTraining": sum(not case.is_test for case in cases),
        "file_ending": ".nii.gz",
        "overwrite_image_reader_writer": "NibabelIOWithReorient",
    }
    (dataset_directory / "dataset.json").write_text(json.dumps(description))


def _compute_dice(prediction_file: Path, reference_file: Path) -> float:
    prediction, reference = (
        np.asarray(nibabel.Nifti1Image.from_filename(file).dataobj) == 1
        for file in (prediction_file, reference_file)
    )
    return float(2 * (prediction & reference).sum() / (prediction.sum() + reference.sum()))


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.nnunet", description=__doc__)
    parser.add_argument("data", type=Path, help="the directory that holds pancreas-ct/")
    parser.add_argument("--only", choices=("fedrad", "nnunet"))
    parser.add_argument("--fold", type=int, choices=range(FOLD_COUNT), default=0)
    parser.add_argument("--rounds", type=int, help="fedrad's round count (default: planned)")
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="override a study key"
    )
    parser.add_argument("--trainer", default="nnUNetTrainer", help="e.g. nnUNetTrainer_20epochs")
    parser.add_argument("--planner", default="ExperimentPlanner", help="e.g. nnUNetPlannerResEncM")
    parser.add_argument(
        "--python", type=Path, help="an interpreter with nnU-Net (default: install .venv-nnunet)"
    )
    parser.add_argument("--json", type=Path, help="also write the results here")
    return parser.parse_args()


def main() -> None:
    """Run each side in turn, and print its result as soon as it is known."""
    arguments = _parse_arguments()
    cases = list_cases(arguments.data / "pancreas-ct", arguments.fold)
    results: dict[str, StudyResult] = {}
    for side in [arguments.only] if arguments.only else ["fedrad", "nnunet"]:
        with tempfile.TemporaryDirectory() as scratch:
            if side == "fedrad":
                rounds = [f"rounds={arguments.rounds}"] if arguments.rounds else []
                result = simulate_study(cases, Path(scratch), [*rounds, *arguments.set])
            else:
                python = arguments.python or install_peer("nnunet", REQUIREMENT, ("torch",))
                result = run_nnunet(
                    cases, Path(scratch), python, arguments.planner, arguments.trainer
                )
        results[side] = result
        print(*(f"{case} {dice:.3f}" for case, dice in sorted(result.dice_by_case.items())))
        print(f"{side}: test Dice {result.mean_dice:.3f} in {result.seconds:.0f} s", flush=True)
        if arguments.json:
            content = {name: asdict(each) for name, each in results.items()}
            arguments.json.write_text(json.dumps(content, indent=2) + "\n")
    if len(results) == 2:
        fraction = results["fedrad"].seconds / results["nnunet"].seconds
        print(f"fedrad takes {fraction:.2f} of nnU-Net's GPU time")


if __name__ == "__main__":
    main()
