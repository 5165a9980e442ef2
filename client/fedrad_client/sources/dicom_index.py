"""The headers of all DICOM files in a directory tree, cached so that a restart opens none."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from fedrad_client.dicom.headers import Header, read_header
from fedrad_client.imaging.file_cache import FileCache
from fedrad_client.imaging.image_files import is_image_name
from fedrad_common.errors import InvalidInputError, ValidationIssue
from fedrad_common.progress import track_progress


@dataclass
class DicomIndex:
    """The result of `index_dicom_files`."""

    headers: dict[Path, Header] = field(default_factory=dict)
    other_files: list[Path] = field(default_factory=list)  # not DICOM, NIfTI, NRRD or MetaImage
    issues: list[ValidationIssue] = field(default_factory=list)

    def add_os_error(self, error: OSError) -> None:
        """Record a file or directory that cannot be opened as an issue."""
        cause = f"it cannot be opened ({error.strerror})"
        remedy = "Grant access to it, or list its path under `exclude` in site.yaml."
        self.issues.append(ValidationIssue(str(error.filename), cause, remedy))


def index_dicom_files(
    roots: Iterable[Path], is_excluded: Callable[[Path], bool], header_cache: FileCache
) -> DicomIndex:
    """Read the header of every file under `roots`, and save `header_cache`.

    Symbolic links are followed. Unreadable and corrupt files are returned as issues.
    """
    index = DicomIndex()
    paths = dict.fromkeys(
        path for root in roots for path in _walk_files(root, is_excluded, index.add_os_error)
    )
    with track_progress("Reading DICOM headers", len(paths)) as advance:
        for path in paths:
            try:
                header_json = header_cache.get_or_compute(path, _read_header_json)
                if header_json:
                    index.headers[path] = Header.model_validate_json(header_json)
                else:
                    index.other_files.append(path)
            except InvalidInputError as error:
                index.issues.append(error.to_issue(str(path)))
            except OSError as error:
                index.add_os_error(error)
            advance()
    header_cache.save()
    return index


def _read_header_json(path: Path) -> str:
    header = read_header(path)
    return header.model_dump_json(exclude_defaults=True) if header else ""


def _walk_files(
    root: Path, is_excluded: Callable[[Path], bool], on_error: Callable[[OSError], None]
) -> Iterator[Path]:
    if root.is_file():
        if not is_image_name(root.name):
            yield root
        return
    visited = set()  # links may form a cycle, or lead to one directory twice
    for directory, subdirectories, names in os.walk(root, onerror=on_error, followlinks=True):
        real_path = os.path.realpath(directory)
        if real_path in visited:
            subdirectories.clear()
            continue
        visited.add(real_path)
        subdirectories[:] = sorted(
            name
            for name in subdirectories
            if not name.startswith(".")
            and name != "lost+found"
            and not is_excluded(Path(directory, name))
        )
        for name in sorted(names):
            path = Path(directory, name)
            is_candidate = not is_image_name(name) and not name.startswith("._")
            if is_candidate and path.is_file() and not is_excluded(path):
                yield path
