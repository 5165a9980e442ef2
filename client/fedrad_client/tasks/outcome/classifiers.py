"""The postprocessors that convert an outcome network's activations to one risk per case."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from scipy.spatial.distance import cdist
from scipy.special import expit
from torch import nn

from fedrad_client.data.cache import Sample
from fedrad_client.tasks.outcome import elm
from fedrad_client.tasks.outcome.preprocessor import get_targets
from fedrad_client.training.device import Device
from fedrad_common.models.directory import Weights
from fedrad_common.networks import probes
from fedrad_common.networks.resnet import SIZE_FEATURE_COUNT

DEFAULT_THRESHOLD = 0.5
CASES_PER_BATCH = 32
EXAMPLES_PER_CLASS = 64
FIXED_FEATURE_COUNT = SIZE_FEATURE_COUNT + 1  # the ELM always uses the sizes and the log-odds

LesionArrays = Sample | Mapping[str, np.ndarray]


@dataclass(frozen=True)
class FeatureExtractor:
    """Runs a network on the slices of cases."""

    network: nn.Module
    device: Device

    def compute_case_means(
        self, probe: Callable[..., torch.Tensor], samples: Sequence[LesionArrays]
    ) -> np.ndarray:
        """Return the area-weighted mean of `probe` over each case's slices.

        It runs in float32, so that a classifier fitted on one device is valid on another.
        """
        means = []
        for start in range(0, len(samples), CASES_PER_BATCH):
            batch = samples[start : start + CASES_PER_BATCH]
            inputs = [
                self.device.to_tensor(np.concatenate([sample[name] for sample in batch])).float()
                for name in ("images", "sizes")
            ]
            weights = [sample["slice_weights"] for sample in batch]
            outputs = probes.run_in_batches(probe, self.network, inputs).cpu()
            pairs = zip(weights, outputs.split(list(map(len, weights))), strict=True)
            means += [slice_weights @ values.numpy() for slice_weights, values in pairs]
        return np.array(means)


class RiskClassifier(ABC):
    """A classifier whose `parameters` are stored in a model's classifier.safetensors."""

    def __init__(self, parameters: Weights) -> None:
        self.parameters = parameters
        self.threshold = float(parameters.get("threshold", DEFAULT_THRESHOLD))

    @abstractmethod
    def predict_risks(
        self, extractor: FeatureExtractor, samples: Sequence[LesionArrays]
    ) -> np.ndarray:
        """Return the probability of the positive class for each of `samples`."""


class HeadClassifier(RiskClassifier):
    """The network's own head. It has no parameters."""

    def predict_risks(
        self, extractor: FeatureExtractor, samples: Sequence[LesionArrays]
    ) -> np.ndarray:
        return extractor.compute_case_means(_compute_probabilities, samples).clip(0, 1)


class ElmClassifier(RiskClassifier):
    """RFLM's extreme learning machine on kernel features, the sizes and the log-odds."""

    @classmethod
    def from_samples(
        cls, extractor: FeatureExtractor, samples: Sequence[Sample], seed: int
    ) -> Self:
        """Fit the classifier to `samples`, which must contain both classes."""
        features = extractor.compute_case_means(_compute_elm_features, samples)
        return cls(elm.fit_classifier(features, FIXED_FEATURE_COUNT, get_targets(samples), seed))

    def predict_risks(
        self, extractor: FeatureExtractor, samples: Sequence[LesionArrays]
    ) -> np.ndarray:
        features = extractor.compute_case_means(_compute_elm_features, samples)
        return elm.predict_risk(self.parameters, features)

    def describe_features(self) -> str:
        """Return two sentences on the selected features and the threshold, for a report."""
        columns = self.parameters["columns"]
        kernel_count = columns[-1] + 1 - FIXED_FEATURE_COUNT  # the fixed features are the last
        return (
            "This site's own classifier uses the lesion's size, the network's score and "
            f"{len(columns) - FIXED_FEATURE_COUNT} of its {kernel_count:,} kernel features. "
            f"Its decision threshold is a risk of {self.threshold:.3f}."
        )


class ExampleClassifier(RiskClassifier):
    """pFedFSL's classifier: compares the mean embedding distances to examples of each class."""

    @classmethod
    def from_samples(
        cls, extractor: FeatureExtractor, samples: Sequence[Sample], seed: int
    ) -> Self:
        """Embed up to `EXAMPLES_PER_CLASS` random `samples` of each class."""
        truth = get_targets(samples)
        order = np.random.default_rng(seed).permutation(len(truth))
        selected = np.concatenate(
            [order[truth[order] == label][:EXAMPLES_PER_CLASS] for label in (0, 1)]
        )
        examples = [samples[index] for index in selected]
        embeddings = extractor.compute_case_means(probes.compute_embeddings, examples)
        return cls({"examples": embeddings, "truth": truth[selected]})

    def predict_risks(
        self, extractor: FeatureExtractor, samples: Sequence[LesionArrays]
    ) -> np.ndarray:
        truth = self.parameters["truth"]
        if truth.all() or not truth.any():
            return np.full(len(samples), float(truth.any()))
        embeddings = extractor.compute_case_means(probes.compute_embeddings, samples)
        distances = cdist(embeddings, self.parameters["examples"])
        return expit(distances[:, truth == 0].mean(1) - distances[:, truth == 1].mean(1))


def load_classifier(parameters: Weights) -> RiskClassifier:
    """Return the classifier that stored `parameters`, which are identified by their keys."""
    if "columns" in parameters:
        return ElmClassifier(parameters)
    if "examples" in parameters:
        return ExampleClassifier(parameters)
    return HeadClassifier(parameters)


def _compute_probabilities(
    network: nn.Module, images: torch.Tensor, sizes: torch.Tensor
) -> torch.Tensor:
    return probes.compute_log_odds(network, images, sizes).double().sigmoid()


def _compute_elm_features(
    network: nn.Module, images: torch.Tensor, sizes: torch.Tensor
) -> torch.Tensor:
    features = probes.compute_kernel_features(network, images, sizes)
    return torch.cat([features[:, :-1], sizes, features[:, -1:]], dim=1)
