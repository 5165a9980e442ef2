"""End-to-end nodule studies, with one process per site."""

import json

import highdicom
import numpy as np
import onnxruntime
import pytest
from pydicom import uid

import fedrad
from fedrad.demo.nodules import generate_lung_scan, write_site
from fedrad_client.data.table import read_table
from fedrad_client.export.onnx_model import export_onnx
from fedrad_client.imaging.image_files import read_volume
from fedrad_common.models.directory import Model
from fedrad_server.run.directory import RunDirectory
from tests.support import dicom_files as dicom
from tests.support import nodules

pytestmark = pytest.mark.slow

SMALL_SETTINGS = nodules.SMALL_SETTINGS | {"split": {"test": 0.25, "validation": 0.35}}


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    """Three sites, of which `c` has no masks."""
    directory = tmp_path_factory.mktemp("sites")
    sites = {name: write_site(directory / name, index, 20) for index, name in enumerate("abc")}
    for mask in (directory / "c/labels").iterdir():
        mask.unlink()
    (directory / "a/site.yaml").write_text("policy: {min_patients: 5}")
    return sites


@pytest.fixture(scope="module")
def run(tmp_path_factory, sites):
    study = nodules.create_study(
        **SMALL_SETTINGS, rounds=3, triage={"missed_cancers": 0.4, "confidence": 0.5}
    )
    return fedrad.simulate(study, sites, tmp_path_factory.mktemp("run"))


def test_a_masked_study_learns_to_segment_and_every_site_stores_the_calibration(run):
    test = run.metrics.test
    assert run.metrics.privacy.secure_aggregation and test.pooled["dice"] > 0.7
    assert (test.pooled["nodules"], test.pooled["outlined"]) == (15, 10)
    assert "dice" not in test.sites["c"] and "auc" in test.sites["c"]
    assert test.pooled["settled_dice"] > 0.7 and test.pooled["centre_error_mm"] < 2
    assert run.metrics.calibration.nodules == 15 and run.metrics.calibration.accept_below
    for directory in (run.path / "model", run.path / "sites/a/studies/tiny/model"):
        assert Model.load(directory).description.calibration == run.metrics.calibration
    page = (run.path / "report.html").read_text()
    assert "A nodule is auto-accepted if" in page and "case-0" not in page
    json.loads((run.path / "metrics.json").read_text(), parse_constant=pytest.fail)


def test_subgroups_of_too_few_patients_stay_at_their_site(run):
    site_metrics = json.loads((run.path / "sites/a/studies/tiny/results/metrics.json").read_text())
    assert len(site_metrics["test"]["pooled"]["subgroups"]["size"]) > 1
    sites = run.metrics.test.sites
    assert not sites["a"]["subgroups"]["size"] and sites["b"]["subgroups"]["size"]


def test_prediction_without_masks_reproduces_the_test_results(run, sites, tmp_path):
    rows = fedrad.predict(run.path / "model", sites["a"] / "images", tmp_path)
    predicted = {row["case_id"]: row for row in rows}
    for tested in read_table(run.path / "sites/a/studies/tiny/results/scores.csv"):
        row = predicted[tested.cells["case_id"]]
        assert row["triage"] == tested.cells["triage"] and "truth" not in row
        for name in ("probability", "aleatoric", "epistemic", "diameter_mm"):
            assert row[name] == pytest.approx(float(tested.cells[name]), abs=1e-3)


def test_each_position_in_a_whole_scan_gets_a_mask_on_the_scan_grid(run, tmp_path):
    nodules.write_scan(tmp_path / "truth", "ct")
    nodules.write_scan(tmp_path / "new", "ct", with_mask=False)
    table = "seriesuid,coordX,coordY,coordZ,note\n" + nodules.format_table_rows("ct")
    (tmp_path / "new/annotations.csv").write_text(table)
    rows = fedrad.predict(run.path / "model", tmp_path / "new", tmp_path / "out")
    predicted, truth = (
        read_volume(tmp_path / f"{name}/ct.nii.gz") for name in ("out", "truth/labels")
    )
    assert predicted.grid.matches(truth.grid) and set(np.unique(predicted.voxels)) == {0, 1, 2}
    assert truth.voxels[predicted.voxels > 0].mean() > 0.6
    for row, position in zip(rows, nodules.POSITIONS_LPS_MM, strict=True):
        assert [row[f"coord{axis}"] for axis in "XYZ"] == pytest.approx(position, abs=3.5)
        voxel_count = np.count_nonzero(predicted.voxels == row["nodule"])
        assert row["nodule_ml"] == pytest.approx(
            voxel_count * np.prod(predicted.spacing_mm) / 1000, abs=1e-3
        )


def test_a_dicom_series_is_scored_against_its_seg_and_predicted_as_a_seg(run, tmp_path):
    volumes = generate_lung_scan(
        np.random.default_rng(0), (144, 40, 32), 2, [(nodules.POSITIONS_MM[1], True)]
    )
    scan, mask = (volume.voxels[0].T for volume in volumes)
    ct = {"SOPClassUID": uid.CTImageStorage, "Modality": "CT", "spacing": (0.8, 0.8)}
    series = dicom.make_series(scan, RescaleSlope=1, RescaleIntercept=0, **ct)
    dicom.write_series(tmp_path / "in", series)
    dicom.save_dataset(dicom.make_seg(series, {"Nodule": mask}), tmp_path / "in/seg")
    x, y, z = nodules.POSITIONS_MM[1] + series[0].ImagePositionPatient
    table = f"seriesuid,coordX,coordY,coordZ,malignant\n{series[0].SeriesInstanceUID},{x},{y},{z},1"
    (tmp_path / "in/nodules.csv").write_text(table)
    scores = fedrad.evaluate(run.path / "model", tmp_path / "in", tmp_path / "scores")
    assert (scores["nodules"], scores["positives"]) == (1, 1) and scores["dice"] > 0.7
    fedrad.predict(run.path / "model", tmp_path / "in", tmp_path / "out", output_format="dicom-seg")
    predicted = highdicom.seg.segread(
        next(tmp_path.glob("out/*.dcm"))
    ).get_pixels_by_source_instance(
        [image.SOPInstanceUID for image in series],
        combine_segments=True,
        assert_missing_frames_are_empty=True,
    )
    assert 2 * (predicted & mask).sum() / (predicted.sum() + mask.sum()) == pytest.approx(
        scores["dice"]
    )


def test_onnx_matches_predict_in_risk_uncertainty_and_triage_zone(run, sites, tmp_path):
    export_onnx(run.path / "model", tmp_path / "model.onnx")
    path = sites["b"] / "images/case-001.nii.gz"
    scan = read_volume(path)
    (row,) = fedrad.predict(run.path / "model", path, tmp_path / "out")
    center = np.linalg.solve(scan.affine, [-row["coordX"], -row["coordY"], row["coordZ"], 1])[:3]
    origin = np.rint(center - (11.5, 11.5, 3.5)).astype(int)
    window = scan.voxels[(..., *map(slice, origin, np.add(origin, (24, 24, 8)), strict=True))]
    inputs = {"hu": window[None].astype("f4"), "spacing_mm": np.array([scan.spacing_mm], "f4")}
    _, *risks, zone = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, inputs)
    expected = [row[name] for name in ("probability", "aleatoric", "epistemic")]
    assert np.ravel(risks) == pytest.approx(expected, abs=0.01)
    assert ("auto-accept", "review", "priority")[zone.item()] == row["triage"]


@pytest.mark.parametrize(
    "settings",
    [
        {"privacy": {"dp": {"epsilon": 8}}},
        {"privacy": {"dp": {"epsilon": 8, "unit": "site"}}, "participation": 0.75},
        {"strategy": "local", "network": "unet", "loss": {"heteroscedastic": False}},
    ],
    ids=str,
)
def test_other_settings_resume_after_a_crash_that_follows_calibration(sites, tmp_path, settings):
    sites = sites | {"d": write_site(tmp_path / "d", 3, 20)}
    study = nodules.create_study(**SMALL_SETTINGS | settings, rounds=1)

    def crash(self, test):
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RunDirectory, "finish_run", crash)
        fedrad.simulate(study, sites, tmp_path / "run")
    run = fedrad.simulate(study, sites, tmp_path / "run")
    assert len(run.metrics.rounds[0].trained) == (3 if "participation" in settings else 4)
    assert run.metrics.test.pooled["zones"]["auto-accept"]["nodules"] == 0
    site_report = (run.path / "sites/a/studies/tiny/results/report.html").read_text()
    assert "Nothing is auto-accepted" in site_report
    assert bool(run.metrics.privacy.sites) == ("privacy" in settings)
