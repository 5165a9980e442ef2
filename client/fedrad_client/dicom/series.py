"""A series of DICOM images as a scan."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from fedrad_client.dicom.headers import Header, open_dataset
from fedrad_client.dicom.pixels import decode_frames
from fedrad_client.dicom.stack import SliceStack, build_slice_stack
from fedrad_client.imaging.image_files import translate_read_errors
from fedrad_client.imaging.references import FileReference, ImageReference
from fedrad_client.imaging.volume import Volume
from fedrad_common.errors import InvalidInputError


@dataclass(frozen=True, eq=False)
class Series(FileReference, ImageReference):
    """A reference to the files of one DICOM series."""

    headers: dict[Path, Header]

    @property
    def first_header(self) -> Header:
        """The header that represents the series' common fields."""
        return next(iter(self.headers.values()))

    @property
    def files(self) -> list[Path]:
        return list(self.headers)

    @property
    def name(self) -> str:
        header = self.first_header
        description = repr(header.description) if header.description else ""
        number_and_description = f"{header.series_number} {description}".strip()
        return f"series {number_and_description or header.series_uid}"

    @property
    def is_slow_to_decode(self) -> bool:
        return self.first_header.is_compressed

    @property
    def is_coregistered(self) -> bool:
        return True  # series are grouped as channels only if they share a frame of reference

    @cached_property
    def stack(self) -> SliceStack:
        """The geometry, from the headers alone. Raises `InvalidInputError` if it is irregular."""
        headers = self.headers.values()
        if len({header.size for header in headers}) > 1:
            raise InvalidInputError(
                f"the slices of {self.name} differ in size, or have mixed orientations",
                "Remove the slices that differ, or export the series again.",
            )
        planes = [plane for header in headers for plane in header.planes]
        instance_numbers = [header.instance_number for header in headers for _ in header.planes]
        return build_slice_stack(self.name, self.first_header.size, planes, instance_numbers)

    def read_volume(self) -> Volume:
        """Decode and rescale the slices to modality units, which are HU for CT.

        The dtype is int16 if that is lossless, and float32 otherwise.
        """
        stack = self.stack
        slice_indices = iter(np.argsort(stack.order))
        slices = np.empty((len(stack.order), *self.first_header.size[::-1]), np.int16)
        for path, header in self.headers.items():
            with translate_read_errors(f"{path.name} of {self.name}"):
                frames = list(decode_frames(open_dataset(path), range(len(header.planes))))
            for frame, plane in zip(frames, header.planes, strict=True):
                values = frame * np.float32(plane.slope)
                values += np.float32(plane.intercept)
                fits_int16 = (
                    plane.slope.is_integer()
                    and plane.intercept.is_integer()
                    and frame.dtype.kind != "f"
                    and max(-values.min(), values.max()) < 2**15
                )
                if not fits_int16:
                    slices = slices.astype(np.float32, copy=False)
                slices[next(slice_indices)] = values
        return stack.to_volume(slices)
