"""The site's side of an aggregation: the only path by which aggregates leave the site."""

import hashlib
import json
import secrets
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

from fedrad_client.privacy.identity import Identity
from fedrad_client.privacy.pending_results import (
    AggregationBinding,
    LocalResult,
    PendingResult,
    PendingResultStore,
)
from fedrad_client.privacy.policy import Policy
from fedrad_client.privacy.rejection import RequestRejectedError
from fedrad_common.aggregation import masking
from fedrad_common.aggregation.masking import (
    MaskGenerator,
    MaskingError,
    MaskingParticipant,
    MaskOffer,
)
from fedrad_common.aggregation.sums import Sums, encode_sums
from fedrad_common.aggregation.updates import encode_update
from fedrad_common.models.directory import Weights
from fedrad_common.protocol.messages import (
    AggregationGroup,
    ComputeResponse,
    MessageType,
    RejectionCode,
    RunSpec,
)
from fedrad_common.protocol.peers import Peer, verify_peer
from fedrad_common.protocol.requests import (
    CollectRequest,
    ComputeRequest,
    TrainRequest,
    UnmaskRequest,
)
from fedrad_common.storage import write_text

# The content of an aggregation record for values that were sent unmasked. It must never change.
_UNMASKED_RECORD = "alone"


def compute_context_digest(run_id: str, group: AggregationGroup, round_: int) -> str:
    """Return the digest that binds masks and shares to one aggregation.

    Journaled offers and aggregation records depend on it, so its inputs must never change.
    """
    keys = sorted((site, peer.key) for site, peer in group.peers.items())
    inputs = [run_id, group.step.value, round_, group.id, group.threshold, keys]
    return hashlib.sha256(json.dumps(inputs).encode()).hexdigest()


class AggregationClient:
    """Holds, encodes and masks one run's results, and enforces the site's policy on each.

    Every aggregate passes through `offer_result`, `collect_values` and, if it is masked,
    `reveal_shares`. They raise `MaskingError` or `RequestRejectedError` for an unsafe request.
    `is_persistent` says whether the same process receives the next message.
    """

    def __init__(
        self,
        site: str,
        run_spec: RunSpec,
        run_directory: Path,
        identity_file: Path,
        *,
        is_persistent: bool,
    ) -> None:
        self._site = site
        self._run_spec = run_spec
        self._directory = run_directory
        self._identity_file = identity_file
        self._results = PendingResultStore(
            None if is_persistent else run_directory / "held.safetensors"
        )

    def create_peer(self) -> Peer:
        """Return the site's public masking key for this run, signed with its identity."""
        identity = Identity.load(self._identity_file)
        assert identity.certificate_pem
        key = masking.derive_public_key(self._private_key)
        run_id = self._run_spec.run_id
        return Peer.create_signed(key, run_id, identity.key_pem, identity.certificate_pem)

    def offer_result(
        self,
        request: ComputeRequest,
        policy: Policy,
        compute_result: Callable[[], LocalResult],
        *,
        patient_count: int,
        model: Weights | None = None,
    ) -> ComputeResponse:
        """Compute a result from `patient_count` patients, hold it, and bind it to `request.group`.

        A repeated request with the same `model` object reuses the result, with new masks.
        """
        group = request.group
        if group and group.step != request.message_type:
            raise RequestRejectedError(
                RejectionCode.INCOMPATIBLE,
                f"The server sent a '{request.message_type}' request for a '{group.step}' group.",
            )
        operation = (request.message_type, request.round)
        result = self._results.find_result(operation, model)
        if result is None:
            self.discard_result()  # frees its memory before the next result is computed
            result = compute_result()
        pending = PendingResult(result, operation, model)
        response = ComputeResponse()
        if isinstance(request, TrainRequest) and request.encoding:
            response.fits_encoding = result.max_update_magnitude <= request.encoding.range
        if group:
            response.offer, pending.binding = self._create_offer(
                group, request.round, policy, patient_count
            )
        self._results.store_result(pending)
        return response

    def collect_values(self, request: CollectRequest, policy: Policy) -> Sums:
        """Return the held result in fixed point, masked if its group has peers.

        It can be collected once, and only for the aggregation that it was offered for.
        """
        group, round_ = request.group, request.round
        held = self._results.take_result()
        if held is None or held[1].context != self._compute_context(group, round_):
            raise RequestRejectedError(
                RejectionCode.VALUES_LOST, "The result was lost in a restart, and is recomputed."
            )
        result, binding = held
        values = encode_sums(result.sums)
        if result.update is not None:
            assert request.encoding
            values["update"] = encode_update(result.update, request.encoding, request.weight)
        if binding.secret:
            self._check_not_aggregated(group, round_)
            participant = self._create_participant(group, round_, policy)
            masks = MaskGenerator(participant, bytes.fromhex(binding.secret))
            masks.apply_masks(values, request.offers)
        elif group.step != MessageType.TRAIN:
            # The server could subtract these values from a later masked total that included them.
            self._record_aggregation(group, round_, _UNMASKED_RECORD)
        return values

    def reveal_shares(self, request: UnmaskRequest, policy: Policy) -> dict[str, str]:
        """Return the shares that unmask the survivors' total, and reject other survivors later."""
        group, round_ = request.group, request.round
        participant = self._create_participant(group, round_, policy)
        shares = participant.reveal_shares(request.offers, request.survivors)
        survivors = sorted(set(request.survivors))
        patient_count = sum(request.offers[site].patients for site in survivors)
        if patient_count < policy.min_patients:
            raise MaskingError(
                f"the total covers {patient_count} patients, and `min_patients` is "
                f"{policy.min_patients}"
            )
        self._record_aggregation(group, round_, json.dumps([participant.context, survivors]))
        return shares

    def discard_result(self) -> None:
        """Drop the held result, so that the next request computes a new one."""
        self._results.discard_result()

    def _create_offer(
        self, group: AggregationGroup, round_: int, policy: Policy, patient_count: int
    ) -> tuple[MaskOffer | None, AggregationBinding]:
        context = self._compute_context(group, round_)
        if not group.peers:
            self._check_unmasked_release(group, policy, patient_count)
            return None, AggregationBinding(context=context, secret=None)
        self._verify_peers(group, policy)
        masks = MaskGenerator(self._create_participant(group, round_, policy))
        binding = AggregationBinding(context=context, secret=masks.secret.hex())
        return masks.create_offer(patient_count), binding

    def _check_unmasked_release(
        self, group: AggregationGroup, policy: Policy, patient_count: int
    ) -> None:
        """The policy has already admitted the study, so an unmasked study may train unmasked."""
        is_masked = self._run_spec.study.is_masked
        if is_masked and group.step in (MessageType.TRAIN, MessageType.FINGERPRINT):
            raise MaskingError("it requests unmasked values in a masked study")
        if group.step != MessageType.TRAIN and patient_count < policy.min_patients:
            raise MaskingError(
                f"it requests an unmasked summary of {patient_count} patients, and `min_patients` "
                f"is {policy.min_patients}"
            )

    def _create_participant(
        self, group: AggregationGroup, round_: int, policy: Policy
    ) -> MaskingParticipant:
        """The peers are verified only for the offer, whose shares decrypt for no other group."""
        own_peer = group.peers.get(self._site)
        if not own_peer or own_peer.key != masking.derive_public_key(self._private_key):
            raise RequestRejectedError(
                RejectionCode.KEY_LOST, "Joining again, because the server has an outdated key."
            )
        min_threshold = max(policy.min_group_size, masking.get_min_threshold(len(group.peers)))
        if group.threshold < min_threshold:
            raise MaskingError(
                f"its threshold is {group.threshold} sites, and must be at least {min_threshold}"
            )
        keys = {site: peer.key for site, peer in group.peers.items()}
        context = self._compute_context(group, round_)
        return MaskingParticipant(self._site, self._private_key, keys, group.threshold, context)

    def _verify_peers(self, group: AggregationGroup, policy: Policy) -> None:
        authority_pem = Identity.load(self._identity_file).authority_pem
        assert authority_pem
        for site, peer in group.peers.items():
            fingerprint = verify_peer(peer, site, self._run_spec.run_id, authority_pem)
            if policy.peers and site != self._site and fingerprint not in policy.peers:
                raise RequestRejectedError(
                    RejectionCode.POLICY,
                    f"The key of {site} is not under `policy.peers` in site.yaml. Ask that site "
                    f"directly whether its fingerprint is {fingerprint}, and if so add it there.",
                )

    def _compute_context(self, group: AggregationGroup, round_: int) -> str:
        return compute_context_digest(self._run_spec.run_id, group, round_)

    def _get_record_path(self, group: AggregationGroup, round_: int) -> Path:
        return self._directory / "sums" / f"{group.step.stored_name}-{round_}"

    def _check_not_aggregated(
        self, group: AggregationGroup, round_: int, allowed_record: str | None = None
    ) -> None:
        path = self._get_record_path(group, round_)
        if path.exists() and path.read_text(encoding="utf-8") != allowed_record:
            raise RequestRejectedError(
                RejectionCode.ALREADY_SUMMED,
                f"The server requested {path.name} in a second sum, which this site rejects.",
            )

    def _record_aggregation(self, group: AggregationGroup, round_: int, record: str) -> None:
        """Store the one total that a result enters: two totals would reveal their difference."""
        self._check_not_aggregated(group, round_, allowed_record=record)
        write_text(self._get_record_path(group, round_), record, private=True)

    @cached_property
    def _private_key(self) -> bytes:
        path = self._directory / "masking.key"
        if not path.exists():
            write_text(path, secrets.token_hex(32), private=True)
        return bytes.fromhex(path.read_text())
