"""From a tree of DICOM CT series with masks to cases that training can read from disk.

Both sides use every core and resample to one spacing. fedrad also checks each case, measures it for
the fingerprint and normalises it.
"""

import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from monai import transforms
from monai.data import DataLoader, PersistentDataset
from pydicom import uid

from benchmarks.harness import Comparison
from fedrad.demo.phantoms import LABELS, Scanner, generate_phantom
from fedrad_client.data.dataset import SiteDataset
from fedrad_client.imaging.image_files import write_nifti
from fedrad_client.sources.directory import DirectorySource
from fedrad_client.tasks.base import create_task
from fedrad_client.training.device import Device
from fedrad_common.config.study import Study
from fedrad_common.planning.fingerprint import compute_fingerprint
from fedrad_common.planning.plan import Capacity, create_plan
from tests.support import dicom_files

CASE_COUNT, SIZE, SPACING_MM = 6, (512, 512, 64), (0.75, 0.75, 2.5)
TARGET_SPACING_MM = (1.0, 1.0, 2.0)
CORE_COUNT = os.cpu_count() or 1
PEER = "MONAI PersistentDataset"


def write_dicom_site(
    directory: Path,
    case_count: int,
    size: tuple[int, ...],
    spacing: tuple[float, ...],
    syntax: uid.UID | None,
) -> Path:
    """Write phantoms as DICOM CT series with NIfTI masks. `syntax` None is uncompressed."""
    scanner = Scanner(gain=1200, gamma=1, noise=0.01, shading=0, zoom=1, stores_lps=True)
    for index in range(case_count):
        scan, mask = generate_phantom(np.random.default_rng(index), scanner, size, spacing)
        corner = scan.affine[:3, 3] * (-1, -1, 1)
        series = dicom_files.make_series(
            scan.voxels[0].T,
            positions=[np.add(corner, (0, 0, spacing[2] * k)) for k in range(size[2])],
            spacing=spacing[:2],
            PatientID=f"P{index}",
            Modality="CT",
            RescaleSlope=1,
            RescaleIntercept=-1024,
        )
        for dataset in series if syntax else ():
            dataset.compress(syntax)
        dicom_files.write_series(directory / "images" / f"P{index}", series)
        write_nifti(directory / "labels" / f"P{index}.nii.gz", mask)
    return directory


def _cache_with_fedrad(
    data_directory: Path, cache_directory: Path, spacing: tuple[float, ...]
) -> None:
    study = Study.from_dict(
        {
            "name": "ct",
            "task": "segmentation",
            "labels": LABELS,
            "split": {"test": 0, "validation": 0},
            "preprocessing": {"spacing": spacing},
        }
    )
    task = create_task(study, Device.from_name("cpu"))
    dataset = SiteDataset(
        DirectorySource(data_directory, cache_directory=cache_directory),
        study,
        task,
        cache_directory=cache_directory,
        splits_file=cache_directory / "splits.json",
        thread_count=CORE_COUNT,
    )
    capacity = Capacity(device="cpu", memory_gb=8)
    dataset.get_samples(
        "train", create_plan(study, compute_fingerprint(dataset.profiles.values()), capacity, 1)
    )


def _discard_batch(batch: object) -> int:
    return 0  # so that the peer's time excludes sending volumes between processes


def _cache_with_monai(
    data_directory: Path, cache_directory: Path, spacing: tuple[float, ...]
) -> None:
    keys = ("image", "label")
    cases = [
        {
            "image": str(directory),
            "label": str(data_directory / "labels" / f"{directory.name}.nii.gz"),
        }
        for directory in sorted((data_directory / "images").iterdir())
    ]
    preprocessing = [
        transforms.LoadImaged("image", "PydicomReader", ensure_channel_first=True),
        transforms.LoadImaged("label", ensure_channel_first=True),
        transforms.Orientationd(keys, "RAS", labels=None),
        transforms.Spacingd(keys, spacing, mode=("bilinear", "nearest")),
    ]
    dataset = PersistentDataset(cases, transforms.Compose(preprocessing), cache_directory)
    # With Python's default, each worker would import torch again.
    list(DataLoader(dataset, CORE_COUNT, collate_fn=_discard_batch, multiprocessing_context="fork"))


def _time_caching(
    cache_cases: Callable[..., None], data_directory: Path, spacing: tuple[float, ...]
) -> float:
    start_time = time.perf_counter()
    cache_cases(
        data_directory,
        data_directory.with_name(f"{data_directory.name}{cache_cases.__name__}"),
        spacing,
    )
    return time.perf_counter() - start_time


def run_comparisons(scratch: Path, data_directory: Path | None) -> Iterator[Comparison]:
    """Yield the seconds of both sides, for uncompressed and JPEG 2000 files."""
    for name, syntax in (("uncompressed", None), ("JPEG 2000", uid.JPEG2000Lossless)):
        site_directory = write_dicom_site(scratch / name, CASE_COUNT, SIZE, SPACING_MM, syntax)
        theirs, ours = (
            _time_caching(cache_cases, site_directory, TARGET_SPACING_MM)
            for cache_cases in (_cache_with_monai, _cache_with_fedrad)
        )
        yield Comparison(f"DICOM to cache, {name}", PEER, ours, theirs, "s")
    restart_seconds = _time_caching(_cache_with_fedrad, site_directory, TARGET_SPACING_MM)
    print(f"  a restart takes fedrad {restart_seconds:.2f} s")
