"""A site's cases for one study: validated, profiled, split and cached."""

from collections import defaultdict
from pathlib import Path
from typing import Protocol

from fedrad_client.data.cache import CaseCache, Preprocessor, Sample
from fedrad_client.data.cases import Case, map_cases
from fedrad_client.data.consistency import find_inconsistencies
from fedrad_client.data.source import DataSource
from fedrad_client.data.splits import assign_splits
from fedrad_client.data.subgroups import find_subgroup_issues
from fedrad_common.config.study import Study
from fedrad_common.errors import ValidationIssuesError
from fedrad_common.planning.fingerprint import CaseProfile
from fedrad_common.planning.plan import Plan
from fedrad_common.protocol.messages import SPLITS, Split


class CaseProcessor(Protocol):
    """The task-specific steps that a `SiteDataset` applies to each case."""

    def profile_case(self, case: Case) -> CaseProfile:
        """Validate a case, and measure it for the fingerprint."""

    def get_preprocessor(self, plan: Plan) -> Preprocessor:
        """Return the preprocessor for `plan`."""


class SiteDataset:
    """The cases of `source` by split, with their profiles by case id.

    The constructor profiles each case that is not cached, and saves the splits of
    new patients. It raises one `ValidationIssuesError` with every issue, and then saves no splits.
    """

    def __init__(
        self,
        source: DataSource,
        study: Study,
        processor: CaseProcessor,
        *,
        cache_directory: Path,
        splits_file: Path,
        thread_count: int = 1,
    ) -> None:
        self._source_name = source.name
        self._processor = processor
        self._cache = CaseCache(cache_directory)
        self._thread_count = thread_count

        spec = study.data_spec
        listing = source.list_cases(spec)
        listing.log_skipped()
        cases = listing.cases
        study_keys = {"task", "preprocessing", *study.task_definition.options.model_fields}
        configuration = repr(spec) + study.model_dump_json(include=study_keys)
        self.profiles, read_issues = map_cases(
            "Checking",
            cases,
            lambda case: self._cache.get_profile(case, configuration, processor.profile_case),
            thread_count,
        )
        source.save_cache()
        identities = {case_id: profile.scan for case_id, profile in self.profiles.items()}
        self.channel_count = next((identity.channels for identity in identities.values()), 0)

        issues = listing.issues + read_issues
        issues += find_inconsistencies(cases, identities)
        issues += find_subgroup_issues(cases, study)
        splits, conflicts = assign_splits(
            splits_file, cases, study.split, study.seed, save=not issues
        )
        if issues or conflicts:
            raise ValidationIssuesError(source.name, issues + conflicts)
        self.cases: dict[Split, list[Case]] = {
            split: [case for case in cases if splits.patients[case.patient_key] == split]
            for split in SPLITS
        }

    def count_patients(self, split: Split) -> int:
        """Return the number of distinct patients in `split`."""
        return len({case.patient_key for case in self.cases[split]})

    def get_samples(self, split: Split, plan: Plan) -> list[Sample]:
        """Return the samples in the order of `cases[split]`, preprocessing those not yet cached.

        Raises one `ValidationIssuesError` with every case that cannot be preprocessed.
        """
        preprocessor = self._processor.get_preprocessor(plan)
        samples, issues = map_cases(
            "Preprocessing",
            self.cases[split],
            lambda case: self._cache.get_sample(case, preprocessor),
            self._thread_count,
        )
        if issues:
            raise ValidationIssuesError(self._source_name, issues)
        return list(samples.values())

    def get_samples_by_patient(self, plan: Plan) -> list[list[Sample]]:
        """Return the training samples, as one list per patient."""
        samples = self.get_samples("train", plan)
        samples_by_patient = defaultdict(list)
        for case, sample in zip(self.cases["train"], samples, strict=True):
            samples_by_patient[case.patient_key].append(sample)
        return list(samples_by_patient.values())
