"""Non-IID partitions of patients by a Dirichlet draw, for `fedrad split` and simulations."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from fedrad_client.data.cases import find_positive_patients
from fedrad_client.data.splits import shuffle_patients
from fedrad_common.errors import UserError

if TYPE_CHECKING:  # `fedrad split` imports this module, and must not import torch
    from fedrad_client.data.dataset import SiteDataset


def partition_by_dirichlet(
    patient_classes: dict[str, str], site_count: int, alpha: float, rng: np.random.Generator
) -> list[list[str]]:
    """Return the patients of each site, dividing each class by a separate Dirichlet(alpha) draw.

    Every site gets at least one patient, so there must be at least `site_count` of them.
    """
    partitions: list[list[str]] = [[] for _ in range(site_count)]
    for class_name in sorted(set(patient_classes.values())):
        members = [patient for patient, name in patient_classes.items() if name == class_name]
        fractions = rng.dirichlet([alpha] * site_count)
        ends = np.rint(np.cumsum(fractions) * len(members)).astype(int)
        for partition, start, end in zip(partitions, [0, *ends], ends, strict=False):
            partition += members[start:end]
    for partition in partitions:
        if not partition:
            partition.append(max(partitions, key=len).pop())
    return partitions


def redistribute_training_patients(
    datasets: Mapping[str, SiteDataset], site: str, alpha: float, seed: int
) -> None:
    """Replace the training cases of `datasets[site]` with its partition of all sites' ones.

    Validation and test patients do not move, so every `alpha` is evaluated on the same patients.
    """
    cases, profiles = [], {}
    for name, dataset in sorted(datasets.items()):
        for case in dataset.cases["train"]:
            # Two sites may use the same ids.
            prefixed = replace(
                case, id=f"{name}/{case.id}", patient_id=f"{name}/{case.patient_key}"
            )
            cases.append(prefixed)
            profiles[prefixed.id] = dataset.profiles[case.id]
    positive_patients = find_positive_patients(cases)
    patients = shuffle_patients({case.patient_key for case in cases}, "skew")
    if len(patients) < len(datasets):
        raise UserError("There are fewer training patients than sites. Remove `dirichlet`.")
    classes = {patient: str(patient in positive_patients) for patient in patients}
    partitions = partition_by_dirichlet(classes, len(datasets), alpha, np.random.default_rng(seed))
    assigned = set(partitions[sorted(datasets).index(site)])
    datasets[site].cases["train"] = [case for case in cases if case.patient_key in assigned]
    datasets[site].profiles |= profiles
