"""Synthetic lung CT with nodules and vessels.

Malignant nodules tend to be larger and spiculated, and some benign ones are calcified.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy import ndimage

from fedrad_client.imaging.image_files import write_nifti
from fedrad_client.imaging.volume import Volume
from fedrad_common.spreadsheet import write_table

TARGET = "malignant"
CROP_MM, PIXEL_MM, SLICE_THICKNESSES_MM = (36, 36, 30), 0.8, (1.25, 2.0, 2.5)
LUNG_HU, VESSEL_HU, CALCIUM_HU = -850, -100, 500
VESSEL_COUNT, SPICULE_COUNT = 3, 7


def generate_lung_scan(
    rng: np.random.Generator,
    extent_mm: Sequence[float],
    slice_mm: float,
    nodules: Sequence[tuple[np.ndarray, bool]],
) -> tuple[Volume, Volume]:
    """Return a scan in HU and its binary nodule mask.

    Each item of `nodules` is (centre in mm from the first voxel, is_malignant).
    """
    spacing = np.array([PIXEL_MM, PIXEL_MM, slice_mm])
    size = np.rint(extent_mm / spacing).astype(int)
    positions_mm = (np.moveaxis(np.indices(size.tolist()), 0, -1) * spacing).astype(np.float32)
    image = np.full(size, LUNG_HU, np.float32)
    mask = np.zeros(size, bool)

    def sample_directions(count: int) -> np.ndarray:
        vectors = rng.normal(size=(count, 3))
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    for centre, malignant in nodules:
        for direction in sample_directions(VESSEL_COUNT):
            offsets = positions_mm - (centre + rng.normal(0, 7, 3))
            image[np.square(np.cross(offsets, direction)).sum(-1) < rng.uniform(0.4, 1.5)] = (
                VESSEL_HU
            )
        radius = np.clip(rng.lognormal(np.log(5.2 if malignant else 3.6), 0.25), 2.2, 9)
        offsets = (positions_mm - centre) / rng.uniform(0.88, 1.12, 3)
        distances = np.linalg.norm(offsets, axis=-1) + 1e-6
        spiculation = np.exp(
            25 * ((offsets @ sample_directions(SPICULE_COUNT).T).max(axis=-1) / distances - 1)
        )
        inside = distances < radius * (1 + rng.uniform(0.4, 0.9) * spiculation * malignant)
        calcified = not malignant and rng.random() < 0.3
        image[inside] = CALCIUM_HU if calcified else rng.normal(-20, 50)
        mask |= inside
    image = ndimage.gaussian_filter(image, (0.6, 0.6, 0.3)) + rng.normal(0, 25, size)
    affine = np.diag([*spacing, 1])
    return Volume(image.astype(np.int16)[None], affine), Volume(mask.astype(np.uint8)[None], affine)


def write_site(directory: Path, site_index: int, patient_count: int) -> Path:
    """Write a site directory with one nodule crop per patient, and return `directory`."""
    rng = np.random.default_rng([13, site_index])
    slice_mm = SLICE_THICKNESSES_MM[site_index % len(SLICE_THICKNESSES_MM)]
    rows = []
    for number in range(1, patient_count + 1):
        case_id, malignant = f"case-{number:03}", number % 2 == 0
        centre = np.divide(CROP_MM, 2) + rng.uniform(-2, 1, 3)
        scan, mask = generate_lung_scan(rng, CROP_MM, slice_mm, [(centre, malignant)])
        write_nifti(directory / "images" / f"{case_id}.nii.gz", scan)
        write_nifti(directory / "labels" / f"{case_id}.nii.gz", mask)
        rows.append({"case_id": case_id, TARGET: int(malignant)})
    write_table(directory / "cases.csv", rows)
    return directory
