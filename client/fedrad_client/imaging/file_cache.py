"""A cache of one string per file, invalidated when the file changes."""

from collections.abc import Callable
from pathlib import Path

from fedrad_common.storage import VersionedModel

CACHE_VERSION = 2  # increment when reading or preprocessing gives different results


class _Entries(VersionedModel):
    private = True

    files: dict[str, tuple[str, str]] = {}  # noqa: RUF012  # (signature, value) by absolute path


class FileCache:
    """Values computed from files, valid while a file's size, mtime and ctime are unchanged.

    `path` is the JSON file that stores them. Without it they are kept only in memory.
    """

    def __init__(self, path: Path | None = None) -> None:
        self._path = path
        self._entries = _Entries.load_or_default(path) if path else _Entries()
        self._is_modified = False

    def get_or_compute(self, file: Path, compute: Callable[[Path], str]) -> str:
        """Return the cached value for `file`, calling `compute(file)` if it is missing or stale."""
        stat = file.stat()
        key = ascii(str(file.absolute()))
        signature = f"{CACHE_VERSION} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
        cached_signature, value = self._entries.files.get(key, ("", ""))
        if cached_signature != signature:
            value = compute(file)
            self._entries.files[key] = (signature, value)
            self._is_modified = True
        return value

    def save(self) -> None:
        """Write the entries to `path`, if any have changed."""
        if self._path and self._is_modified:
            self._entries.save(self._path)
            self._is_modified = False
