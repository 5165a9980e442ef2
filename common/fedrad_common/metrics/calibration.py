"""The calibration of a binary classifier, fitted to the validation cases after training."""

import math
from typing import Annotated

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BaseModel, Field

SLOPE_BOUNDS = (0.2, 5.0)
INTERCEPT_BOUNDS = (-100, 100)

Probability = Annotated[float, Field(ge=0, le=1)]


class Calibration(BaseModel):
    """Platt scaling of the log-odds, with the thresholds of prediction sets and auto-acceptance.

    The defaults are for a model without validation data: no case is auto-accepted, and no class is
    excluded.
    """

    slope: Annotated[float, Field(ge=SLOPE_BOUNDS[0], le=SLOPE_BOUNDS[1])] = 1
    intercept: Annotated[float, Field(ge=INTERCEPT_BOUNDS[0], le=INTERCEPT_BOUNDS[1])] = 0
    plausible_from: Probability = 0  # a class with at least this probability is in the label set
    accept_below: Probability = 0
    nodules: int = 0  # the number of validation samples
    cancer_patients: int = 0  # the number of positive validation patients

    def calibrate_risk(self, raw_risk: ArrayLike) -> np.ndarray:
        """Return the calibrated probabilities of the positive class."""
        raw_risk = np.asarray(raw_risk)
        positive = raw_risk**self.slope * math.exp(self.intercept)
        return positive / (positive + (1 - raw_risk) ** self.slope)

    def get_label_set(self, risk: float) -> list[int]:
        """Return the conformal prediction set for a calibrated `risk`, as a subset of [0, 1]."""
        probabilities = enumerate((1 - risk, risk))
        return [label for label, probability in probabilities if probability >= self.plausible_from]
