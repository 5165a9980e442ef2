"""Synthetic CT lesions with masks.

Size, shape and intensity have the same distribution for both outcomes. Only the texture differs.
"""

from pathlib import Path

import numpy as np
from scipy import ndimage

from fedrad_client.imaging.image_files import write_nifti
from fedrad_client.imaging.volume import Volume
from fedrad_common.spreadsheet import write_table

TARGET, CLINICAL = "recurrence", ["t_stage", "ca19_9"]
SIZE, SPACING_MM = (44, 44, 5), (0.8, 0.8, 5.0)
TEXTURE_SIGMAS_PIXELS = (0.7, 1.8)  # fine, coarse
TEXTURE_HU = 25


def generate_lesion_scan(
    rng: np.random.Generator, *, coarse: bool, noise_hu: float
) -> tuple[Volume, Volume]:
    """Return a scan in HU and its binary mask, each of shape (1, *SIZE)."""

    def generate_noise_field(sigma_pixels: float) -> np.ndarray:
        values = ndimage.gaussian_filter(
            rng.normal(size=SIZE), (sigma_pixels, sigma_pixels, 0), mode="wrap"
        )
        return values / values.std()

    radii_mm = rng.uniform(7, 11) * rng.uniform(0.85, 1.15, 3)
    offsets = [
        indices - (size - 1) / 2 for indices, size in zip(np.indices(SIZE), SIZE, strict=True)
    ]
    relative_radius = np.linalg.norm(np.stack(offsets, axis=-1) * SPACING_MM / radii_mm, axis=-1)
    mask = relative_radius + 0.08 * generate_noise_field(4) < 1
    sigma_pixels = TEXTURE_SIGMAS_PIXELS[coarse] * rng.uniform(0.75, 1.25)
    lesion_hu = rng.normal(90, 10) + TEXTURE_HU * generate_noise_field(sigma_pixels)
    image = np.where(mask, lesion_hu, -30 + 20 * generate_noise_field(3)) + rng.normal(
        0, noise_hu, SIZE
    )
    affine = np.diag([*SPACING_MM, 1])
    return Volume(image.astype(np.int16)[None], affine), Volume(mask.astype(np.uint8)[None], affine)


def write_site(
    directory: Path,
    site_index: int,
    counts: dict[str, tuple[int, int]],
    *,
    reverse_association: bool = False,
) -> Path:
    """Write a site directory of lesions with `cases.csv`, and return `directory`.

    `counts` maps a split to (patient_count, event_count); the key "" leaves the split unassigned.
    Coarse texture predicts recurrence, or fine texture if `reverse_association` is set.
    """
    rng = np.random.default_rng([11, site_index])
    rows: list[dict[str, object]] = []
    noise_hu = rng.uniform(4, 10)
    for split, (patient_count, event_count) in counts.items():
        for recurs in rng.permutation(np.arange(patient_count) < event_count).tolist():
            case_id = f"case-{len(rows) + 1:03}"
            scan, mask = generate_lesion_scan(
                rng, coarse=recurs != reverse_association, noise_hu=noise_hu
            )
            write_nifti(directory / "images" / f"{case_id}.nii.gz", scan)
            write_nifti(directory / "labels" / f"{case_id}.nii.gz", mask)
            rows.append(
                {
                    "case_id": case_id,
                    TARGET: int(recurs),
                    "t_stage": f"T{np.clip(round(rng.normal(2.3 + 0.6 * recurs)), 1, 4)}",
                    "ca19_9": round(rng.lognormal(3 + 0.4 * recurs), 1),
                    "split": split,
                }
            )
    write_table(directory / "cases.csv", rows)
    return directory
