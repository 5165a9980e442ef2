"""The `Transport` of fedrad's own server: a message queue shared with the gRPC service."""

import hashlib
import threading
import time
import uuid
from collections.abc import Iterable, Iterator

from flwr.app import Error, Message

from fedrad_common.transport import flower, frames
from fedrad_server.membership.server_directory import ServerDirectory
from fedrad_server.transport.base import Transport
from fedrad_server.transport.spool import Upload

PULL_TIMEOUT_S = 0.5
REPLY_ALLOWANCE_BYTES = 64 << 20  # added to twice the size of the largest message sent


class TransportClosedError(Exception):
    """The transport was closed while a workflow was still using it."""


def get_node_id(site: str) -> int:
    """Return the 63-bit node ID of `site`, which depends only on its name."""
    return int.from_bytes(hashlib.sha256(site.encode()).digest()[:8]) >> 1


class GrpcTransport(Transport):
    """Queues requests and replies between the workflow's thread and the gRPC handler threads."""

    supports_model_cache = True
    poll_interval_s = 0.02

    def __init__(self, server_directory: ServerDirectory) -> None:
        self._server_directory = server_directory
        self._run = flower.Run.create_empty(flower.RUN_ID)
        self._condition = threading.Condition()
        self._pending: dict[str, Message] = {}  # requests without a reply, by message ID
        self._uploads: dict[str, Upload] = {}  # unread replies, by the request's message ID
        self._stream_tokens: dict[str, object] = {}  # identifies each site's current connection
        self._max_request_bytes = 0
        self._rejected_ids: set[str] = set()
        self._error: OSError | None = None
        self.closed = False

    # Called by the workflow.

    @property
    def run(self) -> flower.Run:
        return self._run

    def set_run(self, run: flower.Run) -> None:
        self._run = run

    def get_node_ids(self) -> list[int]:
        """Return the node IDs of the connected sites."""
        return self._list_node_ids(flower.NodeStatus.ONLINE)

    def list_sites(self) -> list[flower.NodeInfo]:
        """Return every invited site, under the name in its certificate.

        Raises `TransportClosedError` after `close`.
        """
        if self.closed:
            raise TransportClosedError
        nodes = []
        for site, member in self._server_directory.load_members().items():
            if member.revoked:
                status = flower.NodeStatus.UNREGISTERED
            elif site in self._stream_tokens:
                status = flower.NodeStatus.ONLINE
            else:
                status = flower.NodeStatus.OFFLINE
            nodes.append(flower.NodeInfo(node_id=get_node_id(site), name=site, status=status))
        return nodes

    def list_invited_sites(self, study_name: str) -> list[str]:
        """Return the sites whose invitations name `study_name` and permit training."""
        return [
            site
            for site, member in self._server_directory.load_members().items()
            if study_name in member.studies and not (member.revoked or member.validation_only)
        ]

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        """Queue `messages` for delivery, and return their IDs."""
        message_ids = []
        for message in messages:
            message_id = uuid.uuid4().hex
            message_ids.append(message_id)
            flower.set_message_id(message, message_id)
            self._max_request_bytes = max(self._max_request_bytes, frames.get_payload_size(message))
            with self._condition:
                self._pending[message_id] = message
                self._condition.notify_all()
        return message_ids

    def pull_messages(self, message_ids: Iterable[str]) -> Iterator[Message]:
        """Wait up to `PULL_TIMEOUT_S` for replies, and read each from disk as it is consumed.

        Raises the `OSError` passed to `set_error`, if any.
        """
        requested_ids = set(message_ids)
        with self._condition:
            self._condition.wait_for(
                lambda: self.closed or requested_ids & self._uploads.keys(), PULL_TIMEOUT_S
            )
            if self._error:
                raise self._error
            received_ids = requested_ids & self._uploads.keys()
        for message_id in received_ids:
            yield self._uploads.pop(message_id).read_message()
        if not received_ids:
            yield from self._create_error_replies(requested_ids)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        """Push `messages`, and return the replies that arrive within `timeout` seconds."""
        pending_ids = set(self.push_messages(messages))
        replies: list[Message] = []
        start_time = time.monotonic()
        while pending_ids and (timeout is None or time.monotonic() - start_time < timeout):
            replies += self.pull_messages(pending_ids)
            pending_ids -= {reply.metadata.reply_to_message_id for reply in replies}
        return replies

    def cancel_message(self, message_id: str) -> None:
        """Discard a pushed message and any reply to it."""
        with self._condition:
            self._pending.pop(message_id, None)
            upload = self._uploads.pop(message_id, None)
            if upload:
                upload.discard()

    def close(self) -> None:
        """End the sites' streams and wake any waiting thread."""
        with self._condition:
            self.closed = True
            self._condition.notify_all()

    def _list_node_ids(self, status: str) -> list[int]:
        return [node.node_id for node in self.list_sites() if node.status == status]

    def _create_error_replies(self, message_ids: set[str]) -> list[Message]:
        """Create an error reply for each request that cannot be answered, as Flower's grids do."""
        revoked_ids = set(self._list_node_ids(flower.NodeStatus.UNREGISTERED))
        replies = []
        with self._condition:
            for message_id in message_ids & self._pending.keys():
                if message_id in self._rejected_ids:
                    code = flower.REPLY_REJECTED
                elif self._pending[message_id].metadata.dst_node_id in revoked_ids:
                    code = flower.NODE_UNAVAILABLE
                else:
                    continue
                replies.append(Message(Error(code), reply_to=self._pending.pop(message_id)))
            self._rejected_ids -= message_ids
        return replies

    # Called by the gRPC service.

    @property
    def max_reply_bytes(self) -> int:
        """The size limit for the arrays of one reply."""
        return 2 * self._max_request_bytes + REPLY_ALLOWANCE_BYTES

    def stream_messages(self, site: str, heartbeat_s: float) -> Iterator[Message | None]:
        """Yield each pending request of `site` once, and None after `heartbeat_s` without one.

        Ends when the transport closes, or when a newer connection of the site replaces this one.
        """
        token = object()
        node_id = get_node_id(site)
        sent_ids: set[str] = set()

        def find_unsent_message() -> Message | None:
            for message_id, message in self._pending.items():
                if message.metadata.dst_node_id == node_id and message_id not in sent_ids:
                    return message
            return None

        self._stream_tokens[site] = token
        try:
            while True:
                with self._condition:
                    self._condition.wait_for(
                        lambda: self.closed or find_unsent_message(), heartbeat_s
                    )
                    if self.closed or self._stream_tokens.get(site) is not token:
                        return
                    sent_ids.intersection_update(self._pending)
                    message = find_unsent_message()
                    if message:
                        sent_ids.add(message.metadata.message_id)
                yield message
        finally:
            with self._condition:
                if self._stream_tokens.get(site) is token:
                    del self._stream_tokens[site]

    def is_reply_expected(self, site: str, message_id: str) -> bool:
        """Return whether `message_id` is a pending request addressed to `site`."""
        message = self._pending.get(message_id)
        return message is not None and message.metadata.dst_node_id == get_node_id(site)

    def reject_reply(self, message_id: str) -> None:
        """Make `pull_messages` return the error `REPLY_REJECTED` for this request."""
        with self._condition:
            self._rejected_ids.add(message_id)

    def set_error(self, error: OSError) -> None:
        """Make `pull_messages` raise a handler thread's `error`, such as a full disk."""
        self._error = error

    def deliver_reply(self, site: str, message_id: str, upload: Upload) -> None:
        """Accept a complete reply. A duplicate, or one to a cancelled request, is discarded."""
        with self._condition:
            if not self.is_reply_expected(site, message_id):
                upload.discard()
                return
            del self._pending[message_id]
            self._uploads[message_id] = upload
            self._condition.notify_all()
