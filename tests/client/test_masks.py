"""Every mask format gives the same label map."""

import json

import highdicom
import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.path import Path as Polygon

from fedrad_client.data.reading import read_label_map, read_labeled_scan, read_scan
from fedrad_client.dicom.masks import rasterize_polygon
from fedrad_client.dicom.seg_writer import write_seg
from fedrad_client.imaging.image_files import write_nifti
from fedrad_client.imaging.volume import Volume
from fedrad_client.sources.directory import DirectorySource
from fedrad_client.sources.options import SourceOptions
from fedrad_common.data_spec import ANY_DATA, DataSpec, LabelSchema
from fedrad_common.errors import InvalidInputError
from tests.support import dicom_files as dicom
from tests.support import scans

SCAN, MASK = scans.generate_case(size=(21, 19, 16))
LABEL_MAP = MASK.voxels[0].T  # [slice, row, column]
MASKS_BY_NAME = {"Tail": LABEL_MAP == 2, " HEAD": LABEL_MAP == 1}
SCHEMA = LabelSchema(scans.LABELS)
TILTED = (1, 0, 0, 0, 0.96, -0.28)


def get_only_case(directory, **source_options):
    listing = DirectorySource(directory, SourceOptions(**source_options)).list_cases(DataSpec())
    assert not listing.issues
    (case,) = listing.cases
    return case


def read_labels(directory, **source_options):
    case = get_only_case(directory, **source_options)
    return read_label_map(case, read_scan(case).grid, SCHEMA).T


@pytest.fixture
def series(tmp_path):
    series = dicom.make_series(SCAN.voxels[0].T)
    dicom.write_series(tmp_path / "IMAGES", series)
    return series


@pytest.fixture
def nifti_site(tmp_path):
    write_nifti(tmp_path / "images/a_1.nii.gz", SCAN)
    return tmp_path


@pytest.mark.parametrize("kind", ["BINARY", "FRACTIONAL", "LABELMAP"])
def test_a_seg_with_omitted_frames_is_read_exactly(tmp_path, series, kind):
    seg = dicom.make_seg(series, MASKS_BY_NAME, kind)
    assert seg.NumberOfFrames < len(series)
    dicom.save_dataset(seg, tmp_path / "seg")
    assert np.array_equal(read_labels(tmp_path), LABEL_MAP)


def test_frames_that_are_not_byte_aligned_keep_their_last_pixels(tmp_path, series):
    random_labels = np.random.default_rng(0).integers(3, size=LABEL_MAP.shape)
    dicom.save_dataset(
        dicom.make_seg(series, {"head": random_labels == 1, "tail": random_labels == 2}),
        tmp_path / "s",
    )
    assert np.array_equal(read_labels(tmp_path), random_labels)


def test_the_smaller_of_two_overlapping_structures_takes_precedence(tmp_path, series):
    dicom.save_dataset(
        dicom.make_seg(series, {"tail": LABEL_MAP == 2, "head": LABEL_MAP > 0}), tmp_path / "seg"
    )
    assert np.array_equal(read_labels(tmp_path), LABEL_MAP)


def test_a_cropped_seg_at_twice_the_resolution_is_resampled_by_position(tmp_path, series):
    fine = LABEL_MAP[1:, 1:, 2:].repeat(2, 0).repeat(2, 1).repeat(2, 2)
    corner = np.array([-7 + 0.6 * 1.75, 11 + 0.8 * 0.75, 30 + 2 * 15.25])
    volume = highdicom.Volume.from_attributes(
        array=fine[::-1],  # highdicom stacks against the normal
        image_position=corner.tolist(),
        image_orientation=dicom.AXIAL,
        pixel_spacing=(0.4, 0.3),
        spacing_between_slices=1,
        coordinate_system="PATIENT",
    )
    dicom.save_dataset(dicom.make_seg(series, ["head", "tail"], pixels=volume), tmp_path / "seg")
    assert np.array_equal(read_labels(tmp_path), LABEL_MAP)


def test_a_seg_outside_the_scan_is_rejected_with_both_grids(tmp_path):
    series = dicom.make_series(SCAN.voxels[0].T)
    dicom.write_series(tmp_path, series[: np.argwhere(LABEL_MAP)[:, 0].max() - 1])
    dicom.save_dataset(dicom.make_seg(series, MASKS_BY_NAME), tmp_path / "seg")
    with pytest.raises(InvalidInputError, match=r"21x19x6 voxels.* is outside the scan \(21x19x"):
        read_labels(tmp_path)


@pytest.mark.parametrize("has_matching_uids", [True, False])
def test_an_rtstruct_is_matched_to_its_series_by_uid_or_position(
    tmp_path, series, has_matching_uids
):
    interleaved_positions = [(-7, 11, 31 + 2 * index) for index in range(16)]
    dicom.write_series(
        tmp_path / "other",
        dicom.make_series(LABEL_MAP, positions=interleaved_positions, SeriesNumber=2),
    )
    contours = {name: dicom.make_box_contours(mask) for name, mask in MASKS_BY_NAME.items()}
    dicom.save_dataset(
        dicom.make_rtstruct(series, contours, has_matching_uids=has_matching_uids), tmp_path / "rs"
    )
    assert get_only_case(tmp_path).id == "P1_1"
    assert np.array_equal(read_labels(tmp_path), LABEL_MAP)


def test_a_ring_keeps_its_hole_and_its_volume(tmp_path):
    series = dicom.make_series(np.arange(3 * 90 * 120).reshape(3, 90, 120))
    dicom.write_series(tmp_path, series)
    angles = np.linspace(0, 2 * np.pi, 200, endpoint=False)
    circle = np.column_stack([np.cos(angles) / 0.6, np.sin(angles) / 0.8])
    ring = {"head": [(1, (58.3, 44.1) + circle * radius_mm) for radius_mm in (30, 18)]}
    dicom.save_dataset(dicom.make_rtstruct(series, ring), tmp_path / "rs")
    label_map = read_labels(tmp_path)
    assert (label_map[1, 44, 58], label_map[[0, 2]].sum()) == (0, 0)
    assert label_map.sum() * 0.6 * 0.8 == pytest.approx(np.pi * (30**2 - 18**2), rel=0.01)


@given(st.integers(0, 10**6))
def test_polygons_are_rasterized_as_in_matplotlib(seed):
    rng = np.random.default_rng(seed)
    polygon = rng.uniform(-8, 30, (rng.integers(3, 12), 2)).round(3) + 0.0004
    centres = np.indices((17, 23))[::-1].reshape(2, -1).T
    assert np.array_equal(
        rasterize_polygon(polygon, (17, 23)).ravel(), Polygon(polygon).contains_points(centres)
    )


def test_a_contour_between_slices_is_rejected(tmp_path, series):
    shifted = dicom.make_series(LABEL_MAP, positions=[(-7, 11, 31 + 2 * i) for i in range(16)])
    dicom.save_dataset(
        dicom.make_rtstruct(shifted, {"head": dicom.make_box_contours(LABEL_MAP == 1)}),
        tmp_path / "rs",
    )
    with pytest.raises(InvalidInputError, match="is not on a slice of series 1"):
        read_labels(tmp_path)


def test_a_misnamed_structure_is_not_treated_as_background(tmp_path, series):
    masks = {"Kopf": LABEL_MAP == 1, "tail": LABEL_MAP == 2, "BODY": LABEL_MAP >= 0}
    dicom.save_dataset(dicom.make_seg(series, masks), tmp_path / "seg")
    with pytest.raises(InvalidInputError, match="no structure named head, but has 'Kopf', 'BODY'"):
        read_labels(tmp_path)
    assert np.array_equal(read_labels(tmp_path, structures={"Head": ["kopf"]}), LABEL_MAP)
    assert np.array_equal(
        read_labels(tmp_path, ignore_structures=["kopf", "body"]) > 0, LABEL_MAP == 2
    )


def test_two_masks_of_one_label_are_rejected_unless_one_is_excluded(tmp_path, series):
    dicom.save_dataset(dicom.make_seg(series, MASKS_BY_NAME), tmp_path / "first")
    dicom.save_dataset(dicom.make_seg(series, {"head": LABEL_MAP > 0}), tmp_path / "old/second")
    with pytest.raises(InvalidInputError, match="both first and second contain head"):
        read_labels(tmp_path)
    assert np.array_equal(read_labels(tmp_path, exclude=["old/second"]), LABEL_MAP)


@pytest.mark.parametrize("form", ["classic", "enhanced", "tilted and non-uniform", "empty"])
def test_a_written_seg_refers_to_its_series_and_round_trips(tmp_path, form):
    irregular_geometry = {
        "orientation": TILTED,
        "positions": [(0, 0, max(2 * i, 4 * i - 12)) for i in range(16)],
    }
    series = dicom.make_series(
        SCAN.voxels[0].T, **irregular_geometry if form == "tilted and non-uniform" else {}
    )
    labels = LABEL_MAP * (form != "empty")
    sources = [dicom.convert_to_enhanced(series[::-1])] if form == "enhanced" else series
    for dataset in sources:
        del dataset.StudyID  # as anonymisers do
    dicom.write_series(tmp_path, sources)
    (source,) = DirectorySource(tmp_path).list_cases(ANY_DATA).cases[0].images
    on_grid = sum(n * source.stack.to_volume(labels == n).voxels[0].astype("u1") for n in (1, 2))
    write_seg(tmp_path / "seg.dcm", source, on_grid, ["head", "tail"], "tiny")

    assert np.array_equal(read_labels(tmp_path), on_grid.T)
    seg = highdicom.seg.segread(tmp_path / "seg.dcm")
    assert seg.ReferencedSeriesSequence[0].SeriesInstanceUID == series[0].SeriesInstanceUID
    options = {"combine_segments": True, "assert_missing_frames_are_empty": True}
    if form == "enhanced":
        read_back = seg.get_pixels_by_source_frame(
            sources[0].SOPInstanceUID, range(16, 0, -1), **options
        )
    else:
        read_back = seg.get_pixels_by_source_instance([s.SOPInstanceUID for s in series], **options)
    assert np.array_equal(read_back, labels)


def test_a_seg_refers_to_slices_whose_other_uids_are_blank(tmp_path):
    blank_keywords = (
        "SeriesInstanceUID",
        "StudyInstanceUID",
        "FrameOfReferenceUID",
        "PatientID",
        "PatientName",
    )
    dicom.write_series(tmp_path, dicom.make_series(LABEL_MAP, **dict.fromkeys(blank_keywords, "")))
    (source,) = DirectorySource(tmp_path).list_cases(ANY_DATA).cases[0].images
    write_seg(tmp_path / "seg.dcm", source, LABEL_MAP.T, ["head", "tail"], "tiny")
    assert np.array_equal(read_labels(tmp_path), LABEL_MAP)


def test_dicom_and_nifti_give_the_same_canonical_scan(tmp_path):
    positions = [(12, -30, 7 + 1.5 * index) for index in range(16)]
    series = dicom.make_series(
        np.rint(SCAN.voxels[0].T),
        positions=positions,
        spacing=(1, 1),
        orientation=(-1, 0, 0, 0, -1, 0),
    )
    dicom.write_series(tmp_path / "dicom/images/x", series)
    write_nifti(tmp_path / "nifti/images/x.nii", Volume(np.rint(SCAN.voxels), SCAN.affine))
    results = []
    for site in ("dicom", "nifti"):
        write_nifti(tmp_path / site / "labels/x.nii", MASK)
        scan, label_map = read_labeled_scan(get_only_case(tmp_path / site), SCHEMA)
        results.append((scan.voxels, scan.affine, label_map))
    assert all(np.allclose(*pair) for pair in zip(*results, strict=True))


@pytest.mark.parametrize(
    "pattern", ["labels/a_1/{}.nii", "labels/{}/a_1.nii", "labels/a_1_{}.nii", "{}/A_1.nii"]
)
def test_binary_masks_are_matched_by_path(nifti_site, pattern):
    for name, mask in MASKS_BY_NAME.items():
        volume = Volume(mask.T[None] * np.uint8(255), MASK.affine)
        write_nifti(nifti_site / pattern.format(name.strip()), volume)
    assert np.array_equal(read_labels(nifti_site), LABEL_MAP)


def test_cropped_slicer_layers_may_reuse_values(nifti_site):
    layers = [
        scans.convert_to_itk(Volume(mask.T[None].astype("u1"), MASK.affine))[1:, 2:, 1:14]
        for mask in MASKS_BY_NAME.values()
    ]
    image = sitk.Compose(layers)
    for layer, name in enumerate(MASKS_BY_NAME):
        for key, value in (("Name", name), ("Layer", layer), ("LabelValue", 1)):
            image.SetMetaData(f"Segment{layer}_{key}", str(value))
    (nifti_site / "labels").mkdir()
    sitk.WriteImage(image, nifti_site / "labels/a_1.seg.nrrd")
    assert np.array_equal(read_labels(nifti_site), LABEL_MAP)


@pytest.mark.parametrize(
    ("description", "expected"),
    [
        ({"labels": {"0": "background", "1": "Tail", "2": "Head"}}, [0, 2, 1]),
        ({"labels": {"background": 0, "tail": 1, "head": [2], "whole": [1, 2]}}, [0, 2, 1]),
        ({"labels": {"1": "Kopf", "2": "Schwanz"}}, [0, 1, 2]),
    ],
)
def test_dataset_json_names_take_precedence_over_values(nifti_site, description, expected):
    pair = {"image": "./images/a_1.nii.gz", "label": "./labels/other.nii.gz"}
    (nifti_site / "dataset.json").write_text(json.dumps(description | {"training": [pair]}))
    write_nifti(nifti_site / "labels/other.nii.gz", MASK)
    assert np.array_equal(read_labels(nifti_site), np.array(expected)[LABEL_MAP])


def test_a_label_map_on_another_grid_requires_resample_masks(nifti_site):
    (nifti_site / "labels").mkdir()
    finer = sitk.Expand(scans.convert_to_itk(MASK), (3, 1, 3), sitk.sitkNearestNeighbor)
    sitk.WriteImage(sitk.DICOMOrient(finer, "PIL"), nifti_site / "labels/a_1.mha")
    with pytest.raises(InvalidInputError, match=r"63x19x48 voxels.*21x19x16 voxels"):
        read_labels(nifti_site)
    assert np.array_equal(read_labels(nifti_site, resample_masks=True), LABEL_MAP)


@pytest.mark.parametrize("shear", [0.002, 0.6])
def test_shear_is_resampled_only_above_the_tolerance(tmp_path, shear):
    affine = SCAN.affine.copy()
    affine[1, 2] = shear
    for directory, volume in (("images", SCAN), ("labels", MASK)):
        write_nifti(tmp_path / directory / "a.nii", Volume(volume.voxels, affine))
    scan, label_map = read_labeled_scan(get_only_case(tmp_path), SCHEMA)
    assert np.array_equal(scan.voxels, SCAN.voxels) == (shear < 0.01)
    centres = [
        nibabel.affines.apply_affine(to_world, np.argwhere(mask == 2).mean(axis=0))
        for to_world, mask in ((scan.affine, label_map), (affine, MASK.voxels[0]))
    ]
    assert np.allclose(*centres, atol=0.2)
