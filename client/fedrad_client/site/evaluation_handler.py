"""The requests of an evaluation, which tests finished models and cannot train."""

import logging
import os
import shutil
from dataclasses import replace
from pathlib import Path
from typing import override

from flwr.app import RecordDict, UserConfig

from fedrad_client.data.cases import Case
from fedrad_client.data.splits import SplitAssignment, assign_splits, get_splits_path
from fedrad_client.data.subgroups import find_subgroup_issues
from fedrad_client.inference.api import load_predictor
from fedrad_client.inference.evaluation import ScoredRows, score_cases
from fedrad_client.inference.report import write_evaluation_report
from fedrad_client.privacy.policy import Policy
from fedrad_client.site.admission import enforce_policy
from fedrad_client.site.request_handler import HandlerTable, RequestHandler
from fedrad_client.sources.directory import DirectorySource
from fedrad_common.aggregation.array_prefixes import (
    CLASSIFIER_PREFIX,
    select_by_prefix,
    select_network_weights,
)
from fedrad_common.config.study import Study
from fedrad_common.errors import ValidationIssuesError
from fedrad_common.models.directory import Model, ModelDescription, Weights
from fedrad_common.protocol.messages import RunSpec
from fedrad_common.protocol.requests import EvaluateModelRequest, FinishRequest, JoinRequest
from fedrad_common.statistics.case_results import group_rows_by_method

log = logging.getLogger("fedrad")


class EvaluationHandler(RequestHandler):
    """Tests each model on the patients who were used neither to train nor to select any model."""

    def __init__(self, run_spec: RunSpec, config: UserConfig) -> None:
        super().__init__(run_spec, config)
        assert run_spec.evaluation
        self._models = run_spec.evaluation.models
        self._held_out_cases: dict[str, list[Case]] = {}  # by the data specification

    @override
    def build_handler_table(self) -> HandlerTable:
        return super().build_handler_table() | {EvaluateModelRequest: self.handle_evaluate_model}

    @override
    def handle_join(self, request: JoinRequest) -> RecordDict:
        self._publish_statement("evaluation-statement.txt")
        rows_by_run = self._load_test_rows()
        for run_id, model in self._models.items():
            rows_by_run[run_id] = [
                {"case_id": case.id, "patient": case.patient_key}
                for case in self._list_held_out_cases(model.study)
            ]
        design = self.run_spec.design.model_copy(update={"baseline": False})
        rows = group_rows_by_method(design, rows_by_run)[design.method_names[0]]
        patients = {row["patient"] for row in rows}
        # The server could subtract the folds that were reported separately from the total. So if
        # some folds are below `min_patients`, only their patients count towards it.
        min_patients = self._enforce_policy().min_patients
        small_fold_patients = set()
        for run_rows in rows_by_run.values():
            run_patients = {row["patient"] for row in run_rows}
            if len(run_patients) < min_patients:
                small_fold_patients |= run_patients & patients
        return self._create_join_response(
            self._select_device(mixed_precision=self._study.training.mixed_precision),
            {"train": 0, "validation": 0, "test": len({row["case_id"] for row in rows})},
            {"train": 0, "validation": 0, "test": len(small_fold_patients or patients)},
            channel_count=0,
        )

    def handle_evaluate_model(self, request: EvaluateModelRequest, weights: Weights) -> RecordDict:
        """Test one model and store its results at the site, unless they exist. Nothing is sent."""
        run_id, candidate = list(self._models.items())[request.model_index]
        directory = self._get_results_directory(run_id)
        if (directory / ScoredRows.NAME).exists():
            return RecordDict()
        description = ModelDescription(**dict(candidate))
        description.study = description.study.model_copy(
            update={"subgroups": self._study.subgroups}
        )
        classifier = select_by_prefix(CLASSIFIER_PREFIX, weights)
        model = Model(description, select_network_weights(weights), classifier)
        device = self._select_device(mixed_precision=candidate.study.training.mixed_precision)
        task, predictor = load_predictor(model, device)
        cases = self._list_held_out_cases(candidate.study)
        result = score_cases(task, predictor, description, cases, directory / "results")
        result.scored_rows.save(directory / ScoredRows.NAME)
        return RecordDict()

    @override
    def handle_finish(self, request: FinishRequest) -> RecordDict:
        """Write the site's evaluation report, with links to the results of each run."""
        design = self.run_spec.design
        directory = self._state.get_study_directory(self._study.name) / "evaluation"
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir()
        links: dict[str, list[str]] = {}
        for method_number, (method, run_ids) in enumerate(design.methods.items(), start=1):
            for run_number, run_id in enumerate(run_ids, start=1):
                results_directory = self._get_results_directory(run_id)
                if results_directory.exists():
                    name = f"method-{method_number}-run-{run_number}"
                    (directory / name).symlink_to(os.path.relpath(results_directory, directory))
                    links.setdefault(method, []).append(f"{name}/results/report.html")
        write_evaluation_report(directory, self._study, design, self._load_test_rows(), links)
        return super().handle_finish(request)

    @override
    def _enforce_policy(self) -> Policy:
        return enforce_policy(self._state, self.run_spec)

    @override
    def _get_results_directory(self, run_id: str) -> Path:
        if run_id in self._models:
            return self._run_directory / run_id
        return super()._get_results_directory(run_id)

    def _list_held_out_cases(self, study: Study) -> list[Case]:
        """Return the cases for a model of `study`, without the patients that any model has used."""
        settings = self._state.load_settings().get_study_settings(self._study.name)
        spec = replace(study.data_spec, covariates=())
        options = settings.get_source_options(study)
        key = repr((spec, options))
        if key in self._held_out_cases:
            return self._held_out_cases[key]
        directory = self._state.get_data_directory(
            self._study.name, Path(str(self._config["data"]))
        )
        source = DirectorySource(directory, options, cache_directory=self._state.cache_directory)
        listing = source.list_cases(spec)
        listing.log_skipped()
        issues = listing.issues + find_subgroup_issues(listing.cases, self._study)
        if issues:
            raise ValidationIssuesError(str(directory), issues)
        used_patients = self._find_used_patients(self._study, [])
        for model in self._models.values():
            took_part = self._site in (model.study.sites or ())
            training_cases = listing.cases if took_part else []
            used_patients |= self._find_used_patients(model.study, training_cases)
        cases = [case for case in listing.cases if case.patient_key not in used_patients]
        self._held_out_cases[key] = cases
        return cases

    def _find_used_patients(self, study: Study, training_cases: list[Case]) -> set[str]:
        """Return the training and validation patients of `study`.

        `training_cases` are the site's cases if it took part in the study, and otherwise empty.
        """
        splits_file = self._state.get_splits_file(study.name)
        splits = SplitAssignment.load_or_default(get_splits_path(splits_file, study.split))
        if training_cases and not splits.patients:
            log.warning(
                "This site trained '%s', but its state directory has no splits for that study. "
                "They are drawn again, which gives the same splits if the data is unchanged.",
                study.name,
            )
            splits, _ = assign_splits(
                splits_file, training_cases, study.split, study.seed, save=False
            )
        return {patient for patient, split in splits.patients.items() if split != "test"}
