"""Every Flower internal that fedrad uses. The `flwr` version is bounded because of this module."""

import logging
from typing import Any

from flwr.app import Context, Message, RecordDict, UserConfig
from flwr.clientapp import ClientApp
from flwr.common.constant import ErrorCode
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto.message_pb2 import Message as ProtoMessage
from flwr.proto.node_pb2 import NodeInfo
from flwr.serverapp import ServerApp
from flwr.supercore.constant import NodeStatus
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

__all__ = ["NODE_UNAVAILABLE", "REPLY_REJECTED", "NodeInfo", "NodeStatus", "Run"]

NODE_UNAVAILABLE = ErrorCode.NODE_UNAVAILABLE
REPLY_REJECTED = ErrorCode.REPLY_MESSAGE_UNAVAILABLE
RUN_ID = SERVER_NODE_ID = 1


def create_context(
    *, node_config: UserConfig | None = None, run_config: UserConfig | None = None
) -> Context:
    """Create an app's context, and set the process-wide task identity as a Flower runtime does.

    `Message(...)` raises until that identity is set.
    """
    TaskIdentity.run_id = RUN_ID
    TaskIdentity.node_id = SERVER_NODE_ID
    TaskIdentity.task_id = 1
    return Context(RUN_ID, SERVER_NODE_ID, node_config or {}, RecordDict(), run_config or {})


def forward_logs_to_flower() -> None:
    """Send fedrad's log records to Flower's handlers, unless its logger has handlers already."""
    log = logging.getLogger("fedrad")
    if not log.handlers:
        log.setLevel(logging.INFO)
        log.handlers = logging.getLogger("flwr").handlers[:]


def run_on_ray(
    server_app: ServerApp,
    run_config: UserConfig,
    client_app: ClientApp,
    node_count: int,
    worker_resources: dict[str, Any],
) -> None:
    """Run a simulation on Ray, as `flwr run` does. Flower's public wrapper is deprecated."""
    from flwr.simulation.run_simulation import _run_simulation
    from flwr.supercore.telemetry import EventType

    _run_simulation(
        num_supernodes=node_count,
        exit_event=EventType.PYTHON_API_RUN_SIMULATION_LEAVE,
        client_app=client_app,
        server_app=server_app,
        server_app_context=create_context(run_config=run_config),
        backend_config={"client_resources": worker_resources},
    )


def set_message_id(message: Message, message_id: str) -> None:
    """Set the message's ID, which is read-only in Flower's public API."""
    message.metadata.__dict__["_message_id"] = message_id


def replace_content(message: Message, content: RecordDict) -> Message:
    """Return a message with the metadata of `message` and the given content."""
    return Message(metadata=message.metadata, content=content)  # type: ignore[call-overload]


def serialize_message(message: Message) -> bytes:
    """Serialise a message deterministically, in Flower's protobuf format."""
    return message_to_proto(message).SerializeToString(deterministic=True)


def deserialize_message(data: bytes) -> Message:
    """Parse the output of `serialize_message`."""
    return message_from_proto(ProtoMessage.FromString(data))
