"""RFLM's accuracy: python -m benchmarks.outcome_studies generated|folds|makers DATA OUT

DATA holds lidc-2d/ and lidc-3d/. The same command skips the runs that have finished.
"""

import sys
from pathlib import Path

from benchmarks import lidc_sites
from benchmarks.lidc_runs import Job, print_table, read_risks, run_jobs
from fedrad.demo import lesions
from fedrad_common.reporting.formatting import format_score
from fedrad_server.run.directory import RunDirectory

FOLD_COUNT, SEEDS = 5, (0, 1, 2)
# Each method is tried with its defaults and with one alternative.
HIGHER_LEARNING_RATE = {"training.learning_rate": 0.004}
ALTERNATIVE_SETTINGS: dict[str, dict[str, float]] = {
    "rflm": {"strategy.temperature": 1},
    "fedavg": HIGHER_LEARNING_RATE,
    "fedprox": {"strategy.mu": 0.0003},
    "scaffold": {"training.learning_rate": 0.5},
    "moon": {"strategy.mu": 0.01},
    "harmofl": {"strategy.alpha": 0.01},
    "pfedme": {"training.learning_rate": 0.2},
    "pfedfsl": HIGHER_LEARNING_RATE,
    "local": HIGHER_LEARNING_RATE,
    "central": HIGHER_LEARNING_RATE,
}
# Patients and events in training and in the test. The patients and the four events are the paper's;
# the other events are assumed.
PAPERS_CENTRES = {
    "a": ((181, 60), (112, 37)),
    "b": ((71, 20), (69, 20)),
    "c": ((56, 15), (53, 15)),
    "d": ((38, 4), (61, 6)),
}


def run_generated_lesions(data_directory: Path, output_directory: Path) -> None:
    """Print each site's AUC on lesions whose class depends only on texture."""
    layouts: dict[str, dict[str, dict[str, tuple[int, int]]]] = {
        "conflicting": {site: {"": (60, 25), "test": (60, 25)} for site in "abcd"},
        "identical": {site: {"": (60, 25), "test": (60, 25)} for site in "abcd"},
        "papers-centres": {
            site: {"": site_data[0], "test": site_data[1]}
            for site, site_data in PAPERS_CENTRES.items()
        },
    }
    jobs = []
    for name, counts in layouts.items():
        sites = {site: output_directory / "data" / name / site for site in counts}
        for index, (site, directory) in enumerate(sites.items()):
            reverse_association = name == "conflicting" and site in "cd"
            lesions.write_site(
                directory, index, counts[site], reverse_association=reverse_association
            )
        for strategy in ("rflm", "fedavg")[: 1 if name == "papers-centres" else 2]:
            settings = {"target": lesions.TARGET, "clinical": lesions.CLINICAL, "rounds": 10}
            jobs.append(
                Job(
                    output_directory / f"{name}-{strategy}",
                    sites,
                    settings | {"strategy": strategy},
                )
            )
    for run in run_jobs(jobs):
        assert run.metrics.test
        print(run.path.name, run.metrics.best.graph or "")
        for site, scores in run.metrics.test.sites.items():
            print(
                f"  {site}: AUC",
                *(format_score(scores or {}, key) for key in ("auc", "auc_interval")),
            )


def run_cross_validation(data_directory: Path, output_directory: Path) -> None:
    """Print RFLM's out-of-fold AUCs on `lidc-3d`."""
    sites = lidc_sites.split_randomly(data_directory / "lidc-3d", output_directory / "data" / "all")
    sites_by_fold = [
        lidc_sites.assign_test_fold(sites, fold, FOLD_COUNT, output_directory / "data" / str(fold))
        for fold in range(FOLD_COUNT)
    ]
    runs = run_jobs(
        Job(output_directory / f"fold-{fold}", site_data, {"strategy": "rflm"})
        for fold, site_data in enumerate(sites_by_fold)
    )
    print_table(sites, {"rflm": [read_risks(runs)]})


def run_manufacturer_sites(data_directory: Path, output_directory: Path) -> None:
    """Print every strategy's AUCs on `lidc-2d`, with scanner manufacturers as sites."""
    sites = lidc_sites.split_by_manufacturer(
        data_directory / "lidc-2d", output_directory / "data" / "all"
    )
    sites = lidc_sites.enlarge_test_split(sites, output_directory / "data" / "split")

    def create_job(method: str, attempt: int, seed: int) -> Job:
        settings = {"strategy.name": method, "seed": seed, "classifier": "elm", "rounds": 15}
        settings |= {"training.image_size": 32} | (ALTERNATIVE_SETTINGS[method] if attempt else {})
        return Job(output_directory / f"{method}-try-{attempt}-seed-{seed}", sites, settings)

    def read_validation_score(method: str, attempt: int) -> float:
        run = RunDirectory(create_job(method, attempt, SEEDS[0]).output_directory)
        return run.study.get_score(run.metrics.best.validation.pooled) or 0

    run_jobs(
        create_job(method, attempt, SEEDS[0])
        for attempt in (0, 1)
        for method in ALTERNATIVE_SETTINGS
    )
    chosen = {
        method: int(read_validation_score(method, 1) > read_validation_score(method, 0))
        for method in ALTERNATIVE_SETTINGS
    }
    print("The alternative was better on validation for:", *filter(chosen.get, chosen))
    runs = run_jobs(create_job(method, chosen[method], seed) for seed in SEEDS for method in chosen)
    print_table(
        sites,
        {
            method: [read_risks([run]) for run in runs if run.study.strategy.name == method]
            for method in chosen
        },
    )


if __name__ == "__main__":
    name, data_argument, output_argument = sys.argv[1:]
    run_experiment = {
        "generated": run_generated_lesions,
        "folds": run_cross_validation,
        "makers": run_manufacturer_sites,
    }[name]
    run_experiment(Path(data_argument), Path(output_argument).resolve() / name)
