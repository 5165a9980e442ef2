"""Aggregates fingerprints, scores and calibration sums, in groups that satisfy every policy."""

from collections.abc import Iterable

from flwr.app import Message

from fedrad_common.aggregation.groups import (
    ReportingConstraints,
    create_reporting_groups,
    is_group_allowed,
)
from fedrad_common.aggregation.sums import Sums, add_sums, decode_sums
from fedrad_common.errors import UserError, format_count
from fedrad_common.metrics.calibration import Calibration
from fedrad_common.protocol.messages import Split
from fedrad_common.protocol.requests import (
    CalibrateRequest,
    FinalTestRequest,
    FingerprintRequest,
    ValidateRequest,
)
from fedrad_server.federation.aggregation import (
    AggregationRound,
    ModelProvider,
    get_unmasking_threshold,
)
from fedrad_server.federation.coordinator import RetryableRoundError, SiteCoordinator
from fedrad_server.run.metrics import Scores


def get_site_constraints(
    coordinator: SiteCoordinator, split: Split
) -> dict[str, ReportingConstraints]:
    """Return the patient count and policy limits of each site that has patients in `split`.

    Absent sites are included: if groups depended on which sites are ready, the totals of
    different rounds could be subtracted.
    """
    return {
        site: ReportingConstraints(
            metadata.patients[split], metadata.min_patients, metadata.min_sites
        )
        for site, metadata in coordinator.site_metadata.items()
        if site in coordinator.sites and metadata.patients[split]
    }


def create_single_group(
    coordinator: SiteCoordinator, constraints: dict[str, ReportingConstraints]
) -> list[list[str]]:
    """Return one group of all the sites in `constraints`, or no group if a policy forbids it."""
    sites = sorted(constraints)
    has_enough_sites = len(sites) >= get_unmasking_threshold(coordinator, sites)
    return [sites] if has_enough_sites and is_group_allowed(constraints, sites) else []


class EvaluationRound:
    """One attempt at validating or testing a model at every ready site."""

    def __init__(
        self, coordinator: SiteCoordinator, request: ValidateRequest | FinalTestRequest
    ) -> None:
        self._coordinator = coordinator
        split: Split = "test" if isinstance(request, FinalTestRequest) else "validation"
        # After `collect_scores`, only the sites that contributed.
        self.groups = create_reporting_groups(get_site_constraints(coordinator, split))
        self._aggregation = AggregationRound(coordinator, request, self.groups)

    def create_requests(self, get_model: ModelProvider) -> list[Message]:
        """Create the request for each ready site."""
        return self._aggregation.create_requests(self._coordinator.ready_sites, get_model)

    def collect_scores(self, replies: Iterable[Message]) -> Scores:
        """Return the pooled scores, and those of each site that forms a group by itself.

        Raises `RetryableRoundError` if fewer sites than the quorum reply.
        """
        coordinator = self._coordinator
        study = coordinator.run.study
        totals = self._aggregation.collect_totals(replies, coordinator.quorum)
        sums = {tuple(total.sites): decode_sums(total.values) for total in totals}
        self.groups = [total.sites for total in totals]
        return Scores(
            pooled=study.summarize_sums(add_sums(sums[group] for group in sorted(sums))),
            sites={
                site: study.summarize_sums(sums.get((site,), {}))
                for site in sorted(coordinator.site_metadata)
            },
            absent=[site for site in coordinator.sites if site not in coordinator.peers],
        )


def aggregate_calibration(
    coordinator: SiteCoordinator, round_number: int, get_model: ModelProvider
) -> Calibration | None:
    """Fit the calibration on the validation split, from a single sum if the policies allow it."""
    constraints = get_site_constraints(coordinator, "validation")
    groups = create_single_group(coordinator, constraints) or create_reporting_groups(constraints)
    aggregation = AggregationRound(coordinator, CalibrateRequest(round=round_number), groups)
    requests = aggregation.create_requests(coordinator.ready_sites, get_model)
    totals = aggregation.collect_totals(coordinator.exchange_messages(requests), coordinator.quorum)
    sums = add_sums(decode_sums(total.values) for total in totals)
    return coordinator.run.study.fit_calibration(sums)


def aggregate_fingerprint(coordinator: SiteCoordinator) -> Sums:
    """Return the sum of the sites' fingerprints, scaled to their number of training cases.

    The scaling matters under DP, where the fingerprint is computed from the validation cases.
    Raises `UserError` if the policies allow no sum over the planning split.
    """
    study = coordinator.run.study
    constraints = get_site_constraints(coordinator, study.planning_split)
    sites = sorted(constraints)
    if study.is_masked:
        min_site_count = get_unmasking_threshold(coordinator, sites)
    else:
        min_site_count = min(len(sites), 2)
    if not sites or len(sites) < min_site_count or not is_group_allowed(constraints, sites):
        patient_count = sum(constraint.patients for constraint in constraints.values())
        min_patients = max(metadata.min_patients for metadata in coordinator.site_metadata.values())
        raise UserError(
            f"The plan is made from the {study.planning_split_name} split, which has "
            f"{format_count(patient_count, 'patient')} at {format_count(len(sites), 'site')}. "
            f"The sites share no summary of fewer than {format_count(min_patients, 'patient')} or "
            f"{format_count(max(min_site_count, 1), 'site')}. Add patients or sites, or change "
            "`split` in the study."
        )
    coordinator.wait_for_sites(min_site_count, among=sites)
    aggregation = AggregationRound(coordinator, FingerprintRequest(), [sites])
    requests = aggregation.create_requests(site for site in sites if site in coordinator.peers)
    totals = aggregation.collect_totals(coordinator.exchange_messages(requests), min_site_count)
    if not totals:
        # The sites that replied have too few patients.
        coordinator.wait_for_sites(len(sites), among=sites)
        raise RetryableRoundError
    (total,) = totals
    sums = decode_sums(total.values)
    case_count = sum(coordinator.site_metadata[site].cases["train"] for site in total.sites)
    return {name: values * (case_count / sums["cases"]) for name, values in sums.items()}
