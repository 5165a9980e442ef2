"""Nodule studies, and whole scans with several nodules."""

import numpy as np

from fedrad.demo.nodules import generate_lung_scan
from fedrad_client.imaging.image_files import write_nifti
from fedrad_client.imaging.volume import Volume
from fedrad_common.config.study import Study

SETTINGS = {"name": "tiny", "task": "nodule", "modality": "CT", "target": "malignant"}
SMALL_SETTINGS = {
    "network": {"name": "aga-net", "width": 4, "ensemble": 2},
    "training": {"patch_size": [24, 24, 8], "mixed_precision": False},
}
POSITIONS_MM = np.array([[20, 16, 14], [120, 22, 18]])
ORIGIN_RAS_MM = np.array([-70, 30, -200])
POSITIONS_LPS_MM = (POSITIONS_MM + ORIGIN_RAS_MM) * (-1, -1, 1)


def create_study(**changes):
    """Return a nodule study with `changes` applied to `SETTINGS`."""
    return Study.from_dict(SETTINGS | changes)


def write_scan(directory, name, *, seed=0, with_mask=True):
    """Write a scan with a malignant and a benign nodule, with its first axis reversed."""
    nodules = list(zip(POSITIONS_MM, (True, False), strict=True))
    scan, mask = generate_lung_scan(np.random.default_rng(seed), (144, 40, 32), 2.0, nodules)
    affine = scan.affine.copy()
    affine[:3, 3] = ORIGIN_RAS_MM
    affine = affine @ np.array([[-1, 0, 0, scan.size[0] - 1], *np.eye(4)[1:]])
    for subdirectory, volume in (("images", scan), ("labels", mask))[: 1 + with_mask]:
        write_nifti(
            directory / subdirectory / f"{name}.nii.gz", Volume(volume.voxels[:, ::-1], affine)
        )


def format_table_rows(name, classes=("1", "0")):
    """Return CSV rows of the case name, LPS position and class of both nodules."""
    pairs = zip(POSITIONS_LPS_MM, classes, strict=True)
    return "".join(f"{name},{x},{y},{z},{label}\n" for (x, y, z), label in pairs)
