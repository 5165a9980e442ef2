"""Sends requests and receives replies, omitting model data that a site has cached."""

import secrets
import time
import weakref
from collections.abc import Iterator
from typing import NamedTuple, Protocol

from flwr.app import ArrayRecord, Message, RecordDict

from fedrad_common.protocol.messages import RejectionCode
from fedrad_common.transport.frames import get_payload_size
from fedrad_common.transport.records import get_records, set_model_id
from fedrad_server.transport.base import Transport

TTL_S = 30 * 24 * 3600


class TrafficRecorder(Protocol):
    """Receives the bytes that a node has downloaded or uploaded."""

    def __call__(self, node_id: int, *, down: int = 0, up: int = 0) -> None: ...


class _PendingRequest(NamedTuple):
    message_id: str
    message: Message  # with the full model, in case it must be sent again


class MessageDispatcher:
    """Keeps at most one pending request per node. A new request cancels the previous one."""

    def __init__(self, transport: Transport, record_traffic: TrafficRecorder) -> None:
        self._transport = transport
        self._record_traffic = record_traffic
        self._pending: dict[int, _PendingRequest] = {}  # by node ID
        self._cached_model_ids: dict[int, str] = {}  # by node ID
        self._models = weakref.WeakValueDictionary[str, ArrayRecord]()  # by model ID
        self._increments: dict[tuple[str, str], ArrayRecord] = {}  # by (base ID, target ID)

    def has_pending_request(self, node_id: int) -> bool:
        """Return whether a reply from `node_id` is outstanding."""
        return node_id in self._pending

    def register_increment(
        self, base: ArrayRecord, target: ArrayRecord, increment: ArrayRecord
    ) -> None:
        """Send `increment` instead of `target` to nodes that have cached `base`.

        Only the most recently registered increment is kept.
        """
        self._increments = {(self._get_model_id(base), self._get_model_id(target)): increment}

    def send_request(self, message: Message) -> None:
        """Push `message`, with its model omitted or replaced by an increment where possible."""
        metadata = message.metadata
        node_id = metadata.dst_node_id
        self.cancel_request(node_id)
        content = RecordDict(dict(message.content))
        model = get_records(message, ArrayRecord).get("model")
        if model is not None:
            model_id = self._get_model_id(model)
            cached_id = self._cached_model_ids.get(node_id, "")
            increment = self._increments.get((cached_id, model_id))
            if increment:
                content["increment"] = increment
            if increment or cached_id == model_id:
                del content["model"]
            if self._transport.supports_model_cache:
                self._cached_model_ids[node_id] = model_id
            set_model_id(content, model_id, cached_id if increment else "")
        outgoing = Message(
            content, node_id, metadata.message_type, ttl=TTL_S, group_id=metadata.group_id
        )
        self._record_traffic(node_id, down=get_payload_size(outgoing))
        (message_id,) = self._transport.push_messages([outgoing])
        self._pending[node_id] = _PendingRequest(message_id, message)

    def cancel_request(self, node_id: int) -> None:
        """Cancel the pending request of `node_id`, if any. Its reply is never read."""
        request = self._pending.pop(node_id, None)
        if request:
            self._transport.cancel_message(request.message_id)

    def receive_replies(self) -> Iterator[tuple[Message, Message]]:
        """Yield (request, reply) for each reply that has arrived, or sleep briefly if none has.

        A request rejected with `MODEL_MISSING` is sent again with the full model.
        """
        node_ids = {request.message_id: node_id for node_id, request in self._pending.items()}
        has_reply = False
        for reply in self._transport.pull_messages(list(node_ids)) if node_ids else ():
            has_reply = True
            node_id = node_ids[reply.metadata.reply_to_message_id]
            request = self._pending.pop(node_id).message
            self._record_traffic(node_id, up=get_payload_size(reply))
            if reply.has_error() and reply.error.code == RejectionCode.MODEL_MISSING:
                self._cached_model_ids.pop(node_id, None)
                self.send_request(request)
            else:
                yield request, reply
            del reply  # frees it before the next reply is read
        if not has_reply:
            time.sleep(self._transport.poll_interval_s)

    def _get_model_id(self, model: ArrayRecord) -> str:
        for model_id, known_model in self._models.items():
            if known_model is model:
                return model_id
        model_id = secrets.token_hex(8)
        self._models[model_id] = model
        return model_id
