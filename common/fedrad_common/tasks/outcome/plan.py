"""The planned values that only the outcome task has."""

from typing import Literal

from fedrad_common.planning.plan import TaskPlan


class LesionPlan(TaskPlan):
    """The statistics of the lesions. A patch is a lesion's slice, resized."""

    size_unit: Literal["mm", "pixels"]  # pixels, unless every case has a spacing
    typical_size: float
    positive_weight: float  # in the focal loss
