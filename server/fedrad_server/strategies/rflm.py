"""RFLM: each site receives a mixture of the models whose predictions are closest to its own."""

import logging
from collections.abc import Iterable
from functools import cached_property

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message
from flwr.serverapp import Grid

from fedrad_common.aggregation.array_prefixes import GIVEN_PREFIX, add_prefix, select_by_prefix
from fedrad_common.models.directory import Weights
from fedrad_common.networks.probes import compute_kernel_features, compute_log_odds
from fedrad_server.run.feature_analysis import analyze_features
from fedrad_server.strategies import site_graph
from fedrad_server.strategies.personalized import PersonalizedStrategy
from fedrad_server.strategies.representatives import RepresentativeSet


class Rflm(PersonalizedStrategy):
    """Mixes the personal models over a site graph. The shared model is their mean."""

    @cached_property
    def _representatives(self) -> RepresentativeSet:
        return RepresentativeSet(self.coordinator)

    def get_site_arrays(self, site: str) -> Weights:
        """Return the site's personal model, and the shared model under `given/`."""
        shared_model = select_by_prefix("shared/", self.state)
        return self.get_personal_model(site) | add_prefix(GIVEN_PREFIX, shared_model)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Collect any missing representative images, and return the training requests."""
        if self.study.releases_images:
            self._representatives.collect_images(self.coordinator.ready_sites)
        return super().configure_train(server_round, arrays, config, grid)

    def personalize_models(self, server_round: int, trained_models: dict[str, Weights]) -> Weights:
        """Mix the trained models for each site, and return the mean of all personal models."""
        sites = list(trained_models)
        models = list(trained_models.values())
        adjacency = self._compute_adjacency(server_round, sites, models)
        case_counts = [self.context.site_metadata[site].cases["train"] for site in sites]
        mixing = site_graph.compute_mixing_matrix(adjacency, case_counts, self.options["alpha"])
        self.training.graph = {}
        for site, row in zip(sites, mixing, strict=True):
            self.set_personal_model(site, site_graph.mix_models(models, row))
            self.training.graph[site] = dict(zip(sites, row.round(4).tolist(), strict=True))
        personal_models = list(self._get_personal_models().values())
        uniform_weights = [1 / len(personal_models)] * len(personal_models)
        shared_model = site_graph.mix_models(personal_models, uniform_weights)
        self.state |= add_prefix("shared/", shared_model)
        return shared_model

    def finish_training(self) -> None:
        """Store the feature analysis, if there are images of both classes and several models."""
        generators = self._representatives.load_images_by_generator()
        models = self._get_personal_models()
        if {class_index for class_index, _ in generators} != {0, 1} or len(models) < 2:
            return
        all_images = np.concatenate([images for _, images in generators])
        classes = np.concatenate([[index] * len(images) for index, images in generators])
        features = {}
        for site, weights in models.items():
            outputs = self._representatives.run_probe(weights, compute_kernel_features, all_images)
            features[site] = outputs[:, :-1]
        analyze_features(features, classes).save(self.coordinator.run.features_file)

    def _get_personal_models(self) -> dict[str, Weights]:
        sites = sorted(self.context.site_metadata)
        models = {site: self.get_personal_model(site) for site in sites}
        return {site: model for site, model in models.items() if model}

    def _compute_adjacency(
        self, server_round: int, sites: list[str], models: list[Weights]
    ) -> np.ndarray:
        if self.options["graph"] == "none":
            return np.ones((len(sites), len(sites)))
        distances = self._compute_distances(server_round, models)
        adjacency = site_graph.compute_similarities(distances, self.options["temperature"])
        if self.options["graph"] == "learned":
            learner_state = select_by_prefix("graph/", self.state)
            adjacency, learner_state = site_graph.learn_adjacency(adjacency, sites, learner_state)
            self.state |= add_prefix("graph/", learner_state)
        return adjacency

    def _compute_distances(self, server_round: int, models: list[Weights]) -> np.ndarray:
        image_sets = [images for _, images in self._representatives.load_images_by_generator()]
        if image_sets:
            all_images = np.concatenate(image_sets)
            log_odds = [
                self._representatives.run_probe(model, compute_log_odds, all_images)
                for model in models
            ]
            boundaries = np.cumsum([len(images) for images in image_sets])[:-1]
            log_odds_by_generator = np.split(np.array(log_odds), boundaries, axis=1)
            return site_graph.compute_behavior_distances(log_odds_by_generator)
        if self.study.releases_images and server_round == 1:
            text = "No site could release images, so the graph compares the models' weights"
            self.coordinator.run.events.record_event("no images", text, level=logging.WARNING)
        return site_graph.compute_weight_distances(models)
