"""Public scans, from the directory that FEDRAD_TEST_DATA names."""

import shutil

import numpy as np
import pytest
import SimpleITK as sitk

import fedrad
from fedrad.split import split_dataset
from tests.support import scans


def assert_same_grid(prediction, scan):
    actual, expected = sitk.ReadImage(prediction), sitk.ReadImage(scan)
    assert actual.GetSize() == expected.GetSize()
    for corner in ((0, 0, 0), expected.GetSize()):
        assert np.allclose(
            *(image.TransformIndexToPhysicalPoint(corner) for image in (actual, expected)),
            atol=0.01,
        )


@pytest.mark.slow
def test_hippocampus_learns_within_three_rounds(real_data_directory, tmp_path):
    sites = {
        name: tmp_path / name
        for name in split_dataset(real_data_directory / "hippocampus", tmp_path, sites=4)
    }
    study = scans.create_study(labels={1: "anterior", 2: "posterior"}, rounds=3)
    run = fedrad.simulate(study, sites, tmp_path / "run")
    assert run.metrics.rounds[-1].validation.pooled["dice"] > 0.8
    assert run.metrics.test.pooled["cases"] == 20


@pytest.mark.parametrize("dataset_name", ["spinal-cord", "abdomen"])
@pytest.mark.slow
def test_other_grids_plan_train_and_predict(real_data_directory, tmp_path, dataset_name):
    source, directory = real_data_directory / dataset_name, tmp_path / "data"
    if dataset_name == "spinal-cord":
        directory, names = source, split_dataset(source, tmp_path / "sites", sites=2)
        sites = {name: tmp_path / "sites" / name for name in names}
        settings = {"labels": {1: "cord", 2: "Grey matter"}}
    else:
        for kind, name in (("images", "example_ct_sm"), ("labels", "example_seg")):
            (directory / kind).mkdir(parents=True)
            shutil.copyfile(source / f"{name}.nii.gz", directory / kind / "ct.nii.gz")
        sites = {"only": directory}
        settings = {
            "labels": {5: "liver", 7: "pancreas"},
            "other_labels": "background",
            "modality": None,
        }
    run = fedrad.simulate(scans.create_study(rounds=2, **settings), sites, tmp_path / "run")
    assert run.plan.modality == ("CT" if dataset_name == "abdomen" else "MR")
    assert run.metrics.rounds[1].loss < run.metrics.rounds[0].loss
    scan = max((directory / "images").iterdir())
    fedrad.predict(run.path / "model", scan, tmp_path / "out")
    assert_same_grid(tmp_path / "out" / scan.name, scan)
