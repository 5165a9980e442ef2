"""Creates the references to the files of one data directory."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from fedrad_client.imaging.file_cache import FileCache
from fedrad_client.imaging.image_files import ImageFile
from fedrad_client.imaging.mask_files import MaskFile
from fedrad_client.imaging.raster_images import RasterImages


@dataclass(frozen=True)
class FileReferenceFactory:
    """Holds the digest cache and the mask settings that a directory's references share."""

    digest_cache: FileCache
    value_names: Mapping[int, str]
    resample_masks: bool

    def create_image(self, path: Path) -> ImageFile:
        """Return a reference to a NIfTI, NRRD or MetaImage scan."""
        return ImageFile(path, digest_cache=self.digest_cache)

    def create_raster_images(self, paths: Iterable[Path]) -> RasterImages:
        """Return a reference to the 2D slices of one case."""
        return RasterImages(tuple(paths), digest_cache=self.digest_cache)

    def create_mask(self, path: Path, structure_name: str | None = None) -> MaskFile:
        """Return a reference to a label map, or to a binary mask of `structure_name`."""
        return MaskFile(
            path,
            structure_name,
            value_names={} if structure_name else self.value_names,
            allows_resampling=self.resample_masks,
            digest_cache=self.digest_cache,
        )
