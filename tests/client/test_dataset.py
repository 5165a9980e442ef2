"""Validating, profiling and caching a site's cases."""

from dataclasses import dataclass, field

import numpy as np
import pytest

from fedrad import UserError
from fedrad_client.data.cases import Case
from fedrad_client.data.dataset import SiteDataset
from fedrad_client.data.reading import read_label_map
from fedrad_client.data.source import CaseListing
from fedrad_client.imaging import image_files
from fedrad_client.imaging.image_files import write_nifti
from fedrad_client.imaging.mask_files import MaskFile
from fedrad_client.imaging.references import ImageReference, Structure
from fedrad_client.imaging.volume import LPS_TO_RAS, Volume
from fedrad_client.tasks.base import create_task
from fedrad_client.training.device import Device
from fedrad_common.errors import ValidationIssuesError
from tests.support import scans
from tests.support.datasets import open_site


def test_every_invalid_case_is_reported_at_once(tmp_path):
    directory, (scan, mask) = scans.write_site(tmp_path / "data", 10), scans.generate_case()
    shifted = mask.affine.copy()
    shifted[0, 3] += 0.6
    (directory / "images/case-00.nii.gz").write_bytes(b"not a scan")
    (directory / "labels/case-01.nii.gz").unlink()
    for name, volume in {
        "labels/case-02": Volume(mask.voxels * 7, mask.affine),
        "labels/case-03": Volume(mask.voxels, shifted),
        "images/case-04": Volume(np.where(mask.voxels == 2, np.nan, scan.voxels), scan.affine),
        "labels/case-05": Volume(mask.voxels * 0.5, mask.affine),
        "images/case-06": Volume(np.tile(scan.voxels, (2, 1, 1, 1)), scan.affine),
        "images/case-07": Volume(scan.voxels * 0, scan.affine),
    }.items():
        write_nifti(directory / f"{name}.nii.gz", volume)
    with pytest.raises(ValidationIssuesError) as caught:
        open_site(tmp_path)
    causes = [f.cause for f in sorted(caught.value.issues, key=lambda issue: issue.location)]
    expected = [
        "cannot be read",
        "no mask",
        "7, 14",
        "-11.4",
        "180 voxels are NaN",
        "non-integer",
        "2 channels",
        "blank",
    ]
    assert [fragment in cause for fragment, cause in zip(expected, causes, strict=True)] == [
        True
    ] * 8
    assert "-12.0" in causes[3]
    assert not (tmp_path / "splits.json").exists()


def test_a_mask_may_have_another_orientation_and_rounding_error(tmp_path):
    directory, (scan, mask) = scans.write_site(tmp_path, 1), scans.generate_case([0, 0])
    flipped = mask.orient_like(Volume(mask.voxels, LPS_TO_RAS))
    noise = np.pad(np.full((3, 4), 1e-5), ((0, 1), (0, 0)))
    write_nifti(directory / "mask.nii", Volume(flipped.voxels * 5.0001, flipped.affine + noise))
    study = scans.create_study(labels={10: "tail"}, other_labels="background")
    label_map = read_label_map(
        Case("a", [], [MaskFile(directory / "mask.nii")]), scan.grid, study.data_spec.label_schema
    )
    assert np.array_equal(label_map, mask.voxels[0] == 2)


def test_the_cache_is_keyed_by_content_and_plan(tmp_path, monkeypatch):
    directory, read_paths = scans.write_site(tmp_path / "data", 2), []
    read_volume = image_files.read_volume
    monkeypatch.setattr(
        image_files, "read_volume", lambda path: read_paths.append(path) or read_volume(path)
    )

    def list_files_read(**settings):
        read_paths.clear()
        _, dataset, plan = open_site(tmp_path, **settings)
        samples = dataset.get_samples("train", plan)
        assert all(isinstance(sample["image"], np.memmap) for sample in samples)
        return {path.name for path in read_paths}

    assert len(list_files_read()) == 2
    assert not list_files_read(rounds=3, network="unet")
    (directory / "images/case-00.nii.gz").touch()
    assert not list_files_read()
    write_nifti(directory / "labels/case-01.nii.gz", scans.generate_case(99)[1])
    assert list_files_read() == {"case-01.nii.gz"}
    assert len(list_files_read(preprocessing={"spacing": [2, 2, 2]})) == 2


def test_a_label_that_no_mask_contains_is_rejected(tmp_path):
    scans.write_site(tmp_path / "data", 2)
    with pytest.raises(UserError, match="contains duct"):
        open_site(tmp_path, labels=scans.LABELS | {3: "duct"})


@dataclass
class InMemoryVolume(ImageReference):
    """An image or mask reference without files."""

    content_id: str
    volume: Volume
    name: str = "volume"
    read_count: int = 0

    def get_content_id(self):
        return self.content_id

    def read_volume(self):
        self.read_count += 1
        return self.volume

    def list_structures(self, grid):
        return [Structure(lambda: self.volume.voxels[0] == 1, value=1)]


@dataclass
class InMemorySource:
    cases: list[Case] = field(default_factory=list)
    name: str = "memory"

    def list_cases(self, spec):
        return CaseListing(self.cases)

    def save_cache(self):
        pass


class CopyingProcessor:
    def __init__(self, profile_case):
        self.profile_case = profile_case

    def get_preprocessor(self, plan):
        return self

    def serialize(self):
        return "copy"

    def preprocess_case(self, case):
        return {"image": case.images[0].read_volume().voxels}


def test_a_source_without_files_is_cached_by_content_id(tmp_path):
    scan, mask = scans.generate_case()
    image = InMemoryVolume("image-1", scan)
    source = InMemorySource([Case("a", [image], [InMemoryVolume("mask-1", mask)])])
    task = create_task(scans.create_study(), Device.from_name("cpu"))

    def count_reads():
        image.read_count = 0
        dataset = SiteDataset(
            source,
            task.study,
            CopyingProcessor(task.profile_case),
            cache_directory=tmp_path / "cache",
            splits_file=tmp_path / "splits.json",
        )
        (sample,) = dataset.get_samples("train", plan=None)
        assert np.array_equal(sample["image"], scan.voxels)
        return image.read_count

    assert [count_reads(), count_reads()] == [2, 0]
    image.content_id = "image-2"
    assert count_reads() == 2
