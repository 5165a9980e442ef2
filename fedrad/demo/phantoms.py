"""Synthetic upper-abdomen scans of a pancreas-like organ with three labels.

The organ has uniform intensity, so the labels differ only in shape and position. It is surrounded
by bowel loops of similar intensity.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from scipy import ndimage

from fedrad_client.imaging.image_files import write_nifti
from fedrad_client.imaging.volume import Volume

LABELS = {1: "head", 2: "body", 3: "tail"}
Contrast = Literal["T1", "T2"]

_INTENSITIES = {  # T1-like, T2-like
    "fat": (0.25, 0.75),
    "muscle": (0.40, 0.22),
    "liver": (0.62, 0.28),
    "spleen": (0.45, 0.62),
    "kidney": (0.50, 0.88),
    "spine": (0.33, 0.35),
    "vessel": (0.15, 0.08),
    "bowel": (0.68, 0.55),
    "pancreas": (0.80, 0.45),
}
# Centre and radii in mm, in RAS coordinates.
_ORGANS = (
    ("liver", (85, 15, 50), (62, 70, 62)),
    ("spleen", (-105, -35, 35), (28, 40, 45)),
    ("kidney", (62, -48, -35), (24, 25, 48)),
    ("kidney", (-62, -50, -30), (24, 25, 48)),
    ("spine", (0, -52, 0), (20, 19, 900)),
    ("vessel", (-10, -20, 0), (10, 10, 900)),
)
_PANCREAS_PATH = np.array([(38, 8, -26), (30, 20, -6), (0, 30, 4), (-38, 18, 10), (-74, -6, 18)])
_PANCREAS_RADII = np.array([16, 16, 11.5, 12, 10.5])


@dataclass(frozen=True)
class Scanner:
    """Acquisition parameters that differ between sites."""

    gain: float
    gamma: float
    noise: float
    shading: float
    zoom: float  # of the field of view
    stores_lps: bool

    @classmethod
    def from_site_index(cls, site_index: int) -> Scanner:
        """Return the deterministic parameters of the site with this index."""
        rng = np.random.default_rng([7, site_index])
        return cls(
            gain=float(10 ** rng.uniform(2.3, 3.6)),
            gamma=rng.uniform(0.7, 1.4),
            noise=rng.uniform(0.02, 0.06),
            shading=rng.uniform(0.1, 0.3),
            zoom=rng.uniform(0.92, 1.1),
            stores_lps=bool(site_index % 2),
        )


def generate_phantom(
    rng: np.random.Generator,
    scanner: Scanner,
    size: Sequence[int],
    spacing_mm: Sequence[float],
    contrast: Contrast = "T1",
) -> tuple[Volume, Volume]:
    """Return a scan and its label map, each of shape (1, *size)."""
    spacing = np.multiply(spacing_mm, (scanner.zoom, scanner.zoom, 1))
    origin = -spacing * np.subtract(size, 1) / 2 + rng.uniform(-10, 10, 3)
    body_scale = rng.uniform(0.9, 1.1, 3)
    axes = [
        ((origin[a] + spacing[a] * np.arange(size[a])) / body_scale[a]).astype("f4")
        for a in range(3)
    ]
    image, mask = np.zeros(size, np.float32), np.zeros(size, np.uint8)
    intensities = {
        name: pair[contrast == "T2"] + rng.normal(0, 0.02) for name, pair in _INTENSITIES.items()
    }

    def draw_ellipsoid(
        tissue: str, centre: Iterable[float], radii: Iterable[float], label: int = 0
    ) -> None:
        squared_distances = [
            ((axis - c) / r) ** 2 for axis, c, r in zip(axes, centre, radii, strict=True)
        ]
        index_ranges = [np.flatnonzero(axis_values <= 1) for axis_values in squared_distances]
        if not all(map(len, index_ranges)):
            return
        box = tuple(slice(indices[0], indices[-1] + 1) for indices in index_ranges)
        in_box = [values[span] for values, span in zip(squared_distances, box, strict=True)]
        inside = sum(np.ix_(*in_box)) <= 1
        image[box][inside] = intensities[tissue]
        mask[box][inside] = label

    draw_ellipsoid("fat", (0, 0, 0), (165, 115, 900))
    draw_ellipsoid("muscle", (0, 0, 0), (153, 103, 900))
    draw_ellipsoid("fat", (0, 0, 0), (143, 93, 900))
    for tissue, centre, radii in _ORGANS:
        draw_ellipsoid(tissue, centre + rng.normal(0, 4, 3), radii * rng.uniform(0.88, 1.12, 3))
    for _ in range(14):
        draw_ellipsoid("bowel", rng.uniform((-100, 10, -95), (60, 70, 40)), rng.uniform(7, 17, 3))

    knots = _PANCREAS_PATH + rng.normal(0, 3.5, _PANCREAS_PATH.shape) + rng.normal(0, 4, 3)
    centreline = np.column_stack([knots, _PANCREAS_RADII * rng.uniform(0.88, 1.15)])
    spheres = ndimage.zoom(centreline, (12, 1), order=2, mode="nearest")
    for *centre, radius in spheres:
        draw_ellipsoid("pancreas", centre, (radius,) * 3, label=1)
    # As in the anatomical definition, the head ends at a vein, and body and tail halve the rest.
    neck_x = (knots[1, 0] + knots[2, 0]) / 2 - 4
    middle_x = (neck_x + knots[-1, 0] - spheres[-1, 3]) / 2
    mask *= (1 + (axes[0] < neck_x) + (axes[0] < middle_x)).astype(np.uint8)[:, None, None]
    draw_ellipsoid("vessel", (neck_x, knots[2, 1] - 24, 0), (5, 5, 900))

    affine = np.diag([*spacing, 1.0])
    affine[:3, 3] = origin
    scan = Volume(_simulate_acquisition(image, axes, scanner, rng)[None], affine)
    label_map = Volume(mask[None], affine)
    storage_orientation = Volume(
        mask[None], np.diag([-1.0, -1, 1, 1]) if scanner.stores_lps else np.eye(4)
    )
    return scan.orient_like(storage_orientation), label_map.orient_like(storage_orientation)


def _simulate_acquisition(
    tissue: np.ndarray, axes: list[np.ndarray], scanner: Scanner, rng: np.random.Generator
) -> np.ndarray:
    image = ndimage.gaussian_filter(np.maximum(tissue, 0), (0.6, 0.6, 0.4)) ** np.float32(
        scanner.gamma
    )
    for axis_values in np.ix_(*axes):
        image *= 1 + scanner.shading * np.sin(axis_values / 160 + rng.uniform(0, 2 * np.pi)) / 2
    image += scanner.noise * rng.standard_normal(image.shape, np.float32)
    return (np.abs(image) * scanner.gain).astype(np.int16)


def write_site(
    directory: Path,
    site_index: int,
    case_count: int,
    size: Sequence[int],
    spacing_mm: Sequence[float],
    contrast: Contrast = "T1",
    seed: int = 0,
) -> None:
    """Write a site directory of phantoms, with a scanner that depends on `site_index`."""
    for number in range(case_count):
        rng = np.random.default_rng([seed, site_index, number])
        scan, mask = generate_phantom(
            rng, Scanner.from_site_index(site_index), size, spacing_mm, contrast
        )
        name = f"phantom-{site_index + 1}-{number + 1:03}.nii.gz"
        write_nifti(directory / "images" / name, scan)
        write_nifti(directory / "labels" / name, mask)
