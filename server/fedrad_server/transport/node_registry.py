"""Maps the numeric node IDs of Flower's runtimes to site names, and certifies the sites' keys."""

import time
from collections.abc import Callable, Collection
from typing import NamedTuple

from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import load_der_public_key
from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from fedrad_common.protocol.messages import CERTIFY, INTRODUCE, CertifyRequest, IntroduceResponse
from fedrad_common.transport import flower
from fedrad_common.transport.records import create_content, parse_body
from fedrad_server.membership.authority import CertificateAuthority

HANDSHAKE_RETRY_DELAY_S = 30.0


class _PendingRequest(NamedTuple):
    node_id: int
    message_type: str


class NodeRegistry:
    """Runs the INTRODUCE and CERTIFY handshake with each new node.

    The name that a node reports is trusted: the runtime is responsible for authentication.
    `on_invalid_node` receives an error message for each failed handshake, and may raise.
    """

    def __init__(
        self,
        grid: Grid,
        authority: CertificateAuthority,
        expected_sites: Collection[str],
        on_invalid_node: Callable[[str], None],
    ) -> None:
        self._grid = grid
        self._authority = authority
        self._expected_sites = expected_sites
        self._on_invalid_node = on_invalid_node
        self._node_ids: dict[str, int] = {}
        self._pending: dict[str, _PendingRequest] = {}  # by message ID
        self._retry_times: dict[int, float] = {}  # by node ID

    def list_sites(self) -> list[flower.NodeInfo]:
        """Advance the handshakes, and return the nodes that have completed theirs."""
        online_ids = set(self._grid.get_node_ids())
        if self._pending:
            for reply in self._grid.pull_messages(list(self._pending)):
                request = self._pending.pop(reply.metadata.reply_to_message_id)
                self._handle_reply(request, reply, online_ids)
        pending_ids = {request.node_id for request in self._pending.values()}
        for node_id in online_ids - pending_ids - set(self._node_ids.values()):
            if self._retry_times.get(node_id, 0) <= time.monotonic():
                self._send_request(node_id, INTRODUCE, RecordDict())
        status = flower.NodeStatus
        return [
            flower.NodeInfo(
                node_id=node_id,
                name=site,
                status=status.ONLINE if node_id in online_ids else status.OFFLINE,
            )
            for site, node_id in self._node_ids.items()
        ]

    def _send_request(self, node_id: int, message_type: str, content: RecordDict) -> None:
        self._retry_times[node_id] = time.monotonic() + HANDSHAKE_RETRY_DELAY_S
        for message_id in self._grid.push_messages([Message(content, node_id, message_type)]):
            self._pending[message_id] = _PendingRequest(node_id, message_type)

    def _handle_reply(self, request: _PendingRequest, reply: Message, online_ids: set[int]) -> None:
        node_id = request.node_id
        try:
            response = parse_body(reply, IntroduceResponse)
            public_key = load_der_public_key(bytes.fromhex(response.public_key))
            if not isinstance(public_key, ec.EllipticCurvePublicKey):
                raise ValueError("expected an elliptic curve public key")
        except KeyError, ValueError:
            self._on_invalid_node(f"Node {node_id} is not a working site; see its log")
            return
        site = response.site
        if site not in self._expected_sites:
            self._on_invalid_node(f"Node {node_id} is '{site}', which the study does not list")
        elif self._node_ids.get(site) in online_ids:
            self._on_invalid_node(f"Node {node_id} is '{site}', but another node has that name")
        elif request.message_type == CERTIFY:
            self._node_ids[site] = node_id
        else:
            certificate = CertifyRequest(
                pem=self._authority.issue_client_certificate(site, public_key),
                authority_pem=self._authority.certificate_pem,
            )
            self._send_request(node_id, CERTIFY, create_content(certificate))
