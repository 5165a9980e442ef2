"""AGA-Net's accuracy on LIDC, out of fold: python -m benchmarks.nodule_study DATA OUT

DATA holds lidc-3d/. The same command skips what has finished.
"""

import sys
import zlib
from collections import defaultdict
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

import fedrad
from benchmarks import lidc_sites
from benchmarks.lidc_runs import RESAMPLES, Job, print_table, run_jobs
from benchmarks.lidc_sites import Sites
from fedrad_client.data.dataset import SiteDataset
from fedrad_client.data.table import read_table
from fedrad_client.imaging.image_files import read_volume, write_nifti
from fedrad_client.imaging.volume import Volume
from fedrad_client.site.state import SiteState
from fedrad_client.sources.directory import DirectorySource
from fedrad_client.tasks.base import create_task
from fedrad_client.tasks.prediction import PostprocessorState
from fedrad_client.training.device import Device
from fedrad_common.aggregation.sums import add_sums
from fedrad_common.models.directory import Model
from fedrad_common.spreadsheet import write_table
from fedrad_common.tasks.nodule import metrics
from fedrad_common.tasks.nodule.triage import TriageSettings, assign_zone
from fedrad_server.run.directory import RunDirectory

FOLD_COUNT, RELAXED_MISS_RATE = 4, 0.1
MEAN_METRICS = (*metrics.MASK_METRICS, *metrics.STABILITY_METRICS, "coverage", "single_label")
MAX_SHIFT_MM, HALF_SIDES_MM, MIN_MARGIN_MM = 3, (8, 15), 1


def write_trimmed_crops(sites: Sites, output_directory: Path) -> None:
    """Write the test crops, trimmed in-plane to random sides around a shifted centre.

    Along the slice axis the crops already end at their nodules, so they are not trimmed there.
    """
    rows = []
    for directory in sites.values():
        for row in filter(lambda row: row["split"] == "test", lidc_sites.read_case_rows(directory)):
            name, rng = row["case_id"], np.random.default_rng(zlib.crc32(row["case_id"].encode()))
            scan, mask = (
                read_volume(directory / kind / f"{name}.nii.gz") for kind in ("images", "labels")
            )
            spacing, voxels = np.array(scan.spacing_mm[:2]), np.argwhere(mask.voxels[0])[:, :2]
            centre = np.array(scan.size[:2]) / 2 + rng.uniform(-1, 1, 2) * MAX_SHIFT_MM / spacing
            half_sides = np.abs(voxels + 0.5 - centre).max(axis=0) + MIN_MARGIN_MM / spacing
            half_sides = np.maximum(half_sides, rng.uniform(*HALF_SIDES_MM, 2) / spacing)
            low, high = (
                (centre - half_sides).clip(min=0).astype(int),
                np.ceil(centre + half_sides).astype(int),
            )
            affine = scan.affine.copy()
            affine[:3, 3] += affine[:3, :2] @ low
            for kind, volume in (("images", scan), ("labels", mask)):
                trimmed = volume.voxels[:, low[0] : high[0], low[1] : high[1]]
                write_nifti(output_directory / kind / f"{name}.nii.gz", Volume(trimmed, affine))
            rows.append(row)
    write_table(output_directory / "cases.csv", rows)


def print_report(title: str, tables: list[Path], sites: Sites) -> dict[str, float]:
    """Print the metrics with bootstrap intervals over patients, and return each case's risk."""
    case_rows = {
        row["case_id"]: row
        for directory in sites.values()
        for row in lidc_sites.read_case_rows(directory)
    }
    rows = [
        row.cells | case_rows[row.cells["case_id"]] for path in tables for row in read_table(path)
    ]

    def get_column(name: str, kind: type = float) -> np.ndarray:
        return np.array([row[name] or "nan" for row in rows], kind)

    truth, risk, dice, size = map(get_column, ("truth", "probability", "dice", "diameter_mm"))
    is_error, patient = (risk >= 0.5) != truth, get_column("patient_id", str)

    def compute_metrics(selection: np.ndarray) -> list[float]:
        bins = np.zeros((metrics.RELIABILITY_BIN_COUNT, 3))
        bin_indices = np.minimum(
            risk[selection] * metrics.RELIABILITY_BIN_COUNT, metrics.RELIABILITY_BIN_COUNT - 1
        ).astype(int)
        np.add.at(
            bins,
            bin_indices,
            np.column_stack([np.ones(len(selection)), risk[selection], truth[selection]]),
        )
        auc, diameter_auc = (
            roc_auc_score(truth[selection], scores[selection]) for scores in (risk, size)
        )
        return [
            dice[selection].mean(),
            auc,
            diameter_auc,
            auc - diameter_auc,
            metrics.compute_calibration_error(bins),
        ]

    rng = np.random.default_rng(0)
    patients = [np.flatnonzero(patient == each) for each in np.unique(patient)]
    draws = (rng.integers(len(patients), size=len(patients)) for _ in range(RESAMPLES))
    resampled = [
        compute_metrics(np.concatenate([patients[index] for index in drawn])) for drawn in draws
    ]
    print(f"\n{title}: {len(rows)} nodules")
    names = ("Dice", "AUC", "AUC of diameter", "difference", "ECE")
    bounds = np.percentile(resampled, (2.5, 97.5), axis=0)
    for line in zip(names, compute_metrics(np.arange(len(rows))), *bounds, strict=True):
        print("{}: {:.3f} ({:.3f} to {:.3f})".format(*line))
    print(*(f"{name} {np.nanmean(get_column(name)):.3f}" for name in MEAN_METRICS), sep=", ")
    for name in ("aleatoric", "epistemic"):
        values = get_column(name)
        print(
            f"{name}: {values[is_error].mean():.3f} if wrong, "
            f"{values[~is_error].mean():.3f} if right, "
            f"AUC for errors {roc_auc_score(is_error, values):.3f}"
        )
    for family in ("triage", *metrics.SUBGROUPS):
        groups = get_column(family, str)
        for group in np.unique(groups):
            selection = groups == group
            print(
                f"{group}: {selection.sum()} nodules, {truth[selection].sum():.0f} malignant, "
                f"accuracy {1 - is_error[selection].mean():.3f}, Dice {dice[selection].mean():.3f}"
            )
    return dict(zip(get_column("case_id", str), risk, strict=True))


def list_accepted_labels(miss_rate: float, run: RunDirectory, sites: Sites) -> list[int]:
    """Return the true labels of the test nodules that `missed_cancers: miss_rate` would accept."""
    model = Model.load(run.path / "model")
    network = model.load_network()
    settings, plan = TriageSettings(missed_cancers=miss_rate), model.description.plan
    task = create_task(run.study.model_copy(update={"triage": settings}), Device.from_name("cpu"))
    network = task.device.prepare_network(network)
    predictor = task.create_predictor(network, plan, PostprocessorState())
    sums, rows = [], []
    for site, directory in sites.items():
        state = SiteState(run.path / "sites" / site)
        dataset = SiteDataset(
            DirectorySource(directory),
            task.study,
            task,
            cache_directory=state.cache_directory,
            splits_file=state.get_splits_file(run.study.name),
        )
        samples = dataset.get_samples("validation", plan)
        sums.append(predictor.compute_calibration_sums(samples))
        rows += [
            row.cells
            for row in read_table(state.get_study_directory(run.study.name) / "results/scores.csv")
        ]
    calibration = task.study.fit_calibration(add_sums(sums))
    return [
        int(row["truth"])
        for row in rows
        if not assign_zone(
            calibration,
            float(row["probability"]),
            float(row["epistemic"]),
            float(row["nodule_ml"]) > 0,
            settings,
        )
    ]


def main(data_directory: Path, output_directory: Path) -> None:
    """Run the folds that have not finished, and print the out-of-fold results."""
    sites = lidc_sites.split_randomly(data_directory / "lidc-3d", output_directory / "data" / "all")
    sites_by_fold = [
        lidc_sites.assign_test_fold(sites, fold, FOLD_COUNT, output_directory / "data" / str(fold))
        for fold in range(FOLD_COUNT)
    ]
    jobs = (
        Job(output_directory / f"fold-{fold}", fold_sites, {"task": "nodule"})
        for fold, fold_sites in enumerate(sites_by_fold)
    )
    tables, accepted = defaultdict(list), []
    for fold, run in enumerate(run_jobs(jobs, max_parallel=1)):
        print(f"Fold {fold}: {sum(each.seconds for each in run.metrics.rounds):.0f} s of rounds")
        print(run.metrics.calibration)
        accepted += list_accepted_labels(RELAXED_MISS_RATE, run, sites_by_fold[fold])
        tables["original"] += run.path.glob("sites/*/studies/*/results/scores.csv")
        scores = output_directory / f"trimmed-{fold}" / "scores.csv"
        tables["shifted and trimmed"].append(scores)
        if not scores.exists():
            write_trimmed_crops(sites_by_fold[fold], output_directory / "data" / f"trimmed-{fold}")
            fedrad.evaluate(
                run.path / "model", output_directory / "data" / f"trimmed-{fold}", scores.parent
            )
    print(
        f"At a rate of {RELAXED_MISS_RATE}: {len(accepted)} accepted, "
        f"{sum(accepted)} of them malignant"
    )
    print_table(
        sites, {title: [print_report(title, files, sites)] for title, files in tables.items()}
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]).resolve())
