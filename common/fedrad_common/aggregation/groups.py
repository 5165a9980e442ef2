"""Grouping of sites and suppression of subgroups, so that no total covers too few patients."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from fedrad_common.aggregation.masking import MIN_MASKED_SITES


class ReportingConstraints(NamedTuple):
    """A site's number of patients in one split, and the minimums that its policy sets."""

    patients: int
    min_patients: int
    min_sites: int


def is_group_allowed(sites: Mapping[str, ReportingConstraints], group: list[str]) -> bool:
    """Return whether the policy of every site in `group` lets the server read the group's total."""
    patient_count = sum(sites[site].patients for site in group)
    return all(
        patient_count >= sites[site].min_patients
        and (len(group) == 1 or len(group) >= sites[site].min_sites)
        for site in group
    )


def create_reporting_groups(sites: Mapping[str, ReportingConstraints]) -> list[list[str]]:
    """Partition the sites that have patients into groups whose totals the server may read.

    A site with enough patients is its own group. The other sites form one group, which is extended
    with the smallest remaining sites until it has `MIN_MASKED_SITES` members and satisfies every
    member's policy. If that is impossible, the small sites are omitted.
    """
    by_size = sorted(
        (site for site in sites if sites[site].patients),
        key=lambda site: (sites[site].patients, site),
    )
    large_sites = [site for site in by_size if is_group_allowed(sites, [site])]
    group = [site for site in by_size if site not in large_sites]
    remaining = list(large_sites)
    while group and remaining:
        if len(group) >= MIN_MASKED_SITES and is_group_allowed(sites, group):
            break
        group.append(remaining.pop(0))
    if group and is_group_allowed(sites, group):
        return [group, *([site] for site in remaining)]
    return [[site] for site in large_sites]


def find_suppressed_subgroups(
    membership: np.ndarray, min_patients: int, is_ungrouped: np.ndarray | bool = False
) -> np.ndarray:
    """Return a Boolean mask of subgroups with fewer than `min_patients` patients.

    `membership` has shape (patient_count, subgroup_count), and `is_ungrouped` marks the patients
    in no subgroup. More subgroups are suppressed, smallest first, if subtraction from the total
    would reveal fewer than `min_patients` patients.
    """
    subgroup_sizes = membership.sum(axis=0)
    is_suppressed = subgroup_sizes < min_patients
    for index in np.argsort(subgroup_sizes, kind="stable"):
        remainder_count = (membership[:, is_suppressed].any(axis=1) | is_ungrouped).sum()
        if 0 < remainder_count < min_patients:
            is_suppressed[index] = True
    return is_suppressed
