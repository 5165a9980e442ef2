"""2D crops in PNG, JPEG or BMP files: one file per case, or one directory of its slices."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from fedrad_client.imaging.image_files import translate_read_errors
from fedrad_client.imaging.references import FileReference, ImageReference
from fedrad_client.imaging.volume import LPS_TO_RAS, Volume
from fedrad_common.errors import InvalidInputError

MAX_SIDE_PIXELS = 4096
MAX_SLICE_COUNT = 2000


def is_raster_name(name: str) -> bool:
    """Return whether `name` has a PNG, JPEG or BMP suffix."""
    return name.lower().endswith((".png", ".jpg", ".jpeg", ".bmp"))


@dataclass(frozen=True, eq=False)
class RasterImages(FileReference, ImageReference):
    """A reference to the 2D slices of a case, assumed to be axial in radiological orientation."""

    paths: tuple[Path, ...]

    @property
    def files(self) -> tuple[Path, ...]:
        return self.paths

    def read_slices(self) -> list[Volume]:
        """Read each file as greyscale, with shape (1, width, height, 1) and a spacing of 1 mm."""
        if len(self.paths) > MAX_SLICE_COUNT:
            raise InvalidInputError(
                f"it has over {MAX_SLICE_COUNT} images", "Put each case in its own directory."
            )
        return [_read_slice(path) for path in self.paths]

    def read_volume(self) -> Volume:
        """Read the largest slice. The slices cannot be stacked, because their sizes may differ."""
        return max(self.read_slices(), key=lambda volume: volume.voxels.size)


def _read_slice(path: Path) -> Volume:
    with translate_read_errors(path.name), Image.open(path) as image:
        if max(image.size) > MAX_SIDE_PIXELS:
            raise InvalidInputError(
                f"{path.name} has {image.width}x{image.height} pixels",
                f"Crop it to the lesion: the limit is {MAX_SIDE_PIXELS} pixels per side.",
            )
        pixels = np.asarray(image.convert("F"))
    return Volume(pixels.T[None, :, :, None], LPS_TO_RAS)
