"""Variants of FedAvg that need only the sum of the updates, and so support masking."""

from abc import abstractmethod
from collections.abc import Iterable

import numpy as np

from fedrad_common.aggregation.array_prefixes import (
    GIVEN_PREFIX,
    LOSS_MOMENTS_KEY,
    SUMMED_PREFIX,
    add_prefix,
    select_network_weights,
)
from fedrad_common.models.directory import Weights
from fedrad_server.run.journal import Total
from fedrad_server.strategies.fedavg import FedAvg


class Uniform(FedAvg):
    """Averages the sites' models with equal weights, as HarmoFL does."""

    def shares(self, server_round: int) -> dict[str, float]:
        """Give each selected site the same weight."""
        sites = self.context.selected_sites
        return dict.fromkeys(sites, 1 / len(sites))


class Adaptive(FedAvg):
    """AGA-Net's strategy. The loss's first two moments give the sites its variance between them."""

    def initialize_arrays(self, weights: Weights) -> Weights:
        """Add the loss moments, except under DP, where a site releases no loss."""
        if self.study.privacy.dp or not self.options["variance"]:
            return weights
        return {LOSS_MOMENTS_KEY: np.zeros(2, np.float32)} | weights


class _ScaledUpdate(FedAvg):
    @abstractmethod
    def get_step_size(self, name: str) -> float:
        """Return the fraction of the sites' mean update that is applied to the array `name`."""

    def combined(self, server_round: int, totals: list[Total]) -> Iterable[tuple[str, np.ndarray]]:
        """Move each array toward the sites' mean by its step size."""
        for name, mean in super().combined(server_round, totals):
            previous = self.shared[name]
            step_size = self.get_step_size(name)
            if step_size == 1 or mean is previous:  # the latter: it is not part of the update
                yield name, mean
            else:
                yield name, previous + step_size * (mean - previous)


class PFedMe(_ScaledUpdate):
    """pFedMe's server update."""

    def get_step_size(self, name: str) -> float:
        """Return the option `beta`."""
        return self.options["beta"]


class Scaffold(Uniform, _ScaledUpdate):
    """SCAFFOLD. The shared control variate is the mean over all sites, not only selected ones."""

    def initialize_arrays(self, weights: Weights) -> Weights:
        """Add the shared control variate, which starts at zero."""
        network_weights = select_network_weights(weights)
        zeros = {name: np.zeros_like(array) for name, array in network_weights.items()}
        return add_prefix(SUMMED_PREFIX, zeros) | weights

    def get_site_arrays(self, site: str) -> Weights:
        """Return the number of the site's updates that have been applied.

        From it, the site detects that its last update was lost, and reverts its control variate.
        """
        return {f"{GIVEN_PREFIX}counted": self.state.get(site, np.array(0))}

    def get_step_size(self, name: str) -> float:
        """Return the fraction of sites that trained for a control variate, and otherwise 1."""
        if not name.startswith(SUMMED_PREFIX):
            return 1
        all_metadata = self.context.site_metadata.values()
        site_count = sum(metadata.cases["train"] > 0 for metadata in all_metadata)
        return len(self.training.trained) / site_count

    def combined(self, server_round: int, totals: list[Total]) -> Iterable[tuple[str, np.ndarray]]:
        """Count each contributing site's update, and apply their mean."""
        for site in self.training.trained:
            self.state[site] = np.array(self.state.get(site, 0) + 1)
        return super().combined(server_round, totals)
