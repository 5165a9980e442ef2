"""The site's side of the outcome task."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from fedrad_client.data.cache import Sample
from fedrad_client.data.cases import Case
from fedrad_client.data.profiling import compute_case_profile
from fedrad_client.data.reading import read_lesion_mask, read_scan
from fedrad_client.tasks.base import Task
from fedrad_client.tasks.outcome.classifiers import (
    DEFAULT_THRESHOLD,
    ElmClassifier,
    ExampleClassifier,
    FeatureExtractor,
)
from fedrad_client.tasks.outcome.clinical import ClinicalBaseline
from fedrad_client.tasks.outcome.lesions import Lesion
from fedrad_client.tasks.outcome.loss import compute_focal_loss
from fedrad_client.tasks.outcome.predictor import OutcomePredictor, RiskPrediction
from fedrad_client.tasks.outcome.preprocessor import LesionPreprocessor, get_targets
from fedrad_client.tasks.prediction import CaseResult, PostprocessorState
from fedrad_client.tasks.preview import CasePreview
from fedrad_client.training.augmentation import AugmentationStrengths, Augmenter
from fedrad_client.training.loop import Batch
from fedrad_common.metrics.classification import sum_risks
from fedrad_common.planning.fingerprint import CaseProfile
from fedrad_common.planning.plan import Plan
from fedrad_common.tasks.outcome.plan import LesionPlan

MIN_CASES_PER_CLASS = 2  # to fit an ELM
# A lesion has no canonical orientation, so `rotate` uses any angle and also mirrors.
AUGMENTATION = AugmentationStrengths(
    warp_probability=1,
    max_rotation_rad=np.pi,
    mirror_axes=(0,),
    max_log_zoom=0.1,
    max_shift=0.06,
    max_gain=0.1,
    max_offset=0.1,
    noise_probability=0.15,
    max_noise=0.1,
)


class OutcomeTask(Task[RiskPrediction]):
    """Classifies a patient from the slices of one lesion."""

    def profile_case(self, case: Case) -> CaseProfile:
        lesion = self._read_lesion(case)
        crop_values = [
            np.concatenate([crop.pixels[index].ravel() for crop in lesion.crops])
            for index in range(len(lesion.channels))
        ]
        profile = compute_case_profile(lesion.scan, lesion.channels, crop_values)
        profile.totals = {
            "positive": case.target or 0,
            "outlined": float(lesion.voxel_count is not None),
            "in_mm": float(lesion.spacing_mm is not None),
            "log_pixels": float(lesion.compute_log_sizes("pixels")[0, 1]),
            "log_mm": float(lesion.compute_log_sizes("mm")[0, 1]),
        }
        return profile

    def get_preprocessor(self, plan: Plan) -> LesionPreprocessor:
        return LesionPreprocessor.from_plan(self.study, plan)

    def draw_sample_order(self, samples: Sequence[Sample], rng: np.random.Generator) -> np.ndarray:
        """Alternate the classes for a few-shot strategy, which needs both in every batch."""
        if self.study.strategy_entry.classifier == "examples":
            truth = get_targets(samples)
            if truth.any() and not truth.all():
                draws = [rng.choice(np.flatnonzero(truth == label), len(truth)) for label in (0, 1)]
                return np.column_stack(draws).ravel()[: len(truth)]
        return super().draw_sample_order(samples, rng)

    def create_batches(
        self, draws: Iterable[Sequence[Sample]], plan: Plan, rng: np.random.Generator
    ) -> Iterator[Batch]:
        positive_weight = LesionPlan.from_plan(plan).positive_weight
        class_weights = np.array([1 - positive_weight, positive_weight], np.float32)
        strengths = AUGMENTATION.select_kinds(self.study.training.augmentation)
        strengths = replace(strengths, mirror_axes=strengths.mirror_axes[:1])
        augmenter = Augmenter(strengths, self.device, rng)
        for samples in draws:
            images, sizes = [], []
            for sample in samples:
                slice_weights = sample["slice_weights"]
                index = rng.choice(len(slice_weights), p=slice_weights)
                images.append(sample["images"][index])
                sizes.append(sample["sizes"][index])
            truth, patients = np.stack([sample["metadata"] for sample in samples]).T
            yield {
                "image": augmenter.augment_slices(self.device.to_tensor(np.stack(images)).float()),
                "size": self.device.to_tensor(np.stack(sizes)),
                "truth": self.device.to_tensor(truth),
                "patient": self.device.to_tensor(patients),
                "weight": self.device.to_tensor(class_weights[truth]),
            }

    def compute_loss(self, network: nn.Module, batch: Batch) -> torch.Tensor:
        with self.device.autocast():
            logits = network(batch["image"], batch["size"])
        gamma = self.study.loss.focal_gamma
        return compute_focal_loss(logits, batch["truth"], gamma, batch["weight"])

    def fit_postprocessor(
        self, network: nn.Module, cases: Sequence[Case], samples: Sequence[Sample], *, final: bool
    ) -> PostprocessorState:
        """Fit the site's classifier. An ELM and a clinical baseline are fitted only if `final`."""
        study = self.study
        extractor = FeatureExtractor(network, self.device)
        state = PostprocessorState(baseline=self._fit_baseline(cases) if final else None)
        needs_elm = final and study.effective_classifier == "elm"
        if (
            needs_elm
            and np.bincount(get_targets(samples), minlength=2).min() >= MIN_CASES_PER_CLASS
        ):
            elm = ElmClassifier.from_samples(extractor, samples, study.seed)
            return replace(state, classifier=elm.parameters, description=elm.describe_features())
        if study.strategy_entry.classifier == "examples":
            examples = ExampleClassifier.from_samples(extractor, samples, study.seed)
            return replace(state, classifier=examples.parameters)
        if needs_elm:
            description = (
                f"One class has fewer than {MIN_CASES_PER_CLASS} training cases here, so the site "
                "has no classifier of its own, and these risks are the network's."
            )
            return replace(state, description=description)
        return state

    def create_predictor(
        self, network: nn.Module, plan: Plan, postprocessor: PostprocessorState
    ) -> OutcomePredictor:
        return OutcomePredictor(self.study, self.device, network, plan, postprocessor)

    def score_prediction(self, prediction: RiskPrediction, case: Case) -> CaseResult:
        assert case.target is not None
        truth = int(case.target)
        row = {"truth": truth} | prediction.rows[0]
        sums = sum_risks([truth], [prediction.risk], prediction.threshold)
        if prediction.baseline_risk is not None:
            row["clinical_probability"] = prediction.baseline_risk
            sums |= sum_risks([truth], [prediction.baseline_risk], DEFAULT_THRESHOLD, "clinical/")
        return CaseResult(sums, [row])

    def rank_case(self, result: CaseResult) -> tuple[float, str]:
        truth, risk = result.rows[0]["truth"], result.rows[0]["probability"]
        return -abs(truth - risk), f"{self.study.target} = {truth}, risk {risk:.3f}"

    def preview_case(self, case: Case) -> CasePreview:
        scan = read_scan(case)
        mask = np.zeros(scan.size, np.uint8)
        if case.masks:
            schema = self.study.data_spec.label_schema
            mask = read_lesion_mask(case, scan.grid, schema).astype(np.uint8)
        self._read_lesion(case)  # raises if the case is unusable
        return CasePreview.from_label_map(case, scan, mask, ["lesion"])

    def profile_trial_case(self, case: Case) -> CaseProfile:
        profile = self.profile_case(case)
        profile.totals["positive"] = 0.5
        return profile

    def _read_lesion(self, case: Case) -> Lesion:
        return Lesion.from_case(case, self.study.data_spec.label_schema, self.study.preprocessing)

    def _fit_baseline(self, cases: Sequence[Case]) -> Callable[[Case], float] | None:
        if not self.study.clinical:
            return None
        if not cases:  # the sums must still have the same keys as the other sites'
            return lambda _: 0.5
        return ClinicalBaseline(self.study.clinical, cases, self.study.seed).predict_risk
