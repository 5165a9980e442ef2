import csv
import json
import shutil

import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image

import fedrad
from fedrad_client.imaging.image_files import write_nifti
from fedrad_client.inference.api import load_predictor
from fedrad_client.sources.directory import DirectorySource
from fedrad_common.errors import ValidationIssuesError
from fedrad_common.models.directory import Model
from fedrad_common.reporting.colors import NAMED_COLORS
from tests.support import processes, scans
from tests.support.devices import FLOAT32


@pytest.fixture
def model(finished_run):
    return finished_run.path / "model"


def test_predictions_are_on_input_grid(model, tmp_path):
    scan, mask = scans.generate_case(77)
    (tmp_path / "in").mkdir()
    references = {}
    for name, orientation in (("a.nii.gz", "RAS"), ("b.nrrd", "PIR"), ("c.mha", "SLA")):
        image, references[name] = (
            sitk.DICOMOrient(scans.convert_to_itk(v), orientation) for v in (scan, mask)
        )
        if name == "c.mha":
            image, references[name] = (
                sitk.Expand(i, (2, 1, 3), sitk.sitkNearestNeighbor)
                for i in (image, references[name])
            )
        sitk.WriteImage(image, tmp_path / "in" / name)
    processes.run_fedrad("predict", model, tmp_path / "in", "--out", tmp_path / "out")

    rows = list(csv.DictReader((tmp_path / "out/predictions.csv").read_text().splitlines()))
    for (name, reference), row in zip(references.items(), rows, strict=True):
        predicted = sitk.ReadImage(tmp_path / "out" / f"{name[0]}.nii.gz")
        overlap = sitk.LabelOverlapMeasuresImageFilter()
        overlap.Execute(predicted, reference)  # raises unless the two share a grid
        assert overlap.GetDiceCoefficient() > 0.9
        voxels = (sitk.GetArrayFromImage(predicted) == 2).sum()
        assert float(row["tail_ml"]) == pytest.approx(
            voxels * np.prod(reference.GetSpacing()) / 1000, abs=1e-4
        )
    pixels = np.asarray(Image.open(tmp_path / "out/overlays/a.png"))[:-30]
    assert all((pixels == NAMED_COLORS[label]).all(axis=-1).any() for label in ("head", "tail"))


def test_predictions_use_study_label_values(model, tmp_path):
    shutil.copytree(model, tmp_path / "model")
    description = json.loads((model / "model.json").read_text())
    description["study"]["labels"] = {"7": "head", "300": "tail"}
    (tmp_path / "model/model.json").write_text(json.dumps(description))
    scan = scans.write_site(tmp_path / "site", 1) / "images/case-00.nii.gz"
    fedrad.predict(tmp_path / "model", scan, tmp_path / "out")
    values = np.unique(sitk.GetArrayFromImage(sitk.ReadImage(tmp_path / "out/case-00.nii.gz")))
    assert values.tolist() == [0, 7, 300]


def test_invalid_scans_are_reported_and_others_predicted(model, tmp_path):
    site = scans.write_site(tmp_path / "site", 3)
    (site / "images/case-01.nii.gz").write_bytes(b"?")
    write_nifti(site / "images/microns.nii", scans.generate_case(spacing=(1000, 1000, 1500))[0])
    (site / "images/gone.nii").symlink_to("nowhere")
    with pytest.raises(ValidationIssuesError) as caught:
        fedrad.predict(model, site, tmp_path / "out")
    expected = ("case-01.nii.gz cannot be read", "gone.nii cannot be read", "above the limit")
    assert all(text in f.cause for text, f in zip(expected, caught.value.issues, strict=True))
    assert len((tmp_path / "out/predictions.csv").read_text().splitlines()) == 3


def test_predict_overwrites_only_previous_predictions(model, tmp_path):
    site = scans.write_site(tmp_path / "site", 1)
    assert fedrad.predict(model, site, tmp_path / "out") == fedrad.predict(
        model, site, tmp_path / "out"
    )
    for directory in ("images", "labels"):
        with pytest.raises(fedrad.UserError, match="not a prediction"):
            fedrad.predict(model, site, site / directory)
    with pytest.raises(fedrad.UserError, match="not empty"):
        fedrad.evaluate(model, site, model.parent)


def test_evaluate_reproduces_site_test_scores(finished_run, model, two_sites, tmp_path):
    summary = fedrad.evaluate(model, two_sites["south"], tmp_path)
    site_scores = (finished_run.path / "sites/south/studies/tiny/results/scores.csv").read_text()
    rows_by_key = {
        (r["case_id"], r["part"]): r
        for r in csv.DictReader((tmp_path / "scores.csv").read_text().splitlines())
    }
    rows = list(csv.DictReader(site_scores.splitlines()))
    assert (summary["cases"], len(rows)) == (8, 2)
    for row in rows:
        assert float(rows_by_key[row["case_id"], row["part"]]["dice"]) == pytest.approx(
            float(row["dice"]), abs=0.01
        )


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("model.json", '{"version": 99}', "newer fedrad"),
        ("model.json", "{", "damaged"),
        ("model.safetensors", "x", "damaged"),
    ],
)
def test_corrupt_model_directory_raises_user_error(model, tmp_path, name, text, message):
    shutil.copytree(model, tmp_path / "model")
    (tmp_path / "model" / name).write_text(text)
    with pytest.raises(fedrad.UserError, match=message):
        fedrad.predict(tmp_path / "model", tmp_path, tmp_path / "out")


def test_predictor_returns_label_map_and_writes_no_files(model, tmp_path, monkeypatch):
    site = scans.write_site(tmp_path / "site", 1)
    task, predictor = load_predictor(Model.load(model), FLOAT32)
    (case,) = DirectorySource(site).list_cases(task.study.data_spec).cases
    monkeypatch.chdir(tmp_path)
    paths = set(tmp_path.rglob("*"))
    prediction = predictor.predict_case(case)
    labeled = predictor.predict_case(case, labeled=True)
    assert set(tmp_path.rglob("*")) == paths
    assert np.array_equal(prediction.label_map.mask.voxels, labeled.label_map.mask.voxels)
    assert labeled.overlay.height > prediction.overlay.height
    assert [row["part"] for row in task.score_prediction(labeled, case).rows] == ["head", "tail"]
