"""The `Task` interface: what a site needs to train, apply and score one kind of model.

The half that the server also uses is `fedrad_common.tasks.definition.TaskDefinition`.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import ClassVar

import numpy as np
import torch
from torch import nn

from fedrad_client.data.cache import Preprocessor, Sample
from fedrad_client.data.cases import Case
from fedrad_client.data.reading import read_label_map, read_scan
from fedrad_client.tasks.export_specs import BundleSpec, OnnxGraph
from fedrad_client.tasks.prediction import CaseResult, PostprocessorState, Prediction, Predictor
from fedrad_client.tasks.preview import CasePreview
from fedrad_client.training.device import Device
from fedrad_client.training.loop import Batch
from fedrad_common.aggregation.sums import Sums, add_sums
from fedrad_common.config.study import Study
from fedrad_common.data_spec import DataSpec
from fedrad_common.models.directory import ModelDescription
from fedrad_common.planning.fingerprint import CaseProfile
from fedrad_common.planning.plan import Plan, PreprocessingPlan
from fedrad_common.reporting.formatting import get_title


@dataclass(frozen=True)
class TaskPreprocessor(ABC):
    """A `Preprocessor` whose class name and fields are its cache key."""

    data_spec: DataSpec
    preprocessing: PreprocessingPlan

    def serialize(self) -> str:
        """Return the cache key."""
        return repr(self)

    @abstractmethod
    def preprocess_case(self, case: Case) -> Mapping[str, np.ndarray]:
        """Return the arrays to cache as the case's `Sample`."""


class Task[P: Prediction](ABC):
    """The site's side of a task. It holds no fitted state, so one instance serves every round.

    A method that reads a case raises `InvalidInputError` if the case is unusable.
    """

    predicts_label_map: ClassVar[bool] = False  # whether its predictions can be written as a SEG

    def __init__(self, study: Study, device: Device) -> None:
        self.study = study
        self.device = device

    @abstractmethod
    def profile_case(self, case: Case) -> CaseProfile:
        """Validate `case`, and measure it for the fingerprint."""

    @abstractmethod
    def get_preprocessor(self, plan: Plan) -> Preprocessor:
        """Return the configuration that converts a case to its cached `Sample`."""

    def draw_sample_order(self, samples: Sequence[Sample], rng: np.random.Generator) -> np.ndarray:
        """Return the indices into `samples` for one epoch."""
        return rng.permutation(len(samples))

    @abstractmethod
    def create_batches(
        self, draws: Iterable[Sequence[Sample]], plan: Plan, rng: np.random.Generator
    ) -> Iterator[Batch]:
        """Yield one augmented batch on the device for each list of samples in `draws`.

        It runs in a background thread, so it is reproducible only if it draws from `rng` alone.
        """

    @abstractmethod
    def compute_loss(self, network: nn.Module, batch: Batch) -> torch.Tensor:
        """Return the loss of `batch`, as a scalar or as a vector of terms."""

    def fit_postprocessor(
        self, network: nn.Module, cases: Sequence[Case], samples: Sequence[Sample], *, final: bool
    ) -> PostprocessorState:
        """Fit any postprocessor to the site's training `cases` and their `samples`.

        It is called before every validation, and with `final` before the test.
        """
        return PostprocessorState()

    @abstractmethod
    def create_predictor(
        self, network: nn.Module, plan: Plan, postprocessor: PostprocessorState
    ) -> Predictor[P]:
        """Return a predictor for `network`, which is already on the device."""

    @abstractmethod
    def score_prediction(self, prediction: P, case: Case) -> CaseResult:
        """Score the result of `Predictor.predict_case(case, labeled=True)`."""

    def suppress_small_groups(self, patient_sums: Sequence[Sums], min_patients: int) -> Sums:
        """Return the total of `patient_sums`, without any group of under `min_patients`."""
        return add_sums(patient_sums)

    def rank_case(self, result: CaseResult) -> tuple[float, str] | None:
        """Return a case's sort key for the site's report, higher being better, and its caption."""
        score = self.study.get_score(self.study.summarize_sums(result.sums))
        if score is None:
            return None
        title = get_title(self.study, self.study.task_definition.selection_metric)
        return score, f"{title} {score:.3f}"

    def preview_case(self, case: Case) -> CasePreview:
        """Validate `case`, and return its scan and annotations for `fedrad client check`."""
        scan = read_scan(case)
        schema = self.study.data_spec.label_schema
        if not schema.names:
            return CasePreview.from_structures(case, scan)
        label_map = read_label_map(case, scan.grid, schema)
        return CasePreview.from_label_map(case, scan, label_map, schema.names)

    def profile_trial_case(self, case: Case) -> CaseProfile:
        """Return a profile from which alone a plan can be made, for a trial training step.

        It fills in what the planner requires of a study, but other cases may provide.
        """
        return self.profile_case(case)

    def create_onnx_graph(
        self, network: nn.Module, description: ModelDescription
    ) -> OnnxGraph | None:
        """Return what `fedrad export --format onnx` writes, or None if it is unsupported."""
        return None

    def create_bundle_spec(self, description: ModelDescription) -> BundleSpec | None:
        """Return the contents of a MONAI bundle, or None if it is unsupported."""
        return None


def create_task(study: Study, device: Device) -> Task:
    """Instantiate the task that `study` names. Patient-level DP disables float16."""
    if study.has_patient_dp:
        device = device.disable_float16()
    return resolve_name(study.task_entry.site)(study, device)
