"""The run directory. A round is finished once `metrics.json` lists it, after its checkpoint."""

import secrets
from pathlib import Path
from typing import ClassVar, Self

from fedrad_common import __version__
from fedrad_common.aggregation.array_prefixes import select_network_weights
from fedrad_common.config.study import Study
from fedrad_common.errors import UserError
from fedrad_common.metrics.calibration import Calibration
from fedrad_common.models.directory import (
    Model,
    ModelDescription,
    Weights,
    read_weights,
    save_weights,
)
from fedrad_common.planning.plan import Plan
from fedrad_common.privacy.accounting import GaussianSteps, compute_epsilon
from fedrad_common.protocol.messages import EvaluationSpec, SiteMetadata
from fedrad_common.statistics.results import Statistics
from fedrad_common.storage import (
    Migrations,
    VersionedModel,
    add_fields,
    remove_temporary_files,
    require_empty_directory,
    write_atomically,
)
from fedrad_server.run.events import EventLog
from fedrad_server.run.journal import Journal
from fedrad_server.run.metrics import Metrics, PrivacyExpenditure, RoundResult, Scores, Traffic

# The study keys that may change when a run resumes, so that a blocked run can continue.
ADJUSTABLE_KEYS = frozenset({"quorum", "deadline"})


class RunRecord(VersionedModel):
    """The content of `run.json`."""

    migrations: ClassVar[Migrations] = {
        1: add_fields(takes_newcomers=False),
        2: add_fields(evaluation=None, external=None),
    }

    version: int = 3
    id: str
    fedrad: str = __version__
    simulated: bool = False
    takes_newcomers: bool = False  # True if the study file lists no sites
    note: str | None = None  # shown at the top of the report
    sites: dict[str, SiteMetadata] = {}  # noqa: RUF012
    evaluation: EvaluationSpec | None = None  # set in an evaluation run, which has no rounds
    external: Path | None = None  # the evaluation at the validation-only sites, relative to the run


class Activity(VersionedModel):
    """The content of `activity.json`: the current operation, and the sites that it waits for."""

    text: str
    waiting: list[str]


class RunDirectory:
    """The files of one training or evaluation run. Raises `UserError` if `path` has no run."""

    def __init__(self, path: Path) -> None:
        if not (path / "run.json").is_file():
            raise UserError(
                f"{path} has no run.json, so it is not a run directory. Check the path."
            )
        self.path = path
        self.record = RunRecord.load(path / "run.json")
        self.study = Study.load(path / "study.yaml")
        self.plan = Plan.load(path / "plan.json") if (path / "plan.json").exists() else None
        self.metrics = Metrics.load_or_default(path / "metrics.json")
        self.events = EventLog(path / "events.jsonl")
        self.journal = Journal(path / "journal")
        self._privacy_histories: dict[str, list[GaussianSteps]] = {}

    @classmethod
    def open_or_create(
        cls,
        path: Path,
        study: Study,
        *,
        simulated: bool = False,
        accepts_new_sites: bool = False,
        note: str | None = None,
        evaluation: EvaluationSpec | None = None,
    ) -> Self:
        """Open the run in `path` if it has started, and otherwise create one there.

        Raises `UserError` if the started run's study differs from `study` outside
        `ADJUSTABLE_KEYS`, or if `path` has other content.
        """
        if (path / "run.json").exists():
            run = cls(path)
            if run.has_started:
                run._adjust_study(study)
                return run
        else:
            require_empty_directory(path)
        study.save(path / "study.yaml")
        record = RunRecord(
            id=secrets.token_hex(8),
            simulated=simulated,
            takes_newcomers=accepts_new_sites,
            note=note,
            evaluation=evaluation,
        )
        record.save(path / "run.json")
        return cls(path)

    @property
    def has_started(self) -> bool:
        """True from the fingerprint on, which the sites release only once."""
        return bool(self.plan or self.record.evaluation) or self.journal.has_entries()

    @property
    def finished(self) -> bool:
        """True once the test scores are stored."""
        return self.metrics.test is not None

    @property
    def model_directory(self) -> Path:
        """The best model. It does not exist if the strategy has no shared model."""
        return self.path / "model"

    @property
    def authority_file(self) -> Path:
        """The certificate authority of an unfinished run on one of Flower's runtimes."""
        return self.path / "authority.json"

    @property
    def features_file(self) -> Path:
        """RFLM's analysis of common and adaptive features."""
        return self.path / "features.json"

    def load_statistics(self) -> Statistics:
        """Read the test statistics, which are empty before the test."""
        return Statistics.load_or_default(self.path / "statistics.json")

    def save_statistics(self, statistics: Statistics) -> None:
        """Store the test statistics."""
        statistics.save(self.path / "statistics.json")

    def open_external_evaluation(self) -> RunDirectory | None:
        """Open the evaluation at the validation-only sites, if there is one."""
        return RunDirectory(self.path / self.record.external) if self.record.external else None

    def set_external_evaluation(self, evaluation: RunDirectory) -> None:
        """Store the path of `evaluation`, which must be inside this directory."""
        self.record.external = evaluation.path.relative_to(self.path)
        self.record.save(self.path / "run.json")

    def load_activity(self) -> Activity | None:
        """Read the current operation, or return None if the file is missing or invalid."""
        try:
            return Activity.load(self.path / "activity.json")
        except UserError, FileNotFoundError:
            return None

    def save_activity(self, activity: Activity) -> None:
        """Store the current operation, without syncing it to disk."""
        with write_atomically(self.path / "activity.json", durable=False) as temporary_path:
            temporary_path.write_text(activity.model_dump_json(), encoding="utf-8")

    def record_traffic(self, site: str, *, down: int = 0, up: int = 0) -> None:
        """Add to the byte counts of `site`. They are stored with the next round."""
        traffic = self.metrics.traffic.setdefault(site, Traffic())
        traffic.down += down
        traffic.up += up

    def record_privacy_history(self, site: str, history: list[GaussianSteps]) -> None:
        """Keep the DP steps that `site` reports for this run. They are stored with the round."""
        if history:
            self._privacy_histories[site] = history

    def set_study(self, study: Study) -> None:
        """Replace and store the study."""
        study.save(self.path / "study.yaml")
        self.study = study

    def set_site_metadata(self, site: str, metadata: SiteMetadata) -> None:
        """Store the metadata of `site`, if it has changed."""
        if self.record.sites.get(site) != metadata:
            self.record.sites = dict(sorted((self.record.sites | {site: metadata}).items()))
            self.record.save(self.path / "run.json")

    def set_plan(self, plan: Plan) -> None:
        """Store the plan, and clear the journaled fingerprint."""
        plan.save(self.path / "plan.json")
        self.plan = plan
        self.journal.clear()

    def load_weights(self, round_number: int) -> Weights:
        """Read the shared model of the latest or the best round. Round 0 is the initial model."""
        return read_weights(self._get_checkpoint_path(round_number))

    def save_weights(self, round_number: int, weights: Weights) -> None:
        """Store the shared model of a round, before `commit_round`."""
        save_weights(self._get_checkpoint_path(round_number), weights)

    def load_strategy_state(self, round_number: int) -> Weights:
        """Read the strategy's state after the latest or the best round, or {} if it has none."""
        path = self._get_checkpoint_path(round_number, "strategy")
        return read_weights(path) if path.exists() else {}

    def commit_round(self, result: RoundResult, strategy_state: Weights) -> None:
        """Mark a round as finished, and delete all checkpoints but the latest and the best."""
        if strategy_state:
            save_weights(self._get_checkpoint_path(result.round, "strategy"), strategy_state)
        self.metrics.rounds.append(result)
        self._commit_metrics()
        retained_paths = {
            self._get_checkpoint_path(round_number, prefix)
            for round_number in (result.round, result.best_round)
            for prefix in ("round", "strategy")
        }
        for path in set((self.path / "checkpoints").iterdir()) - retained_paths:
            path.unlink()

    def publish_model(self, weights: Weights, test_scores: Scores | None = None) -> None:
        """Write the best round's `weights` to `model/`, if the strategy has a shared model.

        Until `test_scores` are passed, the weights file may be a hard link to the checkpoint:
        a second copy costs about a tenth of a round's overhead.
        """
        assert self.plan
        if not self.study.strategy_entry.shared_model:
            return
        best = self.metrics.best
        description = ModelDescription(
            study=self.study,
            plan=self.plan,
            round=best.round,
            validation=best.validation.pooled,
            test=test_scores.pooled if test_scores and not self.study.is_personalized else None,
            calibration=self.metrics.calibration,
        )
        model = Model(description, select_network_weights(weights))
        can_link = not test_scores and len(model.weights) == len(weights)
        model.save(
            self.model_directory, self._get_checkpoint_path(best.round) if can_link else None
        )

    def set_calibration(self, calibration: Calibration) -> None:
        """Store the best model's calibration."""
        self.metrics.calibration = calibration
        self._commit_metrics()

    def finish_run(self, test_scores: Scores) -> None:
        """Mark the run as finished, and delete its temporary files."""
        self.metrics.test = test_scores
        self._commit_metrics()
        for path in (self.authority_file, self.path / "activity.json"):
            path.unlink(missing_ok=True)
        for directory in (self.path, self.model_directory):
            remove_temporary_files(directory)

    def _adjust_study(self, study: Study) -> None:
        stored, requested = self.study.model_dump(), study.model_dump()
        changed_keys = [key for key in requested if requested[key] != stored[key]]
        conflicting_keys = [key for key in changed_keys if key not in ADJUSTABLE_KEYS]
        if conflicting_keys:
            raise UserError(
                f"{self.path} holds a run that differs in: {', '.join(conflicting_keys)}. Name a "
                f"new `--out`, or use the settings in {self.path / 'study.yaml'} to resume it."
            )
        if changed_keys and not self.finished:
            self.set_study(study)

    def _commit_metrics(self) -> None:
        privacy = self.metrics.privacy
        privacy.secure_aggregation = all(result.masked for result in self.metrics.rounds)
        privacy.dp = self.study.privacy.dp
        if privacy.dp:
            delta = privacy.dp.delta
            for site, history in sorted(self._privacy_histories.items()):
                privacy.sites[site] = PrivacyExpenditure(
                    epsilon=compute_epsilon(history, delta), delta=delta, history=history
                )
        self.metrics.save(self.path / "metrics.json")
        self.journal.clear()

    def _get_checkpoint_path(self, round_number: int, prefix: str = "round") -> Path:
        return self.path / "checkpoints" / f"{prefix}-{round_number}.safetensors"
