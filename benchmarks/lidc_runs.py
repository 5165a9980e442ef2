"""Runs malignancy studies, and tabulates the AUCs of their test cases."""

import json
import subprocess
import sys
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import rankdata

from benchmarks import lidc_sites
from benchmarks.lidc_sites import Sites
from fedrad_client.data.table import read_table
from fedrad_server.run.directory import RunDirectory

RESAMPLES = 1000
DIAMETER_BINS_MM = (0, 6, 10, 20, np.inf)
STUDY = {"name": "study", "task": "outcome", "modality": "CT", "target": "malignant"}


class Job(NamedTuple):
    """One simulated study. `settings` are passed with `--set`."""

    output_directory: Path
    sites: Sites
    settings: dict[str, Any]


def run_jobs(jobs: Iterable[Job], max_parallel: int = 2) -> list[RunDirectory]:
    """Run the unfinished jobs in parallel, because most of a round waits for the largest site."""

    def run_job(job: Job) -> RunDirectory:
        if not (job.output_directory / "report.html").exists():
            job.output_directory.parent.mkdir(parents=True, exist_ok=True)
            study = Path(f"{job.output_directory}.yaml")
            study.write_text(json.dumps(STUDY))
            arguments = [f"--site={site}={directory}" for site, directory in job.sites.items()]
            arguments += [f"--set={key}={value}" for key, value in job.settings.items()]
            command = [sys.executable, "-m", "fedrad", "simulate", str(study), "--no-dashboard"]
            with Path(f"{job.output_directory}.log").open("w") as log:
                subprocess.run(
                    [*command, f"--out={job.output_directory}", *arguments],
                    stdout=log,
                    stderr=log,
                    check=True,
                )
        return RunDirectory(job.output_directory)

    with ThreadPoolExecutor(max_parallel) as pool:
        return list(pool.map(run_job, jobs))


def read_risks(runs: Iterable[RunDirectory]) -> dict[str, float]:
    """Return each test case's predicted probability, from the sites' own results."""
    tables = [
        path for run in runs for path in run.path.glob("sites/*/studies/*/results/scores.csv")
    ]
    cells = [row.cells for table in tables for row in read_table(table)]
    return {row["case_id"]: float(row["probability"]) for row in cells}


def print_table(sites: Sites, methods: dict[str, Sequence[dict[str, float]]]) -> None:
    """Print a Markdown table of AUCs, with bootstrap intervals over patients.

    `methods` holds the probabilities of the same cases, once for each seed.
    """
    test_case_ids = next(iter(methods.values()))[0]
    rows = [
        row | {"site": site}
        for site, directory in sites.items()
        for row in lidc_sites.read_case_rows(directory)
        if row["case_id"] in test_case_ids
    ]
    columns = {name: np.array([row[name] for row in rows]) for name in rows[0]}
    truth, diameter = columns["malignant"] == "1", columns["diameter_mm"].astype(float)
    risks = {
        name: np.array([[seed[case] for case in columns["case_id"]] for seed in seeds])
        for name, seeds in methods.items()
    } | {"diameter alone": diameter[None]}

    def compute_auc(scores: np.ndarray, cases: np.ndarray) -> float:
        positive_count, negative_count = truth[cases].sum(), (~truth[cases]).sum()
        rank_sum = rankdata(scores[:, cases], axis=1)[:, truth[cases]].mean(axis=0).sum()
        return (
            (rank_sum - positive_count * (positive_count + 1) / 2)
            / (positive_count * negative_count)
            if positive_count and negative_count
            else np.nan
        )

    def resample_patients(cases: np.ndarray) -> np.ndarray:
        patients = [
            cases[columns["patient_id"][cases] == patient]
            for patient in np.unique(columns["patient_id"][cases])
        ]
        return np.concatenate(
            [patients[index] for index in rng.integers(len(patients), size=len(patients))]
        )

    def format_interval(values: np.ndarray, sign: str = "") -> str:
        low, high = np.nanpercentile(values[1:], (2.5, 97.5))
        return f"{values[0]:{sign}.3f} ({low:{sign}.3f} to {high:{sign}.3f})"

    rng, by_site = (
        np.random.default_rng(0),
        [np.flatnonzero(columns["site"] == site) for site in sites],
    )
    draws = [
        by_site,
        *([resample_patients(indices) for indices in by_site] for _ in range(RESAMPLES)),
    ]
    means = {
        name: np.array(
            [np.mean([compute_auc(scores, indices) for indices in draw]) for draw in draws]
        )
        for name, scores in risks.items()
    }
    diameter_bins = {
        f"{low} to {high} mm": np.flatnonzero((low <= diameter) & (diameter < high))
        for low, high in pairwise(DIAMETER_BINS_MM)
    }
    groups = dict(zip(sites, by_site, strict=True)) | diameter_bins
    titles = [f"{name} ({truth[indices].sum()}/{len(indices)})" for name, indices in groups.items()]
    print("| Method | Mean site AUC | Difference from diameter |", " | ".join(titles), "|")
    for name in sorted(means, key=lambda name: -means[name][0]):
        cells = [
            format_interval(means[name]),
            format_interval(means[name] - means["diameter alone"], "+"),
        ]
        cells += [f"{compute_auc(risks[name], indices):.2f}" for indices in groups.values()]
        print(f"| {name} |", " | ".join(cells), "|")
