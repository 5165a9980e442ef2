"""Plans an outcome study: the crop size, the network size and the training schedule."""

import math
from dataclasses import dataclass, replace

import numpy as np

from fedrad_common.aggregation.sums import Sums
from fedrad_common.config.study import Study
from fedrad_common.errors import UserError
from fedrad_common.networks.shape import NetworkShape
from fedrad_common.planning.fingerprint import compute_medians
from fedrad_common.planning.intensities import infer_modality, plan_preprocessing
from fedrad_common.planning.plan import Capacity, NetworkPlan, Plan
from fedrad_common.tasks.outcome.plan import LesionPlan


@dataclass(frozen=True)
class Budget:
    """The defaults for one kind of device."""

    max_side: int
    width: int
    batch_size: int
    steps_per_round: int  # the minimum, at a site of average size
    rounds: int
    learning_rate: float


BUDGETS = {
    "cpu": Budget(48, width=8, batch_size=32, steps_per_round=24, rounds=30, learning_rate=2e-3),
    "cuda": Budget(224, width=64, batch_size=32, steps_per_round=24, rounds=80, learning_rate=3e-4),
}
# Under patient-level DP, the noise limits the useful model size more than the device does.
DP_BUDGET = replace(BUDGETS["cpu"], width=4, batch_size=4, rounds=40, learning_rate=0.02)
MIN_SIDE, SIDE_MULTIPLE = 32, 16
WIDE_STEM_MIN_SIDE = 128
MAX_CLASS_WEIGHT = 0.75


def create_plan(study: Study, fingerprint: Sums, capacity: Capacity, site_count: int) -> Plan:
    """Return the plan. Raises `UserError` if all cases of the fingerprint have the same class."""
    budget = DP_BUDGET if study.has_patient_dp else BUDGETS[capacity.device]
    case_count = float(fingerprint["cases"])
    prevalence, fraction_with_mask, fraction_with_spacing, log_size_pixels, log_size_mm = (
        float(fingerprint[name]) / case_count
        for name in ("positive", "outlined", "in_mm", "log_pixels", "log_mm")
    )
    if prevalence in (0, 1):
        raise UserError(
            f"Every {study.planning_split_name} case at every site has the same '{study.target}'. "
            "Check that column, or add cases of the other class."
        )
    typical_side = SIDE_MULTIPLE * math.ceil(math.exp(log_size_pixels) / SIDE_MULTIPLE)
    side = study.training.image_size or min(max(typical_side, MIN_SIDE), budget.max_side)
    options = study.network.options if study.network else {}
    width = options.get("width") or budget.width
    stem_stride, stem_kernel = (4, 7) if side >= WIDE_STEM_MIN_SIDE else (2, 3)
    batch_size = study.training.batch_size or budget.batch_size
    modality = infer_modality(study, fingerprint)
    # Pre-cropped images often hold windowed or stored values, whatever the modality.
    is_in_hu = modality == "CT" and fraction_with_mask == 1
    is_in_mm = fraction_with_spacing == 1
    spacing_mm = compute_medians(fingerprint["spacing_mm"]).round(2)
    positive_weight = float(np.clip(1 - prevalence, 1 - MAX_CLASS_WEIGHT, MAX_CLASS_WEIGHT))
    return Plan(
        sized_for=capacity,
        modality=modality,
        preprocessing=plan_preprocessing(study, fingerprint, spacing_mm, is_in_hu=is_in_hu),
        network=NetworkPlan(
            name=study.network.name if study.network else "resnet18",
            options=options,
            shape=NetworkShape(
                in_channels=len(fingerprint["landmarks"]),
                out_channels=2,
                widths=[width * 2**level for level in range(4)],
                strides=[[stem_stride] * 2, *[[2, 2]] * 3],
                kernels=[[stem_kernel] * 2, *[[3, 3]] * 3],
            ),
        ),
        patch_size=(side, side, 1),
        patch_multiple=None,
        batch_size=batch_size,
        samples_per_case=study.training.samples_per_case
        or math.ceil(budget.steps_per_round * batch_size * site_count / case_count),
        learning_rate=study.training.learning_rate or budget.learning_rate,
        rounds=study.rounds or budget.rounds,
        task=LesionPlan(
            size_unit="mm" if is_in_mm else "pixels",
            typical_size=round(math.exp(log_size_mm if is_in_mm else log_size_pixels), 3),
            positive_weight=study.loss.positive_weight or round(positive_weight, 2),
        ).model_dump(),
    )
