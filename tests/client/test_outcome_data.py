import math

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image

from fedrad import UserError
from fedrad.split import split_dataset
from fedrad_client.check.site import check_site
from fedrad_client.imaging.image_files import write_nifti
from fedrad_client.imaging.volume import Volume
from fedrad_client.sources.directory import DirectorySource
from fedrad_client.tasks.outcome.clinical import ClinicalBaseline
from fedrad_client.tasks.outcome.lesions import Lesion
from fedrad_common.tasks.outcome.plan import LesionPlan
from tests.support import dicom_files, lesions, scans


def list_cases_with_table(directory, table, **changes):
    (directory / "cases.csv").write_text(table)
    return DirectorySource(directory).list_cases(lesions.create_study(**changes).data_spec)


def write_images(directory, names):
    rng = np.random.default_rng(0)
    for name in names:
        (path := directory / "images" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(rng.integers(9, 20), 12), dtype="u1")).save(path)
    return directory


def read_lesion(case, **changes):
    study = lesions.create_study(**changes)
    return Lesion.from_case(case, study.data_spec.label_schema, study.preprocessing)


@pytest.mark.parametrize("thick_axis", [0, 2])
def test_each_slice_is_cropped_to_its_own_rectangle_and_measured_in_mm(tmp_path, thick_axis):
    mask = np.zeros((60, 50, 6), "u1")
    mask[10:30, 20:28, 2], mask[40:44, 5:9, 3] = 7, 7
    image, spacing = 100.0 * mask + np.arange(60)[:, None, None], np.array([0.5, 0.5, 4])
    order = [2, 0, 1] if thick_axis == 0 else [0, 1, 2]
    for kind, voxels in (("images", image), ("labels", mask)):
        volume = Volume(voxels.transpose(order)[None], np.diag([*spacing[order], 1]))
        write_nifti(tmp_path / kind / "a.nii.gz", volume)
    (case,) = list_cases_with_table(tmp_path, "case_id,recurrence\na,1").cases
    lesion = read_lesion(case)
    large, small = (crop.pixels[0] for crop in lesion.crops)
    assert np.array_equal(large, image[5:35, 9:39, 2]) and small.shape == (10, 10)
    widest, whole = math.sqrt(4 * 40 / math.pi), math.cbrt(6 * 176 / math.pi)
    expected = np.array([(15, widest, whole), (5, widest, whole)])
    assert np.exp(lesion.compute_log_sizes("mm")) == pytest.approx(expected)


def test_a_crop_reaches_the_model_alike_from_png_nifti_and_nrrd(tmp_path):
    pixels = np.random.default_rng(0).integers(4000, size=(14, 9), dtype="u2")
    image, found = sitk.GetImageFromArray(pixels), []
    image.SetSpacing((0.7, 0.7))
    for name in ("a.png", "a.nii.gz", "a.nrrd"):
        (tmp_path / name / "images").mkdir(parents=True)
        sitk.WriteImage(image, tmp_path / name / "images" / name)
        (case,) = list_cases_with_table(
            tmp_path / name, "case_id;recurrence;Pixel Spacing\na;Yes;0,7"
        ).cases
        found.append(read_lesion(case))
    assert nibabel.load(tmp_path / "a.nii.gz/images/a.nii.gz").shape == (9, 14)
    for lesion in found:
        assert np.array_equal(lesion.crops[0].pixels[0], pixels.T[::-1, ::-1])
        assert lesion.compute_log_sizes("mm") == pytest.approx(found[0].compute_log_sizes("mm"))


def test_a_lesion_is_found_in_dicom_and_must_be_named_among_several_structures(tmp_path):
    scan, mask = scans.generate_case()
    series = dicom_files.make_series(scan.voxels[0].T.clip(0), PatientID="p1")
    dicom_files.write_series(tmp_path / "scan", series)
    masks = {name: part == mask.voxels[0].T for part, name in scans.LABELS.items()}
    dicom_files.save_dataset(dicom_files.make_seg(series, masks), tmp_path / "seg.dcm")
    (case,) = list_cases_with_table(
        tmp_path, "patient_id,recurrence\np1,0", modality=series[0].Modality
    ).cases
    with pytest.raises(UserError, match=r"several structures \(head, tail\).*labels:"):
        read_lesion(case)
    assert read_lesion(case, labels={1: "tail"}).voxel_count == masks["tail"].sum()


def test_pictures_are_cases_by_file_or_by_folder_and_survive_a_split(tmp_path):
    data = write_images(tmp_path / "data", ["a.PNG", "b/1.png", "b/2.png", "c.jpg", "d.png"])
    table = "Title\n\ncase_id,Recurrence\na.PNG,TRUE\nb,0.0\nc,\nd,benign"
    listing = list_cases_with_table(data, table)
    assert {case.id: case.target for case in listing.cases} == {"a": 1, "b": 0, "d": 0}
    assert listing.skipped == ["case c: its recurrence is unknown"] and not listing.issues
    split_dataset(data, tmp_path / "out", sites=1)
    copy = DirectorySource(tmp_path / "out/site-1").list_cases(lesions.create_study().data_spec)
    assert [(c.id, len(c.images[0].files)) for c in copy.cases] == [("a", 1), ("b", 2), ("d", 1)]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("case_id,recurence,age\na,1,5\nb,0,5", "no column 'recurrence'. Did you mean 'recurence'"),
        ("case_id,recurrence\na,1\nb,0", "no column 'age'"),
        ("case_id,recurrence,age\na,2,5\nb,0,5", "case a: its recurrence is '2'. Use 1 and 0"),
        ("case_id,recurrence,age\na,1,5", "case b: it has no row"),
        ("case_id,recurrence,age\na,,5\nb,n/a,5", "no case has a value"),
        ("case_id;recurrence;age\na;1;1,234\nb;0;5", "case a, age: '1,234' cannot be read"),
        ("case_id;recurrence;age\na;1;(2.5)\nb;0;3-5", "'3-5' cannot be read"),
    ],
)
def test_a_table_that_does_not_give_the_outcomes_is_named(tmp_path, table, message):
    listing = list_cases_with_table(
        write_images(tmp_path, ["a.png", "b.png"]), table, clinical="age"
    )
    assert message in "\n".join(map(str, listing.issues))


def test_a_volume_without_an_outline_is_not_taken_for_crops(tmp_path):
    (data,) = lesions.write_sites(tmp_path, {"data": (4, 2)}).values()
    (data / "labels/case-002.nii.gz").unlink()
    checkup = check_site(
        data, study=lesions.create_study(), invite=None, state=tmp_path / "s", device="cpu"
    )
    assert "case case-002: it has 44x44x5 voxels, and no mask" in str(checkup.findings[0])
    assert checkup.training["plan"].startswith("resnet18 on 32x32 crops")


def test_a_model_that_knows_sizes_in_mm_refuses_a_picture_without_them(tmp_path):
    data = write_images(tmp_path / "data", ["a.png", "b.png"])
    list_cases_with_table(data, "case_id,recurrence,pixel_spacing\na,1,0.5\nb,0,0.6")
    task, _, in_mm = lesions.open_site(tmp_path)
    unknown = list_cases_with_table(data, "case_id,recurrence,pixel_spacing\na,1,\nb,0,0.6").cases[
        0
    ]
    assert LesionPlan.from_plan(lesions.open_site(tmp_path)[2]).size_unit == "pixels"
    with pytest.raises(UserError, match="size in mm"):
        task.get_preprocessor(in_mm).preprocess_case(unknown)


def test_splits_are_stratified_and_a_mended_outcome_reaches_the_cache(tmp_path):
    data = write_images(tmp_path / "data", [f"{n}.png" for n in range(50)])
    list_cases_with_table(
        data, "case_id,recurrence\n" + "\n".join(f"{n},{n < 10}" for n in range(50))
    )
    _, dataset, plan = lesions.open_site(tmp_path, split={"test": 0.2, "validation": 0.25})
    assert [sum(case.target for case in cases) for cases in dataset.cases.values()] == [6, 2, 2]
    assert sum(sample["metadata"][0] for sample in dataset.get_samples("train", plan)) == 6
    list_cases_with_table(
        data, "case_id,recurrence\n" + "\n".join(f"{n},{n >= 10}" for n in range(50))
    )
    dataset = lesions.open_site(tmp_path, split={"test": 0.2, "validation": 0.25})[1]
    assert sum(sample["metadata"][0] for sample in dataset.get_samples("train", plan)) == 24


@pytest.mark.parametrize(
    "cells",
    [
        ("T1", "t4a"),
        ("<2", "1.200,5"),
        ("Female", "male"),
        ("#DIV/0!", "0 U/mL"),
        ("\N{MINUS SIGN}2", "2"),
    ],
)
def test_the_clinical_baseline_reads_stages_numbers_categories_and_gaps(tmp_path, cells):
    rows = "\n".join(f"{n};{n % 2};{cells[n % 2]}" for n in range(40))
    write_images(tmp_path, [f"{n}.png" for n in range(40)])
    cases = list_cases_with_table(
        tmp_path, f"case_id;recurrence;CA19-9\n{rows}", clinical="ca199"
    ).cases
    baseline = ClinicalBaseline(["ca199"], cases, seed=0)
    assert all(abs(baseline.predict_risk(case) - case.target) < 0.1 for case in cases[:4])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"target": None}, "target: it is missing"),
        ({"network": "unet"}, "does not support the task"),
        ({"clinical": ["Recurrence"]}, "it contains the target"),
        ({"training": {"patch_size": [8, 8, 8]}}, "does not use it"),
        ({"classifier": "elm", "privacy": {"dp": {"epsilon": 8}}}, "without noise"),
        ({"strategy": "rflm", "privacy": {"dp": {"epsilon": 8}}}, "cannot protect"),
        ({"strategy": "rflm", "privacy": {"secure_aggregation": True}}, "cannot be masked"),
        ({"task": "segmentation", "labels": {1: "a"}, "strategy": "moon"}, "It is for: outcome"),
    ],
)
def test_settings_that_do_not_go_together_are_refused(changes, message):
    with pytest.raises(UserError, match=message):
        lesions.create_study(**changes)
