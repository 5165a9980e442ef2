"""Public files with reference results, from the directory that FEDRAD_TEST_DATA names."""

import shutil

import nibabel
import numpy as np
import pytest

from fedrad import UserError
from fedrad_client.conversion import convert_to_nifti
from fedrad_client.data.reading import read_label_map
from fedrad_client.dicom.seg_writer import write_seg
from fedrad_client.sources.directory import DirectorySource
from fedrad_common.data_spec import ANY_DATA, DataSpec, LabelSchema
from tests.support import scans

VENDORS = ("ge", "generic", "philips", "philips_enhanced", "siemens", "siemens_multiframe")
SERIES = [
    *(f"vendors/{name}" for name in VENDORS),
    *(f"compressed/{name}" for name in ("default", "j2k", "jpeg", "jpegls", "rle")),
]


def assert_same_image(actual, expected):
    actual, expected = (
        nibabel.as_closest_canonical(nibabel.squeeze_image(nibabel.load(path)))
        for path in (actual, expected)
    )
    assert np.allclose(actual.affine, expected.affine, atol=2e-3)
    assert np.allclose(actual.get_fdata(), expected.get_fdata(), atol=1e-4)


def count_mask_voxels(directory):
    return {
        path.name[:-7]: np.count_nonzero(nibabel.load(path).dataobj) for path in directory.iterdir()
    }


@pytest.mark.parametrize("name", SERIES)
def test_a_series_equals_its_reference(real_data_directory, tmp_path, name):
    convert_to_nifti(real_data_directory / "formats" / name / "dicom", tmp_path)
    (actual,) = (tmp_path / "images").iterdir()
    assert_same_image(actual, real_data_directory / "formats" / name / "reference.nii.gz")


@pytest.mark.parametrize(
    ("name", "cause"),
    [("sliceincrement", "missing slice"), ("sliceorientation", "mixed orientations")],
)
def test_an_irregular_series_is_rejected_with_the_cause(real_data_directory, tmp_path, name, cause):
    with pytest.raises(UserError, match=cause):
        convert_to_nifti(real_data_directory / "formats/irregular" / name / "dicom", tmp_path)


@pytest.mark.parametrize("name", VENDORS)
def test_a_seg_of_each_vendors_series_round_trips(real_data_directory, tmp_path, name):
    shutil.copytree(real_data_directory / "formats/vendors" / name / "dicom", tmp_path / "scan")
    (series,) = DirectorySource(tmp_path).list_cases(ANY_DATA).cases[0].images
    label_map = np.random.default_rng(0).integers(3, size=series.stack.grid.size, dtype=np.uint8)
    write_seg(tmp_path / "seg.dcm", series, label_map, ["head", "tail"], "tiny")
    (case,) = DirectorySource(tmp_path).list_cases(DataSpec()).cases
    assert np.array_equal(
        read_label_map(case, series.stack.grid, LabelSchema(scans.LABELS)), label_map
    )


def test_gantry_tilt_is_corrected(real_data_directory, tmp_path):
    convert_to_nifti(real_data_directory / "formats/irregular/gantrytilting", tmp_path)
    image = nibabel.load(next((tmp_path / "images").iterdir()))
    # Three 5 mm steps at 14 degrees move the last slice by 8.7 rows.
    assert image.shape == (512, 512 + 9, 4)
    assert image.header.get_zooms()[2] == pytest.approx(5 * np.cos(np.radians(14)), abs=1e-3)


@pytest.mark.parametrize("name", ["STS_008_MR_T1", "STS_019_CT"])
def test_an_rtstruct_equals_its_reference(real_data_directory, tmp_path, name):
    source = real_data_directory / "formats/rtstruct-ibsi" / name
    convert_to_nifti(source, tmp_path)
    assert_same_image(next(tmp_path.glob("labels/*/*")), next(source.glob("*_mask.nii.gz")))
    assert_same_image(tmp_path / f"images/{name[:7]}.nii.gz", next(source.glob("*_image.nii.gz")))


def test_segs_have_their_known_voxel_counts(real_data_directory, tmp_path):
    convert_to_nifti(real_data_directory / "formats/seg-dcmqi", tmp_path)
    assert count_mask_voxels(tmp_path / "labels/123456") == {"Liver": 322}
    assert sorted(count_mask_voxels(tmp_path / "labels/99000").values()) == [
        4713,
        6693,
        9602,
        10743,
        11888,
        107098,
    ]


def test_the_second_slicer_layer_adds_a_sphere(real_data_directory, tmp_path):
    counts = []
    for name in ("Segmentation", "SegmentationOverlapping"):
        (tmp_path / name).mkdir()
        for file in ("CTChest4.nrrd", f"{name}.seg.nrrd"):
            shutil.copyfile(
                real_data_directory / "formats/slicer-seg-nrrd" / file, tmp_path / name / file
            )
        convert_to_nifti(tmp_path / name, tmp_path / f"{name}-out")
        counts.append(count_mask_voxels(tmp_path / f"{name}-out/labels/CTChest4"))
    assert counts[1].pop("overlapping sphere") > 0
    assert (len(counts[0]), counts[0]) == (7, counts[1])


def test_a_jpeg_2000_ct_is_matched_to_its_nifti_mask(real_data_directory, tmp_path):
    shutil.copytree(real_data_directory / "abdomen/example_ct_dicom", tmp_path / "in/images/ct")
    (tmp_path / "in/labels").mkdir()
    mask = shutil.copyfile(
        real_data_directory / "abdomen/example_seg_dicom.nii.gz", tmp_path / "in/labels/ct.nii.gz"
    )
    convert_to_nifti(tmp_path / "in", tmp_path / "all")
    assert_same_image(next(tmp_path.glob("all/labels/*")), mask)
    study = scans.create_study(modality="CT", labels={5: "liver"}, other_labels="background")
    convert_to_nifti(tmp_path / "in", tmp_path / "out", study=study)
    hu, liver = (
        nibabel.load(next(tmp_path.glob(f"out/{subdirectory}/*"))).get_fdata()
        for subdirectory in ("images", "labels")
    )
    assert 40 < np.median(hu[liver == 5]) < 140
