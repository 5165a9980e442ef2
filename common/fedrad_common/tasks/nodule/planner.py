"""Plans a nodule study: the window around each nodule, the network and the training schedule."""

import math
from dataclasses import dataclass, replace

import numpy as np

from fedrad_common.aggregation.sums import Sums
from fedrad_common.config.sections import CT_WINDOWS_HU, FilterSettings
from fedrad_common.config.study import Study
from fedrad_common.errors import UserError
from fedrad_common.networks.shape import NetworkShape
from fedrad_common.planning.fingerprint import compute_medians
from fedrad_common.planning.plan import (
    Capacity,
    IntensityWindow,
    NetworkPlan,
    Plan,
    PreprocessingPlan,
)


@dataclass(frozen=True)
class Budget:
    """The defaults for one kind of device."""

    patch_size: tuple[int, int, int]
    width: int
    level_count: int
    batch_size: int
    steps_per_round: int  # the minimum, at a site of average size
    rounds: int
    learning_rate: float


BUDGETS = {
    "cpu": Budget((32, 32, 12), 8, 4, 2, steps_per_round=110, rounds=30, learning_rate=6e-3),
    "cuda": Budget((64, 64, 64), 32, 5, 8, steps_per_round=60, rounds=100, learning_rate=1e-3),
}
# Under patient-level DP, the noise limits the useful model size more than the device does.
DP_BUDGET = replace(
    BUDGETS["cpu"], width=4, level_count=3, batch_size=2, rounds=40, learning_rate=0.02
)


def create_plan(study: Study, fingerprint: Sums, capacity: Capacity, site_count: int) -> Plan:
    """Return the plan.

    Raises `UserError` if the data lacks masks or a class, or if the patch size is invalid.
    """
    _require_masks_and_both_classes(study, fingerprint)
    budget = DP_BUDGET if study.has_patient_dp else BUDGETS[capacity.device]
    settings, patch_size = study.preprocessing, study.training.patch_size or budget.patch_size
    low_hu, high_hu = settings.window or CT_WINDOWS_HU["lung"]
    options = study.network.options if study.network else {}
    entry, level_count = study.network_entry, budget.level_count
    is_anisotropic = patch_size[2] < patch_size[0]
    strides = [[1, 1, 1], [2, 2, 1 if is_anisotropic else 2], *[[2, 2, 2]] * (level_count - 2)]
    multiple = np.prod(strides, axis=0)
    if (patch_size % multiple).any():
        raise UserError(
            f"`training.patch_size` is {list(patch_size)}. Give multiples of {multiple.tolist()}."
        )
    batch_size = study.training.batch_size or budget.batch_size
    width = options.get("width") or budget.width
    window = IntensityWindow(
        low=low_hu, high=high_hu, mean=low_hu, deviation=(high_hu - low_hu) / 2
    )
    return Plan(
        sized_for=capacity,
        modality="CT",
        preprocessing=PreprocessingPlan(
            filters=FilterSettings(
                denoise_sigma=settings.denoise_sigma, unsharp_sigma=settings.unsharp_sigma
            ),
            spacing_mm=compute_medians(fingerprint["spacing_mm"]).round(2).tolist(),
            normalisation="window",
            windows=[window],
        ),
        network=NetworkPlan(
            name=entry.name if entry else "aga-net",
            options=options,
            shape=NetworkShape(
                in_channels=1,
                out_channels=2,
                widths=[width * 2**level for level in range(level_count)],
                strides=strides,
                kernels=[[3, 3, 1 if is_anisotropic else 3], *[[3, 3, 3]] * (level_count - 1)],
            ),
        ),
        patch_size=patch_size,
        patch_multiple=None,
        batch_size=batch_size,
        samples_per_case=study.training.samples_per_case
        or math.ceil(
            budget.steps_per_round * batch_size * site_count / float(fingerprint["cases"])
        ),
        learning_rate=study.training.learning_rate
        or budget.learning_rate * (entry.learning_rate_factor if entry else 1),
        rounds=study.rounds or budget.rounds,
    )


def _require_masks_and_both_classes(study: Study, fingerprint: Sums) -> None:
    messages = {
        "outlined": "has a mask. Add masks in labels/, or as SEG or RTSTRUCT",
        "positive": f"has 1 under '{study.target}'. Check that column",
        "negative": f"has 0 under '{study.target}'. Check that column",
    }
    for name, message in messages.items():
        if not fingerprint[name]:
            raise UserError(f"No {study.planning_split_name} nodule at any site {message}.")
