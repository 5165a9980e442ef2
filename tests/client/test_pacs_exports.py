"""From PACS exports through check, convert and a federation to a SEG."""

import csv
import json

import highdicom
import numpy as np
import pytest
from PIL import Image

import fedrad
from fedrad.split import split_dataset
from fedrad_client.conversion import convert_to_nifti
from fedrad_client.data.reading import read_labeled_scan
from fedrad_client.dicom import series
from fedrad_client.imaging.image_files import read_volume, write_nifti
from fedrad_client.sources import dicom_index
from fedrad_client.sources.directory import DirectorySource
from fedrad_common.data_spec import DataSpec, LabelSchema
from fedrad_common.reporting.colors import NAMED_COLORS
from tests.support import dicom_files as dicom
from tests.support import processes, scans
from tests.support.datasets import open_site


def write_export(directory, patient_count, kind, names=("head", "tail"), seed=0):
    """Write generated cases as DICOM with a SEG or RTSTRUCT. Return their slices and labels."""
    written = []
    for number in range(patient_count):
        scan, mask = scans.generate_case([seed, number])
        pixels, label_map = (volume.voxels[0, ::-1, ::-1].T for volume in (scan, mask))
        positions = [(0, 0, 1.5 * index) for index in range(len(pixels))]
        slices = dicom.make_series(
            pixels, positions=positions, spacing=(1, 1), PatientID=f"00{number}"
        )
        dicom.write_series(directory / f"DIR{number}", slices)
        masks = {name: label_map == label for label, name in enumerate(names, start=1)}
        if kind == "seg":
            mask_dataset = dicom.make_seg(slices, masks)
        else:
            mask_dataset = dicom.make_rtstruct(
                slices, {name: dicom.make_box_contours(region) for name, region in masks.items()}
            )
        dicom.save_dataset(mask_dataset, directory / "masks" / str(number))
        written.append((slices, label_map))
    return written


def test_seg_rtstruct_and_nifti_sites_train_one_model_that_writes_seg(tmp_path):
    write_export(tmp_path / "seg", 6, "seg", seed=1)
    write_export(tmp_path / "rt", 6, "rtstruct", ("Kopf", "TAIL"), seed=2)
    (tmp_path / "rt/site.yaml").write_text("studies: {tiny: {structures: {head: Kopf}}}")
    scans.write_site(tmp_path / "nifti", 6, seed=3)
    sites = {name: tmp_path / name for name in ("seg", "rt", "nifti")}
    run = fedrad.simulate(scans.create_study(rounds=5, series="T1"), sites, tmp_path / "run")
    assert min(site["dice"] for site in run.metrics.test.sites.values()) > 0.9

    ((slices, truth),) = write_export(tmp_path / "new", 1, "seg", seed=4)
    model, scan = run.path / "model", tmp_path / "new/DIR0"
    processes.run_fedrad("predict", model, scan, "--format", "dicom-seg", "--out", tmp_path / "out")
    fedrad.predict(model, scan, tmp_path / "as-nifti")
    predicted = highdicom.seg.segread(tmp_path / "out/000.dcm").get_pixels_by_source_instance(
        [each.SOPInstanceUID for each in slices],
        combine_segments=True,
        assert_missing_frames_are_empty=True,
    )
    assert np.array_equal(predicted, read_volume(tmp_path / "as-nifti/000.nii.gz").voxels[0].T)
    assert (predicted == truth)[truth > 0].mean() > 0.9
    with pytest.raises(fedrad.UserError, match="not DICOM"):
        fedrad.predict(model, sites["nifti"], tmp_path / "no", output_format="dicom-seg")


def test_compressed_pixels_are_decoded_once(tmp_path, monkeypatch):
    write_export(tmp_path / "data", 1, "seg")
    for path in (tmp_path / "data/DIR0").iterdir():
        dicom.compress_to_jpeg_lossless(path)
    task, dataset, plan = open_site(tmp_path)
    (uncached_case,) = DirectorySource(tmp_path / "data").list_cases(DataSpec()).cases
    expected = task.get_preprocessor(plan).preprocess_case(uncached_case)["image"]
    monkeypatch.delattr(series, "decode_frames")
    assert np.array_equal(dataset.get_samples("train", plan)[0]["image"], expected)
    assert not any((tmp_path / "cache/decoded").iterdir())


def test_a_restart_opens_no_dicom_file(tmp_path, monkeypatch):
    write_export(tmp_path / "data", 2, "seg")
    _, first, plan = open_site(tmp_path)
    expected = [np.array(sample["labels"]) for sample in first.get_samples("train", plan)]
    monkeypatch.delattr(dicom_index, "read_header")
    monkeypatch.delattr(series.Series, "read_volume")
    monkeypatch.delattr("hashlib.file_digest")
    cached_samples = open_site(tmp_path)[1].get_samples("train", plan)
    assert np.array_equal([sample["labels"] for sample in cached_samples], expected)


@pytest.mark.parametrize(
    "commands", ["convert", "convert with a study", "split", "convert and split"]
)
def test_a_converted_or_split_directory_has_the_same_cases(tmp_path, commands):
    data, out = tmp_path / "data", tmp_path / "out"
    write_export(data, 2, "rtstruct")
    (data / "cases.csv").write_text("Patient;sick\n0;yes\n1;no\n")
    if "convert" in commands:
        convert_to_nifti(data, out, study=scans.create_study() if "study" in commands else None)
    if "split" in commands:
        split_dataset(out if out.exists() else data, tmp_path / "sites", sites=1)
        out = tmp_path / "sites/site-1"
    before, after = (DirectorySource(directory).list_cases(DataSpec()) for directory in (data, out))
    assert (after.issues, len(after.cases)) == ([], 2)
    for cases in zip(before.cases, after.cases, strict=True):
        (scan, label_map), (new_scan, new_label_map) = (
            read_labeled_scan(case, LabelSchema(scans.LABELS)) for case in cases
        )
        assert np.array_equal(scan.voxels, new_scan.voxels)
        assert np.array_equal(label_map, new_label_map)
        assert scan.grid.matches(new_scan.grid)
        assert len({(case.id, case.patient_key, case.cells["sick"]) for case in cases}) == 1


def test_check_lists_every_issue_and_passes_once_they_are_excluded(tmp_path):
    data, state = tmp_path / "data", tmp_path / "state"
    write_export(data, 6, "seg")
    (data / "DIR0/IM3").unlink()
    (data / "masks/1").unlink()
    dicom.save_dataset(
        dicom.make_seg(dicom.make_series(np.ones((2, 4, 4))), {"head": np.ones((2, 4, 4))}),
        data / "lone",
    )
    ((duplicate, label_map),) = write_export(tmp_path / "scratch", 1, "seg", seed=9)
    for patient in ("A", "B"):
        copy = dicom.make_series([each.pixel_array for each in duplicate], PatientID=patient)
        dicom.write_series(data / patient, copy)
        dicom.save_dataset(dicom.make_seg(copy, {"head": label_map == 1}), data / patient / "seg")
    (data / "cases.csv").write_text("Title\nNr;Sick;Size\n2;Yes;1,5\n3;no;2\n4;TRUE;1.5\n")
    (tmp_path / "study.yaml").write_text(scans.STUDY_TEXT)
    processes.run_fedrad("client", "init", "--state", state)
    with (state / "site.yaml").open("a") as file:
        file.write("studies:\n  tiny:\n    columns: {case_id: Nr}\n")
    check = ("client", "check", data, "--study", tmp_path / "study.yaml", "--state", state)
    before = sorted(data.rglob("*"))

    output = processes.run_fedrad(*check, expected_status=2)
    assert "4 problems" in output
    for fragment in (
        "000: series 1 'ax T1' has a missing",
        "001: it has no mask",
        "same scan as the case A",
        "P1, who has no scan",
    ):
        assert fragment in output
    with (state / "site.yaml").open("a") as file:
        file.write("    exclude: [000, 001, b, lone]\n")
    result = json.loads(processes.run_fedrad(*check, "--json"))
    assert (result["ok"], result["data"]["cases"]) == (True, 5)
    assert result["data"]["structures"]["tail"] == {"cases": 4, "median_ml": 0.27}
    assert result["data"]["columns"] == {"sick": {"0": 1, "1": 2}, "size": {"1.5": 2, "2": 1}}
    assert result["data"]["spacing_mm"]["median"] == [1, 1, 1.5]
    assert result["training"]["loss"] > 0
    pixels = np.asarray(Image.open(result["contact_sheets"][0]))[:-30]
    assert (pixels == NAMED_COLORS["tail"]).all(axis=-1).any()
    assert sorted(data.rglob("*")) == before
    assert not (state / "studies").exists()


def test_the_prediction_for_a_sheared_scan_is_on_its_grid(finished_run, tmp_path):
    scan, mask = scans.generate_case(5)
    scan.affine[1, 2] = 0.3
    write_nifti(tmp_path / "a.nii", scan)
    fedrad.predict(finished_run.path / "model", tmp_path / "a.nii", tmp_path / "out")
    predicted = read_volume(tmp_path / "out/a.nii.gz")
    assert predicted.grid.matches(scan.grid)
    assert (predicted.voxels == mask.voxels)[mask.voxels > 0].mean() > 0.8
    (row,) = csv.DictReader((tmp_path / "out/predictions.csv").read_text().splitlines())
    assert float(row["head_ml"]) == pytest.approx((predicted.voxels == 1).sum() * 0.0015)
