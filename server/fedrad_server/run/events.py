"""`events.jsonl`: one JSON line per event. Each event is also sent to the server's log."""

import json
import logging
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import NotRequired, TypedDict

log = logging.getLogger("fedrad")

CONNECTED_STATE = "connected"


class Event(TypedDict):
    """One line of the file. Some event types have further keys."""

    version: int
    time: str  # ISO 8601, in UTC
    event: str  # the event type
    text: str
    # Only in events of the type "site".
    site: NotRequired[str]
    state: NotRequired[str]


class EventLog:
    """An append-only event file that tolerates a line truncated by a crash."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def record_event(
        self, event_type: str, text: str, *, level: int = logging.INFO, **details: object
    ) -> None:
        """Log `text` at `level`, and append an event with the JSON-serialisable `details`."""
        log.log(level, text)
        now = datetime.now(UTC).isoformat(timespec="milliseconds")
        line = json.dumps({"version": 1, "time": now, "event": event_type, "text": text, **details})
        with self._path.open("a+b") as file:
            file.seek(max(file.tell() - 1, 0))
            is_truncated = file.read() not in (b"", b"\n")
            separator = b"\n" if is_truncated else b""
            file.write(separator + line.encode() + b"\n")

    def read_events(self) -> list[Event]:
        """Return all events in order, skipping truncated lines."""
        if not self._path.exists():
            return []
        events = []
        for line in self._path.read_bytes().splitlines():
            with suppress(ValueError):
                events.append(json.loads(line))
        return events
