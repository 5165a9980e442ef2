"""The segmentation task's predictor."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from fedrad_client.data.cache import Sample
from fedrad_client.data.cases import Case
from fedrad_client.data.reading import (
    read_label_map,
    read_scan,
    require_channel_count,
    to_canonical,
    to_canonical_pair,
    to_label_values,
)
from fedrad_client.imaging.volume import Volume
from fedrad_client.tasks.overlay import render_overlay
from fedrad_client.tasks.prediction import LabelMap, Prediction, Predictor
from fedrad_client.tasks.segmentation.inference import segment_image
from fedrad_client.tasks.segmentation.preprocessor import preprocess_within_limit
from fedrad_common.aggregation.sums import Sums
from fedrad_common.metrics.segmentation import score_labels
from fedrad_common.tasks.segmentation.metrics import sum_scores
from fedrad_common.tasks.segmentation.plan import SegmentationPlan


@dataclass(frozen=True, kw_only=True)
class SegmentationPrediction(Prediction):
    """A label map and, for a labeled case, the reference on the same canonical grid."""

    label_map: LabelMap
    reference: np.ndarray | None


class SegmentationPredictor(Predictor[SegmentationPrediction]):
    """Predicts one label map per case, and one row that the writer fills with its volumes."""

    def predict_case(self, case: Case, *, labeled: bool = False) -> SegmentationPrediction:
        schema = self.study.data_spec.label_schema
        scan = read_scan(case)
        original_grid = scan.grid
        displayed = {}
        if labeled:
            reference = read_label_map(case, original_grid, schema)
            scan, displayed["Reference"] = to_canonical_pair(scan, reference)
            del reference  # a whole scan's label map, no longer needed during inference
        else:
            scan = to_canonical(scan, linear=True)
        require_channel_count(scan, self.plan.scan_channels)
        labels = self._segment_image(
            preprocess_within_limit(scan, self.plan.preprocessing), scan.size, is_final=True
        )
        displayed["Prediction"] = labels
        return SegmentationPrediction(
            rows=[{}],
            overlay=render_overlay(scan, displayed, schema.names),
            label_map=LabelMap(
                Volume(labels[None], scan.affine),
                original_grid,
                schema.names,
                to_file_values=partial(to_label_values, schema=schema),
                reports_volumes=True,
            ),
            reference=displayed.get("Reference"),
        )

    def validate_samples(self, samples: Sequence[Sample]) -> Sums:
        label_count = len(self.study.label_names)
        scores = []
        for sample in samples:
            image = sample["image"]
            labels = self._segment_image(image, image.shape[1:], is_final=False)
            scores.append(list(score_labels(labels, sample["labels"], label_count, None)))
        return sum_scores(scores, label_count)

    def _segment_image(
        self, image: np.ndarray, size: Sequence[int], *, is_final: bool
    ) -> np.ndarray:
        def compute_logits(window: torch.Tensor) -> torch.Tensor:
            with self.device.autocast():
                return self.network(window)

        return segment_image(
            compute_logits,
            image,
            size,
            self.plan,
            SegmentationPlan.from_plan(self.plan),
            self.study.label_names,
            device=self.device.torch_device,
            is_final=is_final,
        )
