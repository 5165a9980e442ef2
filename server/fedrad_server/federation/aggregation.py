"""The server's side of a sum over sites: compute, collect, journal, unmask."""

import logging
import secrets
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field

from flwr.app import ArrayRecord, Message

from fedrad_common.aggregation import masking
from fedrad_common.aggregation.sums import Layout, Sums, get_layout
from fedrad_common.aggregation.updates import FixedPointEncoding
from fedrad_common.errors import UserError
from fedrad_common.protocol.messages import (
    AggregationGroup,
    ComputeResponse,
    RejectionCode,
    UnmaskResponse,
)
from fedrad_common.protocol.requests import CollectRequest, ComputeRequest, UnmaskRequest
from fedrad_common.transport.records import get_arrays, parse_body
from fedrad_server.federation.coordinator import RetryableRoundError, SiteCoordinator
from fedrad_server.run.journal import Total

# An operation is retried to include a site that lost its result in a restart, up to this attempt.
MAX_ATTEMPTS_FOR_ALL_SITES = 3

ModelProvider = Callable[[str], ArrayRecord | None]  # returns the model for a site
Responses = Mapping[str, ComputeResponse]  # by site


@dataclass(frozen=True)
class CollectionParameters:
    """How the sites encode their results. It is chosen after they have computed them."""

    encoding: FixedPointEncoding | None = None  # of the model update, if there is one
    weights: Mapping[str, float] = field(default_factory=dict)  # by site; the default is 1
    layout: Layout | None = None  # of the expected arrays; None: that of the first reply


class AggregationRound:
    """One attempt at `request`. Each group yields one total, or none if too few sites remain.

    A group of several sites is masked unless `is_masked` is false. With `requires_all_members`,
    a group needs every member, so that its total cannot be subtracted from an earlier one of the
    same group. If a crash interrupted the unmasking, the sum is read from the journal, and the
    sites are asked only for their secret shares.
    """

    def __init__(
        self,
        coordinator: SiteCoordinator,
        request: ComputeRequest,
        groups: list[list[str]],
        *,
        is_masked: bool = True,
        requires_all_members: bool = False,
    ) -> None:
        self._coordinator = coordinator
        self._request = request
        self._journaled_totals = coordinator.run.journal.read_totals(
            request.message_type, request.round
        )
        self._groups: dict[str, AggregationGroup] = {}  # by site
        for sites in groups:
            group = AggregationGroup(id=secrets.token_hex(8), step=request.message_type)
            ready_sites = [site for site in sites if site in coordinator.peers]
            if is_masked and len(sites) > 1:
                group.peers = {site: coordinator.peers[site] for site in ready_sites}
                group.threshold = get_unmasking_threshold(coordinator, ready_sites)
                if requires_all_members:
                    group.threshold = max(group.threshold, len(sites))
            if len(ready_sites) >= group.threshold:
                self._groups |= dict.fromkeys(ready_sites, group)

    def create_requests(
        self, sites: Iterable[str], get_model: ModelProvider = lambda site: None
    ) -> list[Message]:
        """Create the compute requests, or none if the sum is already in the journal.

        A site outside every group computes its result and uploads nothing.
        """
        if self._journaled_totals is not None:
            return []
        messages = []
        for site in sites:
            request = self._request.model_copy(update={"group": self._groups.get(site)})
            messages.append(self._coordinator.create_message(site, request, get_model(site)))
        return messages

    def collect_totals(
        self,
        replies: Iterable[Message],
        min_site_count: int,
        get_parameters: Callable[[Responses], CollectionParameters] | None = None,
    ) -> list[Total]:
        """Collect and unmask the results of the sites whose compute `replies` have arrived.

        Raises `RetryableRoundError` if fewer than `min_site_count` sites complete the operation,
        and `UserError` if a retry cannot succeed.
        """
        totals = self._journaled_totals
        if totals is None:
            responses = self._parse_responses(replies)
            self._check_site_count(responses.keys(), min_site_count)
            parameters = get_parameters(responses) if get_parameters else CollectionParameters()
            contributors = self._list_contributors(responses)
            totals = self._collect_values(contributors, responses, parameters)
            has_lost_values = (
                RejectionCode.VALUES_LOST in self._coordinator.rejection_codes.values()
            )
            if has_lost_values and self._coordinator.attempt < MAX_ATTEMPTS_FOR_ALL_SITES:
                raise RetryableRoundError
            dropped_sites = set(contributors) - {site for total in totals for site in total.sites}
            self._check_site_count(responses.keys() - dropped_sites, min_site_count)
            totals = [total for total in totals if self._can_unmask(total)]
            if any(total.offers for total in totals):
                journal = self._coordinator.run.journal
                journal.write_totals(self._request.message_type, self._request.round, totals)
        return [total for total in totals if not total.offers or self._unmask_total(total)]

    def _parse_responses(self, replies: Iterable[Message]) -> Responses:
        responses = {}
        for reply in replies:
            site = self._coordinator.get_sender(reply)
            group = self._groups.get(site)
            try:
                response = parse_body(reply, ComputeResponse)
                recipients = set(response.offer.boxes if response.offer else ())
                if recipients != set(group.peers if group else ()):
                    raise ValueError("the offer's recipients differ from the group's peers")
            except KeyError, ValueError:
                self._coordinator.suspend_site(site, "sent a reply that does not fit the request")
                continue
            responses[site] = response
            self._coordinator.run.record_privacy_history(site, response.spent)
        return responses

    def _check_site_count(self, sites: Collection[str], min_site_count: int) -> None:
        run = self._coordinator.run
        codes = self._coordinator.rejection_codes
        diverged_sites = sorted(site for site in codes if codes[site] == RejectionCode.OUT_OF_RANGE)
        cause = (
            f"In round {self._request.round}, the values at {', '.join(diverged_sites)} became NaN "
            f"or changed by more than {run.study.training.update_range:g}"
        )
        if len(sites) >= min_site_count:
            if diverged_sites:
                text = f"{cause}, and are excluded"
                run.events.record_event(
                    "refused", text, level=logging.WARNING, sites=diverged_sites
                )
        elif len(sites) + len(diverged_sites) >= min_site_count:
            raise UserError(
                f"{cause}. The model is unchanged. Start a new run with a lower "
                "`training.learning_rate` or, if the network has large buffers, a higher "
                "`training.update_range`."
            )
        elif RejectionCode.ALREADY_SUMMED in codes.values():
            raise self._create_rollback_error()
        else:
            raise RetryableRoundError

    def _list_contributors(self, responses: Responses) -> list[str]:
        """Return the responding sites whose group can still reach its threshold, sorted."""
        groups = {site: group for site, group in self._groups.items() if site in responses}
        sizes = Counter(group.id for group in groups.values())
        return sorted(site for site, group in groups.items() if sizes[group.id] >= group.threshold)

    def _collect_values(
        self, sites: list[str], responses: Responses, parameters: CollectionParameters
    ) -> list[Total]:
        coordinator = self._coordinator
        totals: dict[str, Total] = {}  # by group ID
        for site in sites:
            group = self._groups[site]
            total = totals.setdefault(group.id, Total(group=group, ring=parameters.encoding))
            offer = responses[site].offer
            if offer:
                total.offers[site] = offer
        messages = []
        for site in sites:
            group = self._groups[site]
            request = CollectRequest(
                round=self._request.round,
                group=group,
                offers=totals[group.id].get_offers_for_site(site),
                encoding=parameters.encoding,
                weight=parameters.weights.get(site, 1),
            )
            messages.append(coordinator.create_message(site, request))
        expected_layout = parameters.layout
        for reply in coordinator.exchange_messages(messages):
            site = coordinator.get_sender(reply)
            values = _parse_integer_values(reply)
            expected_layout = expected_layout or get_layout(values)
            if values and get_layout(values) == expected_layout:
                weight = parameters.weights.get(site, 1)
                totals[self._groups[site].id].add_values(site, values, weight)
            else:
                coordinator.suspend_site(
                    site, "sent values that do not fit the model; they were discarded"
                )
            del reply, values  # frees them before the next reply is read
        return list(totals.values())

    def _can_unmask(self, total: Total) -> bool:
        """Return whether the surviving sites will agree to unmask `total`."""
        if len(total.sites) < total.group.threshold:
            return False
        if not total.offers:
            return True
        metadata = self._coordinator.site_metadata
        patient_count = sum(total.offers[site].patients for site in total.sites)
        return patient_count >= max(metadata[site].min_patients for site in total.sites)

    def _unmask_total(self, total: Total) -> bool:
        """Remove the masks from `total` in place, and return whether that succeeded.

        If too few sites are ready, an evaluation sum is abandoned. Any other sum waits for them,
        because the sites will not contribute to it a second time.
        """
        coordinator = self._coordinator
        group = total.group
        is_optional = self._request.message_type.startswith("evaluate")
        revealed_shares: dict[str, dict[str, str]] = {}  # by sender, then by the secret's owner
        while len(revealed_shares) < group.threshold:
            pending_sites = [site for site in total.sites if site not in revealed_shares]
            missing_count = group.threshold - len(revealed_shares)
            if is_optional and len(coordinator.peers.keys() & pending_sites) < missing_count:
                return False
            coordinator.wait_for_sites(missing_count, among=pending_sites)
            revealed_shares |= self._request_shares(total, pending_sites)
            if coordinator.rejection_codes and len(revealed_shares) < group.threshold:
                raise self._create_rollback_error()
        masking.remove_masks(
            total.values, group.peers, group.threshold, total.offers, total.sites, revealed_shares
        )
        return True

    def _request_shares(self, total: Total, sites: list[str]) -> dict[str, dict[str, str]]:
        coordinator = self._coordinator
        messages = [
            coordinator.create_message(
                site,
                UnmaskRequest(
                    round=self._request.round,
                    group=total.group,
                    offers=total.get_offers_for_site(site),
                    survivors=total.sites,
                ),
            )
            for site in sites
            if site in coordinator.peers
        ]
        revealed_shares = {}
        for reply in coordinator.exchange_messages(messages):
            sender = coordinator.get_sender(reply)
            try:
                shares = parse_body(reply, UnmaskResponse).shares
                revealed_shares[sender] = {owner: shares[owner] for owner in total.offers}
            except KeyError, ValueError:
                coordinator.suspend_site(sender, "sent shares that do not fit the sum")
        return revealed_shares

    def _create_rollback_error(self) -> UserError:
        return UserError(
            f"The sites have already contributed round {self._request.round} to another sum, and "
            f"reject a second. {self._coordinator.run.path} may be an older copy of the run. "
            "Resume the newest copy, or name a new `--out`."
        )


def get_unmasking_threshold(coordinator: SiteCoordinator, sites: list[str]) -> int:
    """Return the minimum number of survivors with which `sites` will unmask a sum."""
    policy_minimums = [coordinator.site_metadata[site].min_sites for site in sites]
    study_minimum = masking.MIN_MASKED_SITES if coordinator.run.study.is_masked else 2
    return max(masking.get_min_threshold(len(sites)), study_minimum, *policy_minimums)


def _parse_integer_values(reply: Message) -> Sums:
    """Return the reply's arrays, or {} if they are malformed or not all signed integers."""
    try:
        values = get_arrays(reply, "values")
    except KeyError, ValueError:
        return {}
    return values if all(array.dtype.kind == "i" for array in values.values()) else {}
