"""Generate synthetic data for three sites, and train on it."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path

from fedrad.demo import lesions, nodules, phantoms
from fedrad.simulation.simulate import simulate
from fedrad_common.config.study import Study
from fedrad_common.storage import require_empty_directory
from fedrad_server.membership.server_directory import ServerDirectory
from fedrad_server.run.directory import RunDirectory

log = logging.getLogger("fedrad")

NOTE = (
    "The data is synthetic: these scores show that the software works, "
    "not its accuracy on patients."
)
SITES = ("hospital-a", "hospital-b", "hospital-c")
CASES_PER_SITE = 50
PORT = 8443
SIZE, SPACING_MM = (64, 40, 24), (3.6, 3.6, 5.0)
LESIONS_AND_EVENTS = (100, 35)
NODULES_PER_SITE = 100


@dataclass(frozen=True)
class _Demo:
    study_settings: dict[str, object]
    write_site: Callable[[Path, int], object]  # (directory, site_index)


_DEMOS_BY_TASK = {
    "segmentation": _Demo(
        study_settings={
            "modality": "MR",
            "labels": phantoms.LABELS,
            "preprocessing": {"denoise_sigma": 0.5, "unsharp_sigma": 1, "normalisation": "nyul"},
        },
        write_site=partial(
            phantoms.write_site, case_count=CASES_PER_SITE, size=SIZE, spacing_mm=SPACING_MM
        ),
    ),
    "nodule": _Demo(
        study_settings={
            "modality": "CT",
            "target": nodules.TARGET,
            "split": {"test": 0.2, "validation": 0.3},
            "training": {"samples_per_case": 1},
            "triage": {"missed_cancers": 0.1},
        },
        write_site=partial(nodules.write_site, patient_count=NODULES_PER_SITE),
    ),
    "outcome": _Demo(
        study_settings={
            "modality": "CT",
            "target": lesions.TARGET,
            "clinical": lesions.CLINICAL,
            "strategy": "rflm",
            "split": {"test": 0.25},
        },
        write_site=partial(lesions.write_site, counts={"": LESIONS_AND_EVENTS}),
    ),
}


def run_demo(
    task: str, output_directory: Path | None, *, rounds: int, device: str
) -> tuple[RunDirectory, Path]:
    """Simulate the demo study of `task`, and return the run and one test case's overlay."""
    output_directory = output_directory or _find_unused_directory()
    require_empty_directory(output_directory)
    data_directories = {site: output_directory / "data" / site for site in SITES}
    _write_data(task, data_directories)
    study = _create_study(task, rounds)
    study.save(output_directory / "study.yaml")
    run = simulate(study, data_directories, output_directory / "run", device=device, note=NOTE)
    return run, min(run.path.glob("sites/*/studies/demo/results/overlays/*.png"))


def create_deployment(task: str, output_directory: Path | None, host: str, *, rounds: int) -> Path:
    """Write `server/` with the study, and each site's `data/` and `site.invite`.

    Existing files are kept, so that an interrupted federation can resume. Returns the directory.
    """
    output_directory = output_directory or _find_unused_directory()
    server_path = output_directory / "server"
    if not (server_path / "study.yaml").exists():
        if not (server_path / "server.json").exists():
            for site in SITES:
                require_empty_directory(output_directory / site)
            ServerDirectory.create(server_path, host, PORT)
        server = ServerDirectory(server_path)
        _write_data(task, {site: output_directory / site / "data" for site in SITES})
        for site in SITES:
            server.invite_site(site, output_directory / site / "site.invite", days=365)
        # Real sites start with the default policy, which allows only masked studies.
        _create_study(task, rounds, strategy="fedavg").save(server_path / "study.yaml")
    return output_directory


def _find_unused_directory() -> Path:
    names = (Path("fedrad-demo" + (f"-{n}" if n > 1 else "")) for n in count(1))
    return next(name for name in names if not name.exists())


def _write_data(task: str, data_directories: dict[str, Path]) -> None:
    log.info("Generating synthetic scans for %d sites", len(data_directories))
    for site_index, directory in enumerate(data_directories.values()):
        _DEMOS_BY_TASK[task].write_site(directory, site_index)


def _create_study(task: str, rounds: int, **changes: str) -> Study:
    return Study.from_dict(
        {"name": "demo", "task": task, "rounds": rounds}
        | _DEMOS_BY_TASK[task].study_settings
        | changes
    )
