"""The study key `triage`, and the assignment of nodules to triage zones."""

import math
from typing import Annotated, Any

from pydantic import Field

from fedrad_common.config.sections import ProperFraction
from fedrad_common.config.study import Study
from fedrad_common.metrics.calibration import Calibration
from fedrad_common.settings_file import Section

ZONES = ("auto-accept", "review", "priority")


class TriageSettings(Section):
    """The tolerated miss rate, and the thresholds of risk and epistemic uncertainty."""

    missed_cancers: Annotated[float, Field(ge=0, le=0.5)] = 0.05
    confidence: Annotated[float, Field(ge=0.5, lt=1)] = 0.9
    accept_risk: ProperFraction = 0.15  # an upper bound; the fitted threshold may be lower
    accept_epistemic: ProperFraction = 0.05
    refer_risk: ProperFraction = 0.7
    refer_epistemic: ProperFraction = 0.2


class NoduleOptions(Section):
    """The study keys that only the nodule task has."""

    triage: TriageSettings | None = None


def get_triage_settings(study: Study) -> TriageSettings:
    """Return the `triage` of a nodule study, or the defaults."""
    return study.get_task_options(NoduleOptions).triage or TriageSettings()


def assign_zone(
    calibration: Calibration, risk: Any, epistemic: Any, has_mask: Any, settings: TriageSettings
) -> Any:
    """Return an index into `ZONES`. A nodule with an empty predicted mask is never auto-accepted.

    The arguments may be scalars or tensors. There are no branches, so that it exports to ONNX.
    """
    is_priority = (risk > settings.refer_risk) | (epistemic > settings.refer_epistemic)
    is_safe = (risk < calibration.accept_below) & (epistemic < settings.accept_epistemic) & has_mask
    return 1 + 1 * is_priority - (1 - 1 * is_priority) * (1 * is_safe)


def count_required_cancer_patients(settings: TriageSettings) -> float:
    """Return the fewest validation patients with cancer that allow auto-acceptance, or infinity."""
    if not settings.missed_cancers:
        return math.inf
    return math.ceil(math.log(1 - settings.confidence) / math.log(1 - settings.missed_cancers))
