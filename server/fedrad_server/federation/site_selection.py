"""Selects the sites that train in a round."""

import numpy as np

from fedrad_common.errors import UserError
from fedrad_server.federation.aggregation import get_unmasking_threshold
from fedrad_server.federation.coordinator import SiteCoordinator


def select_training_sites(coordinator: SiteCoordinator, round_number: int) -> list[str]:
    """Wait for enough ready sites, and return a sorted sample of those with training cases.

    The sample has the size that `participation` gives, or more if masking requires it. It depends
    only on the study's seed, `round_number` and which sites are ready. Raises `UserError` if the
    study has too few sites with training cases.
    """
    study = coordinator.run.study

    def may_have_training_cases(site: str) -> bool:
        metadata = coordinator.site_metadata.get(site)
        return metadata is None or metadata.cases["train"] > 0

    candidates = list(filter(may_have_training_cases, coordinator.sites))
    min_count = _get_min_trainer_count(coordinator, candidates)
    sample_size = max(round(study.participation * len(candidates)), min_count)
    if len(candidates) < sample_size:
        raise UserError(
            f"A round needs {sample_size} sites with training cases, and the study has "
            f"{len(candidates)}. Add sites or cases, and resume it."
        )
    required_count = max(min(sample_size, coordinator.quorum), min_count)
    coordinator.wait_for_sites(required_count, among=candidates)
    order = np.random.default_rng([study.seed, round_number]).permutation(len(candidates))
    ready_sites = [candidates[index] for index in order if candidates[index] in coordinator.peers]
    # A site that joined during the wait may have reported no training cases.
    return sorted(filter(may_have_training_cases, ready_sites[:sample_size]))


def _get_min_trainer_count(coordinator: SiteCoordinator, candidates: list[str]) -> int:
    """Return the number of sites at which any sample of `candidates` satisfies every policy."""
    if not coordinator.run.study.is_masked:
        return 1
    joined = [
        metadata for site, metadata in coordinator.site_metadata.items() if site in candidates
    ]
    min_patients = max((metadata.min_patients for metadata in joined), default=1)
    # Even the smallest sites must have `min_patients` together.
    cumulative_patients = np.cumsum(sorted(metadata.patients["train"] for metadata in joined))
    count_for_patients = int(np.searchsorted(cumulative_patients, min_patients)) + 1
    policy_minimums = [metadata.min_sites for metadata in joined]
    return max(get_unmasking_threshold(coordinator, []), count_for_patients, *policy_minimums)
