"""NIfTI, NRRD and MetaImage files."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import nibabel
import numpy as np
import SimpleITK as sitk

from fedrad_client.imaging.references import FileReference, ImageReference
from fedrad_client.imaging.volume import LPS_TO_RAS, Volume
from fedrad_common.errors import InvalidInputError
from fedrad_common.storage import write_atomically

MAX_VOXEL_COUNT = 2 * 10**9  # a whole-body CT of 512x512x3000 has 0.8 billion
_IMAGE_SUFFIX = re.compile(r"\.(nii|nii\.gz|seg\.nrrd|nrrd|nhdr|mha|mhd)$", re.IGNORECASE)
_DATA_FILE_FIELD = re.compile(rb"^(?:ElementDataFile *=|data ?file *:) *(.+?)\s*$", re.MULTILINE)
_MM_PER_UNIT = {"meter": 1000.0, "micron": 0.001}


def is_image_name(name: str) -> bool:
    """Return whether `name` has a NIfTI, NRRD or MetaImage suffix."""
    return bool(_IMAGE_SUFFIX.search(name))


def strip_image_suffix(name: str) -> str:
    """Return `name` without its NIfTI, NRRD or MetaImage suffix, such as `.nii.gz`."""
    return _IMAGE_SUFFIX.sub("", name)


@dataclass(frozen=True, eq=False)
class ImageFile(FileReference, ImageReference):
    """A reference to a NIfTI, NRRD or MetaImage file."""

    path: Path

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def files(self) -> list[Path]:
        """The file itself and, for a detached header, the data file that it names."""
        if self.path.suffix.lower() not in (".mhd", ".nhdr"):
            return [self.path]
        names = _DATA_FILE_FIELD.findall(self.path.read_bytes())
        data_files = (self.path.parent / os.fsdecode(name) for name in names)
        return [self.path, *(file for file in data_files if file.is_file())]

    def read_volume(self) -> Volume:
        """Read the file with `read_volume`."""
        return read_volume(self.path)


@contextmanager
def translate_read_errors(name: str) -> Iterator[None]:
    """Convert a decoder's exception into an `InvalidInputError` about the file `name`.

    Decoders raise many exception types for a corrupt file, and all have the same remedy.
    """
    try:
        yield
    except InvalidInputError, PermissionError, MemoryError:
        raise
    except Exception as error:
        message = str(error).strip() or type(error).__name__
        reason = message.splitlines()[-1].strip(" -.")
        raise InvalidInputError(
            f"{name} cannot be read ({reason})", "Copy or export it again."
        ) from error


def read_header_fields(path: Path) -> dict[str, str]:
    """Return the key-value fields of an NRRD header, or none for other formats."""
    if path.suffix.lower() not in (".nrrd", ".nhdr"):
        return {}
    with translate_read_errors(path.name):
        reader = _open_itk_reader(path)
        return {key: reader.GetMetaData(key) for key in reader.GetMetaDataKeys()}


def read_volume(path: Path) -> Volume:
    """Read an image file on its stored grid. A 2D image gets a third axis of length 1.

    Raises `InvalidInputError` if the file is corrupt, too large, not scalar or has no geometry.
    """
    is_nifti = path.name.lower().endswith((".nii", ".nii.gz"))
    with translate_read_errors(path.name):
        volume = _read_nifti(path) if is_nifti else _read_with_itk(path)
    if volume.voxels.dtype.kind not in "biuf":
        raise InvalidInputError(
            f"{path.name} has colour or complex voxels", "Export it as greyscale."
        )
    if not np.isfinite(volume.affine).all() or abs(np.linalg.det(volume.affine)) < 1e-9:
        raise InvalidInputError(
            f"{path.name} has no valid spacing or orientation", "Export it again."
        )
    return volume


def validate_shape(name: str, shape: tuple[int, ...]) -> None:
    """Raise `InvalidInputError` unless `shape` is 3D or 4D, with at most `MAX_VOXEL_COUNT`."""
    shape_text = "x".join(map(str, shape))
    extra_axis_count = sum(length > 1 for length in shape[3:])
    if len(shape) < 3 or extra_axis_count > 1 or min(shape) < 1:
        raise InvalidInputError(
            f"{name} has the shape {shape_text}", "Provide a 3D volume, or 4D with channels last."
        )
    if math.prod(shape) > MAX_VOXEL_COUNT:
        raise InvalidInputError(
            f"{name} has {shape_text} voxels, above the limit of {MAX_VOXEL_COUNT:,}",
            "Crop or resample it.",
        )


def _add_slice_axis(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape, 1) if len(shape) == 2 else shape


def _read_nifti(path: Path) -> Volume:
    # ITK's NIfTI reader silently converts NaN voxels, and the rest of a truncated file, to zeros.
    image = nibabel.load(path, mmap=False)
    assert isinstance(image, nibabel.Nifti1Image)
    shape = _add_slice_axis(image.shape)
    validate_shape(path.name, shape)
    voxels = np.asarray(image.dataobj).reshape((*shape[:3], -1), order="F")
    affine = np.array(image.affine)
    affine[:3] *= _MM_PER_UNIT.get(image.header.get_xyzt_units()[0], 1)
    return Volume(np.moveaxis(voxels, -1, 0), affine)


def _open_itk_reader(path: Path) -> sitk.ImageFileReader:
    reader = sitk.ImageFileReader()
    reader.SetImageIO("MetaImageIO" if path.suffix.lower().startswith(".mh") else "NrrdImageIO")
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    return reader


def _read_with_itk(path: Path) -> Volume:
    reader = _open_itk_reader(path)
    size, axis_count = _add_slice_axis(reader.GetSize()), reader.GetDimension()
    validate_shape(path.name, (*size, reader.GetNumberOfComponents()))
    image = reader.Execute()
    axes = np.reshape(image.GetDirection(), (axis_count, axis_count)) * image.GetSpacing()
    spatial = slice(min(axis_count, 3))
    affine = np.eye(4)
    affine[spatial, spatial] = axes[spatial, spatial]
    affine[spatial, 3] = image.GetOrigin()[spatial]
    voxels = sitk.GetArrayFromImage(image).T  # components come first, but a fourth axis last
    if axis_count > 3:
        voxels = np.moveaxis(voxels, -1, 0)
    return Volume(voxels.reshape(-1, *size[:3]), LPS_TO_RAS @ affine)


def write_nifti(path: Path, volume: Volume) -> None:
    """Write `volume` atomically in its own dtype: 3D for one channel, otherwise 4D."""
    voxels = volume.voxels[0] if len(volume.voxels) == 1 else np.moveaxis(volume.voxels, 0, -1)
    image = nibabel.Nifti1Image(voxels, volume.affine, dtype=voxels.dtype)
    image.set_sform(volume.affine, code="scanner")
    image.set_qform(volume.affine, code="scanner")
    image.header.set_xyzt_units("mm")
    with write_atomically(path, durable=False) as temporary_path:
        nibabel.save(image, temporary_path)
