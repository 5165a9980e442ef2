"""The request handling that training runs and evaluations have in common."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path

import torch
from flwr.app import RecordDict, UserConfig

from fedrad_client.inference.evaluation import ScoredRows
from fedrad_client.privacy.aggregation_client import AggregationClient
from fedrad_client.privacy.ledger import PrivacyAccount
from fedrad_client.privacy.pending_results import LocalResult
from fedrad_client.privacy.policy import Policy
from fedrad_client.privacy.rejection import RequestRejectedError
from fedrad_client.site.admission import admit_run
from fedrad_client.site.capacity import count_usable_threads, measure_capacity
from fedrad_client.site.state import SiteState
from fedrad_client.training.device import Device
from fedrad_common.models.directory import Weights
from fedrad_common.protocol.messages import (
    FinishResponse,
    JoinResponse,
    RejectionCode,
    RunSpec,
    SiteMetadata,
    Split,
    UnmaskResponse,
)
from fedrad_common.protocol.requests import (
    CollectRequest,
    ComputeRequest,
    FinishRequest,
    JoinRequest,
    MomentsRequest,
    Request,
    TotalsRequest,
    UnmaskRequest,
)
from fedrad_common.statistics.analysis import Analysis
from fedrad_common.statistics.case_results import ResultRow
from fedrad_common.storage import write_text
from fedrad_common.transport.records import create_content, encode_array_record

log = logging.getLogger("fedrad")

# A handler takes its request and, if `Request.requires_model` is set, the request's model.
HandlerTable = dict[type[Request], Callable[..., RecordDict]]


class RequestHandler(ABC):
    """Handles one run's requests at a site. The constructor raises unless the run is admitted.

    `config` is Flower's node config:

    - `site`, `state`, `data` and optionally `device`.
    - In a simulation: `sharers`, the number of sites on this machine, and the other sites'
      directories as `other.NAME.state` and `other.NAME.data`.
    - On Flower's own runtimes: `warm` is false, because a process may handle only one message, and
      `identity` names the identity file.
    """

    def __init__(self, run_spec: RunSpec, config: UserConfig) -> None:
        self.run_spec = run_spec
        self._study = run_spec.study
        self._config = config
        self._site = str(config["site"])
        self._state = SiteState(Path(str(config["state"])))
        self._pending_statement: str | None = admit_run(self._state, run_spec)
        self._thread_count = count_usable_threads()
        self._local_site_count = int(config.get("sharers", 1))
        self._limit_threads(self._local_site_count)
        self._run_directory = self._state.get_run_directory(self._study.name, run_spec.run_id)
        self._account = PrivacyAccount(self._state.ledger_file, run_spec)
        identity_name = str(config.get("identity", self._state.identity_file.name))
        self._aggregation = AggregationClient(
            self._site,
            run_spec,
            self._run_directory,
            self._state.directory / identity_name,
            is_persistent=bool(config.get("warm", True)),
        )

    def build_handler_table(self) -> HandlerTable:
        """Return the method for each request type that this run allows. Others are rejected."""
        return {
            JoinRequest: self.handle_join,
            TotalsRequest: self.handle_totals,
            MomentsRequest: self.handle_moments,
            CollectRequest: self.handle_collect,
            UnmaskRequest: self.handle_unmask,
            FinishRequest: self.handle_finish,
        }

    @abstractmethod
    def handle_join(self, request: JoinRequest) -> RecordDict:
        """Publish the privacy statement, read the cases, and return a `JoinResponse`."""

    def handle_totals(self, request: TotalsRequest) -> RecordDict:
        """Offer the totals of the stored test results."""
        analysis = self._create_analysis()
        is_unmasked = bool(request.group and not request.group.peers)
        # The result depends on the group, which may differ from that of an earlier attempt.
        self._aggregation.discard_result()
        return self._offer_result(
            request,
            lambda policy: LocalResult(analysis.compute_totals(include_site_intervals=is_unmasked)),
            len(analysis.patients),
        )

    def handle_moments(self, request: MomentsRequest, pooled: Weights) -> RecordDict:
        """Offer the moments of the stored test results about the `pooled` totals."""
        analysis = self._create_analysis()
        return self._offer_result(
            request,
            lambda policy: LocalResult(analysis.compute_moments(pooled)),
            len(analysis.patients),
            pooled,
        )

    def handle_collect(self, request: CollectRequest) -> RecordDict:
        """Return the values of the result that was last offered."""
        values = self._aggregation.collect_values(request, self._enforce_policy())
        return RecordDict({"values": encode_array_record(values.items())})

    def handle_unmask(self, request: UnmaskRequest) -> RecordDict:
        """Return the shares that unmask a total."""
        shares = self._aggregation.reveal_shares(request, self._enforce_policy())
        return create_content(UnmaskResponse(shares=shares))

    def handle_finish(self, request: FinishRequest) -> RecordDict:
        """Drop the held result and, after the last run, log how to get the site's results."""
        self._aggregation.discard_result()
        if not request.has_more_runs:
            log.info(
                "The study %s has finished. For this site's results, run: "
                "fedrad client results --state '%s' --out results",
                self._study.name,
                self._state.directory,
            )
        return create_content(FinishResponse(has_more_runs=request.has_more_runs))

    @abstractmethod
    def _enforce_policy(self) -> Policy:
        """Reload and enforce the policy, so that a stricter one applies from the next request."""

    def _offer_result(
        self,
        request: ComputeRequest,
        compute_result: Callable[[Policy], LocalResult],
        patient_count: int,
        model: Weights | None = None,
    ) -> RecordDict:
        policy = self._enforce_policy()
        response = self._aggregation.offer_result(
            request,
            policy,
            lambda: compute_result(policy),
            patient_count=patient_count,
            model=model,
        )
        response.spent = self._account.spent
        return create_content(response)

    def _create_join_response(
        self,
        device: Device,
        case_counts: dict[Split, int],
        patient_counts: dict[Split, int],
        *,
        channel_count: int,
        positive_patient_count: int | None = None,
    ) -> RecordDict:
        policy = self._enforce_policy()
        metadata = SiteMetadata(
            cases=case_counts,
            patients=patient_counts,
            min_patients=policy.min_patients,
            min_sites=policy.min_group_size,
            channels=channel_count,
            positive_patients=positive_patient_count,
            capacity=measure_capacity(device, self._local_site_count),
            device_name=str(device),
        )
        peer = self._aggregation.create_peer()
        return create_content(JoinResponse(metadata=metadata, peer=peer, spent=self._account.spent))

    def _select_device(self, *, mixed_precision: bool) -> Device:
        name = str(self._config.get("device", "auto"))
        return Device.from_name(name, mixed_precision=mixed_precision)

    def _limit_threads(self, active_site_count: int) -> None:
        """Divide the machine's threads among the simulated sites that are computing."""
        torch.set_num_threads(max(1, self._thread_count // active_site_count))

    def _publish_statement(self, file_name: str) -> None:
        """Log the privacy statement and write it to the study directory, once per handler."""
        if self._pending_statement:
            log.info(self._pending_statement)
            path = self._state.get_study_directory(self._study.name) / file_name
            write_text(path, self._pending_statement + "\n", private=True)
            self._pending_statement = None

    def _get_results_directory(self, run_id: str) -> Path:
        return self._state.get_run_directory(self._study.name, run_id) / "final"

    def _load_test_rows(self) -> dict[str, list[ResultRow]]:
        """Return the rows of each run in the design. A run that was not tested here has none."""
        run_ids = {run_id for runs in self.run_spec.design.methods.values() for run_id in runs}
        rows: dict[str, list[ResultRow]] = {}
        for run_id in run_ids:
            path = self._get_results_directory(run_id) / ScoredRows.NAME
            rows[run_id] = list(ScoredRows.load_or_default(path).rows)
        return rows

    def _create_analysis(self) -> Analysis:
        min_patients = self._enforce_policy().min_patients
        analysis = Analysis(self._study, self.run_spec.design, self._load_test_rows(), min_patients)
        if not analysis.patients:
            raise RequestRejectedError(
                RejectionCode.VALUES_LOST, "This site has no test results to aggregate."
            )
        return analysis
