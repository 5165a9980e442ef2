"""The `Transport` for Flower's own runtimes: the Ray simulation and a SuperLink."""

from collections.abc import Iterable

from flwr.app import Message
from flwr.serverapp import Grid

from fedrad_common.transport import flower
from fedrad_server.transport.base import Transport
from fedrad_server.transport.node_registry import NodeRegistry


class FlowerTransport(Transport):
    """Adapts a runtime's `Grid`, whose nodes are identified by `registry`."""

    supports_model_cache = False  # each message may reach a different process of the site
    poll_interval_s = 0.2

    def __init__(self, grid: Grid, registry: NodeRegistry) -> None:
        self._grid = grid
        self._registry = registry

    def list_sites(self) -> list[flower.NodeInfo]:
        """Return the nodes that have completed the registry's handshake."""
        return self._registry.list_sites()

    def list_invited_sites(self, study_name: str) -> list[str]:
        """Return an empty list: Flower's runtimes have no invitations."""
        return []

    def cancel_message(self, message_id: str) -> None:
        """Do nothing: Flower's runtimes keep a message until its TTL expires."""

    # The remaining methods implement `Grid` by delegation.

    @property
    def run(self) -> flower.Run:
        return self._grid.run

    def set_run(self, run: flower.Run) -> None:
        self._grid.set_run(run)

    def get_node_ids(self) -> Iterable[int]:
        return self._grid.get_node_ids()

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        return self._grid.push_messages(messages)

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        return self._grid.pull_messages(message_ids)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        return self._grid.send_and_receive(messages, timeout=timeout)
