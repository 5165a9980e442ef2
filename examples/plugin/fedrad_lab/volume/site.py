"""The half of the task that runs at a site, and in `fedrad predict`."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from fedrad_client.data.cache import Sample
from fedrad_client.data.cases import Case
from fedrad_client.data.profiling import compute_case_profile
from fedrad_client.data.reading import (
    read_labeled_scan,
    read_scan,
    require_channel_count,
    to_canonical,
)
from fedrad_client.imaging.volume import Volume
from fedrad_client.tasks.base import Task
from fedrad_client.tasks.prediction import CaseResult, PostprocessorState, Prediction, Predictor
from fedrad_client.training.loop import Batch
from fedrad_common.aggregation.sums import Sums, add_sums
from fedrad_common.data_spec import LabelSchema
from fedrad_common.planning.fingerprint import CaseProfile
from fedrad_common.planning.plan import Plan

EPSILON = 1e-4  # keeps logarithms and ratios finite for an empty mask


def resize_scan(scan: Volume, size: tuple[int, int, int]) -> np.ndarray:
    """Return the z-scored voxels, with shape (channel, *size)."""
    voxels = torch.from_numpy(np.ascontiguousarray(scan.voxels, np.float32))
    return nn.functional.adaptive_avg_pool3d((voxels - voxels.mean()) / voxels.std(), size).numpy()


def compute_scan_volume_ml(scan: Volume) -> float:
    return math.prod(scan.size) * math.prod(scan.spacing_mm) / 1000


def score_volume(predicted_ml: float, true_ml: float) -> CaseResult:
    error_ml = abs(predicted_ml - true_ml)
    scores = {"similarity": 1 - error_ml / (predicted_ml + true_ml + EPSILON), "error_ml": error_ml}
    sums = {name: np.array(value) for name, value in {"cases": 1.0, **scores}.items()}
    return CaseResult(sums, [{"volume_ml": predicted_ml, **scores}])


@dataclass(frozen=True)
class VolumePreprocessor:
    label_schema: LabelSchema
    size: tuple[int, int, int]

    def serialize(self) -> str:
        return repr(self)

    def preprocess_case(self, case: Case) -> dict[str, np.ndarray]:
        scan, label_map = read_labeled_scan(case, self.label_schema)
        return {
            "image": resize_scan(scan, self.size),
            "fraction": np.array(np.mean(label_map > 0), np.float32),
            "scan_ml": np.array(compute_scan_volume_ml(scan)),
        }


class VolumePredictor(Predictor):
    def predict_case(self, case: Case, *, labeled: bool = False) -> Prediction:
        scan = to_canonical(read_scan(case), linear=True)
        require_channel_count(scan, self.plan.scan_channels)
        fraction = self._predict_fraction(resize_scan(scan, self.plan.patch_size))
        return Prediction(rows=[{"volume_ml": fraction * compute_scan_volume_ml(scan)}])

    def validate_samples(self, samples: Sequence[Sample]) -> Sums:
        terms = [{name: np.array(0.0) for name in ("cases", "similarity", "error_ml")}]
        for sample in samples:
            scan_ml = float(sample["scan_ml"])
            predicted_ml = self._predict_fraction(sample["image"]) * scan_ml
            terms.append(score_volume(predicted_ml, float(sample["fraction"]) * scan_ml).sums)
        return add_sums(terms)

    @torch.no_grad()
    def _predict_fraction(self, image: np.ndarray) -> float:
        return self.network(self.device.to_tensor(np.array(image[None]))).item()


class VolumeTask(Task):
    def profile_case(self, case: Case) -> CaseProfile:
        scan, label_map = read_labeled_scan(case, self.study.data_spec.label_schema)
        channels = list(scan.voxels)
        return compute_case_profile(scan, channels, [voxels[label_map > 0] for voxels in channels])

    def get_preprocessor(self, plan: Plan) -> VolumePreprocessor:
        return VolumePreprocessor(self.study.data_spec.label_schema, plan.patch_size)

    def create_batches(
        self, draws: Iterable[Sequence[Sample]], plan: Plan, rng: np.random.Generator
    ) -> Iterator[Batch]:
        for samples in draws:
            yield {
                name: self.device.to_tensor(np.stack([sample[name] for sample in samples]))
                for name in ("image", "fraction")
            }

    def compute_loss(self, network: nn.Module, batch: Batch) -> torch.Tensor:
        ratios = (network(batch["image"]) + EPSILON) / (batch["fraction"] + EPSILON)
        return ratios.log().abs().mean()

    def create_predictor(
        self, network: nn.Module, plan: Plan, postprocessor: PostprocessorState
    ) -> VolumePredictor:
        return VolumePredictor(self.study, self.device, network, plan, postprocessor)

    def score_prediction(self, prediction: Prediction, case: Case) -> CaseResult:
        scan, label_map = read_labeled_scan(case, self.study.data_spec.label_schema)
        true_ml = float(np.mean(label_map > 0)) * compute_scan_volume_ml(scan)
        return score_volume(prediction.rows[0]["volume_ml"], true_ml)
