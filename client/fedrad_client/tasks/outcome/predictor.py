"""The outcome task's predictor."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from PIL import Image

from fedrad_client.data.cache import Sample
from fedrad_client.data.cases import Case
from fedrad_client.tasks.outcome import grad_cam
from fedrad_client.tasks.outcome.classifiers import (
    FeatureExtractor,
    LesionArrays,
    RiskClassifier,
    load_classifier,
)
from fedrad_client.tasks.outcome.preprocessor import LesionPreprocessor, get_targets
from fedrad_client.tasks.prediction import Prediction, Predictor
from fedrad_common.aggregation.sums import Sums
from fedrad_common.metrics.classification import replace_histogram_with_auc, sum_risks


@dataclass(frozen=True, kw_only=True)
class RiskPrediction(Prediction):
    """A case's risk, the decision threshold, and the risk from any clinical baseline."""

    risk: float
    threshold: float
    baseline_risk: float | None


class OutcomePredictor(Predictor[RiskPrediction]):
    """Predicts one risk per case, with a Grad-CAM overlay of its largest slices."""

    def predict_case(self, case: Case, *, labeled: bool = False) -> RiskPrediction:
        arrays = LesionPreprocessor.from_plan(self.study, self.plan).preprocess_case(case)
        (risk,) = self._predict_risks([arrays]).tolist()
        threshold, baseline = self._classifier.threshold, self.postprocessor.baseline
        return RiskPrediction(
            rows=[{"probability": risk, "predicted": int(risk >= threshold)}],
            overlay=self._render_overlay(arrays),
            risk=risk,
            threshold=threshold,
            baseline_risk=baseline(case) if baseline else None,
        )

    def validate_samples(self, samples: Sequence[Sample]) -> Sums:
        risks = self._predict_risks(samples) if samples else np.empty(0)
        sums = sum_risks(get_targets(samples), risks, self._classifier.threshold)
        return replace_histogram_with_auc(sums)

    @cached_property
    def _classifier(self) -> RiskClassifier:
        return load_classifier(self.postprocessor.classifier)

    def _predict_risks(self, samples: Sequence[LesionArrays]) -> np.ndarray:
        return self._classifier.predict_risks(FeatureExtractor(self.network, self.device), samples)

    def _render_overlay(self, arrays: Mapping[str, np.ndarray]) -> Image.Image:
        by_area = np.argsort(-arrays["slice_weights"], kind="stable")
        indices = np.sort(by_area[: grad_cam.SLICE_COUNT])
        images, sizes = (arrays[name][indices].astype(np.float32) for name in ("images", "sizes"))
        heatmaps = grad_cam.compute_heatmaps(
            self.network, self.device.to_tensor(images), self.device.to_tensor(sizes)
        )
        return grad_cam.render_heatmaps(images[:, 0], heatmaps)
