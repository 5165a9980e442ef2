"""Writes a predicted label map as a DICOM SEG that refers to its source series."""

import logging
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from pydicom.dataset import Dataset
from pydicom.uid import generate_uid

from fedrad_client.dicom.headers import get_functional_group, open_dataset
from fedrad_client.dicom.series import Series
from fedrad_common import __version__
from fedrad_common.errors import InvalidInputError
from fedrad_common.reporting.colors import get_label_colors
from fedrad_common.storage import write_atomically

log = logging.getLogger("fedrad")

SERIES_NUMBER = 900
_SERIES_UID_KEYWORDS = ("SeriesInstanceUID", "StudyInstanceUID", "FrameOfReferenceUID")
# Type 2 attributes must be present, even if empty. Anonymisers often remove them.
_TYPE_2_KEYWORDS = (
    "PatientID",
    "PatientName",
    "PatientBirthDate",
    "PatientSex",
    "AccessionNumber",
    "StudyID",
    "StudyDate",
    "StudyTime",
)


def write_seg(
    path: Path, series: Series, label_map: np.ndarray, names: Sequence[str], model_name: str
) -> None:
    """Write a binary SEG with one segment for each of `names`.

    `label_map` has the shape of the series' grid, and numbers `names` from 1. Raises
    `InvalidInputError` if the series lacks an attribute that a SEG must copy.
    """
    import highdicom  # slow to import, because of its code dictionaries
    from pydicom.sr.codedict import codes

    stack = series.stack
    source_images = _read_source_images(series)
    slice_indices = np.rint(stack.slice_coordinates).astype(int)
    frames = label_map.T[slice_indices[np.argsort(stack.order)]]

    algorithm = highdicom.AlgorithmIdentificationSequence(
        "fedrad", codes.DCM.ArtificialIntelligence, __version__
    )
    segments = [
        highdicom.seg.SegmentDescription(
            segment_number=number,
            segment_label=name.replace("\\", "/")[:64],
            # A study has label names but no codes, so the most general code is used.
            segmented_property_category=codes.SCT.Tissue,
            segmented_property_type=codes.SCT.Tissue,
            algorithm_type="AUTOMATIC",
            algorithm_identification=algorithm,
            display_color=highdicom.color.CIELabColor.from_rgb(*color),
        )
        for number, (name, color) in enumerate(zip(names, get_label_colors(names), strict=True), 1)
    ]
    try:
        with warnings.catch_warnings(action="ignore"):  # about the format of PatientName
            seg = highdicom.seg.Segmentation(
                source_images=source_images,
                pixel_array=frames,
                segmentation_type="BINARY",
                segment_descriptions=segments,
                series_instance_uid=highdicom.UID(),
                series_number=SERIES_NUMBER,
                sop_instance_uid=highdicom.UID(),
                instance_number=1,
                manufacturer="fedrad",
                manufacturer_model_name=model_name,
                software_versions=__version__,
                device_serial_number="0",
                omit_empty_frames=bool(frames.any()),
                series_description="fedrad prediction, for research only",
                specific_character_set="ISO_IR 192",
            )
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InvalidInputError(
            f"{series.name} lacks an attribute that a SEG requires ({error})",
            "Use `--format nifti`.",
        ) from error
    with write_atomically(path, durable=False) as temporary_path:
        seg.save_as(temporary_path)


def _read_source_images(series: Series) -> list[Dataset]:
    """Read the series' headers, and add the required attributes that anonymisation removed."""
    images = [open_dataset(file, stop_before_pixels=True) for file in series.files]
    for image in images:
        _add_instance_attributes(image, series)
    for keyword in _SERIES_UID_KEYWORDS:
        if not images[0].get(keyword):
            log.warning("The %s has no %s, so one is generated for its SEG.", series.name, keyword)
            first_instance_uid = min(image.SOPInstanceUID for image in images)
            new_uid = generate_uid(entropy_srcs=[keyword, first_instance_uid])
            for image in images:
                setattr(image, keyword, new_uid)
    return images


def _add_instance_attributes(image: Dataset, series: Series) -> None:
    for keyword in ("SOPClassUID", "SOPInstanceUID"):
        value = image.get(keyword) or image.file_meta.get(f"MediaStorage{keyword}")
        if not value:
            raise InvalidInputError(
                f"{series.name} has no {keyword}, so a SEG cannot refer to its slices",
                "Export it with its UIDs, or use `--format nifti`.",
            )
        setattr(image, keyword, value)
    for keyword in _TYPE_2_KEYWORDS:
        image.setdefault(keyword, None)
    measures = image
    frames = image.get("PerFrameFunctionalGroupsSequence")
    if frames:
        # highdicom looks for these sequences only in the shared functional groups.
        (shared,) = image.get("SharedFunctionalGroupsSequence") or [Dataset()]
        for keyword in ("PixelMeasuresSequence", "PlaneOrientationSequence"):
            setattr(shared, keyword, [get_functional_group(image, frames[0], keyword)])
        image.SharedFunctionalGroupsSequence = [shared]
        measures = shared.PixelMeasuresSequence[0]
    measures.setdefault("SliceThickness", f"{series.stack.grid.spacing_mm[2]:.6g}")
