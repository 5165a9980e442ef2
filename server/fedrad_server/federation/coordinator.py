"""The sites of one run: joining, quorum, timeouts and retries.

A site that rejects a request, misses a deadline or stays disconnected is suspended. It joins again
in the background, and takes part from the next operation on.
"""

import logging
import math
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

from flwr.app import ArrayRecord, Message

from fedrad_common.aggregation.masking import MIN_MASKED_SITES, get_min_threshold
from fedrad_common.config.study import MAX_SITES
from fedrad_common.errors import UserError, format_count
from fedrad_common.protocol.messages import (
    JoinResponse,
    MessageType,
    RejectionCode,
    RunSpec,
    SiteMetadata,
)
from fedrad_common.protocol.peers import Peer
from fedrad_common.protocol.requests import (
    FinishRequest,
    JoinRequest,
    Request,
    create_request_content,
)
from fedrad_common.transport import flower
from fedrad_common.transport.records import parse_body
from fedrad_server.federation.connection_tracker import ConnectionTracker
from fedrad_server.federation.dispatcher import TTL_S, MessageDispatcher
from fedrad_server.run.directory import Activity, RunDirectory
from fedrad_server.run.events import CONNECTED_STATE
from fedrad_server.transport.base import Transport

RECONNECT_TIMEOUT_S = 120.0  # for a site to reconnect after a network failure or a restart
FINISH_TIMEOUT_S = 15.0
INITIAL_RETRY_DELAY_S = 2.0
MAX_RETRY_DELAY_S = 30.0
ACTIVITY_INTERVAL_S = 0.5  # the minimum time between writes of `activity.json`

# Each phrase follows the site's name.
_REJECTION_REASONS: dict[int, str] = {
    RejectionCode.DATA: "has problems with its data or settings; see its log",
    RejectionCode.INCOMPATIBLE: "has another version of fedrad or of a plug-in",
    RejectionCode.NOT_APPROVED: "has to approve this study with `fedrad client approve`",
    RejectionCode.POLICY: "has a policy that does not allow the study; its log has the line to add",
    RejectionCode.BUDGET: "has too little privacy budget left for the study",
    RejectionCode.UNSUITABLE: "cannot train this network with DP; choose another",
    flower.NODE_UNAVAILABLE: "is absent",
    flower.REPLY_REJECTED: "sent a reply that was too large, or was lost",
    RejectionCode.KEY_LOST: "has a new state directory, and joins again",
}
# These codes reject one request, and do not suspend the site.
_REQUEST_REJECTION_CODES = {
    RejectionCode.OUT_OF_RANGE,
    RejectionCode.VALUES_LOST,
    RejectionCode.ALREADY_SUMMED,
}
# The placeholder is the round number.
_ACTIVITY_TEMPLATES = {
    MessageType.FINGERPRINT: "Planning",
    MessageType.RELEASE: "Generating the representative set",
    MessageType.TRAIN: "Training in round {}",
    MessageType.VALIDATE: "Validating round {}",
    MessageType.CALIBRATE: "Calibrating the best model",
    MessageType.TEST: "Testing the best model",
    MessageType.EVALUATE_MODEL: "Testing a model",
    MessageType.TOTALS: "Aggregating the test results",
    MessageType.MOMENTS: "Computing confidence intervals",
    MessageType.COLLECT: "Collecting the sites' results",
    MessageType.UNMASK: "Unmasking the sum",
}


class RetryableRoundError(Exception):
    """The replies received cannot complete an operation. Nothing has been unmasked."""


class SiteFailureError(UserError):
    """A site has failed in a simulation, where no operator could fix and restart it."""


class _RejoinSchedule(NamedTuple):
    due_time: float = -math.inf  # of `time.monotonic`
    delay_s: float = 0


class SiteCoordinator:
    """Exchanges messages with the sites of `run`. A site is *ready* once it has joined.

    A simulated run fails fast: there is no timeout, because the sites share one machine, and a
    site's failure raises `SiteFailureError`. Any other run continues without the failed site.
    """

    def __init__(self, transport: Transport, run: RunDirectory) -> None:
        self.transport = transport
        self.run = run
        self.run_spec = RunSpec(
            run_id=run.record.id,
            study=run.study,
            versions=run.study.entry_versions,
            plan=run.plan,
            evaluation=run.record.evaluation,
        )
        self.dispatcher = MessageDispatcher(transport, self._record_traffic)
        self.peers: dict[str, Peer] = {}  # the masking keys of the ready sites
        self.rejection_codes: dict[str, int] = {}  # of the last exchange, from sites still ready
        self.attempt = 0  # of the current operation, starting at 1
        self._fails_fast = run.record.simulated
        self._tracker = ConnectionTracker(transport, run.study.sites or [], run.events)
        self._activity: Activity | None = None
        self._activity_time = 0.0
        self._rejoin_schedules: dict[str, _RejoinSchedule] = {}
        self._failure_reasons: dict[str, str] = {}

    @property
    def sites(self) -> list[str]:
        """The study's sites, except revoked ones."""
        return self._tracker.sites

    @property
    def site_metadata(self) -> dict[str, SiteMetadata]:
        """The metadata of every site that has ever joined the run."""
        return self.run.record.sites

    @property
    def ready_sites(self) -> list[str]:
        """The sites that have joined and are not suspended."""
        return [site for site in self.sites if site in self.peers]

    @property
    def quorum(self) -> int:
        """The number of ready sites that an operation requires."""
        if self.run_spec.evaluation:
            return 0  # each group of sites is evaluated independently
        study = self.run.study
        minimum = MIN_MASKED_SITES if study.is_masked else 1
        return study.quorum or max(minimum, get_min_threshold(len(self.sites)))

    def get_sender(self, reply: Message) -> str:
        """Return the site that sent `reply`."""
        return self._tracker.get_site_name(reply.metadata.src_node_id)

    def create_message(
        self, site: str, request: Request, model: ArrayRecord | None = None
    ) -> Message:
        """Create a message for `site` with `request`, the run spec and, optionally, `model`."""
        content = create_request_content(self.run_spec, request, model)
        node_id = self._tracker.node_ids[site]
        return Message(
            content, node_id, request.message_type, ttl=TTL_S, group_id=str(request.round)
        )

    def join_sites(self, *, require_all: bool) -> None:
        """Make every site join, with the plan if there is one, and wait for the quorum.

        With `require_all`, wait indefinitely for every site. Otherwise the usual timeouts apply.
        """
        self.run_spec.plan = self.run.plan
        self.peers.clear()
        self._cancel_requests()
        self._tracker.poll_nodes()
        offline_sites = [site for site in self.sites if not self._tracker.is_online(site)]
        if offline_sites:
            text = f"Waiting for {', '.join(offline_sites)} to connect"
            self.run.events.record_event("waiting", text)
        start_time = time.monotonic()
        while True:
            missing_sites = [site for site in self.sites if site not in self.peers]
            pending_sites = [site for site in missing_sites if site not in self._failure_reasons]
            if not pending_sites:
                self._raise_site_failures()
            has_timed_out = all(self._has_timed_out(site, start_time) for site in pending_sites)
            if not missing_sites or (has_timed_out and not require_all):
                break
            self._process_joins("Waiting for sites to connect and read their cases", missing_sites)
        self.wait_for_sites()

    def add_invited_sites(self) -> None:
        """Add the sites invited since the run started, unless the study file lists its sites."""
        run = self.run
        if not run.record.takes_newcomers:
            return
        study_sites = run.study.sites or []
        current_sites = {*self.sites, *run.study.validation_only}
        for site in self.transport.list_invited_sites(run.study.name):
            if site not in current_sites and (site in study_sites or len(study_sites) < MAX_SITES):
                study_sites = sorted({*study_sites, site})
                self._tracker.add_site(site)
        if study_sites != run.study.sites:
            run.set_study(run.study.with_sites(study_sites))
            self.run_spec.study = run.study

    def wait_for_sites(
        self, count: int | None = None, among: Collection[str] | None = None
    ) -> None:
        """Wait until `count` of the sites in `among` are ready.

        `count` defaults to the quorum, which a revocation may lower during the wait, and `among`
        to all sites. Raises `UserError` if too few sites remain.
        """
        logged_sites = None
        while True:
            required_count = self.quorum if count is None else count
            requirement = f"needs {format_count(required_count, 'site')}"
            candidates = [site for site in self.sites if among is None or site in among]
            if len(candidates) < required_count:
                raise UserError(
                    f"The study {requirement} to continue, and has {len(candidates)}: "
                    f"{', '.join(candidates) or 'none'}. Invite revoked sites again, and resume it."
                )
            absent_sites = [site for site in candidates if site not in self.peers]
            if len(candidates) - len(absent_sites) >= required_count:
                return
            if absent_sites != logged_sites:
                logged_sites = absent_sites
                text = f"Waiting for {', '.join(absent_sites)}: the study {requirement}"
                self.run.events.record_event(
                    "waiting", text, level=logging.WARNING, sites=absent_sites
                )
            self._process_joins("Waiting for a quorum", absent_sites)
            self._raise_site_failures()

    def retry_operation[T](self, operation: Callable[[], T]) -> T:
        """Call `operation` with a quorum, until it does not raise `RetryableRoundError`.

        Sites keep their computed results, so a retry does not repeat their work.
        """
        self.attempt = 0
        while True:
            self.attempt += 1
            self.wait_for_sites()
            try:
                return operation()
            except RetryableRoundError:
                time.sleep(min(0.1 * (self.attempt - 1), MAX_RETRY_DELAY_S))

    def exchange_messages(self, messages: Iterable[Message]) -> Iterator[Message]:
        """Send `messages`, and yield each successful reply as it arrives.

        Ends when every site has replied or timed out. A site that times out is suspended.
        """
        self.rejection_codes = {}
        pending_sites = set()
        start_time = time.monotonic()
        for message in messages:
            self.dispatcher.send_request(message)
            metadata = message.metadata
            pending_sites.add(self._tracker.get_site_name(metadata.dst_node_id))
            template = _ACTIVITY_TEMPLATES[MessageType(metadata.message_type)]
            activity_text = template.format(metadata.group_id)
        while pending_sites:
            self._update_activity(activity_text, pending_sites)
            for site, reply in self._receive_replies():
                pending_sites.discard(site)
                if reply.has_content():
                    yield reply
                del reply  # frees it before the next reply is read
            for site in [site for site in pending_sites if self._has_timed_out(site, start_time)]:
                pending_sites.remove(site)
                self.dispatcher.cancel_request(self._tracker.node_ids[site])
                is_online = self._tracker.is_online(site)
                self.suspend_site(site, "missed the deadline" if is_online else "is absent")
        self._raise_site_failures()

    def send_finish_requests(self, *, has_more_runs: bool = False) -> None:
        """Tell the ready sites that the run has ended, and wait up to `FINISH_TIMEOUT_S`.

        Connections are not polled, because a site may disconnect as soon as it has replied.
        """
        for site in self.ready_sites:
            message = self.create_message(site, FinishRequest(has_more_runs=has_more_runs))
            self.dispatcher.send_request(message)
        node_ids = [self._tracker.node_ids[site] for site in self.ready_sites]
        deadline = time.monotonic() + FINISH_TIMEOUT_S
        while time.monotonic() < deadline and any(
            map(self.dispatcher.has_pending_request, node_ids)
        ):
            list(self.dispatcher.receive_replies())
        self._cancel_requests()  # the transport may serve another run

    def suspend_site(self, site: str, reason: str) -> None:
        """Exclude `site` until it joins again, after a delay that grows with repeated failures.

        `reason` is a phrase that follows the site's name in the event log.
        """
        self.peers.pop(site, None)
        if site in self.sites:
            self._tracker.set_state(site, reason)
        now = time.monotonic()
        previous = self._rejoin_schedules.get(site, _RejoinSchedule())
        if now - previous.due_time < MAX_RETRY_DELAY_S:
            delay_s = min(1.5 * previous.delay_s, MAX_RETRY_DELAY_S)
        else:
            delay_s = INITIAL_RETRY_DELAY_S
        self._rejoin_schedules[site] = _RejoinSchedule(now + delay_s, delay_s)

    def _cancel_requests(self) -> None:
        for node_id in self._tracker.node_ids.values():
            self.dispatcher.cancel_request(node_id)

    def _has_timed_out(self, site: str, start_time: float) -> bool:
        if self._fails_fast:
            return False
        timeout_s = self.run.study.deadline
        return (
            site not in self.sites
            or time.monotonic() - start_time >= timeout_s
            or self._tracker.get_offline_seconds(site) >= min(RECONNECT_TIMEOUT_S, timeout_s)
        )

    def _update_activity(self, text: str, pending_sites: Collection[str]) -> None:
        activity = Activity(text=text, waiting=sorted(pending_sites))
        is_due = time.monotonic() - self._activity_time > ACTIVITY_INTERVAL_S
        if is_due and activity != self._activity:
            self.run.save_activity(activity)
            self._activity = activity
            self._activity_time = time.monotonic()

    def _record_traffic(self, node_id: int, *, down: int = 0, up: int = 0) -> None:
        self.run.record_traffic(self._tracker.get_site_name(node_id), down=down, up=up)

    def _process_joins(self, activity_text: str, pending_sites: Collection[str]) -> None:
        self._update_activity(activity_text, pending_sites)
        for _ in self._receive_replies():
            pass

    def _receive_replies(self) -> Iterator[tuple[str, Message]]:
        """Yield (site, reply) for the replies that have arrived. Joins are handled internally."""
        self._tracker.poll_nodes()
        for site in self.sites:
            if self._is_join_due(site):
                self.dispatcher.send_request(self.create_message(site, JoinRequest()))
        for request, reply in self.dispatcher.receive_replies():
            site = self._tracker.get_site_name(request.metadata.dst_node_id)
            if reply.has_error():
                self._handle_rejection(site, reply.error.code)
            if request.metadata.message_type != MessageType.JOIN:
                yield site, reply
            elif reply.has_content():
                self._handle_join(site, reply)
            del reply  # frees it before the next reply is read

    def _is_join_due(self, site: str) -> bool:
        return (
            site not in self.peers
            and self._tracker.is_online(site)
            and not self.dispatcher.has_pending_request(self._tracker.node_ids[site])
            and self._rejoin_schedules.get(site, _RejoinSchedule()).due_time <= time.monotonic()
        )

    def _handle_join(self, site: str, reply: Message) -> None:
        try:
            response = parse_body(reply, JoinResponse)
        except KeyError, ValueError:
            self._handle_rejection(site, RejectionCode.INCOMPATIBLE)
            return
        self.peers[site] = response.peer
        self._failure_reasons.pop(site, None)
        self.run.set_site_metadata(site, response.metadata)
        self.run.record_privacy_history(site, response.spent)
        self._tracker.set_state(site, CONNECTED_STATE)

    def _handle_rejection(self, site: str, code: int) -> None:
        if code in _REQUEST_REJECTION_CODES:
            self.rejection_codes[site] = code
        else:
            self._failure_reasons[site] = _REJECTION_REASONS.get(code, "has failed; see its log")
            self.suspend_site(site, self._failure_reasons[site])

    def _raise_site_failures(self) -> None:
        if self._fails_fast and self._failure_reasons:
            failures = [f"{site} {reason}" for site, reason in self._failure_reasons.items()]
            raise SiteFailureError("; ".join(failures))
