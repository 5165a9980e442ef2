"""DICOM SEG and RTSTRUCT objects as masks of the series that they refer to."""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from pydicom.dataset import Dataset

from fedrad_client.dicom.headers import Plane, get_functional_group, open_dataset, parse_planes
from fedrad_client.dicom.pixels import decode_frames
from fedrad_client.dicom.series import Series
from fedrad_client.dicom.stack import ON_SLICE_TOLERANCE_GAPS, compute_plane_affine
from fedrad_client.imaging.image_files import translate_read_errors, validate_shape
from fedrad_client.imaging.references import FileReference, Structure
from fedrad_client.imaging.resampling import resample_mask
from fedrad_client.imaging.volume import LPS_TO_RAS, Grid, Volume
from fedrad_common.errors import InvalidInputError

# A SEG whose slice spacing exceeds the series' largest gap by this factor has a grid of its own.
MAX_SLICE_SPACING_RATIO = 1.5

type _Frames = list[tuple[Plane, np.ndarray]]  # each with its Boolean mask [row, column]


@dataclass(frozen=True, eq=False)
class _DicomMask(FileReference):
    path: Path
    series: Series

    @property
    def files(self) -> list[Path]:
        return [self.path]

    def _get_read_options(self) -> tuple[object, ...]:
        return (self.series.first_header.series_uid,)


class Seg(_DicomMask):
    """A reference to a binary, fractional or label map SEG of `series`."""

    def list_structures(self, grid: Grid) -> list[Structure]:
        """Return one structure per segment. Fractional values are thresholded at one half."""
        with translate_read_errors(self.name):
            dataset = open_dataset(self.path)
            planes = parse_planes(dataset)
            frame_groups = dataset.PerFrameFunctionalGroupsSequence
            measures = get_functional_group(dataset, frame_groups[0], "PixelMeasuresSequence")
            step_mm = float(measures.get("SpacingBetweenSlices") or 0)
            is_label_map = dataset.SegmentationType == "LABELMAP"
            threshold = dataset.get("MaximumFractionalValue", 0) / 2
            identifications = (
                get_functional_group(dataset, groups, "SegmentIdentificationSequence")
                for groups in frame_groups
            )
            frame_segments = [item.get("ReferencedSegmentNumber") for item in identifications]
            names = {item.SegmentNumber: str(item.SegmentLabel) for item in dataset.SegmentSequence}

        def read_mask(number: int) -> np.ndarray:
            # Only this segment's frames are decoded: a SEG may have a hundred segments.
            indices = [
                index
                for index, segment in enumerate(frame_segments)
                if is_label_map or segment == number
            ]
            with translate_read_errors(self.name):
                validate_shape(self.name, (dataset.Columns, dataset.Rows, len(indices) or 1))
                frames = [
                    (planes[index], pixels == number if is_label_map else pixels > threshold)
                    for index, pixels in zip(indices, decode_frames(dataset, indices), strict=True)
                ]
            volume = self._stack_on_series_grid(frames, step_mm)
            if volume is None:
                volume = self._stack_on_own_grid(frames, planes, step_mm)
            return resample_mask(volume, grid, f"{names[number]!r} in {self.name}")

        return [
            Structure(partial(read_mask, number), name) for number, name in names.items() if number
        ]

    def _stack_on_series_grid(self, frames: _Frames, step_mm: float) -> Volume | None:
        """Stack frames that coincide with slices of the series. Return None if any does not."""
        stack = self.series.stack
        largest_gap_mm = np.diff(stack.slice_coordinates).max() * stack.grid.spacing_mm[2]
        if frames and step_mm > MAX_SLICE_SPACING_RATIO * largest_gap_mm:
            return None
        slices = stack.create_empty_mask()
        for plane, mask in frames:
            affine = compute_plane_affine(plane)
            corners = Grid((*mask.shape[::-1], 1), affine).corners
            coordinates = stack.to_grid_coordinates((affine @ corners)[:3].T)
            index = stack.find_slice(coordinates[:, 2])
            is_aligned = np.abs(coordinates[:, :2] - corners[:2].T).max() < ON_SLICE_TOLERANCE_GAPS
            if index is None or not is_aligned or mask.shape != slices.shape[1:]:
                return None
            slices[index] |= mask
        return stack.to_volume(slices)

    def _stack_on_own_grid(
        self, frames: _Frames, all_planes: list[Plane], step_mm: float
    ) -> Volume:
        """Stack the frames of a cropped or resampled SEG. Omitted frames are empty."""
        first_plane, first_mask = frames[0]
        normal = compute_plane_affine(first_plane)[:3, 2]
        if not step_mm:
            heights_mm = np.unique(np.round([normal @ plane.position for plane in all_planes], 2))
            step_mm = min(filter(None, [*np.diff(heights_mm), first_plane.thickness]), default=1.0)
        affine = compute_plane_affine(first_plane, step_mm)
        positions = np.array([[*plane.position, 1] for plane, _ in frames]).T
        coordinates = np.linalg.solve(affine, positions)[:3]
        indices = np.rint(coordinates[2]).astype(int)
        if np.abs(coordinates - np.outer([0, 0, 1], indices)).max() > ON_SLICE_TOLERANCE_GAPS:
            raise InvalidInputError(
                f"the frames of {self.name} are neither on the slices of {self.series.name} "
                f"({self.series.stack.grid}) nor on a uniform grid",
                "Export it again on the slices of the scan.",
            )
        shape = (int(np.ptp(indices)) + 1, *first_mask.shape)
        validate_shape(self.name, shape)
        slices = np.zeros(shape, bool)
        for index, (_, mask) in zip(indices - indices.min(), frames, strict=True):
            slices[index] |= mask
        affine[:3, 3] += affine[:3, 2] * indices.min()
        return Volume(slices.T[None], LPS_TO_RAS @ affine)


class RtStruct(_DicomMask):
    """A reference to an RTSTRUCT of `series`."""

    def list_structures(self, grid: Grid) -> list[Structure]:
        """Return one structure per ROI, rasterised from its closed contours."""
        with translate_read_errors(self.name):
            dataset = open_dataset(self.path)
            contours_by_roi: dict[int, list[Dataset]] = defaultdict(list)
            for roi in dataset.ROIContourSequence:
                contours_by_roi[roi.ReferencedROINumber] += [
                    contour
                    for contour in roi.get("ContourSequence", [])
                    if contour.ContourGeometricType.startswith("CLOSED")
                ]
            structures = []
            for roi in dataset.StructureSetROISequence:
                name = str(roi.get("ROIName") or f"ROI {roi.ROINumber}")
                read_mask = partial(self._rasterize_roi, name, contours_by_roi[roi.ROINumber], grid)
                structures.append(Structure(read_mask, name))
            return structures

    def _rasterize_roi(self, name: str, contours: list[Dataset], grid: Grid) -> np.ndarray:
        stack = self.series.stack
        slices = stack.create_empty_mask()
        for contour in contours:
            with translate_read_errors(self.name):
                points_lps = np.array(contour.ContourData, float).reshape(-1, 3)
            coordinates = stack.to_grid_coordinates(points_lps)
            polygon = coordinates[:, :2]
            overlaps = (polygon.max(axis=0) > -1) & (polygon.min(axis=0) < stack.grid.size[:2])
            index = stack.find_slice(coordinates[:, 2])
            if index is None or not overlaps.all():
                raise InvalidInputError(
                    f"a contour of {name!r} in {self.name}, at {points_lps[0].round(1).tolist()} "
                    f"mm (LPS), is not on a slice of {self.series.name} ({stack.grid})",
                    "Check that it was drawn on this series, and that no slices are missing.",
                )
            # A contour within another is a hole.
            slices[index] ^= rasterize_polygon(polygon, slices.shape[1:])
        return resample_mask(stack.to_volume(slices), grid, f"{name!r} in {self.name}")


def rasterize_polygon(polygon: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return a mask [row, column] of the pixels whose centres are inside, by the even-odd rule.

    `polygon` has shape (vertex_count, 2), as (column, row).
    """
    polygon = polygon.round(8)  # rounding error must not decide about a centre on an edge
    (x0, y0), (x1, y1) = polygon.T, np.roll(polygon, -1, axis=0).T
    rows = np.arange(max(np.ceil(y0.min()), 0), min(y0.max() + 1, shape[0]), dtype=int)
    row, edge = np.nonzero((y0 <= rows[:, None]) != (y1 <= rows[:, None]))
    crossing_x = x0[edge] + (rows[row] - y0[edge]) * (x1 - x0)[edge] / (y1 - y0)[edge]
    toggles = np.zeros((len(rows), shape[1] + 1), bool)
    np.logical_xor.at(toggles, (row, np.ceil(crossing_x).clip(0, shape[1]).astype(int)), True)
    mask = np.zeros(shape, bool)
    mask[rows] = np.logical_xor.accumulate(toggles, axis=1)[:, :-1]
    return mask
