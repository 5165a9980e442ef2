"""Writes a `Prediction` to files: its label map on the scan's own grid, and its overlay."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from fedrad_client.data.cases import Case
from fedrad_client.dicom.seg_writer import write_seg
from fedrad_client.dicom.series import Series
from fedrad_client.imaging.image_files import write_nifti
from fedrad_client.imaging.resampling import (
    SHEAR_TOLERANCE_VOXELS,
    compute_shear_voxels,
    remove_shear,
    resample_volume,
)
from fedrad_client.imaging.volume import Volume
from fedrad_client.tasks.overlay import save_overlay
from fedrad_client.tasks.prediction import LabelMap, Prediction, ResultRows
from fedrad_common.errors import InvalidInputError, UserError

OutputFormat = Literal["nifti", "dicom-seg"]


def get_overlay_path(output_directory: Path, case_id: str) -> Path:
    """Return where the overlay of a case is written."""
    return output_directory / "overlays" / f"{case_id}.png"


@dataclass(frozen=True)
class PredictionWriter:
    """Writes the predictions of the study `study_name` into `output_directory`."""

    output_directory: Path
    output_format: OutputFormat
    study_name: str

    def check_overwrite(self, case: Case) -> None:
        """Raise `UserError` if the label map of `case` would replace anything but a prediction.

        A label map has the name of its case, as do the case's scan and mask.
        """
        path = self._get_label_map_path(case)
        if path.exists() and not get_overlay_path(self.output_directory, case.id).exists():
            raise UserError(f"{path} exists, and is not a prediction. Specify another `--out`.")

    def check_format(self, case: Case) -> None:
        """Raise `InvalidInputError` if `output_format` cannot represent a label map of `case`."""
        if self.output_format == "dicom-seg" and not isinstance(case.images[0], Series):
            raise InvalidInputError(
                "it is not DICOM, so no SEG can refer to it", "Use `--format nifti`."
            )

    def write_prediction(self, prediction: Prediction, case: Case) -> ResultRows:
        """Write the files of one case, and return its rows of `predictions.csv`."""
        rows = prediction.rows
        if prediction.label_map:
            mask = self._write_label_map(prediction.label_map, case)
            if prediction.label_map.reports_volumes:
                # Measured after resampling, so that the table agrees with the file.
                voxel_ml = abs(np.linalg.det(mask.affine)) / 1000
                volumes = {
                    f"{name}_ml": round(np.count_nonzero(mask.voxels == label) * voxel_ml, 4)
                    for label, name in enumerate(prediction.label_map.names, start=1)
                }
                rows = [row | volumes for row in rows]
        if prediction.overlay:
            save_overlay(get_overlay_path(self.output_directory, case.id), prediction.overlay)
        return rows

    def _get_label_map_path(self, case: Case) -> Path:
        suffix = ".dcm" if self.output_format == "dicom-seg" else ".nii.gz"
        return self.output_directory / f"{case.id}{suffix}"

    def _write_label_map(self, label_map: LabelMap, case: Case) -> Volume:
        """Write `label_map`, and return its mask on the grid of the file."""
        source, grid = case.images[0], label_map.original_grid
        path = self._get_label_map_path(case)
        if compute_shear_voxels(grid) <= SHEAR_TOLERANCE_VOXELS:
            mask = Volume(label_map.mask.orient_like(grid).voxels, grid.affine)
        else:
            mask = resample_volume(label_map.mask, grid, linear=False)
        if self.output_format == "dicom-seg":
            assert isinstance(source, Series)  # by `check_format`
            write_seg(path, source, mask.voxels[0], label_map.names, self.study_name)
            return mask
        if isinstance(source, Series):  # the grid of `fedrad convert`: few tools support shear
            mask = remove_shear(mask, linear=False)
        write_nifti(path, Volume(label_map.to_file_values(mask.voxels), mask.affine))
        return mask
