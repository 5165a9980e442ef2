"""The header fields of one DICOM file. Positions are in DICOM's LPS millimetres."""

from pathlib import Path
from typing import Any, Literal, NamedTuple

import pydicom
from pydantic import BaseModel
from pydicom import uid
from pydicom.dataset import Dataset

from fedrad_client.imaging.image_files import translate_read_errors, validate_shape
from fedrad_common.errors import InvalidInputError

# Real exports often violate the standard's rules for text values, which do not affect geometry.
pydicom.config.settings.reading_validation_mode = pydicom.config.IGNORE

_SCAN_SOP_CLASSES = (
    uid.CTImageStorage,
    uid.MRImageStorage,
    uid.EnhancedCTImageStorage,
    uid.EnhancedMRImageStorage,
)
_FIRST_TAG_GROUPS = (b"\x02\x00", b"\x08\x00")  # the start of a file that has no preamble
MAX_SAMPLE_POINT_COUNT = 8

Point = tuple[float, float, float]


class Plane(NamedTuple):
    """The geometry and the rescale parameters of one frame. Lengths are in millimetres."""

    position: Point
    orientation: tuple[float, float, float, float, float, float]
    spacing: tuple[float, float]  # between rows, then between columns
    thickness: float
    slope: float
    intercept: float


class Header(BaseModel):
    """The fields that group files into series, and match masks to them.

    Headers are cached as JSON, so changing a field requires a new `CACHE_VERSION`.
    """

    kind: Literal["image", "seg", "rtstruct", "other"]
    skip_reason: str = ""  # set if `kind` is "other"
    patient_id: str
    study_uid: str
    series_uid: str
    series_number: str
    instance_uid: str
    instance_number: int | None
    accession_number: str
    frame_of_reference_uid: str
    modality: str
    description: str
    # Of an image:
    size: tuple[int, int] = (0, 0)  # columns, rows
    planes: list[Plane] = []
    is_compressed: bool = False
    # Of a SEG or an RTSTRUCT:
    referenced_uids: list[str] = []  # of series and instances
    sample_points: list[Point] = []  # a few positions in its slices


def open_dataset(path: Path, **options: Any) -> Dataset:
    """Read a DICOM file, which may lack the preamble and the file meta information.

    `options` are passed to `pydicom.dcmread`.
    """
    dataset = pydicom.dcmread(path, force=True, **options)
    if "TransferSyntaxUID" not in dataset.file_meta:
        is_implicit = dataset.original_encoding[0]
        dataset.file_meta.TransferSyntaxUID = (
            uid.ImplicitVRLittleEndian if is_implicit else uid.ExplicitVRLittleEndian
        )
    return dataset


def read_header(path: Path) -> Header | None:
    """Read the header of a file, or return None if the file is not DICOM.

    Raises `InvalidInputError` if the file has the `DICM` prefix but is corrupt.
    """
    with path.open("rb") as file:
        start = file.read(132)
    has_prefix = start[128:] == b"DICM"
    if not has_prefix and not start.startswith(_FIRST_TAG_GROUPS):
        return None
    try:
        with translate_read_errors(path.name):
            dataset = open_dataset(path, stop_before_pixels=True)
            is_dicom = has_prefix or "SOPClassUID" in dataset
            return _parse_header(dataset, path.name) if is_dicom else None
    except InvalidInputError:
        if has_prefix:
            raise
        return None


def get_functional_group(dataset: Dataset, frame: Dataset, keyword: str) -> Dataset:
    """Return the item of the sequence `keyword` in the per-frame groups, or in the shared ones.

    Falls back to `dataset`, because a single-frame object has the same attributes at its top level.
    """
    for groups in (frame, *dataset.get("SharedFunctionalGroupsSequence", [])):
        if groups.get(keyword):
            return groups[keyword][0]
    return dataset


def parse_planes(dataset: Dataset) -> list[Plane]:
    """Return one plane per frame, or none if any frame lacks its position or geometry."""
    frames = dataset.get("PerFrameFunctionalGroupsSequence") or [Dataset()]
    if len(frames) != int(dataset.get("NumberOfFrames") or 1):
        return []
    planes = []
    for frame in frames:
        position = get_functional_group(dataset, frame, "PlanePositionSequence")
        orientation = get_functional_group(dataset, frame, "PlaneOrientationSequence")
        measures = get_functional_group(dataset, frame, "PixelMeasuresSequence")
        rescale = get_functional_group(dataset, frame, "PixelValueTransformationSequence")
        vectors = (
            position.get("ImagePositionPatient"),
            orientation.get("ImageOrientationPatient"),
            measures.get("PixelSpacing"),
        )
        if [len(vector or ()) for vector in vectors] != [3, 6, 2]:
            return []
        scalars = (
            measures.get("SliceThickness") or 0,
            rescale.get("RescaleSlope") or 1,
            rescale.get("RescaleIntercept") or 0,
        )
        geometry = [tuple(map(float, vector)) for vector in vectors]
        planes.append(Plane._make([*geometry, *map(float, scalars)]))
    return planes


def _get_text(dataset: Dataset, *keywords: str) -> str:
    """Return the first non-empty value of the attributes `keywords`."""
    values = (str(dataset.get(keyword) or "").strip() for keyword in keywords)
    return next(filter(None, values), "")


def _get_sop_uid(dataset: Dataset, keyword: str) -> str:
    return _get_text(dataset, keyword) or dataset.file_meta.get(f"MediaStorage{keyword}", "")


def _parse_header(dataset: Dataset, file_name: str) -> Header:
    header = Header(
        kind="other",
        patient_id=_get_text(dataset, "PatientID", "PatientName", "StudyInstanceUID"),
        study_uid=_get_text(dataset, "StudyInstanceUID"),
        series_uid=_get_text(dataset, "SeriesInstanceUID"),
        series_number=_get_text(dataset, "SeriesNumber"),
        instance_uid=_get_sop_uid(dataset, "SOPInstanceUID"),
        instance_number=dataset.get("InstanceNumber") or None,
        accession_number=_get_text(dataset, "AccessionNumber"),
        frame_of_reference_uid=_get_text(dataset, "FrameOfReferenceUID"),
        modality=_get_text(dataset, "Modality").upper(),
        description=_get_text(dataset, "SeriesDescription", "ProtocolName"),
    )
    sop_class = uid.UID(_get_sop_uid(dataset, "SOPClassUID"))
    if sop_class == uid.RTStructureSetStorage:
        _set_rtstruct_fields(header, dataset)
    elif "SegmentSequence" in dataset and "Rows" in dataset:
        _set_seg_fields(header, dataset)
    else:
        _set_image_fields(header, dataset, sop_class, file_name)
    return header


def _set_image_fields(header: Header, dataset: Dataset, sop_class: uid.UID, file_name: str) -> None:
    """Set the fields of an image, or `skip_reason` if the file is not part of a scan."""
    image_type = _get_text(dataset, "ImageType").upper()
    if "LOCALIZER" in image_type or "SCOUT" in image_type:
        header.skip_reason = "a localiser"
        return
    if "MOSAIC" in image_type or dataset.get("SamplesPerPixel", 1) != 1:
        header.skip_reason = "a mosaic or colour image"
        return
    has_pixels = sop_class != uid.RTDoseStorage and "Rows" in dataset
    planes = parse_planes(dataset) if has_pixels else []
    if not planes:
        is_primary_scan = sop_class in _SCAN_SOP_CLASSES and "SECONDARY" not in image_type
        if is_primary_scan or sop_class == uid.SegmentationStorage:
            raise InvalidInputError(f"{file_name} has no size or position", "Export it again.")
        class_name = sop_class.name.removesuffix(" Storage") or "unknown SOP class"
        header.skip_reason = f"not a scan: {class_name}"
        return
    validate_shape(file_name, (dataset.Columns, dataset.Rows, len(planes)))
    header.kind = "image"
    header.size = (dataset.Columns, dataset.Rows)
    header.planes = planes
    transfer_syntax = dataset.file_meta.TransferSyntaxUID
    header.is_compressed = transfer_syntax not in uid.UncompressedTransferSyntaxes


def _set_seg_fields(header: Header, dataset: Dataset) -> None:
    header.kind = "seg"
    header.referenced_uids = _list_referenced_uids(dataset.get("ReferencedSeriesSequence", []))
    planes = parse_planes(dataset)[:MAX_SAMPLE_POINT_COUNT]
    header.sample_points = [plane.position for plane in planes]


def _set_rtstruct_fields(header: Header, dataset: Dataset) -> None:
    frames = dataset.get("ReferencedFrameOfReferenceSequence", [])
    header.kind = "rtstruct"
    header.referenced_uids = _list_referenced_uids(frames)
    header.frame_of_reference_uid = str(frames[0].get("FrameOfReferenceUID", "")) if frames else ""
    first_contours = [
        roi.ContourSequence[0] for roi in dataset.ROIContourSequence if roi.get("ContourSequence")
    ]
    closed_contours = [
        contour for contour in first_contours if contour.ContourGeometricType.startswith("CLOSED")
    ]
    points = (contour.ContourData[:3] for contour in closed_contours[:MAX_SAMPLE_POINT_COUNT])
    header.sample_points = [(float(x), float(y), float(z)) for x, y, z in points]


def _list_referenced_uids(items: list[Dataset]) -> list[str]:
    keywords = ("SeriesInstanceUID", "ReferencedSOPInstanceUID")
    elements = (element for item in items for element in item.iterall())
    return [str(element.value) for element in elements if element.keyword in keywords]
