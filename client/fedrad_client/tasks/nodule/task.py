"""The site's side of the nodule task."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from fedrad_client.data.cache import Sample
from fedrad_client.data.cases import Case
from fedrad_client.data.profiling import compute_case_profile
from fedrad_client.tasks.base import Task
from fedrad_client.tasks.export_specs import OnnxGraph
from fedrad_client.tasks.nodule.loss import compute_nodule_losses
from fedrad_client.tasks.nodule.onnx_graph import create_nodule_graph
from fedrad_client.tasks.nodule.postprocessing import CLASS_NAMES
from fedrad_client.tasks.nodule.predictor import NodulePredictor
from fedrad_client.tasks.nodule.preprocessor import NodulePreprocessor, count_nodules, load_region
from fedrad_client.tasks.nodule.scans import NoduleScan
from fedrad_client.tasks.nodule.windows import AUGMENTATION, sample_training_window
from fedrad_client.tasks.prediction import CaseResult, PostprocessorState, Prediction
from fedrad_client.tasks.preview import CasePreview
from fedrad_client.training.augmentation import Augmenter
from fedrad_client.training.loop import Batch
from fedrad_common.aggregation.sums import Sums
from fedrad_common.models.directory import ModelDescription
from fedrad_common.planning.fingerprint import CaseProfile
from fedrad_common.planning.plan import Plan
from fedrad_common.tasks.nodule import metrics

DEFAULT_LABEL_SMOOTHING = 0.1
POSITION_MARKER_RADIUS_MM = 3


class NoduleTask(Task):
    """Segments each nodule of a CT scan, and estimates its malignancy risk and triage zone."""

    predicts_label_map = True

    def profile_case(self, case: Case) -> CaseProfile:
        nodule_scan = NoduleScan.from_case(case, self.study.data_spec, labeled=True)
        scan, nodules = nodule_scan.scan, nodule_scan.nodules
        profile = compute_case_profile(scan, list(scan.voxels), [np.empty(0)])
        profile.totals = {
            "outlined": sum(nodule.voxels is not None for nodule in nodules),
            "positive": sum(nodule.label == 1 for nodule in nodules),
            "negative": sum(nodule.label == 0 for nodule in nodules),
        }
        return profile

    def get_preprocessor(self, plan: Plan) -> NodulePreprocessor:
        return NodulePreprocessor(self.study.data_spec, plan.preprocessing, plan.patch_size)

    def create_batches(
        self, draws: Iterable[Sequence[Sample]], plan: Plan, rng: np.random.Generator
    ) -> Iterator[Batch]:
        strengths = AUGMENTATION.select_kinds(self.study.training.augmentation)
        augmenter = Augmenter(strengths, self.device, rng)
        for samples in draws:
            windows = []
            for sample in samples:
                region = load_region(sample, int(rng.integers(count_nodules(sample))))
                windows.append(sample_training_window(region, plan.patch_size, augmenter))
            yield {name: torch.stack([window[name] for window in windows]) for name in windows[0]}

    def compute_loss(self, network: nn.Module, batch: Batch) -> torch.Tensor:
        with self.device.autocast():
            output = network(batch["image"], batch["spacing_mm"])
        settings = self.study.loss
        smoothing = settings.label_smoothing
        return compute_nodule_losses(
            output,
            batch,
            gamma=settings.focal_gamma,
            smoothing=DEFAULT_LABEL_SMOOTHING if smoothing is None else smoothing,
            heteroscedastic=settings.heteroscedastic is not False,
            cross_entropy=settings.cross_entropy,
        )

    def create_predictor(
        self, network: nn.Module, plan: Plan, postprocessor: PostprocessorState
    ) -> NodulePredictor:
        return NodulePredictor(self.study, self.device, network, plan, postprocessor)

    def score_prediction(self, prediction: Prediction, case: Case) -> CaseResult:
        return CaseResult(metrics.compute_test_sums(1, prediction.rows), prediction.rows)

    def suppress_small_groups(self, patient_sums: Sequence[Sums], min_patients: int) -> Sums:
        return metrics.suppress_small_subgroups(patient_sums, min_patients)

    def rank_case(self, result: CaseResult) -> tuple[float, str]:
        worst_score = min(row.get("dice", 1) - row.get("brier", 0) for row in result.rows)
        return worst_score, "; ".join(filter(None, map(_format_scores, result.rows)))

    def preview_case(self, case: Case) -> CasePreview:
        """Show each nodule's mask, or a marker at its position if it has none."""
        nodule_scan = NoduleScan.from_case(case, self.study.data_spec, labeled=True)
        scan = nodule_scan.scan
        label_map = np.zeros(scan.size, np.uint8, "F")
        radius = POSITION_MARKER_RADIUS_MM / np.array(scan.spacing_mm)
        notes = []
        for number, nodule in enumerate(nodule_scan.nodules, start=1):
            if nodule.voxels is None:
                notes.append(f"its nodule {number} has no mask")
                corners = np.rint([nodule.seed - radius, nodule.seed + radius + 1]).clip(min=0)
                label_map[tuple(map(slice, *corners.astype(int), strict=True))] = 2
            else:
                label_map[tuple(nodule.voxels.T)] = 1
            if nodule.label is None:
                notes.append(f"its nodule {number} has no {self.study.target}")
        volume_ml = float(np.count_nonzero(label_map == 1) * np.prod(scan.spacing_mm) / 1000)
        return CasePreview(
            scan=scan,
            label_map=label_map,
            names=["nodule", "position"],
            original_grid=nodule_scan.original_grid,
            volumes_ml={"nodule": volume_ml} if volume_ml else {},
            notes=notes,
        )

    def profile_trial_case(self, case: Case) -> CaseProfile:
        profile = self.profile_case(case)
        profile.totals |= {"outlined": 1, "positive": 0.5, "negative": 0.5}
        return profile

    def create_onnx_graph(self, network: nn.Module, description: ModelDescription) -> OnnxGraph:
        return create_nodule_graph(network, description)


def _format_scores(row: dict[str, Any]) -> str:
    phrases = []
    if "dice" in row:
        phrases.append(f"Dice {row['dice']:.2f}")
    if "truth" in row:
        phrases.append(f"ground truth {CLASS_NAMES[row['truth']]}")
    return ", ".join(phrases)
