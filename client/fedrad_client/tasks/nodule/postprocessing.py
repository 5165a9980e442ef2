"""Converts a nodule's raw risk to a calibrated risk, a conformal label set and a triage zone."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from fedrad_client.tasks.nodule.inference import RiskEstimate
from fedrad_common.config.study import Study
from fedrad_common.metrics.calibration import Calibration
from fedrad_common.tasks.nodule.triage import (
    ZONES,
    TriageSettings,
    assign_zone,
    get_triage_settings,
)

CLASS_NAMES = ("benign", "malignant")


@dataclass(frozen=True)
class TriagePostprocessor:
    """A model's calibration and its study's triage thresholds."""

    calibration: Calibration
    settings: TriageSettings
    has_aleatoric: bool  # False if the heteroscedastic head was not trained

    @classmethod
    def from_study(cls, study: Study, calibration: Calibration | None) -> Self:
        """Without a `calibration`, risks are unchanged and no nodule is auto-accepted."""
        has_aleatoric = study.loss.heteroscedastic is not False
        return cls(calibration or Calibration(), get_triage_settings(study), has_aleatoric)

    def create_row(
        self, estimate: RiskEstimate, has_mask: bool, truth: int | None
    ) -> dict[str, Any]:
        """Return one nodule's risk, uncertainty and triage columns, and their scores if `truth`."""
        risk = float(self.calibration.calibrate_risk(estimate.raw))
        label_set = self.calibration.get_label_set(risk)
        zone = assign_zone(self.calibration, risk, estimate.epistemic, has_mask, self.settings)
        row: dict[str, Any] = {
            "probability": risk,
            "uncertainty": estimate.epistemic,
            "epistemic": estimate.epistemic,
        }
        if self.has_aleatoric:
            row["aleatoric"] = estimate.aleatoric
            row["uncertainty"] = float(np.hypot(estimate.aleatoric, estimate.epistemic))
        row["label_set"] = " or ".join(CLASS_NAMES[label] for label in label_set) or "neither"
        row["triage"] = ZONES[zone]
        if truth is not None:
            row["truth"] = truth
            row["brier"] = (risk - truth) ** 2
            row["coverage"] = int(truth in label_set)
            row["single_label"] = int(len(label_set) == 1)
        return row
