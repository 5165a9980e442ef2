"""The requests of a training run."""

import logging
from functools import cached_property, partial
from pathlib import Path
from pkgutil import resolve_name
from typing import override

import numpy as np
import torch
from flwr.app import RecordDict, UserConfig

from fedrad_client.data.cases import find_positive_patients
from fedrad_client.data.dataset import SiteDataset
from fedrad_client.data.dirichlet import redistribute_training_patients
from fedrad_client.privacy.pending_results import LocalResult
from fedrad_client.privacy.policy import Policy
from fedrad_client.privacy.rejection import RequestRejectedError
from fedrad_client.site.admission import enforce_policy
from fedrad_client.site.local_trainer import LocalTrainer
from fedrad_client.site.private_trainer import PrivateTrainer, check_dp_compatibility
from fedrad_client.site.request_handler import HandlerTable, RequestHandler
from fedrad_client.site.state import SiteState
from fedrad_client.sources.directory import DirectorySource
from fedrad_client.tasks.base import create_task
from fedrad_common.aggregation import updates
from fedrad_common.aggregation.sums import OutOfRangeError
from fedrad_common.errors import UserError, format_count
from fedrad_common.models.directory import Weights
from fedrad_common.planning.fingerprint import compute_fingerprint
from fedrad_common.planning.plan import Plan
from fedrad_common.protocol.messages import SPLITS, RejectionCode, RunSpec
from fedrad_common.protocol.requests import (
    CalibrateRequest,
    FinalTestRequest,
    FingerprintRequest,
    JoinRequest,
    ReleaseRequest,
    TrainRequest,
    ValidateRequest,
)
from fedrad_common.transport.records import encode_array_record

log = logging.getLogger("fedrad")


class TrainingHandler(RequestHandler):
    """Plans, trains, validates and tests on the site's dataset, which it reads on first use."""

    def __init__(self, run_spec: RunSpec, config: UserConfig) -> None:
        super().__init__(run_spec, config)
        device = self._select_device(mixed_precision=self._study.training.mixed_precision)
        self._task = create_task(self._study, device)

    @override
    def build_handler_table(self) -> HandlerTable:
        table: HandlerTable = {
            **super().build_handler_table(),
            FingerprintRequest: self.handle_fingerprint,
            TrainRequest: self.handle_train,
            ValidateRequest: self.handle_validate,
            CalibrateRequest: self.handle_calibrate,
            FinalTestRequest: self.handle_final_test,
        }
        if self._study.releases_images:
            table[ReleaseRequest] = self.handle_release
        return table

    @override
    def handle_join(self, request: JoinRequest) -> RecordDict:
        self._publish_statement("statement.txt")
        study, dataset, device = self._study, self._dataset, self._task.device
        policy = self._enforce_policy()
        case_counts = {split: len(dataset.cases[split]) for split in SPLITS}
        patient_counts = {split: dataset.count_patients(split) for split in SPLITS}
        if self.run_spec.plan:
            self._prepare_training(policy)
        else:
            log.info("Joined %s on %s, with the cases %s", study.name, device, case_counts)
        if study.privacy.dp:  # DP also protects the number of scans that a patient has
            case_counts["train"] = patient_counts["train"]
        positive_patient_count = None
        if study.dirichlet and study.data_spec.target:
            positive_patient_count = len(find_positive_patients(dataset.cases["train"]))
        return self._create_join_response(
            device,
            case_counts,
            patient_counts,
            channel_count=dataset.channel_count,
            positive_patient_count=positive_patient_count,
        )

    def handle_fingerprint(self, request: FingerprintRequest) -> RecordDict:
        """Offer the fingerprint of the planning split."""
        dataset, split = self._dataset, self._study.planning_split

        def compute_result(policy: Policy) -> LocalResult:
            if not self._study.privacy.dp:  # under DP, the plan uses no training patients
                self._account.record_steps()
            profiles = (dataset.profiles[case.id] for case in dataset.cases[split])
            return LocalResult(compute_fingerprint(profiles))

        return self._offer_result(request, compute_result, dataset.count_patients(split))

    def handle_release(self, request: ReleaseRequest) -> RecordDict:
        """Return the generated images that the strategy discloses. They are not an aggregate."""
        generate_images = resolve_name(self._study.strategy_entry.image_generator)
        policy = self._enforce_policy()
        self._account.record_steps()
        patients = self._dataset.get_samples_by_patient(self._plan)
        images = generate_images(
            self._task, self._plan, patients, policy.min_patients, self._run_directory
        )
        return RecordDict({"images": encode_array_record(images.items())})

    def handle_train(self, request: TrainRequest, shared: Weights) -> RecordDict:
        """Train one round from `shared`, and offer the update and the loss."""
        compute_result = partial(self._train_round, request, shared)
        patient_count = self._dataset.count_patients("train")
        return self._offer_result(request, compute_result, patient_count, shared)

    def handle_validate(self, request: ValidateRequest, shared: Weights) -> RecordDict:
        """Offer the sums of the validation scores."""

        def compute_result(policy: Policy) -> LocalResult:
            return LocalResult(self._trainer.validate_model(request.round, shared))

        patient_count = self._dataset.count_patients("validation")
        return self._offer_result(request, compute_result, patient_count, shared)

    def handle_calibrate(self, request: CalibrateRequest, shared: Weights) -> RecordDict:
        """Offer the calibration sums of the validation split."""

        def compute_result(policy: Policy) -> LocalResult:
            return LocalResult(self._trainer.compute_calibration_sums(request.round, shared))

        patient_count = self._dataset.count_patients("validation")
        return self._offer_result(request, compute_result, patient_count, shared)

    def handle_final_test(self, request: FinalTestRequest, shared: Weights) -> RecordDict:
        """Test and store the final model, and offer the sums of the test scores."""

        def compute_result(policy: Policy) -> LocalResult:
            sums = self._trainer.test_model(
                request.round, shared, request.calibration, policy.min_patients
            )
            return LocalResult(sums)

        patient_count = self._dataset.count_patients("test")
        return self._offer_result(request, compute_result, patient_count, shared)

    @override
    def _enforce_policy(self) -> Policy:
        return enforce_policy(self._state, self.run_spec, self._dataset.count_patients("train"))

    def _prepare_training(self, policy: Policy) -> None:
        """Check that the site can follow the plan, and preprocess its cases."""
        plan, dataset = self._plan, self._dataset
        if dataset.channel_count != plan.scan_channels:
            raise UserError(
                f"The scans here have {format_count(dataset.channel_count, 'channel')}, and the "
                f"study's have {plan.scan_channels}. Provide the same channels as the other sites, "
                "in the same order."
            )
        self._account.check_privacy_budget(policy)
        samples = dataset.get_samples("validation", plan) + dataset.get_samples("train", plan)
        if self._study.has_patient_dp and samples:
            check_dp_compatibility(self._task, plan, samples[0])

    def _train_round(self, request: TrainRequest, shared: Weights, policy: Policy) -> LocalResult:
        trainer, study, dp = self._trainer, self._study, self._plan.dp
        if not isinstance(trainer, PrivateTrainer):
            self._account.record_steps()
        elif dp and trainer.load_stored_result(request.round, shared) is None:
            self._account.check_privacy_budget(policy, dp.get_steps(study, 1).count)
        self._limit_threads(min(self._local_site_count, request.trainer_count))
        local, loss = trainer.train_round(request.round, shared)
        self._limit_threads(self._local_site_count)
        log.info("Round %d: trained%s", request.round, "" if loss is None else f", loss {loss:.4f}")

        loss_sums = np.zeros(2)  # the loss times the case count, and the case count
        has_enough_patients = self._dataset.count_patients("train") >= policy.min_patients
        if loss is not None and (study.is_masked or has_enough_patients):
            loss_sums = np.array([loss, 1.0]) * len(self._dataset.cases["train"])
        result = LocalResult({"loss": loss_sums})
        if study.strategy_entry.sends_model:
            result.update = updates.compute_update(local, shared)
            result.max_update_magnitude = updates.get_max_magnitude(result.update)
            if not result.max_update_magnitude <= self._plan.get_update_range(study):
                raise OutOfRangeError("a weight")  # comparisons with NaN are false
        return result

    @property
    def _plan(self) -> Plan:
        assert self.run_spec.plan
        return self.run_spec.plan

    @cached_property
    def _dataset(self) -> SiteDataset:
        study = self._study
        dataset = self._open_dataset(self._state, Path(str(self._config["data"])))
        if study.dirichlet and not study.strategy_entry.pools_data:
            # All sites do this concurrently, so each writes only to its own cache.
            others = self._open_other_datasets(self._state.cache_directory)
            datasets = {self._site: dataset} | others
            redistribute_training_patients(datasets, self._site, study.dirichlet, study.seed)
        return dataset

    def _open_other_datasets(self, cache_directory: Path | None = None) -> dict[str, SiteDataset]:
        other_sites = [site for site in self._study.sites or () if site != self._site]
        if any(f"other.{site}.state" not in self._config for site in other_sites):
            raise RequestRejectedError(
                RejectionCode.INCOMPATIBLE, "The study pools scans, which requires a simulation."
            )
        return {
            site: self._open_dataset(
                SiteState(Path(str(self._config[f"other.{site}.state"]))),
                Path(str(self._config[f"other.{site}.data"])),
                cache_directory,
            )
            for site in other_sites
        }

    def _open_dataset(
        self, state: SiteState, default_data: Path, cache_directory: Path | None = None
    ) -> SiteDataset:
        study = self._study
        settings = state.load_settings().get_study_settings(study.name)
        cache_directory = cache_directory or state.cache_directory
        source = DirectorySource(
            state.get_data_directory(study.name, default_data),
            settings.get_source_options(study),
            cache_directory=cache_directory,
        )
        return SiteDataset(
            source,
            study,
            self._task,
            cache_directory=cache_directory,
            splits_file=state.get_splits_file(study.name),
            thread_count=torch.get_num_threads(),
        )

    @cached_property
    def _trainer(self) -> LocalTrainer:
        study = self._study
        pooled_datasets = []
        if study.strategy_entry.pools_data and study.sites and self._site == study.sites[0]:
            pooled_datasets = list(self._open_other_datasets().values())
        create_trainer = (
            partial(PrivateTrainer, account=self._account) if study.privacy.dp else LocalTrainer
        )
        return create_trainer(
            self._task,
            self._plan,
            self._dataset,
            pooled_datasets,
            site=self._site,
            study_directory=self._state.get_study_directory(study.name),
            run_id=self.run_spec.run_id,
        )
