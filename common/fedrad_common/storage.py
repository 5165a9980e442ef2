"""Atomic file writes, directory locks, and versioned JSON files with migrations."""

import json
import os
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, ClassVar, Self

from filelock import FileLock, Timeout
from pydantic import BaseModel, ConfigDict, model_validator

from fedrad_common.errors import UserError

StrPath = Path | str
JsonObject = dict[str, Any]
Migration = Callable[[JsonObject], JsonObject]
Migrations = Mapping[int, Migration]

_LOCK_FILE_NAME = "in-use.lock"
_LOCK_TIMEOUT_S = 1  # longer than `is_directory_locked` holds the lock
# The names that `write_atomically` and safetensors give their temporary files.
_TEMPORARY_FILE_PATTERNS = (f".{'[0-9a-f]' * 8}.*", ".tmp??????")


@contextmanager
def write_atomically(path: Path, *, private: bool = False, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` only if the block succeeds.

    `private=True` restricts the file to its owner. `durable=False` skips fsync, for files that
    can be regenerated.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    # The suffix is kept, because some writers select the file format from it.
    temporary_path = path.with_name(f".{secrets.token_hex(4)}.{path.name}")
    temporary_path.touch(mode=0o600 if private else 0o666, exist_ok=False)
    mode = temporary_path.stat().st_mode
    try:
        yield temporary_path
        temporary_path.chmod(mode)  # safetensors replaces the file, which resets its mode
        if durable:
            with temporary_path.open("r+b") as file:
                os.fsync(file.fileno())
        temporary_path.replace(path)
        if durable and os.name == "posix":
            _sync_directory(path.parent)  # otherwise a power failure could undo the rename
    except OSError as error:
        error.filename = error.filename or str(path)
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


def _sync_directory(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_text(path: Path, text: str, *, private: bool = False) -> None:
    """Write `text` to `path` atomically, as UTF-8."""
    with write_atomically(path, private=private) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def try_hard_link(path: Path, target: Path) -> bool:
    """Replace `path` with a hard link to `target`, and return whether that succeeded."""
    with suppress(OSError), write_atomically(path) as temporary_path:
        temporary_path.unlink()
        temporary_path.hardlink_to(target)
    return path.exists() and path.samefile(target)


def create_private_directory(directory: Path) -> None:
    """Create `directory` if necessary, and restrict it to its owner where permitted."""
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    with suppress(PermissionError):  # a mounted volume may belong to another user
        directory.chmod(0o700)


def remove_temporary_files(directory: Path) -> None:
    """Delete the temporary files of interrupted writes. The caller must hold the lock."""
    for pattern in _TEMPORARY_FILE_PATTERNS:
        for path in directory.glob(pattern):
            path.unlink()


def require_empty_directory(directory: Path) -> None:
    """Raise `UserError` unless `directory` is an empty directory or does not exist."""
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise UserError(f"{directory} already exists and is not empty. Specify a new directory.")


@contextmanager
def lock_directory(directory: Path, holder_kind: str) -> Iterator[None]:
    """Hold an exclusive lock on `directory`, which the OS releases if the process dies.

    Raises `UserError` if the lock is held. `holder_kind`, such as "server", is for its message.
    """
    lock = FileLock(directory / _LOCK_FILE_NAME)
    try:
        lock.acquire(timeout=_LOCK_TIMEOUT_S)
    except Timeout:
        raise UserError(
            f"Another {holder_kind} is already using {directory}. Stop it first."
        ) from None
    try:
        yield
    finally:
        lock.release()


def is_directory_locked(directory: Path) -> bool:
    """Return whether a process holds the lock that `lock_directory` takes."""
    try:
        with FileLock(directory / _LOCK_FILE_NAME, timeout=0):
            return False
    except Timeout:
        return True


def add_fields(**values: Any) -> Migration:
    """Return a migration that sets each missing field to the value that older files implied."""
    return lambda fields: values | fields


class VersionedModel(BaseModel):
    """A model that is stored as a JSON file with a format version.

    To change a format, increment the default of `version`, and add an entry to `migrations` under
    the previous version. A migration receives the parsed JSON of that version and returns the
    fields of the next, without modifying its argument. Migrations run during validation, so they
    also apply to a model that is nested in another.
    """

    model_config = ConfigDict(extra="forbid")
    private: ClassVar[bool] = False  # True: only the owner may read the file
    migrations: ClassVar[Migrations] = {}

    version: int = 1

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        super().__pydantic_init_subclass__(**kwargs)
        expected_versions = list(range(1, cls._get_current_version()))
        if sorted(cls.migrations) != expected_versions:
            raise TypeError(
                f"{cls.__name__}.migrations must have the keys {expected_versions}, "
                f"but has {sorted(cls.migrations)}."
            )

    @classmethod
    def _get_current_version(cls) -> int:
        return cls.model_fields["version"].default

    @model_validator(mode="before")
    @classmethod
    def _migrate_fields(cls, fields: Any) -> Any:
        if not isinstance(fields, dict) or "version" not in fields:
            return fields
        version, current_version = fields["version"], cls._get_current_version()
        if type(version) is not int or not 1 <= version <= current_version:
            raise ValueError(
                f"{cls.__name__} has format version {version!r}; expected 1 to {current_version}"
            )
        for old_version in range(version, current_version):
            fields = cls.migrations[old_version](fields) | {"version": old_version + 1}
        return fields

    def save(self, path: Path) -> None:
        """Write the model to `path` atomically."""
        write_text(path, self.model_dump_json(indent=2) + "\n", private=self.private)

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read `path` and migrate it to the current version, without modifying the file.

        Raises `UserError` if the file is invalid or comes from a newer release.
        """
        try:
            fields = json.loads(path.read_bytes())
            if fields["version"] > cls._get_current_version():
                raise UserError(
                    f"{path} has format version {fields['version']}, from a newer fedrad. "
                    "Upgrade fedrad to open it."
                )
            return cls.model_validate(fields)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise UserError(
                f"{path} is damaged, or is not a fedrad {cls.__name__.lstrip('_')} file. "
                "Check the path, or restore the file from a backup."
            ) from error

    @classmethod
    def load_or_default(cls, path: Path) -> Self:
        """Read `path`, or return a model with default values if it does not exist."""
        return cls.load(path) if path.exists() else cls()
