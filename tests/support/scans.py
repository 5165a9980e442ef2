"""Small asymmetric segmentation scans, and site directories of them."""

import numpy as np
import SimpleITK as sitk

from fedrad_client.imaging.image_files import write_nifti
from fedrad_client.imaging.volume import Volume
from fedrad_common.config.study import Study

LABELS = {1: "head", 2: "tail"}
SETTINGS = {"name": "tiny", "task": "segmentation", "modality": "MR", "labels": LABELS}
STUDY_TEXT = "name: tiny\ntask: segmentation\nmodality: MR\nlabels: {1: head, 2: tail}\n"


def create_study(**changes):
    """Return a segmentation study with `changes` applied to `SETTINGS`."""
    return Study.from_dict(SETTINGS | changes)


def generate_case(seed=0, size=(20, 18, 16), spacing=(1.0, 1.0, 1.5)):
    """Return a scan and its mask in RAS order: a bright head beside a dimmer tail."""
    rng = np.random.default_rng(seed)
    x, y, z = rng.integers(2, 6, 3)
    mask = np.zeros(size, np.uint8)
    mask[x : x + 6, y : y + 7, z : z + 6] = 1
    mask[x + 6 : x + 12, y : y + 5, z : z + 6] = 2
    image = np.array([100, 400, 250])[mask] + rng.normal(0, 15, size)
    affine = np.diag([*spacing, 1.0])
    affine[:3, 3] = (-12, 30, 7)
    return Volume(image.astype(np.float32)[None], affine), Volume(mask[None], affine)


def write_site(directory, case_count, seed=0, prefix="case", **geometry):
    """Write cases to `images/` and `labels/` in `directory`, and return `directory`."""
    for index in range(case_count):
        scan, mask = generate_case([seed, index], **geometry)
        write_nifti(directory / "images" / f"{prefix}-{index:02}.nii.gz", scan)
        write_nifti(directory / "labels" / f"{prefix}-{index:02}.nii.gz", mask)
    return directory


def convert_to_itk(volume, channel=0):
    """Convert a volume with a diagonal affine, independently of fedrad's own conversion."""
    image = sitk.GetImageFromArray(np.ascontiguousarray(volume.voxels[channel].T))
    image.SetSpacing(np.diag(volume.affine)[:3].tolist())
    image.SetOrigin((volume.affine[:3, 3] * (-1, -1, 1)).tolist())
    image.SetDirection((-1, 0, 0, 0, -1, 0, 0, 0, 1))
    return image
