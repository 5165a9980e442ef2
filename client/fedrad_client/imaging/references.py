"""References to scans and masks, which read their content on demand."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import numpy as np

from fedrad_client.imaging.file_cache import FileCache
from fedrad_client.imaging.volume import Grid, Volume


class Reference(Protocol):
    """A scan or a mask in any data source."""

    @property
    def name(self) -> str:
        """The name to use in messages."""

    def get_content_id(self) -> str:
        """Return a cache key that changes whenever reading would give a different result."""


class ImageReference(Reference, Protocol):
    """One or more channels of a scan. Subclass it to inherit the defaults of its properties."""

    @property
    def is_slow_to_decode(self) -> bool:
        """Whether the cache should keep the decoded voxels between profiling and preprocessing."""
        return False

    @property
    def is_coregistered(self) -> bool:
        """Whether the source has verified that it shares world coordinates with the other channels.

        Only then may it be resampled onto the grid of the first channel.
        """
        return False

    def read_volume(self) -> Volume:
        """Read the voxels on their stored grid. Raises `InvalidInputError` if they are unusable."""


@dataclass(frozen=True)
class Structure:
    """One structure of a mask. It has a name, a label value or both."""

    read_mask: Callable[[], np.ndarray]  # returns a Boolean array on the scan's grid
    name: str | None = None
    value: int | None = None


class MaskReference(Reference, Protocol):
    """A label map, a binary mask, a SEG or an RTSTRUCT."""

    def list_structures(self, grid: Grid) -> list[Structure]:
        """Return the structures, whose masks are computed on `grid` when they are read."""


@dataclass(frozen=True, eq=False)
class FileReference(ABC):
    """Base class of references to local files, whose content id is a digest of those files."""

    digest_cache: FileCache = field(default_factory=FileCache, kw_only=True, repr=False)

    @property
    @abstractmethod
    def files(self) -> Sequence[Path]:
        """The files that are read."""

    @property
    def name(self) -> str:
        """The name to use in messages."""
        return self.files[0].name

    def get_content_id(self) -> str:
        """Return the SHA-256 of the files' digests and of the options that affect reading."""
        digests = [self.digest_cache.get_or_compute(file, _hash_file) for file in self.files]
        return hashlib.sha256(repr((digests, self._get_read_options())).encode()).hexdigest()

    def _get_read_options(self) -> tuple[object, ...]:
        return ()


def get_files(reference: Reference) -> Sequence[Path]:
    """Return the local files of `reference`, or none if it is not a `FileReference`."""
    return reference.files if isinstance(reference, FileReference) else ()


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
