"""The subdirectories in which a data directory keeps its scans and masks."""

from collections.abc import Iterable
from pathlib import Path

from fedrad_client.imaging.image_files import is_image_name
from fedrad_client.imaging.raster_images import is_raster_name

IMAGE_DIRECTORY_NAMES = ("images", "imagestr")
LABEL_DIRECTORY_NAMES = ("labels", "labelstr", "masks")


def is_slicer_segmentation(path: Path) -> bool:
    """Return whether `path` has 3D Slicer's `.seg.nrrd` suffix."""
    return path.name.lower().endswith(".seg.nrrd")


class DirectoryLayout:
    """Lists the files under `root`, which may also be a single file, by their role.

    Hidden files and the relative paths in `exclude` are omitted.
    """

    def __init__(self, root: Path, exclude: Iterable[str]) -> None:
        self._root = root
        self._excluded = {(root / name.replace("\\", "/")).absolute() for name in exclude}
        self._subdirectories = self._list_subdirectories(root)
        self._image_directories = self._select_subdirectories(IMAGE_DIRECTORY_NAMES)
        self._label_directories = self._select_subdirectories(LABEL_DIRECTORY_NAMES)

    @property
    def has_label_directory(self) -> bool:
        """Whether a subdirectory has one of `LABEL_DIRECTORY_NAMES`."""
        return bool(self._label_directories)

    def is_excluded(self, path: Path) -> bool:
        """Return whether `path` itself is listed in `exclude`."""
        return bool(self._excluded) and path.absolute() in self._excluded

    def list_scans(self, *, include_root: bool) -> list[Path]:
        """List the scan files. `include_root` applies only if there is no image directory."""
        paths = self._list_image_files(self._get_scan_directories(include_root))
        return [path for path in paths if not is_slicer_segmentation(path)]

    def list_raster_cases(self, *, include_root: bool) -> list[tuple[str, list[Path]]]:
        """List the name and files of each 2D case: one file, or one directory of slices."""
        cases = []
        for directory in self._get_scan_directories(include_root):
            for path in self._list_entries(directory):
                files = [file for file in self._list_entries(path) if is_raster_name(file.name)]
                if files:
                    cases.append((path.name if path.is_dir() else path.stem, files))
        return cases

    def list_masks(self) -> list[Path]:
        """List the files in the label directories, and Slicer segmentations beside the scans."""
        beside_scans = self._list_image_files(self._get_scan_directories(include_root=True))
        return [
            *self._list_image_files(self._label_directories),
            *filter(is_slicer_segmentation, beside_scans),
        ]

    def list_nested_masks(self) -> list[Path]:
        """List the files in the subdirectories of the label directories."""
        return self._list_image_files(
            subdirectory
            for directory in self._label_directories
            for subdirectory in self._list_subdirectories(directory)
        )

    def list_candidate_masks(self) -> list[Path]:
        """List the files in other subdirectories, which may each hold one structure's masks.

        There are none unless there is an image directory and no label directory.
        """
        if self._label_directories or not self._image_directories:
            return []
        others = [path for path in self._subdirectories if path not in self._image_directories]
        return self._list_image_files(others)

    def list_dicom_roots(self) -> list[Path]:
        """List the paths to search for DICOM files."""
        # DICOM files beside a directory of image files are probably those files' originals.
        if self._list_image_files(self._image_directories):
            return [*self._image_directories, *self._label_directories]
        return [self._root]

    def _get_scan_directories(self, include_root: bool) -> list[Path]:
        if include_root and not self._image_directories:
            return [self._root]
        return self._image_directories

    def _select_subdirectories(self, names: tuple[str, ...]) -> list[Path]:
        return [path for path in self._subdirectories if path.name.lower() in names]

    def _list_subdirectories(self, directory: Path) -> list[Path]:
        return [path for path in self._list_entries(directory) if path.is_dir()]

    def _list_image_files(self, directories: Iterable[Path]) -> list[Path]:
        paths = (path for directory in directories for path in self._list_entries(directory))
        return [path for path in paths if is_image_name(path.name)]

    def _list_entries(self, path: Path) -> list[Path]:
        """List the children of a directory, or the file itself."""
        entries = sorted(path.iterdir()) if path.is_dir() else [path]
        # macOS adds a hidden `._name.nii.gz` for each file in an archive.
        return [entry for entry in entries if entry.name[0] != "." and not self.is_excluded(entry)]
