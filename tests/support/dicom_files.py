"""Write DICOM series, SEG and RTSTRUCT objects, independently of fedrad's DICOM code."""

import copy
import warnings

import gdcm
import highdicom
import numpy as np
from pydicom import Dataset, FileMetaDataset, dcmread, uid
from pydicom.sr.codedict import codes

AXIAL = (1, 0, 0, 0, 1, 0)


def create_dataset(**elements):
    dataset = Dataset()
    dataset.update(elements)
    return dataset


def save_dataset(dataset, path):
    if not hasattr(dataset, "file_meta"):
        dataset.file_meta = FileMetaDataset()
        dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path


def make_series(slices, *, positions=None, spacing=(0.8, 0.6), orientation=AXIAL, **elements):
    """Return one dataset per slice of `slices`, stored values of shape (slice, row, column).

    `spacing` is in mm between rows, then between columns. `elements` override the defaults.
    """
    shared = {
        "SOPClassUID": uid.MRImageStorage,
        "Modality": "MR",
        "PatientID": "P1",
        "PatientName": "Test^Phantom",
        **dict.fromkeys(("PatientBirthDate", "PatientSex", "AccessionNumber", "StudyID"), ""),
        **dict.fromkeys(("StudyDate", "StudyTime"), ""),
        "StudyInstanceUID": uid.generate_uid(entropy_srcs=[elements.get("PatientID", "P1")]),
        "SeriesInstanceUID": uid.generate_uid(),
        "FrameOfReferenceUID": uid.generate_uid(),
        "SeriesNumber": 1,
        "SeriesDescription": "ax T1",
        "ImageType": ["ORIGINAL", "PRIMARY"],
        "ImageOrientationPatient": [f"{n:.8f}" for n in orientation],
        "PixelSpacing": list(spacing),
        "SliceThickness": 2,
    } | elements
    if positions is None:
        positions = [(-7, 11, 30 + 2 * index) for index in range(len(slices))]
    series, dtype = [], np.int16 if np.min(slices) < 0 else np.uint16
    for number, (pixels, position) in enumerate(zip(slices, positions, strict=True), start=1):
        dataset = create_dataset(**shared, InstanceNumber=number)
        dataset.ImagePositionPatient = [f"{mm:.5f}" for mm in position]
        dataset.set_pixel_data(np.ascontiguousarray(pixels, dtype), "MONOCHROME2", 16)
        series.append(dataset)
    return series


def write_series(directory, series):
    """Write a series under shuffled file names, and return the paths in slice order."""
    names = np.random.default_rng(0).permutation(len(series))
    return [
        save_dataset(dataset, directory / f"IM{name}")
        for dataset, name in zip(series, names, strict=True)
    ]


def compress_to_jpeg_lossless(path):
    """Re-encode a file in place as JPEG Lossless, with GDCM."""
    reader, converter, writer = (
        gdcm.ImageReader(),
        gdcm.ImageChangeTransferSyntax(),
        gdcm.ImageWriter(),
    )
    reader.SetFileName(str(path))
    assert reader.Read()
    converter.SetTransferSyntax(gdcm.TransferSyntax(gdcm.TransferSyntax.JPEGLosslessProcess14_1))
    converter.SetInput(reader.GetImage())
    assert converter.Change()
    writer.SetFileName(f"{path}.jpeg")
    writer.SetFile(reader.GetFile())
    writer.SetImage(converter.GetOutput())
    assert writer.Write()
    # GDCM rewrites the geometry, so only its pixels are taken.
    dataset, compressed = dcmread(path), dcmread(f"{path}.jpeg")
    dataset["PixelData"] = compressed["PixelData"]
    dataset.file_meta.TransferSyntaxUID = uid.JPEGLosslessSV1
    save_dataset(dataset, path)
    path.with_name(f"{path.name}.jpeg").unlink()


def convert_to_enhanced(series):
    """Return one multi-frame object, with a position and a rescale slope per frame."""
    dataset, first = copy.deepcopy(series[0]), series[0]
    dataset.SOPClassUID = uid.EnhancedMRImageStorage
    for keyword in ("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing"):
        del dataset[keyword]
    dataset.SharedFunctionalGroupsSequence = [
        create_dataset(
            PlaneOrientationSequence=[
                create_dataset(ImageOrientationPatient=first.ImageOrientationPatient)
            ],
            PixelMeasuresSequence=[
                create_dataset(PixelSpacing=first.PixelSpacing, SliceThickness=2)
            ],
        )
    ]
    dataset.PerFrameFunctionalGroupsSequence = [
        create_dataset(
            PlanePositionSequence=[create_dataset(ImagePositionPatient=frame.ImagePositionPatient)],
            PixelValueTransformationSequence=[
                create_dataset(RescaleSlope=frame.get("RescaleSlope", 1), RescaleIntercept=0)
            ],
        )
        for frame in series
    ]
    dataset.set_pixel_data(np.stack([frame.pixel_array for frame in series]), "MONOCHROME2", 16)
    return dataset


def make_seg(series, masks, kind="BINARY", pixels=None, **options):
    """Return a SEG object. `masks` maps names to arrays of shape (slice, row, column)."""
    segments = [
        highdicom.seg.SegmentDescription(number, name, codes.SCT.Tissue, codes.SCT.Tissue, "MANUAL")
        for number, name in enumerate(masks, start=1)
    ]
    if pixels is None:
        pixels = np.stack(list(masks.values()), axis=-1).astype(np.uint8)
    with warnings.catch_warnings(action="ignore"):
        return highdicom.seg.Segmentation(
            series,
            pixels,
            kind,
            segments,
            uid.generate_uid(),
            9,
            uid.generate_uid(),
            1,
            *"abcd",
            **options,
        )


def make_rtstruct(series, contours, *, has_matching_uids=True):
    """Return an RTSTRUCT object.

    `contours` maps names to pairs of a slice index and a polygon of (column, row) points.
    """
    first = series[0]
    row_direction, column_direction = np.reshape(first.ImageOrientationPatient, (2, 3)).astype(
        float
    )
    axes = np.array(
        [
            row_direction * float(first.PixelSpacing[1]),
            column_direction * float(first.PixelSpacing[0]),
        ]
    )

    def create_contour(index, polygon):
        points = np.array(series[index].ImagePositionPatient, float) + np.array(polygon) @ axes
        return create_dataset(
            ContourGeometricType="CLOSED_PLANAR", ContourData=[f"{mm:.4f}" for mm in points.flat]
        )

    def choose_uid(value):
        return value if has_matching_uids else uid.generate_uid()

    referenced_series = [create_dataset(SeriesInstanceUID=choose_uid(first.SeriesInstanceUID))]
    return create_dataset(
        SOPClassUID=uid.RTStructureSetStorage,
        SOPInstanceUID=uid.generate_uid(),
        Modality="RTSTRUCT",
        PatientID=first.PatientID,
        StudyInstanceUID=choose_uid(first.StudyInstanceUID),
        SeriesInstanceUID=uid.generate_uid(),
        ReferencedFrameOfReferenceSequence=[
            create_dataset(
                FrameOfReferenceUID=choose_uid(first.FrameOfReferenceUID),
                RTReferencedStudySequence=[
                    create_dataset(RTReferencedSeriesSequence=referenced_series)
                ],
            )
        ],
        StructureSetROISequence=[
            create_dataset(ROINumber=n, ROIName=name) for n, name in enumerate(contours, 5)
        ],
        ROIContourSequence=[
            create_dataset(
                ReferencedROINumber=n, ContourSequence=[create_contour(*pair) for pair in pairs]
            )
            for n, pairs in enumerate(contours.values(), 5)
        ][::-1],
    )


def make_box_contours(mask):
    """Return the contour on each slice of a box-shaped mask of shape (slice, row, column)."""
    indices = np.argwhere(mask)
    (_, top, left), (_, bottom, right) = indices.min(axis=0) - 0.5, indices.max(axis=0) + 0.5
    corners = [(left, top), (right, top), (right, bottom), (left, bottom)]
    return [(index, corners) for index in np.unique(indices[:, 0])]
