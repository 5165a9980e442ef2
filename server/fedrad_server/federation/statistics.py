"""Aggregates the totals and moments from which confidence intervals and tests are computed."""

from collections.abc import Iterable

from fedrad_common.aggregation.sums import Sums, add_sums, decode_sums, encode_sums, get_layout
from fedrad_common.protocol.requests import ComputeRequest, MomentsRequest, TotalsRequest
from fedrad_common.statistics.analysis import Analysis
from fedrad_common.statistics.results import Statistics
from fedrad_common.transport.records import encode_array_record
from fedrad_server.federation.aggregation import AggregationRound, CollectionParameters
from fedrad_server.federation.coordinator import SiteCoordinator
from fedrad_server.federation.summaries import create_single_group, get_site_constraints


def aggregate_statistics(coordinator: SiteCoordinator, groups: list[list[str]]) -> Statistics:
    """Compute the test statistics of the reporting `groups`, in two sums.

    The first sum has the totals, and the second the moments about the pooled totals. A group that
    has lost a site is excluded without waiting for it.
    """
    analysis = _create_analysis(coordinator, (site for group in groups for site in group))
    empty_totals = analysis.compute_totals()
    totals_by_group = _aggregate_sums(coordinator, TotalsRequest(), groups, empty_totals)
    if not totals_by_group:
        return Statistics()
    pooled_totals = add_sums(totals_by_group.values())
    included_sites = sorted(site for group in totals_by_group for site in group)

    constraints = {
        site: constraint
        for site, constraint in get_site_constraints(coordinator, "test").items()
        if site in included_sites
    }
    moments_by_group = _aggregate_sums(
        coordinator,
        MomentsRequest(),
        create_single_group(coordinator, constraints) or [list(group) for group in totals_by_group],
        analysis.compute_moments(empty_totals),
        inputs={"totals": pooled_totals["totals"]},
    )
    has_all_moments = sum(map(len, moments_by_group)) == len(included_sites)
    pooled_moments = add_sums(moments_by_group.values()) if has_all_moments else None

    site_results = {
        group[0]: _create_analysis(coordinator, group).get_site_results(totals)
        for group, totals in totals_by_group.items()
        if len(group) == 1
    }
    if len(included_sites) == 1:
        pooled_results = site_results[included_sites[0]]
    else:
        pooled_results = analysis.get_pooled_results(pooled_totals, pooled_moments)
    return Statistics(included=included_sites, pooled=pooled_results, sites=site_results)


def _create_analysis(coordinator: SiteCoordinator, sites: Iterable[str]) -> Analysis:
    min_patients = max((coordinator.site_metadata[site].min_patients for site in sites), default=1)
    return Analysis(coordinator.run.study, coordinator.run_spec.design, min_patients=min_patients)


def _aggregate_sums(
    coordinator: SiteCoordinator,
    request: ComputeRequest,
    groups: list[list[str]],
    template: Sums,
    inputs: Sums | None = None,
) -> dict[tuple[str, ...], Sums]:
    """Return each complete group's sums, shaped like `template`. The sites receive `inputs`."""
    parameters = CollectionParameters(layout=get_layout(encode_sums(template)))
    input_record = encode_array_record(inputs.items()) if inputs else None

    def run_attempt() -> dict[tuple[str, ...], Sums]:
        aggregation = AggregationRound(coordinator, request, groups, requires_all_members=True)
        sites = [site for group in groups for site in group if site in coordinator.peers]
        requests = aggregation.create_requests(sites, lambda site: input_record)
        replies = coordinator.exchange_messages(requests)
        totals = aggregation.collect_totals(replies, 0, lambda responses: parameters)
        return dict(sorted((tuple(total.sites), decode_sums(total.values)) for total in totals))

    return coordinator.retry_operation(run_attempt)
