"""Buffers uploads on disk, so that the server's memory does not grow with the number of sites."""

import tempfile
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from flwr.app import Message

from fedrad_common.transport import frames
from fedrad_common.transport.federation_pb2 import Header


@dataclass
class Upload:
    """A complete reply whose arrays are in a spool file."""

    header: Header
    file: IO[bytes]
    idle_files: list[IO[bytes]]  # the pool to which `file` is returned

    def read_message(self) -> Message:
        """Read the reply into memory, and return the file to the pool."""
        self.file.seek(0)
        message = frames.assemble_message(self.header, map(self.file.read, self.header.array_bytes))
        self.discard()
        return message

    def discard(self) -> None:
        """Return the file to the pool."""
        self.file.seek(0)
        self.idle_files.append(self.file)


class SpoolPool:
    """A pool of unlinked temporary files, which a crash cannot leave behind.

    Reusing a file is faster than creating one.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._lock = threading.Lock()
        self._idle_files: list[IO[bytes]] = []

    def receive_upload(self, header: Header, chunks: Iterable[bytes]) -> Upload | None:
        """Write `chunks` to a spool file. Return None if their size differs from `header`'s."""
        file = self._acquire_file()
        remaining_bytes = sum(header.array_bytes)
        is_complete = False
        try:
            for chunk in chunks:
                remaining_bytes -= file.write(chunk)
                if remaining_bytes < 0:
                    break
            file.flush()
            is_complete = remaining_bytes == 0
        finally:
            if not is_complete:
                file.close()
        return Upload(header, file, self._idle_files) if is_complete else None

    def close(self) -> None:
        """Close the idle files."""
        for file in self._idle_files:
            file.close()

    def _acquire_file(self) -> IO[bytes]:
        with self._lock:
            if self._idle_files:
                return self._idle_files.pop()
            return tempfile.TemporaryFile(dir=self._directory)
