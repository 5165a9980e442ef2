"""Converts a case to the cached slices of its lesion."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from fedrad_client.data.cache import Sample
from fedrad_client.data.cases import Case
from fedrad_client.data.reading import require_channel_count
from fedrad_client.tasks.base import TaskPreprocessor
from fedrad_client.tasks.outcome.lesions import Lesion
from fedrad_common.config.study import Study
from fedrad_common.planning.plan import Plan
from fedrad_common.tasks.outcome.plan import LesionPlan


@dataclass(frozen=True)
class LesionPreprocessor(TaskPreprocessor):
    """Crops each slice of a lesion, and resizes it to `image_size` pixels per side."""

    lesion_plan: LesionPlan
    image_size: int
    channel_count: int

    @classmethod
    def from_plan(cls, study: Study, plan: Plan) -> Self:
        """Select the settings of `study` and `plan` that preprocessing depends on."""
        return cls(
            study.data_spec,
            plan.preprocessing,
            LesionPlan.from_plan(plan),
            plan.patch_size[0],
            plan.scan_channels,
        )

    def preprocess_case(self, case: Case) -> dict[str, np.ndarray]:
        """Return the arrays of `Lesion.to_arrays`, and `metadata`: the target and patient hash."""
        lesion = Lesion.from_case(case, self.data_spec.label_schema, self.preprocessing.filters)
        require_channel_count(lesion.scan, self.channel_count)
        arrays = lesion.to_arrays(self.lesion_plan, self.preprocessing, self.image_size)
        metadata = [int(case.target or 0), zlib.crc32(case.patient_key.encode())]
        return arrays | {"metadata": np.array(metadata)}


def get_targets(samples: Sequence[Sample]) -> np.ndarray:
    """Return the class of each of `samples`."""
    return np.array([sample["metadata"][0] for sample in samples], int)
