"""Case profiles and segmentation plans that need no image files."""

import numpy as np

from fedrad_common.planning.fingerprint import CaseProfile, compute_fingerprint
from fedrad_common.planning.plan import Capacity, create_plan
from tests.support import scans

CPU, GPU = Capacity(device="cpu", memory_gb=8), Capacity(device="cuda", memory_gb=40)


def create_profile(
    size=(320, 320, 72),
    spacing=(1.2, 1.2, 3),
    part_mm3=30_000,
    target_mm=None,
    handedness=1,
    **changes,
):
    """Return a profile with two labels, which span `target_mm` or the whole scan."""
    extent_mm = np.multiply(size, spacing).tolist()
    fields = {
        "spacing_mm": spacing,
        "extent_mm": extent_mm,
        "has_air": False,
        "landmarks": [[0, 0.5, 1]],
        "foreground_quantiles": [np.linspace(20, 180, 400).tolist()],
        "labels": {
            "volumes_mm3": [part_mm3] * 2,
            "is_connected": [True, False],
            "handedness": [[handedness] * 4] * 2,
            "extent_mm": target_mm or extent_mm,
        },
    }
    return CaseProfile(**fields | changes)


def create_test_plan(case, capacity=CPU, **changes):
    """Return the plan for two sites and ten copies of the profile `case`."""
    return create_plan(scans.create_study(**changes), compute_fingerprint([case] * 10), capacity, 2)
