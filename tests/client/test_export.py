import json
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import SimpleITK as sitk
import torch

import fedrad
from fedrad_client.export.bundle import export_bundle
from fedrad_client.imaging import preprocessing
from fedrad_client.imaging.image_files import read_volume
from fedrad_client.tasks.segmentation.inference import segment_image
from fedrad_common.models.directory import Model, ModelDescription
from fedrad_common.tasks.segmentation.plan import SegmentationPlan
from tests.support import processes, scans

WITHOUT_FEDRAD = """
import runpy, sys
sys.modules.update(dict.fromkeys(["fedrad", "fedrad_common", "fedrad_client"]))
runpy.run_module("monai.bundle", run_name="__main__")
"""


@pytest.fixture
def expected_mask(finished_run, tmp_path):
    """Return `predict`'s mask for a scan that needs reorientation, resampling and many windows."""
    model = Model.load(finished_run.path / "model")
    model.description.study.training.mixed_precision = False
    model.description.study.labels = {3: "head", 7: "tail"}
    model.description.plan.preprocessing.filters.denoise_sigma = 0.5
    model.save(tmp_path / "model")
    scan, _ = scans.generate_case(3, size=(45, 22, 17), spacing=(0.8, 1.3, 1.5))
    (tmp_path / "in").mkdir()
    sitk.WriteImage(sitk.DICOMOrient(scans.convert_to_itk(scan), "PIL"), tmp_path / "in/a.nii.gz")
    fedrad.predict(tmp_path / "model", tmp_path / "in", tmp_path / "out")
    expected = read_volume(tmp_path / "out/a.nii.gz")
    assert np.unique(expected.voxels).tolist() == [0, 3, 7]
    return expected


def test_bundle_runs_without_fedrad_and_matches_predict(expected_mask, tmp_path):
    export_bundle(tmp_path / "model", tmp_path / "bundle")
    options = ["--config_file", "configs/inference.json", "--dataset_dir", tmp_path / "in"]
    subprocess.run(
        [sys.executable, "-c", WITHOUT_FEDRAD, "run", *options], cwd=tmp_path / "bundle", check=True
    )
    bundle_mask = read_volume(tmp_path / "bundle/predictions/a.nii.gz")
    assert bundle_mask.grid.matches(expected_mask.grid)
    assert np.count_nonzero(bundle_mask.voxels != expected_mask.voxels) <= 2
    assert (
        json.loads((tmp_path / "bundle/configs/metadata.json").read_text())["label_values"]["7"]
        == "tail"
    )


def test_onnx_matches_predict(expected_mask, tmp_path):
    processes.run_fedrad(
        "export", tmp_path / "model", "--format", "onnx", "--out", tmp_path / "m.onnx"
    )
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    plan = ModelDescription.model_validate_json(
        session.get_modelmeta().custom_metadata_map["fedrad"]
    ).plan
    scan = read_volume(tmp_path / "in/a.nii.gz").to_canonical_axes()
    label_map = segment_image(
        lambda patch: torch.from_numpy(session.run(["logits"], {"image": patch.numpy()})[0]),
        preprocessing.preprocess_scan(scan, plan.preprocessing),
        scan.size,
        plan,
        SegmentationPlan.from_plan(plan),
        ["head", "tail"],
    )
    expected = expected_mask.to_canonical_axes().voxels
    assert np.count_nonzero(np.array([0, 3, 7])[label_map] != expected) <= 2
