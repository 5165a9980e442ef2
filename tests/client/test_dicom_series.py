import numpy as np
import pytest
import SimpleITK as sitk
from pydicom import dcmread, uid

from fedrad_client.data.reading import read_scan, to_canonical
from fedrad_client.sources.directory import DirectorySource
from fedrad_common.data_spec import DataSpec
from fedrad_common.errors import InvalidInputError
from tests.support import dicom_files as dicom

SLICES = np.random.default_rng(0).integers(0, 3000, (7, 40, 33))
SAGITTAL, TILTED = (0, 1, 0, 0, 0, -1), (1, 0, 0, 0, 0.96, -0.28)


def list_cases(directory, **spec_fields):
    return DirectorySource(directory).list_cases(
        DataSpec(requires_ground_truth=False, **spec_fields)
    )


def read_only_scan(directory):
    listing = list_cases(directory)
    assert not listing.issues
    (case,) = listing.cases
    return read_scan(case)


def compute_positions_lps(volume):
    """Return each voxel's position in LPS millimetres, as [i, j, k, 3]."""
    indices = np.moveaxis(np.indices(volume.size), 0, -1)
    return (indices @ volume.affine[:3, :3].T + volume.affine[:3, 3]) * (-1, -1, 1)


@pytest.mark.parametrize("orientation", [dicom.AXIAL, SAGITTAL, TILTED])
@pytest.mark.parametrize("step", [2.5, -2.5])
def test_slices_are_ordered_by_position_as_in_itk(tmp_path, orientation, step):
    normal = np.cross(orientation[:3], orientation[3:])
    positions = [(3, -4, 5) + normal * step * index for index in range(len(SLICES))]
    ct = {"Modality": "CT", "RescaleSlope": 1, "RescaleIntercept": -1024}
    dicom.write_series(
        tmp_path / "in",
        dicom.make_series(SLICES, positions=positions, orientation=orientation, **ct),
    )
    expected = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(tmp_path / "in")))
    actual = read_only_scan(tmp_path / "in")
    assert np.array_equal(actual.voxels[0].T, sitk.GetArrayFromImage(expected))
    assert np.allclose(
        compute_positions_lps(actual)[30, 9, 5],
        expected.TransformIndexToPhysicalPoint((30, 9, 5)),
        atol=1e-3,
    )
    assert (actual.voxels.dtype, actual.voxels.min()) == (np.int16, SLICES.min() - 1024)


@pytest.mark.parametrize(
    "encoding", [uid.RLELossless, uid.JPEGLSLossless, uid.JPEG2000Lossless, "jpeg", "bare"]
)
@pytest.mark.parametrize("values", [SLICES, SLICES - 1024], ids=["unsigned", "signed"])
def test_every_common_encoding_is_decoded_and_truncation_is_detected(tmp_path, encoding, values):
    for path in dicom.write_series(tmp_path, dicom.make_series(values)):
        dataset = dcmread(path)
        if encoding == "jpeg":
            dicom.compress_to_jpeg_lossless(path)
        elif encoding == "bare":  # no preamble or file meta information, as in old archives
            dicom.create_dataset(**{e.keyword: e.value for e in dataset}).save_as(
                path, implicit_vr=True
            )
        else:
            dataset.compress(encoding)
            dataset.save_as(path)
    assert np.array_equal(read_only_scan(tmp_path).voxels[0].T, values)
    path.write_bytes(path.read_bytes()[:-300])
    with pytest.raises(InvalidInputError, match="cannot be read"):
        read_only_scan(tmp_path)


@pytest.mark.parametrize("enhanced", [False, True])
def test_each_slice_has_its_own_rescale(tmp_path, enhanced):
    series, slopes = dicom.make_series(SLICES), [1, 1, 40, 0.5, 2, 1, 1]
    for dataset, slope in zip(series, slopes, strict=True):
        dataset.RescaleSlope = slope
    dicom.write_series(
        tmp_path, [dicom.convert_to_enhanced(series[3:] + series[:3])] if enhanced else series
    )
    assert np.array_equal(
        read_only_scan(tmp_path).voxels[0].T, SLICES * np.reshape(slopes, (-1, 1, 1))
    )


@pytest.mark.parametrize("orientation", [dicom.AXIAL, TILTED])
@pytest.mark.parametrize("heights", [[0, 3, 6, 9, 12, 15], [0, 2, 4, 6, 11, 16, 21]])
def test_tilt_and_non_uniform_gaps_preserve_world_positions(tmp_path, orientation, heights):
    def compute_intensity(points):
        return 3000 + points @ (20, -30, 50)

    rows, columns = np.indices((40, 33))[..., None]
    plane = columns * 0.6 * orientation[:3] + rows * 0.8 * orientation[3:]
    positions = [np.array([0, 0, height]) for height in heights]
    slices = [np.rint(compute_intensity(plane + position)) for position in positions]
    dicom.write_series(
        tmp_path, dicom.make_series(slices, positions=positions, orientation=orientation)
    )
    scan = to_canonical(read_only_scan(tmp_path), linear=True)
    axes = scan.affine[:3, :3]
    assert np.allclose(axes.T @ axes, np.diag(scan.spacing_mm) ** 2, atol=1e-6)
    inner = np.s_[:, 12:-12]  # the rest is partly padding
    assert np.abs(scan.voxels[0] - compute_intensity(compute_positions_lps(scan)))[inner].max() < 1


@pytest.mark.parametrize(
    ("kept_indices", "is_renumbered", "message"),
    [
        ([0, 1, 2, 4, 5, 6], False, "missing slice between 34.00 and 38.00"),
        ([0, 1, 2, 4, 5, 6], True, "missing slice"),
        ([0, 2, 3, 4], True, "missing slice"),
        ([0, 1, 2, 4, 6], False, "missing slice"),
        ([0, 1, 2, 2, 3], False, "1 duplicate slice"),
    ],
)
def test_a_missing_or_duplicate_slice_is_reported_with_its_series(
    tmp_path, kept_indices, is_renumbered, message
):
    series = dicom.make_series(SLICES)
    for number, index in enumerate(kept_indices if is_renumbered else [], start=1):
        series[index].InstanceNumber = number
    dicom.write_series(tmp_path, [series[index] for index in kept_indices])
    with pytest.raises(InvalidInputError, match=f"series 1 'ax T1' has.* {message}"):
        read_only_scan(tmp_path)


@pytest.mark.parametrize(
    ("keyword", "value", "message"),
    [
        ("ImageOrientationPatient", list(SAGITTAL), "mixed orientations"),
        ("PixelSpacing", [1, 1], "differ in pixel spacing"),
        ("ImagePositionPatient", [0, 11, 36], "shifted"),
        ("PixelData", bytes(10), "cannot be read"),
    ],
)
def test_an_inconsistent_slice_is_rejected(tmp_path, keyword, value, message):
    series = dicom.make_series(SLICES)
    setattr(series[3], keyword, value)
    dicom.write_series(tmp_path, series)
    with pytest.raises(InvalidInputError, match=message):
        read_only_scan(tmp_path)


def test_an_oversized_series_is_rejected_from_its_headers(tmp_path):
    series = dicom.make_series(SLICES)
    for dataset in series:
        dataset.Rows = dataset.Columns = 30_000
    dicom.write_series(tmp_path, series)
    with pytest.raises(InvalidInputError, match="above the limit"):
        read_only_scan(tmp_path)


def test_a_truncated_header_is_an_issue(tmp_path):
    last = dicom.write_series(tmp_path, dicom.make_series(SLICES))[-1]
    last.write_bytes(last.read_bytes()[:500])
    assert [issue.location for issue in list_cases(tmp_path).issues] == [str(last)]


@pytest.fixture
def export(tmp_path):
    frame = uid.generate_uid()
    for number, elements in enumerate(
        [
            {
                "SeriesDescription": "eT1W_SE",
                "AccessionNumber": "0042",
                "FrameOfReferenceUID": frame,
            },
            {
                "SeriesDescription": "t2 haste post1",
                "FrameOfReferenceUID": frame,
                "spacing": (1.6, 1.2),
            },
            {"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"]},
            {"Modality": "CT", "PatientID": "../P2", "SeriesDescription": "spine T12"},
        ],
        start=1,
    ):
        series = dicom.make_series(SLICES + number, SeriesNumber=number, **elements)
        dicom.write_series(tmp_path / "a b" / str(number), series)
    for name, sop_class in (
        ("DICOMDIR", uid.MediaStorageDirectoryStorage),
        ("SR", uid.BasicTextSRStorage),
    ):
        dicom.save_dataset(
            dicom.create_dataset(SOPClassUID=sop_class, SOPInstanceUID=uid.generate_uid()),
            tmp_path / name,
        )
    (tmp_path / "viewer.exe").write_bytes(b"\x08\x00" + bytes(range(200)))
    (tmp_path / "a b" / "loop").symlink_to(tmp_path)
    return tmp_path


def test_series_are_selected_and_the_rest_are_listed_as_skipped(export):
    listing = list_cases(export)
    assert ([case.id for case in listing.cases], listing.issues) == (["P1_1", "P1_2", "_P2"], [])
    for fragment in ("localiser", "Directory", "Basic Text SR", "viewer.exe"):
        assert sum(fragment in line for line in listing.skipped) == 1
    assert [case.id for case in list_cases(export, modality="CT").cases] == ["_P2"]
    (case,) = list_cases(export, series=["T1"]).cases
    assert (case.id, case.images[0].name) == ("P1", "series 1 'eT1W_SE'")


def test_two_series_become_channels_on_the_grid_of_the_first(export):
    (case,) = list_cases(export, series=["T1", "T2|FLAIR"]).cases
    first, second = read_scan(case).voxels
    assert np.array_equal(first.T, SLICES + 1)
    assert np.allclose(second.T[:, ::2, ::2], (SLICES + 2)[:, :20, :17], atol=0.01)


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ("Patient ID;sick\np1;yes\n", {"P1_1": "yes", "P1_2": "yes"}),
        ("case_id,sick\n42,no\n", {"P1_1": "no"}),
        ("case_id,AccessionNumber,sick\nfirst,0042,no\n", {"first": "no"}),
        ("SeriesInstanceUID,sick\n{series},no\n", {"P1_2": "no"}),
    ],
)
def test_rows_join_by_series_accession_or_patient(export, table, expected):
    (export / "cases.csv").write_text(
        table.format(series=dcmread(export / "a b/2/IM0").SeriesInstanceUID)
    )
    listing = list_cases(export)
    assert not listing.issues
    assert {case.id: case.cells["sick"] for case in listing.cases if case.cells} == expected
