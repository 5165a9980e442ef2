"""HD95 and ASSD of three labels in a 320x320x80 scan, against MONAI's, on the same masks."""

import timeit
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from monai.metrics import compute_average_surface_distance, compute_hausdorff_distance

from benchmarks.harness import Comparison
from fedrad_common.metrics.segmentation import score_labels

SIZE, SPACING_MM, LABEL_COUNT, REPEAT_COUNT = (320, 320, 80), (1.1, 1.1, 3.0), 3, 5


def _create_organ(shift: int) -> np.ndarray:
    """Return a pancreas-sized ellipsoid, divided into three labels along its length."""
    x, y, z = np.indices(SIZE, sparse=True)
    inside = ((x - 160) / 60) ** 2 + ((y - 160 - shift) / 16) ** 2 + ((z - 40) / 7) ** 2 < 1
    return np.asfortranarray(inside * np.digitize(x + shift, (0, 140, 180)), np.uint8)


def run_comparisons(scratch: Path, data_directory: Path | None) -> Iterator[Comparison]:
    """Yield the seconds of both sides, after checking that their ASSDs agree."""
    label_maps = _create_organ(3), _create_organ(0)
    # Encoded in advance, so that the peer's time excludes it.
    one_hot = [
        torch.from_numpy(np.array([[labels == index + 1 for index in range(LABEL_COUNT)]]))
        for labels in label_maps
    ]
    options = {"include_background": True, "spacing": SPACING_MM}

    def score_with_fedrad() -> list[float]:
        return [row["assd_mm"] for row in score_labels(*label_maps, LABEL_COUNT, SPACING_MM)]

    def score_with_monai() -> list[float]:
        compute_hausdorff_distance(*one_hot, percentile=95, **options)
        return compute_average_surface_distance(*one_hot, symmetric=True, **options)[0].tolist()

    np.testing.assert_allclose(score_with_fedrad(), score_with_monai(), rtol=1e-4)
    seconds = [
        min(timeit.repeat(function, number=1, repeat=REPEAT_COUNT))
        for function in (score_with_fedrad, score_with_monai)
    ]
    yield Comparison("surface metrics", "MONAI", *seconds, "s")
