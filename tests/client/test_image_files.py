import nibabel
import numpy as np
import pytest
import SimpleITK as sitk

from fedrad_client.imaging.image_files import read_volume, write_nifti
from fedrad_common.errors import InvalidInputError
from tests.support.scans import convert_to_itk, generate_case

SUFFIXES = ["nii", "nii.gz", "nrrd", "nhdr", "mha", "mhd"]


@pytest.mark.parametrize("orientation", ["RAS", "LPS", "PIR", "SLA"])
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_every_format_and_orientation_gives_the_same_canonical_scan(tmp_path, suffix, orientation):
    scan, _ = generate_case(spacing=(0.7, 1.1, 2.5))
    sitk.WriteImage(sitk.DICOMOrient(convert_to_itk(scan), orientation), tmp_path / f"a.{suffix}")
    stored = read_volume(tmp_path / f"a.{suffix}")
    assert np.array_equal(stored.to_canonical_axes().voxels, scan.voxels)
    assert np.allclose(stored.to_canonical_axes().affine, scan.affine, atol=1e-4)
    assert np.array_equal(scan.orient_like(stored).voxels, stored.voxels)


@pytest.mark.parametrize("suffix", ["nii.gz", "nrrd", "mha"])
@pytest.mark.parametrize("join", [sitk.Compose, sitk.JoinSeries])
def test_channels_are_read_from_one_file(tmp_path, suffix, join):
    first, second = (generate_case(seed)[0] for seed in (1, 2))
    sitk.WriteImage(join([convert_to_itk(first), convert_to_itk(second)]), tmp_path / f"a.{suffix}")
    volume = read_volume(tmp_path / f"a.{suffix}")
    assert np.array_equal(volume.voxels, np.concatenate([first.voxels, second.voxels]))
    assert volume.grid.matches(first.grid)


def test_itk_reads_the_geometry_of_a_written_oblique_scan(tmp_path):
    image = convert_to_itk(generate_case()[0])
    image.SetDirection((0.8, 0.6, 0, -0.6, 0.8, 0, 0, 0, -1))
    sitk.WriteImage(image, tmp_path / "a.nrrd")
    write_nifti(tmp_path / "b.nii.gz", read_volume(tmp_path / "a.nrrd"))
    written = sitk.ReadImage(tmp_path / "b.nii.gz")
    assert np.array_equal(sitk.GetArrayFromImage(written), sitk.GetArrayFromImage(image))
    assert np.allclose(
        *(i.TransformIndexToPhysicalPoint((9, 5, 3)) for i in (written, image)), atol=1e-4
    )


@pytest.mark.parametrize("suffix", ["nii", "nii.gz", "nrrd", "mha"])
@pytest.mark.parametrize("kept_fraction", [0, 0.002, 0.7])
def test_a_truncated_file_is_rejected(tmp_path, suffix, kept_fraction):
    path = tmp_path / f"a.{suffix}"
    sitk.WriteImage(convert_to_itk(generate_case()[0]), path)
    path.write_bytes(path.read_bytes()[: int(kept_fraction * path.stat().st_size)])
    with pytest.raises(InvalidInputError, match=f"a.{suffix} cannot be read"):
        read_volume(path)


def test_an_oversized_volume_is_rejected_from_its_header(tmp_path):
    header = nibabel.Nifti1Header()
    header.set_data_shape((30000, 30000, 30000))
    (tmp_path / "a.nii").write_bytes(header.binaryblock + bytes(100))
    with pytest.raises(InvalidInputError, match="above the limit"):
        read_volume(tmp_path / "a.nii")


def test_a_header_in_metres_is_read_in_millimetres(tmp_path):
    image = nibabel.Nifti1Image(np.ones((4, 4, 4), "f4"), np.diag([0.001, 0.002, 0.003, 1]))
    image.header.set_xyzt_units("meter")
    nibabel.save(image, tmp_path / "a.nii")
    assert np.allclose(read_volume(tmp_path / "a.nii").spacing_mm, (1, 2, 3))
