"""The directory of a comparison, or of an evaluation of finished models."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from fedrad_common import __version__
from fedrad_common.config.study import Study
from fedrad_common.errors import UserError
from fedrad_common.statistics.results import Statistics
from fedrad_common.storage import VersionedModel, require_empty_directory
from fedrad_server.run.directory import ADJUSTABLE_KEYS, RunDirectory

COMPARISON_FILE = "comparison.json"
MAX_RUN_NAME_BYTES = 120
# These study keys determine the test patients and targets, so all methods must share them.
SHARED_KEYS = ("name", "task", "labels", "target", "split", "subgroups", "sites", "validation_only")
# The keys of `MethodRecord.settings` that the report plots scores against.
EPSILON_KEY = "privacy.dp.epsilon"
DIRICHLET_KEY = "dirichlet"


class MethodRecord(BaseModel):
    """One compared method."""

    name: str
    settings: dict[str, str]  # its value for each varied key
    runs: list[Path] = []  # relative to the comparison directory
    model: Path | None = None  # instead of `runs`, for a model that was trained elsewhere


class ComparisonRecord(VersionedModel):
    """The content of `comparison.json`."""

    fedrad: str = __version__
    simulated: bool = False
    command: list[str] = []  # noqa: RUF012  # reproduces the comparison
    methods: list[MethodRecord] = []  # noqa: RUF012
    # The evaluations at the training sites and at the others, relative to the directory.
    internal: Path | None = None
    external: Path | None = None


class ComparisonDirectory:
    """The files of one comparison: its record, study, runs and evaluations."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.record = ComparisonRecord.load(path / COMPARISON_FILE)
        self.study = Study.load(path / "study.yaml")

    @classmethod
    def open_or_create(cls, path: Path, study: Study, *, simulated: bool) -> Self:
        """Open the comparison in `path`, whose methods may then change, or create one there.

        Raises `UserError` if a started comparison differs in `SHARED_KEYS` or `simulated`.
        """
        if not (path / COMPARISON_FILE).exists():
            require_empty_directory(path)
            study.save(path / "study.yaml")
            ComparisonRecord(simulated=simulated).save(path / COMPARISON_FILE)
        comparison = cls(path)
        conflicts = [
            key for key in SHARED_KEYS if getattr(comparison.study, key) != getattr(study, key)
        ]
        if comparison.record.simulated != simulated:
            conflicts.append("being simulated")
        if conflicts and comparison.has_started:
            raise UserError(
                f"{path} holds a comparison that differs in: {', '.join(conflicts)}. Name a new "
                f"`--out`, or use the settings in {path / 'study.yaml'} to resume that comparison."
            )
        comparison.study = study
        comparison.record.simulated = simulated
        return comparison

    @property
    def has_started(self) -> bool:
        """True once any of its runs has a plan."""
        return any(self.path.glob("runs/*/plan.json"))

    @property
    def statistics(self) -> Statistics:
        """The test statistics at the training sites or, if there are none, at the others."""
        evaluation = self.open_evaluation(self.record.internal or self.record.external)
        return evaluation.load_statistics() if evaluation else Statistics()

    def save(self) -> None:
        """Store the study and the record."""
        self.study.save(self.path / "study.yaml")
        self.record.save(self.path / COMPARISON_FILE)

    def open_runs(self, method: MethodRecord) -> list[RunDirectory]:
        """Open the runs of `method`, one per repeat and fold."""
        return [RunDirectory(self.path / run_path) for run_path in method.runs]

    def open_evaluation(self, relative_path: Path | None) -> RunDirectory | None:
        """Open `record.internal` or `record.external`, if it is set."""
        return RunDirectory(self.path / relative_path) if relative_path else None

    def assign_run_directories(self, studies: list[tuple[str, Study]]) -> list[Path]:
        """Return for each (name, study) the directory of an earlier run of it, or a new path."""
        runs = [RunDirectory(path.parent) for path in sorted(self.path.glob("runs/*/run.json"))]
        paths = {_get_study_key(run.study): run.path for run in runs}
        for name, study in studies:
            if _get_study_key(study) not in paths:
                paths[_get_study_key(study)] = self._find_unused_path(name, paths.values())
        return [paths[_get_study_key(study)] for _, study in studies]

    def _find_unused_path(self, name: str, reserved_paths: Collection[Path]) -> Path:
        slug = re.sub(r"[^\w.]+", "-", name.lower()).strip("-.")
        slug = slug.encode()[:MAX_RUN_NAME_BYTES].decode(errors="ignore") or "run"
        path = self.path / "runs" / slug
        suffix = 1
        while path.exists() or path in reserved_paths:
            suffix += 1
            path = path.with_name(f"{slug}-{suffix}")
        return path


def _get_study_key(study: Study) -> str:
    return study.model_dump_json(exclude=set(ADJUSTABLE_KEYS))
