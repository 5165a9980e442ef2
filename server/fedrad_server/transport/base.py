"""The interface between the federation code and a runtime."""

from abc import abstractmethod
from typing import ClassVar

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from fedrad_common.transport import flower


class Transport(Grid):
    """A Flower `Grid` whose nodes are named sites. The engine selects one at startup."""

    # Whether a site keeps the last model in memory between messages.
    supports_model_cache: ClassVar[bool]
    # The delay after a call of `pull_messages` that returned no reply.
    poll_interval_s: ClassVar[float]

    @abstractmethod
    def list_sites(self) -> list[flower.NodeInfo]:
        """Return the node ID, name and status of each known site.

        A revoked site has the status `UNREGISTERED`.
        """

    @abstractmethod
    def list_invited_sites(self, study_name: str) -> list[str]:
        """Return the sites whose invitations name `study_name` and permit training."""

    @abstractmethod
    def cancel_message(self, message_id: str) -> None:
        """Discard a pushed message and any reply to it, if the runtime supports that."""

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        """Create a message for the node `dst_node_id`."""
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)
