"""The `Predictor` interface and its results. Nothing here writes files."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
from PIL import Image
from torch import nn

from fedrad_client.data.cache import Sample
from fedrad_client.data.cases import Case
from fedrad_client.imaging.volume import Grid, Volume
from fedrad_client.training.device import Device
from fedrad_common.aggregation.sums import Sums
from fedrad_common.config.study import Study
from fedrad_common.metrics.calibration import Calibration
from fedrad_common.models.directory import Model, Weights
from fedrad_common.planning.plan import Plan

# Table rows by column name. The columns differ by task.
ResultRows = list[dict[str, Any]]


@dataclass(frozen=True)
class LabelMap:
    """A predicted mask, and what a writer needs to restore it to the scan's own grid."""

    mask: Volume  # canonical; the value i + 1 stands for `names[i]`
    original_grid: Grid
    names: Sequence[str]
    to_file_values: Callable[[np.ndarray], np.ndarray] = np.asarray  # for NIfTI output
    reports_volumes: bool = False  # True: the writer adds a `NAME_ml` column for each label


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """A model's output for one case. A task may subclass it to pass more to `score_prediction`."""

    rows: ResultRows  # of predictions.csv, without `case_id`
    overlay: Image.Image | None = None
    label_map: LabelMap | None = None


class CaseResult(NamedTuple):
    """The scores of one case."""

    sums: Sums  # additive over cases and sites
    rows: ResultRows  # of scores.csv, which stays at the site


@dataclass(frozen=True, kw_only=True)
class PostprocessorState:
    """What is fitted after training and applied to the network's output.

    A model directory stores `classifier` and `calibration`. The other fields exist only at the
    site that fitted them.
    """

    classifier: Weights = field(default_factory=dict)  # fitted to one site's training cases
    calibration: Calibration | None = None  # fitted to the validation cases; sets the triage zones
    baseline: Callable[[Case], float] | None = None  # a reference model to score beside this one
    description: str | None = None  # for the site's report

    @classmethod
    def from_model(cls, model: Model) -> Self:
        """Return the state that is stored with `model`."""
        return cls(classifier=model.classifier, calibration=model.description.calibration)


class Predictor[P: Prediction](ABC):
    """Applies a trained network and its postprocessors. `network` must already be on `device`."""

    def __init__(
        self,
        study: Study,
        device: Device,
        network: nn.Module,
        plan: Plan,
        postprocessor: PostprocessorState,
    ) -> None:
        self.study = study
        self.device = device
        self.network = network.eval()
        self.plan = plan
        self.postprocessor = postprocessor

    @abstractmethod
    def predict_case(self, case: Case, *, labeled: bool = False) -> P:
        """Return the prediction for `case`. Raises `InvalidInputError` if the case is unusable.

        With `labeled`, it also reads the ground truth, for the overlay and `Task.score_prediction`.
        """

    @abstractmethod
    def validate_samples(self, samples: Sequence[Sample]) -> Sums:
        """Return the sums by which rounds are compared. It runs every round, so it must be fast."""

    def compute_calibration_sums(self, samples: Sequence[Sample]) -> Sums:
        """Return the sums of the validation `samples` for `TaskDefinition.fit_calibration`."""
        return {}
