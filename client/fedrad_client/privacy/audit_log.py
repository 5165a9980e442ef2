"""The audit log: a hash chain with one line for each incoming and outgoing message.

`audit.json` holds the line count and the last hash, so that truncation is detected too.
"""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, TypedDict

from fedrad_common.errors import UserError
from fedrad_common.storage import VersionedModel

_Line = dict[str, Any]  # parsed JSON, hashed with whichever keys it has
_TAIL_BYTES = 1 << 14  # many times the longest line


class MessageTotal(TypedDict):
    """The number and size of one study's messages of one kind, in one direction."""

    study: str
    direction: str
    kind: str
    messages: int
    bytes: int


class AuditSummary(TypedDict):
    """The contents of a verified log, as `fedrad client audit --json` prints them."""

    lines: int
    last_time: str | None
    last_hash: str | None
    totals: list[MessageTotal]


class _Head(VersionedModel):
    """The number and hash of the last outgoing line."""

    private = True

    lines: int = 0
    hash: str = "0" * 64


class AuditLog:
    """The files `audit.jsonl` and `audit.json` in a site's state directory."""

    def __init__(self, directory: Path) -> None:
        self.path = directory / "audit.jsonl"
        self._head_file = directory / "audit.json"

    def record_message(
        self,
        direction: Literal["in", "out"],
        kind: str,
        buffers: Iterable[bytes],
        **fields: str | int,
    ) -> None:
        """Append a line with `fields`, and the total size and SHA-256 of `buffers`.

        The line of an outgoing message is flushed to disk before this returns.
        """
        digest = hashlib.sha256()
        size = 0
        for buffer in buffers:
            digest.update(buffer)
            size += len(buffer)
        self.path.touch(mode=0o600)
        with self.path.open("r+b") as file:
            start = file.seek(max(0, self.path.stat().st_size - _TAIL_BYTES))
            # A crash can leave a partial line, whose message was never sent.
            complete_lines, newline, _ = file.read().rpartition(b"\n")
            file.truncate(file.seek(start + len(complete_lines + newline)))
            head = self._find_head(complete_lines.rpartition(b"\n")[2])
            line: _Line = {
                "version": 1,
                "number": head.lines + 1,
                "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
                "direction": direction,
                "kind": kind,
                **fields,
                "bytes": size,
                "sha256": digest.hexdigest(),
                "previous": head.hash,
            }
            line["hash"] = _compute_line_hash(line)
            file.write(json.dumps(line).encode() + b"\n")
            if direction == "out":
                file.flush()
                os.fsync(file.fileno())
                _Head(lines=line["number"], hash=line["hash"]).save(self._head_file)

    def verify_chain(self) -> AuditSummary:
        """Verify and summarise the log. Raises `UserError` at the first changed or missing line."""
        counts: Counter[tuple[str, str, str]] = Counter()
        sizes: Counter[tuple[str, str, str]] = Counter()
        line: _Line = {}
        for line in self._read_verified_lines():
            key = (line.get("study") or "", line["direction"], line["kind"])
            counts[key] += 1
            sizes[key] += line["bytes"]
        totals = [
            MessageTotal(
                study=study,
                direction=direction,
                kind=kind,
                messages=count,
                bytes=sizes[study, direction, kind],
            )
            for (study, direction, kind), count in counts.items()
        ]
        return AuditSummary(
            lines=counts.total(),
            last_time=line.get("time"),
            last_hash=line.get("hash"),
            totals=totals,
        )

    def _find_head(self, last_line: bytes) -> _Head:
        """Return the head that the next line follows.

        The log is normally ahead of the head file after an incoming message. If it is behind,
        lines were removed, and following the head file keeps that gap detectable.
        """
        head = _Head.load_or_default(self._head_file)
        try:
            last = json.loads(last_line)
            if last["number"] > head.lines:
                return _Head(lines=last["number"], hash=last["hash"])
        except ValueError, KeyError, TypeError:
            pass
        return head

    def _read_verified_lines(self) -> Iterator[_Line]:
        head = _Head.load_or_default(self._head_file)
        previous_hash = _Head().hash
        number = 0
        for number, text in enumerate(self._read_complete_lines(), start=1):
            try:
                line = json.loads(text)
                is_intact = (
                    line["hash"] == _compute_line_hash(line) and line["previous"] == previous_hash
                )
            except ValueError, KeyError, TypeError:
                is_intact = False
            if not is_intact or (number == head.lines and line["hash"] != head.hash):
                raise self._create_error(
                    f"line {number} was changed, or lines before it were removed"
                )
            previous_hash = line["hash"]
            yield line
        if number > 2 and not head.lines:
            raise self._create_error(f"its head file {self._head_file.name} is missing")
        if number < head.lines:
            raise self._create_error(f"it has {number} lines, and had {head.lines}")

    def _read_complete_lines(self) -> Iterator[bytes]:
        if self.path.exists():
            with self.path.open("rb") as file:
                yield from (text for text in file if text.endswith(b"\n"))

    def _create_error(self, cause: str) -> UserError:
        return UserError(f"The audit log {self.path} is broken: {cause}. Compare it with a backup.")


def _compute_line_hash(line: _Line) -> str:
    fields = {key: value for key, value in line.items() if key != "hash"}
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()
