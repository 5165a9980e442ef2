"""Masks in image files: label maps, binary masks of one structure, and 3D Slicer segmentations."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from fedrad_client.imaging.image_files import ImageFile, read_header_fields
from fedrad_client.imaging.references import Structure
from fedrad_client.imaging.resampling import require_same_grid, resample_mask
from fedrad_client.imaging.volume import Grid, Volume
from fedrad_common.errors import InvalidInputError

INTEGER_TOLERANCE = 1e-3


class _SlicerSegment(NamedTuple):
    name: str
    layer: int
    value: int


@dataclass(frozen=True, eq=False)
class MaskFile(ImageFile):
    """A reference to a mask in a NIfTI, NRRD or MetaImage file."""

    structure_name: str | None = None  # set for a binary mask of one structure
    value_names: Mapping[int, str] = field(default_factory=dict)  # for a label map
    allows_resampling: bool = False  # False: a grid that differs from the scan's is an error

    def list_structures(self, grid: Grid) -> list[Structure]:
        """Return the named structure, the Slicer segments, or one structure per label value."""
        if self.structure_name:
            # The file is not read yet: some tools write a hundred such masks per scan.
            return [Structure(partial(self._read_binary_mask, grid), self.structure_name)]
        segments = self._read_slicer_segments()
        if segments:
            # Slicer crops a segmentation to its content, so a different grid is expected.
            layers = self.read_volume()
            return [
                Structure(partial(self._extract_mask, layers, layer, value, grid), name)
                for name, layer, value in segments
            ]
        volume, values = self._read_label_map(grid)
        return [
            Structure(
                partial(self._extract_mask, volume, 0, value, grid),
                self.value_names.get(value),
                value,
            )
            for value in sorted({*values, *self.value_names})
        ]

    def _get_read_options(self) -> tuple[object, ...]:
        return self.structure_name, self.value_names, self.allows_resampling

    def _read_binary_mask(self, grid: Grid) -> np.ndarray:
        volume, values = self._read_label_map(grid)
        if len(values) > 1:
            raise InvalidInputError(
                f"{self.name} should be a binary mask of {self.structure_name}, "
                f"but has {len(values)} non-zero values",
                "Save one binary mask for each structure, or one label map for the case.",
            )
        return self._extract_mask(volume, 0, values[0] if values else 1, grid)

    def _extract_mask(self, volume: Volume, layer: int, value: int, grid: Grid) -> np.ndarray:
        if layer >= len(volume.voxels):
            raise InvalidInputError(
                f"{self.name} lacks layer {layer}, which its header refers to", "Save it again."
            )
        mask = Volume(volume.voxels[layer : layer + 1] == value, volume.affine)
        return resample_mask(mask, grid, self.name)

    def _read_label_map(self, grid: Grid) -> tuple[Volume, list[int]]:
        """Return the label map and its sorted non-zero values."""
        volume = self.read_volume()
        # Only its name links the file to a scan, so a different grid suggests a different scan.
        if not self.allows_resampling:
            remedy = (
                "Check that it belongs to this scan. If it does, set `resample_masks: true` in "
                "site.yaml to resample it by world position."
            )
            require_same_grid(volume, grid, f"the mask {self.name}", remedy)
        if len(volume.voxels) > 1:
            raise InvalidInputError(
                f"the mask has {len(volume.voxels)} channels", "Merge them into one."
            )
        voxels = volume.voxels[0].T
        values = np.unique(voxels[voxels != 0])
        if voxels.dtype.kind == "f":
            if not (np.abs(values - np.rint(values)) <= INTEGER_TOLERANCE).all():
                raise InvalidInputError(
                    "the mask has non-integer values",
                    "Save it as a label map, and resample it only by nearest neighbour.",
                )
            volume = Volume(np.rint(volume.voxels), volume.affine)
            values = np.rint(values)
        return volume, sorted({int(value) for value in values} - {0})

    def _read_slicer_segments(self) -> list[_SlicerSegment]:
        fields = read_header_fields(self.path)
        matches = (re.fullmatch(r"Segment(\d+)_Name", key) for key in fields)
        numbers = [match[1] for match in matches if match]
        return [
            _SlicerSegment(
                name=fields[f"Segment{number}_Name"],
                # Older files have one layer per segment, and neither of these fields.
                layer=int(fields.get(f"Segment{number}_Layer", number)),
                value=int(fields.get(f"Segment{number}_LabelValue", 1)),
            )
            for number in sorted(numbers, key=int)
        ]
