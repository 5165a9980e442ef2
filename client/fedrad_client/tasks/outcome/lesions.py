"""Extracts the network's inputs from a lesion: a square crop of each slice, and its sizes."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch.nn import functional

from fedrad_client.data.cases import Case
from fedrad_client.data.reading import read_lesion_mask, read_scan, to_canonical, to_canonical_pair
from fedrad_client.data.table import get_pixel_spacing_mm
from fedrad_client.imaging import preprocessing
from fedrad_client.imaging.raster_images import RasterImages
from fedrad_client.imaging.volume import Volume
from fedrad_common.config.sections import FilterSettings
from fedrad_common.data_spec import LabelSchema
from fedrad_common.errors import InvalidInputError
from fedrad_common.planning.plan import PreprocessingPlan
from fedrad_common.tasks.outcome.plan import LesionPlan

# On each side of a crop, because a lesion's boundary is informative.
MARGIN_FRACTION = 0.15
MARGIN_PIXELS = 2
MAX_SLICE_COUNT = 24
MIN_NON_AXIAL_SPACING_RATIO = 1.5  # to the z spacing, for x or y to be the slice axis
LOG_SIZE_SCALE = 0.5


class Crop(NamedTuple):
    """One slice of a lesion."""

    pixels: np.ndarray  # (channel, x, y), at the scan's own resolution
    area: int  # of the lesion, in pixels


@dataclass
class Lesion:
    """A scan and the crops of its lesion."""

    scan: Volume
    channels: list[np.ndarray]  # the intensities by which the crops are normalised
    crops: list[Crop]
    spacing_mm: list[float] | None  # the two in-plane spacings, then the slice spacing
    voxel_count: int | None = None  # None: there is no mask

    @classmethod
    def from_case(cls, case: Case, schema: LabelSchema, filters: FilterSettings) -> Self:
        """Read a scan with a mask, or 2D crops. Raises `InvalidInputError` for anything else."""
        scan = read_scan(case)
        source = case.images[0]
        if case.masks and not isinstance(source, RasterImages):
            mask = read_lesion_mask(case, scan.grid, schema).astype(np.uint8)
            return cls._from_mask(*to_canonical_pair(scan, mask), filters)
        if isinstance(source, RasterImages):
            slices = source.read_slices()
            pixel_spacing_mm = get_pixel_spacing_mm(case)
            spacing_mm = [pixel_spacing_mm] * 3 if pixel_spacing_mm else None
        elif min(scan.size) == 1:
            slices = [scan]
            canonical = to_canonical(scan, linear=True)
            spacing_mm = [canonical.spacing_mm[axis] for axis in _get_axis_order(canonical)]
        else:
            raise InvalidInputError(
                f"it has {'x'.join(map(str, scan.size))} voxels, and no mask of the lesion",
                "Add a mask with the case's name in labels/, or provide 2D crops of the lesion.",
            )
        crops = []
        for image in slices:
            pixels = np.stack(_filter_channels(to_canonical(image, linear=True), filters))[..., 0]
            crops.append(Crop(pixels, pixels[0].size))
        values = np.concatenate([crop.pixels.reshape(len(scan.voxels), -1) for crop in crops], 1)
        return cls(scan, list(values), _subsample_crops(crops), spacing_mm)

    @classmethod
    def _from_mask(cls, scan: Volume, mask: np.ndarray, filters: FilterSettings) -> Self:
        if not mask.any():
            raise InvalidInputError("its mask is empty", "Segment the lesion, or exclude the case.")
        axes = _get_axis_order(scan)
        mask = mask.transpose(axes)
        channels = _filter_channels(scan, filters)
        spacing_mm = [scan.spacing_mm[axis] for axis in axes]
        crops = []
        for index in np.flatnonzero(mask.any(axis=(0, 1))):
            box = np.ix_(*_get_crop_indices(mask[..., index], spacing_mm))
            pixels = np.stack([channel[..., index][box] for channel in channels])
            crops.append(Crop(pixels, int(mask[..., index].sum())))
        voxel_count = sum(crop.area for crop in crops)
        return cls(scan, channels, _subsample_crops(crops), spacing_mm, voxel_count)

    def compute_log_sizes(self, unit: str) -> np.ndarray:
        """Return the logarithms of three sizes in `unit` (mm or pixels), with shape (slice, 3).

        They are the crop's side, and the equivalent diameters of the largest slice and the lesion.
        """
        x, y, z = self.spacing_mm if unit == "mm" and self.spacing_mm else (1, 1, 1)
        sides = [math.sqrt(crop.pixels[0].size * x * y) for crop in self.crops]
        slice_diameter = math.sqrt(4 / math.pi * max(crop.area for crop in self.crops) * x * y)
        lesion_diameter = slice_diameter
        if self.voxel_count:
            lesion_diameter = math.cbrt(6 / math.pi * self.voxel_count * x * y * z)
        return np.log([(side, slice_diameter, lesion_diameter) for side in sides])

    def to_arrays(
        self, lesion_plan: LesionPlan, settings: PreprocessingPlan, image_size: int
    ) -> dict[str, np.ndarray]:
        """Return `images` (slice, channel, x, y), `sizes` (slice, 3) and `slice_weights` (slice,).

        Raises `InvalidInputError` if the plan needs sizes in mm and the pixel spacing is unknown.
        """
        if lesion_plan.size_unit == "mm" and not self.spacing_mm:
            raise InvalidInputError(
                "the model needs the lesion's size in mm, and the image has no pixel spacing",
                "Provide a directory whose cases.csv has the columns case_id and pixel_spacing.",
            )
        resized = np.stack([_resize_crop(crop.pixels, image_size) for crop in self.crops])
        images = [
            preprocessing.normalize_intensities(resized[:, index], channel, index, settings)
            for index, channel in enumerate(self.channels)
        ]
        sizes = self.compute_log_sizes(lesion_plan.size_unit) - math.log(lesion_plan.typical_size)
        areas = np.array([crop.area for crop in self.crops])
        return {
            "images": torch.stack(images, dim=1).numpy(),
            "sizes": (sizes / LOG_SIZE_SCALE).astype(np.float32),
            "slice_weights": areas / areas.sum(),
        }


def _get_axis_order(scan: Volume) -> list[int]:
    """Return the two in-plane axes followed by the slice axis."""
    slice_axis = int(np.argmax(np.multiply(scan.spacing_mm, (1, 1, MIN_NON_AXIAL_SPACING_RATIO))))
    if 1 in scan.size:
        slice_axis = 2 - scan.size[::-1].index(1)
    return [*(axis for axis in range(3) if axis != slice_axis), slice_axis]


def _filter_channels(scan: Volume, filters: FilterSettings) -> list[np.ndarray]:
    channels = (preprocessing.apply_filters(raw, filters) for raw in scan.voxels)
    return [channel.transpose(_get_axis_order(scan)) for channel in channels]


def _get_crop_indices(mask: np.ndarray, spacing_mm: list[float]) -> list[np.ndarray]:
    """Return the indices of a square around `mask` along each axis, clamped to the image."""
    spans = [np.flatnonzero(mask.any(axis=other))[[0, -1]] for other in (1, 0)]
    side_mm = max((np.ptp(span) + 1) * mm for span, mm in zip(spans, spacing_mm, strict=False))
    indices = []
    for span, mm, length in zip(spans, spacing_mm, mask.shape, strict=False):
        half_side = (0.5 + MARGIN_FRACTION) * side_mm / mm + MARGIN_PIXELS
        first = math.ceil(span.mean() - half_side)
        indices.append(np.arange(first, span.sum() - first + 1).clip(0, length - 1))
    return indices


def _subsample_crops(crops: list[Crop]) -> list[Crop]:
    return crops[:: math.ceil(len(crops) / MAX_SLICE_COUNT)]


def _resize_crop(pixels: np.ndarray, side: int) -> np.ndarray:
    tensor = torch.from_numpy(np.array(pixels, np.float32, order="C"))[None]
    return functional.interpolate(tensor, (side, side), mode="bilinear", antialias=True)[0].numpy()
