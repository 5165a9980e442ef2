"""A site's part in the rounds of one run: training, validation and the final test."""

import math
import shutil
import zlib
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name

import numpy as np
import torch

from fedrad_client.data.dataset import SiteDataset
from fedrad_client.inference.evaluation import ScoredRows, score_cases
from fedrad_client.site.checkpoints import CheckpointStore
from fedrad_client.tasks.base import Task
from fedrad_client.tasks.prediction import PostprocessorState, Predictor
from fedrad_client.training.acceleration import accelerate_loss
from fedrad_client.training.loop import Schedule, TaskLoss, Trainer
from fedrad_client.training.optimizer import OptimizerSettings
from fedrad_client.training.prefetch import prefetch_batches
from fedrad_common.aggregation.sums import OutOfRangeError, Sums
from fedrad_common.metrics.calibration import Calibration
from fedrad_common.models.directory import Model, ModelDescription, Weights, build_network
from fedrad_common.networks.weights import get_weights, load_weights
from fedrad_common.planning.plan import Plan
from fedrad_common.storage import VersionedModel


class _ValidationScores(VersionedModel):
    """Validation scores of a personal model, by round."""

    rounds: dict[int, float | None] = {}  # noqa: RUF012


def create_trainer(task: Task, plan: Plan, network: torch.nn.Module) -> Trainer:
    """Return a trainer with the study's strategy, and the plan's optimizer and schedule."""
    study = task.study
    strategy = resolve_name(study.strategy_entry.site)(network, **study.strategy.options)
    schedule = Schedule(plan.learning_rate, plan.rounds, plan.schedule.decay_start)
    optimizer = OptimizerSettings(plan.schedule.optimizer, study.training.weight_decay)
    return Trainer(strategy, task.device, schedule, optimizer)


def create_training_loss(task: Task, plan: Plan, case_count: int) -> TaskLoss:
    """Return the fastest form of the task's loss for a run on `case_count` training cases."""
    if not all(entry.static for entry in task.study.entries):
        return task.compute_loss
    batch_voxels = plan.batch_size * math.prod(plan.patch_size)
    step_count = case_count * plan.samples_per_case // plan.batch_size
    batch_count = plan.rounds * (plan.schedule.steps_per_round or step_count)
    return accelerate_loss(task.compute_loss, task.device, batch_voxels, batch_count)


class LocalTrainer:
    """Runs a site's rounds. A repeated round starts from a checkpoint, and gives the same result.

    `pooled` lists other sites' datasets to train on as well, for the `central` baseline.
    """

    def __init__(
        self,
        task: Task,
        plan: Plan,
        dataset: SiteDataset,
        pooled: list[SiteDataset],
        *,
        site: str,
        study_directory: Path,
        run_id: str,
    ) -> None:
        self._task, self._plan, self._dataset, self._site = task, plan, dataset, site
        self._study_directory, self._run_directory = (
            study_directory,
            study_directory / "runs" / run_id,
        )
        self._site_count = 1 + len(pooled)
        self._checkpoints = CheckpointStore(self._run_directory)
        self._patients = [
            samples for data in (dataset, *pooled) for samples in data.get_samples_by_patient(plan)
        ]
        self._training_data = dataset.cases["train"], dataset.get_samples("train", plan)
        self._validation = dataset.get_samples("validation", plan)
        self._network = task.device.prepare_network(build_network(task.study, plan))
        self._trainer, self._trained_round = create_trainer(task, plan, self._network), 0
        self._loss = create_training_loss(task, plan, sum(map(len, self._patients)))

    def train_round(self, round_number: int, shared: Weights) -> tuple[Weights, float | None]:
        """Train from the `shared` model, and return the site's weights and mean loss."""
        local, loss = self._run_training_steps(round_number, shared)
        self._commit_round(round_number, {})
        return local, loss

    def validate_model(self, round_number: int, shared: Weights) -> Sums:
        """Return the validation sums of the shared model, or of the site's personal one."""
        self._load_model(round_number, shared)
        predictor = self._create_predictor(self._fit_postprocessor(final=False))
        sums = predictor.validate_samples(self._validation)
        if self._trainer.strategy.personal:
            study, scores = (
                self._task.study,
                _ValidationScores.load_or_default(self._run_directory / "scores.json"),
            )
            scores.rounds[round_number] = study.get_score(study.summarize_sums(sums))
            scores.save(self._run_directory / "scores.json")
        return sums

    def compute_calibration_sums(self, round_number: int, shared: Weights) -> Sums:
        """Return the sums over the validation cases from which the calibration is fitted."""
        self._load_model(round_number, shared)
        predictor = self._create_predictor(PostprocessorState())
        return predictor.compute_calibration_sums(self._validation)

    def test_model(
        self, round_number: int, shared: Weights, calibration: Calibration | None, min_patients: int
    ) -> Sums:
        """Test the shared model of that round, or the best personal one, and keep it."""
        study = self._task.study
        if self._trainer.strategy.personal:
            round_number = self._checkpoints.find_latest_round(
                self._find_best_round(round_number) or self._plan.rounds
            )
            calibration = study.fit_calibration(self.compute_calibration_sums(round_number, shared))
        self._load_model(round_number, shared)
        postprocessor = replace(self._fit_postprocessor(final=True), calibration=calibration)
        predictor = self._create_predictor(postprocessor)
        description = ModelDescription(
            study=study, plan=self._plan, round=round_number, calibration=calibration
        )
        final_directory = self._run_directory / "final"
        cases = self._dataset.cases["test"]
        scored = score_cases(self._task, predictor, description, cases, final_directory / "results")
        scored.scored_rows.save(final_directory / ScoredRows.NAME)
        if len(scored.patient_sums) >= min_patients:  # the model may be passed on
            description.test = scored.summary
        Model(description, get_weights(self._network), postprocessor.classifier).save(
            final_directory / "model"
        )
        # A later run of the same study replaces these copies, and leaves `final_directory` alone.
        for name in ("results", "model"):
            shutil.rmtree(self._study_directory / name, ignore_errors=True)
            shutil.copytree(final_directory / name, self._study_directory / name)
        return self._task.suppress_small_groups(scored.patient_sums, min_patients)

    def _fit_postprocessor(self, *, final: bool) -> PostprocessorState:
        return self._task.fit_postprocessor(self._network, *self._training_data, final=final)

    def _create_predictor(self, postprocessor: PostprocessorState) -> Predictor:
        return self._task.create_predictor(self._network, self._plan, postprocessor)

    def _run_training_steps(self, round_number: int, shared: Weights) -> tuple[Weights, float]:
        plan, training = self._plan, [sample for patient in self._patients for sample in patient]
        self._begin_round(round_number)
        rng = np.random.default_rng(
            [self._task.study.seed, round_number, zlib.crc32(self._site.encode())]
        )
        torch.manual_seed(rng.integers(2**63))
        if plan.schedule.steps_per_round:
            step_count = plan.schedule.steps_per_round * self._site_count
            epoch_count = math.ceil(step_count * plan.batch_size / len(training))
        else:
            epoch_count = plan.samples_per_case
            step_count = math.ceil(len(training) * epoch_count / plan.batch_size)
        order = [self._task.draw_sample_order(training, rng) for _ in range(epoch_count)]
        rows = np.resize(order, (step_count, plan.batch_size))
        draws = ([training[index] for index in row] for row in rows)
        batches = prefetch_batches(self._task.create_batches(draws, plan, rng))
        loss = self._trainer.train_round(round_number, shared, batches, step_count, self._loss)
        if not math.isfinite(loss):
            raise OutOfRangeError("the loss")
        return self._trainer.strategy.end_round(), loss

    def _begin_round(self, round_number: int) -> None:
        self._restore_round(round_number - 1)
        self._trained_round = -1  # until this round is complete, the state matches no checkpoint

    def _commit_round(self, round_number: int, extra: Weights) -> None:
        earlier = self._checkpoints.find_latest_round(round_number - 1)
        self._checkpoints.write_state(round_number, self._trainer.get_state() | extra)
        self._trained_round = round_number
        # The server may not have finished this round yet, so the one before is kept too.
        self._checkpoints.retain_rounds(
            {round_number, earlier, self._find_best_round(round_number - 1)}
        )

    def _load_model(self, round_number: int, shared: Weights) -> None:
        if self._trainer.strategy.personal:
            self._restore_round(round_number)
        if not (self._trainer.strategy.personal and self._trained_round):
            load_weights(self._network, shared)

    def _restore_round(self, round_number: int) -> None:
        """Restore the trainer's state at the end of that round."""
        checkpoint_round = self._checkpoints.find_latest_round(round_number)
        if checkpoint_round != self._trained_round:
            self._trainer = create_trainer(self._task, self._plan, self._network)
            self._trained_round = checkpoint_round
            if checkpoint_round:
                self._trainer.restore_state(self._checkpoints.read_state(checkpoint_round))

    def _find_best_round(self, last_round: int) -> int:
        scores = _ValidationScores.load_or_default(self._run_directory / "scores.json").rounds
        known = [
            (score, number)
            for number, score in scores.items()
            if score is not None and number <= last_round
        ]
        return self._checkpoints.find_latest_round(max(known)[1]) if known else 0
