"""Per-case profiles and preprocessed arrays, keyed by content ids and configuration.

The cache directory can be deleted at any time. Arrays are memory-mapped on each access, so a
site's data may exceed its memory.
"""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import numpy as np

from fedrad_client.data.cases import Case
from fedrad_client.data.table import PIXEL_SPACING_COLUMNS
from fedrad_client.imaging.file_cache import CACHE_VERSION
from fedrad_client.imaging.references import ImageReference
from fedrad_client.imaging.volume import Volume
from fedrad_common.planning.fingerprint import CaseProfile
from fedrad_common.storage import write_atomically

MAX_IN_MEMORY_BYTES = 16_384  # opening a smaller array takes longer than training on it


class Preprocessor(Protocol):
    """An immutable configuration that converts a case to the arrays that training reads."""

    def serialize(self) -> str:
        """Return the cache key. It covers every setting that `preprocess_case` depends on."""

    def preprocess_case(self, case: Case) -> Mapping[str, np.ndarray]:
        """Return the arrays to cache, by name. Raises `InvalidInputError` for an unusable case."""


class Sample:
    """The preprocessed arrays of one case, by name. They must not be modified."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._small_arrays: dict[str, np.ndarray] = {}

    def __getitem__(self, name: str) -> np.ndarray:
        if name in self._small_arrays:
            return self._small_arrays[name]
        array = np.load(self._directory / f"{name}.npy", mmap_mode="r")
        if array.nbytes <= MAX_IN_MEMORY_BYTES:
            self._small_arrays[name] = np.array(array)
        return array


@dataclass(frozen=True)
class _DecodedImage(ImageReference):
    """Stores the decoded voxels of `original` at `path`, and reads them from there afterwards."""

    original: ImageReference
    path: Path

    @property
    def name(self) -> str:
        return self.original.name

    @property
    def is_coregistered(self) -> bool:
        return self.original.is_coregistered

    def get_content_id(self) -> str:
        return self.original.get_content_id()

    def read_volume(self) -> Volume:
        try:
            with self.path.open("rb") as file:
                return Volume(voxels=np.load(file), affine=np.load(file))
        except FileNotFoundError:
            volume = self.original.read_volume()
        with write_atomically(self.path) as temporary_path, temporary_path.open("wb") as file:
            np.save(file, volume.voxels)
            np.save(file, volume.affine)
        return volume


class CaseCache:
    """Computes each case's profile and sample once, and stores them under `directory`."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def get_profile(
        self, case: Case, configuration: str, profile_case: Callable[[Case], CaseProfile]
    ) -> CaseProfile:
        """Return the cached profile, calling `profile_case` on a miss.

        `configuration` covers every setting that `profile_case` depends on.
        """
        path = self._directory / "profiles" / f"{_compute_key(case, configuration)}.json"
        if not path.exists() or not path.stat().st_size:  # a power failure can leave it empty
            profile = profile_case(self._wrap_slow_images(case))
            with write_atomically(path, durable=False) as temporary_path:
                temporary_path.write_text(profile.model_dump_json())
        return CaseProfile.model_validate_json(path.read_bytes())

    def get_sample(self, case: Case, preprocessor: Preprocessor) -> Sample:
        """Return the cached sample, running `preprocessor` on a miss."""
        directory = self._directory / "samples" / _compute_key(case, preprocessor.serialize())
        if not (directory / "complete").exists():
            case = self._wrap_slow_images(case)
            for name, array in preprocessor.preprocess_case(case).items():
                with write_atomically(directory / f"{name}.npy") as temporary_path:
                    np.save(temporary_path, array)
            (directory / "complete").touch()
            for image in case.images:
                if isinstance(image, _DecodedImage):
                    image.path.unlink(missing_ok=True)
        return Sample(directory)

    def _wrap_slow_images(self, case: Case) -> Case:
        """Return a copy of `case` that decodes once for both profiling and preprocessing."""
        images = [
            _DecodedImage(image, self._directory / "decoded" / _hash_json(image.get_content_id()))
            if image.is_slow_to_decode
            else image
            for image in case.images
        ]
        return replace(case, images=images)


def _compute_key(case: Case, configuration: str) -> str:
    inputs = [
        configuration,
        [image.get_content_id() for image in case.images],
        [mask.get_content_id() for mask in case.masks],
        repr(case.structure_names),
        [case.cells.get(column) for column in PIXEL_SPACING_COLUMNS],
        [(point.cells, repr(point.target)) for point in case.points],
    ]
    if case.target is not None:  # a sample may store its target, and the patient that has it
        inputs += [repr(case.target), case.patient_key]
    return _hash_json(inputs)


def _hash_json(value: object) -> str:
    return hashlib.sha256(json.dumps([CACHE_VERSION, value]).encode()).hexdigest()[:32]
