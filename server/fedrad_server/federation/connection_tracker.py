"""Tracks which of a study's sites are connected, and logs each change of a site's state."""

import logging
import time

from fedrad_common.transport import flower
from fedrad_server.run.events import CONNECTED_STATE, EventLog
from fedrad_server.transport.base import Transport

POLL_INTERVAL_S = 0.5


class ConnectionTracker:
    """The connection state of each site, as of the last call of `poll_nodes`."""

    def __init__(self, transport: Transport, sites: list[str], events: EventLog) -> None:
        self._transport = transport
        self._events = events
        self.sites = list(sites)  # a site is removed when it is revoked
        self.node_ids: dict[str, int] = {}
        self._site_names: dict[int, str] = {}  # includes a site's previous node IDs
        self._states: dict[str, str] = {}
        self._offline_since = dict.fromkeys(sites, time.monotonic())
        self._last_poll_time = -POLL_INTERVAL_S

    def add_site(self, site: str) -> None:
        """Start tracking a site that was invited during the run."""
        self.sites = sorted([*self.sites, site])
        self._offline_since[site] = time.monotonic()
        self.set_state(site, "was invited")

    def is_online(self, site: str) -> bool:
        """Return whether `site` is connected and not revoked."""
        return site in self.sites and site not in self._offline_since

    def get_offline_seconds(self, site: str) -> float:
        """Return how long `site` has been disconnected, or 0 if it is connected."""
        now = time.monotonic()
        return now - self._offline_since.get(site, now)

    def get_site_name(self, node_id: int) -> str:
        """Return the site that has or had `node_id`."""
        return self._site_names[node_id]

    def poll_nodes(self) -> None:
        """Update the states from the transport, at most once per `POLL_INTERVAL_S`."""
        now = time.monotonic()
        if now - self._last_poll_time < POLL_INTERVAL_S:
            return
        self._last_poll_time = now
        for node in self._transport.list_sites():
            site = node.name
            if site not in self.sites:
                continue
            self.node_ids[site] = node.node_id
            self._site_names[node.node_id] = site
            if node.status == flower.NodeStatus.UNREGISTERED:
                self.sites.remove(site)
                self.set_state(site, "was revoked")
            elif node.status == flower.NodeStatus.ONLINE:
                if self._offline_since.pop(site, None) is not None:
                    self.set_state(site, CONNECTED_STATE)
            elif site not in self._offline_since:
                self._offline_since[site] = now
                # Any other state is a rejection reason, which is more informative.
                if self._states[site] == CONNECTED_STATE:
                    self.set_state(site, "disconnected")

    def set_state(self, site: str, state: str) -> None:
        """Log `state`, a phrase that follows the site's name, if it has changed."""
        if self._states.get(site) != state:
            self._states[site] = state
            level = logging.INFO if state == CONNECTED_STATE else logging.WARNING
            self._events.record_event(
                "site", f"{site} {state}", level=level, site=site, state=state
            )
