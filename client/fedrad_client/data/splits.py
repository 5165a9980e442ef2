"""Splits by patient. Once saved, a patient's split never changes."""

import hashlib
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from fedrad_client.data.cases import Case, find_positive_patients
from fedrad_common.config.sections import SplitSettings
from fedrad_common.errors import ValidationIssue
from fedrad_common.protocol.messages import Split
from fedrad_common.storage import VersionedModel

MIN_PATIENTS_TO_HOLD_OUT = 3


def shuffle_patients(patients: Iterable[str], seed: int | str) -> list[str]:
    """Sort patients by a seeded hash.

    The order is the same on every machine, and adding patients does not reorder the others.
    """
    return sorted(
        patients, key=lambda patient: hashlib.sha256(f"{seed}:{patient}".encode()).digest()
    )


class SplitAssignment(VersionedModel):
    """The split of each patient, by `Case.patient_key`."""

    private = True

    patients: dict[str, Split] = {}  # noqa: RUF012

    def add_patients(
        self, cases: list[Case], settings: SplitSettings, seed: int
    ) -> list[ValidationIssue]:
        """Assign a split to each new patient, approaching the fractions in `settings`.

        Returns an issue for each case whose `split` conflicts with that of its patient.
        """
        conflicts = self._add_fixed_splits(cases)
        patients = {case.patient_key for case in cases}
        counts = Counter(self.patients[patient] for patient in patients & self.patients.keys())
        if settings.folds:  # the fold is the test split
            without_test = settings.model_copy(update={"test": 0})
            target_counts = _count_held_out(len(patients) - counts["test"], without_test)
        else:
            target_counts = _count_held_out(len(patients), settings)
        fixed_splits = {case.split for case in cases}
        open_slots: list[Split] = [
            split
            for split in ("test", "validation")
            if split not in fixed_splits
            for _ in range(target_counts[split] - counts[split])
        ]
        new_patients = shuffle_patients(patients - self.patients.keys(), seed)
        for index, patient in enumerate(_stratify_order(new_patients, cases)):
            self.patients[patient] = open_slots[index] if index < len(open_slots) else "train"
        return conflicts

    def _add_fixed_splits(self, cases: list[Case]) -> list[ValidationIssue]:
        conflicts = []
        for case in cases:
            if not case.split:
                continue
            assigned = self.patients.setdefault(case.patient_key, case.split)
            if assigned != case.split:
                cause = (
                    f"the table assigns it to {case.split}, but its patient is already in "
                    f"{assigned}"
                )
                remedy = "Give each patient one split. To change it, start a study with a new name."
                conflicts.append(ValidationIssue(f"case {case.id}", cause, remedy))
        return conflicts


class _FoldAssignment(VersionedModel):
    private = True

    patients: dict[str, int] = {}  # noqa: RUF012  # folds are numbered from 1

    def add_patients(self, cases: list[Case], fold_count: int, seed: int) -> None:
        """Assign new patients to folds in round-robin order, one stratum after the other."""
        positive_patients = find_positive_patients(cases)
        new_patients = {case.patient_key for case in cases} - self.patients.keys()
        shuffled = shuffle_patients(new_patients, f"folds:{seed}")
        for patient in sorted(shuffled, key=lambda patient: patient in positive_patients):
            self.patients[patient] = len(self.patients) % fold_count + 1


def get_splits_path(splits_file: Path, settings: SplitSettings) -> Path:
    """Return `splits_file` or, in cross-validation, the current fold's file beside it."""
    if settings.folds:
        return splits_file.with_name(f"splits-{settings.fold}-of-{settings.folds}.json")
    return splits_file


def assign_splits(
    splits_file: Path, cases: list[Case], settings: SplitSettings, seed: int, *, save: bool
) -> tuple[SplitAssignment, list[ValidationIssue]]:
    """Load the saved splits, add the new patients, and return the splits with any conflicts.

    The splits and folds are written only if `save` is true and there are no conflicts.
    """
    splits_path = get_splits_path(splits_file, settings)
    splits = SplitAssignment.load_or_default(splits_path)
    assignments: dict[Path, VersionedModel] = {}
    if settings.folds and cases:
        fixed_patients = {case.patient_key for case in cases if case.split}
        free_cases = [case for case in cases if case.patient_key not in fixed_patients]
        if not free_cases:
            cause = "it assigns a split to every patient, which leaves none for the folds"
            return splits, [ValidationIssue("cases.csv", cause, "Clear its `split` column.")]
        folds_path = splits_file.with_name(f"folds-{settings.folds}.json")
        folds = _FoldAssignment.load_or_default(folds_path)
        folds.add_patients(free_cases, settings.folds, seed)
        assignments[folds_path] = folds
        for case in free_cases:
            if folds.patients[case.patient_key] == settings.fold:
                splits.patients.setdefault(case.patient_key, "test")
    conflicts = splits.add_patients(cases, settings, seed)
    assignments[splits_path] = splits
    if save and not conflicts:
        for path, assignment in assignments.items():
            assignment.save(path)
    return splits, conflicts


def _stratify_order(patients: list[str], cases: list[Case]) -> list[str]:
    """Interleave the strata, so that every contiguous range has the overall positive fraction."""
    positive_patients = find_positive_patients(cases)
    quantiles: dict[str, float] = {}
    for is_positive in (True, False):
        stratum = [patient for patient in patients if (patient in positive_patients) == is_positive]
        for rank, patient in enumerate(stratum):
            quantiles[patient] = (rank + 0.5) / len(stratum)
    return sorted(patients, key=quantiles.__getitem__)


def _count_held_out(patient_count: int, settings: SplitSettings) -> Counter[str]:
    """Return the target numbers of test and validation patients."""
    if patient_count < MIN_PATIENTS_TO_HOLD_OUT:
        return Counter()

    def to_count(fraction: float, total: int) -> int:
        return min(max(1, round(fraction * total)), total - 1) if fraction else 0

    test_count = to_count(settings.test, patient_count)
    validation_count = to_count(settings.validation, patient_count - test_count)
    return Counter(test=test_count, validation=validation_count)
