"""The site's side of the segmentation task."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from fedrad_client.data.cache import Sample
from fedrad_client.data.cases import Case
from fedrad_client.data.profiling import compute_case_profile
from fedrad_client.data.reading import read_labeled_scan
from fedrad_client.imaging import preprocessing
from fedrad_client.tasks.base import Task
from fedrad_client.tasks.export_specs import BundleSpec, OnnxGraph
from fedrad_client.tasks.prediction import CaseResult, PostprocessorState
from fedrad_client.tasks.segmentation import patches
from fedrad_client.tasks.segmentation.exporting import (
    create_segmentation_bundle,
    create_segmentation_graph,
)
from fedrad_client.tasks.segmentation.loss import SegmentationLoss
from fedrad_client.tasks.segmentation.predictor import SegmentationPrediction, SegmentationPredictor
from fedrad_client.tasks.segmentation.preprocessor import SegmentationPreprocessor
from fedrad_client.tasks.segmentation.profile import compute_label_profile
from fedrad_client.training.augmentation import Augmenter
from fedrad_client.training.device import Device
from fedrad_client.training.loop import Batch
from fedrad_common.config.study import Study
from fedrad_common.metrics.segmentation import score_labels
from fedrad_common.models.directory import ModelDescription
from fedrad_common.planning.fingerprint import CaseProfile
from fedrad_common.planning.plan import Plan
from fedrad_common.tasks.segmentation.metrics import sum_scores
from fedrad_common.tasks.segmentation.plan import SegmentationPlan

CROSS_ENTROPY_WEIGHT, DP_CROSS_ENTROPY_WEIGHT = 2, 1


class SegmentationTask(Task[SegmentationPrediction]):
    """Assigns each voxel one of the study's labels, or the background."""

    predicts_label_map = True

    def __init__(self, study: Study, device: Device) -> None:
        super().__init__(study, device)
        self._label_count = len(study.label_names)
        weights = [study.loss.part_weights.get(name, 1.0) for name in study.label_names]
        cross_entropy = DP_CROSS_ENTROPY_WEIGHT if study.has_patient_dp else CROSS_ENTROPY_WEIGHT
        loss = SegmentationLoss(
            weights, cross_entropy_weight=cross_entropy if study.loss.cross_entropy else 0
        )
        self._loss = loss.to(device.torch_device)

    def profile_case(self, case: Case) -> CaseProfile:
        scan, label_map = read_labeled_scan(case, self.study.data_spec.label_schema)
        channels = [
            preprocessing.apply_filters(raw, self.study.preprocessing) for raw in scan.voxels
        ]
        profile = compute_case_profile(
            scan, channels, [each.T[label_map.T > 0] for each in channels]
        )
        profile.labels = compute_label_profile(label_map, self._label_count, scan.spacing_mm)
        return profile

    def get_preprocessor(self, plan: Plan) -> SegmentationPreprocessor:
        return SegmentationPreprocessor(self.study.data_spec, plan.preprocessing)

    def create_batches(
        self, draws: Iterable[Sequence[Sample]], plan: Plan, rng: np.random.Generator
    ) -> Iterator[Batch]:
        settings, task_plan = self.study.training, SegmentationPlan.from_plan(plan)
        is_centered = task_plan.is_target_centered
        is_strong = task_plan.has_strong_augmentation
        strengths = patches.STRONG_AUGMENTATION if is_strong else patches.LIGHT_AUGMENTATION
        strengths = replace(strengths, mirror_axes=tuple(task_plan.mirror_axes))
        if plan.preprocessing.normalisation == "window":  # HU are calibrated
            strengths = replace(strengths, max_log_gamma=0, log_bias_deviation=0)
        sampler = patches.PatchSampler(
            plan.patch_size,
            plan.preprocessing.spacing_mm,
            settings.foreground_share,
            patches.TARGET_JITTER if is_centered else patches.LABEL_JITTER,
            Augmenter(strengths.select_kinds(settings.augmentation), self.device, rng),
            plan.scan_channels,
        )
        centers_key = "target_centers" if is_centered else "label_centers"
        for samples in draws:
            pairs = [
                sampler.sample_patch(
                    sample["image"],
                    sample["labels"],
                    sample[centers_key],
                    sample["negative_centers"],
                )
                for sample in samples
            ]
            images, label_maps = zip(*pairs, strict=True)
            yield {"image": torch.stack(images), "labels": torch.stack(label_maps)}

    def compute_loss(self, network: nn.Module, batch: Batch) -> torch.Tensor:
        with self.device.autocast():
            logits = network(batch["image"])
        return self._loss(logits, batch["labels"])

    def create_predictor(
        self, network: nn.Module, plan: Plan, postprocessor: PostprocessorState
    ) -> SegmentationPredictor:
        return SegmentationPredictor(self.study, self.device, network, plan, postprocessor)

    def score_prediction(self, prediction: SegmentationPrediction, case: Case) -> CaseResult:
        assert prediction.reference is not None
        mask, names = prediction.label_map.mask, self.study.label_names
        scores = list(
            score_labels(mask.voxels[0], prediction.reference, self._label_count, mask.spacing_mm)
        )
        rows = [{"part": name, **row} for name, row in zip(names, scores, strict=True)]
        return CaseResult(sum_scores([scores], self._label_count), rows)

    def profile_trial_case(self, case: Case) -> CaseProfile:
        profile = self.profile_case(case)
        assert profile.labels
        volumes_mm3 = profile.labels.volumes_mm3
        profile.labels.volumes_mm3 = [volume or max(volumes_mm3) for volume in volumes_mm3]
        return profile

    def create_onnx_graph(self, network: nn.Module, description: ModelDescription) -> OnnxGraph:
        return create_segmentation_graph(network, description.plan)

    def create_bundle_spec(self, description: ModelDescription) -> BundleSpec:
        return create_segmentation_bundle(description)
