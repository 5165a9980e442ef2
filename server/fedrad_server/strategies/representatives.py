"""RFLM's representative set: generated images on which the server compares the sites' models."""

from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import torch

from fedrad_common.models.directory import Weights, build_network, read_weights, save_weights
from fedrad_common.networks.probes import run_in_batches
from fedrad_common.networks.resnet import SIZE_FEATURE_COUNT
from fedrad_common.networks.weights import load_weights
from fedrad_common.protocol.image_encoding import decode_images
from fedrad_common.protocol.requests import ReleaseRequest
from fedrad_common.transport.records import get_arrays
from fedrad_server.federation.coordinator import SiteCoordinator

MAX_IMAGE_COUNT = 400  # keeps the cost linear, not quadratic, in the number of sites
MIN_IMAGES_PER_GENERATOR = 10


class RepresentativeSet:
    """Stores each site's images in the run directory, under the class keys `0` and `1`.

    A site may release only one class, or none.
    """

    def __init__(self, coordinator: SiteCoordinator) -> None:
        assert coordinator.run.plan
        self._coordinator = coordinator
        self._plan = coordinator.run.plan
        self._network = build_network(coordinator.run.study, self._plan)

    def collect_images(self, sites: Iterable[str]) -> None:
        """Request images from those `sites` that have not released theirs yet."""
        coordinator = self._coordinator
        requests = [
            coordinator.create_message(site, ReleaseRequest())
            for site in sites
            if not self._get_path(site).exists()
        ]
        for reply in coordinator.exchange_messages(requests):
            site = coordinator.get_sender(reply)
            try:
                images_by_class = get_arrays(reply, "images")
                self._check_images(images_by_class)
                save_weights(self._get_path(site), images_by_class)
            except KeyError, ValueError:
                coordinator.suspend_site(site, "sent images that do not fit the plan")

    def load_images_by_generator(self) -> list[tuple[int, np.ndarray]]:
        """Return each generator's class and uint8 images, of shape (image, channel, x, y)."""
        generators = [
            (int(class_key), images)
            for site in sorted(self._coordinator.site_metadata)
            if self._get_path(site).exists()
            for class_key, images in sorted(read_weights(self._get_path(site)).items())
        ]
        limit = max(MAX_IMAGE_COUNT // max(len(generators), 1), MIN_IMAGES_PER_GENERATOR)
        return [(class_index, images[:limit]) for class_index, images in generators]

    def run_probe(
        self, weights: Weights, probe: Callable[..., torch.Tensor], images: np.ndarray
    ) -> np.ndarray:
        """Return the output of `probe` for each image, from a network with `weights`.

        Sites release no lesion sizes, so the size features are zero, their typical value.
        """
        load_weights(self._network, weights)
        size_features = torch.zeros(len(images), SIZE_FEATURE_COUNT)
        inputs = torch.from_numpy(decode_images(images)), size_features
        return run_in_batches(probe, self._network, inputs).numpy()

    def _check_images(self, images_by_class: Weights) -> None:
        expected_shape = (self._plan.scan_channels, *self._plan.patch_size[:2])
        for class_key, images in images_by_class.items():
            if class_key not in ("0", "1"):
                raise ValueError(f"expected the class 0 or 1, got {class_key!r}")
            if images.dtype != np.uint8 or images.shape[1:] != expected_shape or not len(images):
                raise ValueError(f"expected uint8 images of shape {expected_shape}")

    def _get_path(self, site: str) -> Path:
        return self._coordinator.run.path / "representatives" / f"{site}.safetensors"
