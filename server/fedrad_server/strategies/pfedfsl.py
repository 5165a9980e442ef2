"""pFedFSL: each site receives the peer models that were most useful to it, and mixes them."""

import numpy as np

from fedrad_common.aggregation.array_prefixes import (
    GIVEN_PREFIX,
    SUMMED_PREFIX,
    add_prefix,
    select_network_weights,
)
from fedrad_common.models.directory import Weights
from fedrad_server.strategies.personalized import PersonalizedStrategy

WARMUP_FRACTION = 0.05  # of the rounds; their mixing weights are too noisy to update affinities
MIXING_KEY = f"{SUMMED_PREFIX}mixing"  # a site's weight on its own model, then on each peer's


class PFedFSL(PersonalizedStrategy):
    """Ranks a site's peers by affinity: their cumulative mixing weight relative to its own."""

    def initialize_arrays(self, weights: Weights) -> Weights:
        """Add the array in which a site returns its mixing weights."""
        return weights | {MIXING_KEY: np.zeros(1 + self.options["peers"], np.float32)}

    def get_site_arrays(self, site: str) -> Weights:
        """Return the site's personal model, and its peers' models under `given/INDEX/`."""
        arrays = self.get_personal_model(site)
        for index, peer in enumerate(self._select_peers(site)):
            arrays |= add_prefix(f"{GIVEN_PREFIX}{index}/", self.get_personal_model(peer))
        return arrays

    def personalize_models(self, server_round: int, trained_models: dict[str, Weights]) -> Weights:
        """Update the affinities, and keep the trained models. There is no shared model."""
        self.training.graph = {}
        for site, weights in trained_models.items():
            own_weight, *other_weights = weights[MIXING_KEY].tolist()
            peer_weights = dict(zip(self._select_peers(site), other_weights, strict=False))
            self.training.graph[site] = {
                source: round(weight, 4)
                for source, weight in (peer_weights | {site: own_weight}).items()
            }
            if server_round > WARMUP_FRACTION * self.context.plan.rounds:
                for peer, weight in peer_weights.items():
                    key = f"affinity/{site}/{peer}"
                    self.state[key] = np.array(self.state.get(key, 0) + weight - own_weight)
        # A second loop, because `_select_peers` must see the models from before the round.
        for site, weights in trained_models.items():
            self.set_personal_model(site, select_network_weights(weights))
        return {}

    def _select_peers(self, site: str) -> list[str]:
        peers = [
            peer
            for peer in sorted(self.context.site_metadata)
            if peer != site and self.get_personal_model(peer)
        ]
        peers.sort(key=lambda peer: -self.state.get(f"affinity/{site}/{peer}", 0))
        return peers[: self.options["peers"]]
