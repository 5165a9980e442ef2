"""The base class of strategies that keep one model per site, and so see unmasked updates."""

from abc import abstractmethod
from collections.abc import Iterable

import numpy as np

from fedrad_common.aggregation import updates
from fedrad_common.aggregation.array_prefixes import add_prefix, select_by_prefix
from fedrad_common.models.directory import Weights
from fedrad_server.run.journal import Total
from fedrad_server.strategies.fedavg import FedAvg


class PersonalizedStrategy(FedAvg):
    """Stores each site's personal model in `state`. Its entry must not set `works_on_sums`."""

    @abstractmethod
    def personalize_models(self, server_round: int, trained_models: dict[str, Weights]) -> Weights:
        """Set each site's next personal model, and return the shared model, or {} for none."""

    def get_personal_model(self, site: str) -> Weights:
        """Return the personal model of `site`, or {} if it has not trained yet."""
        return select_by_prefix(f"model/{site}/", self.state)

    def set_personal_model(self, site: str, weights: Weights) -> None:
        """Store the personal model of `site`."""
        self.state |= add_prefix(f"model/{site}/", weights)

    def combined(self, server_round: int, totals: list[Total]) -> Iterable[tuple[str, np.ndarray]]:
        """Reconstruct each site's trained model, and pass them to `personalize_models`."""
        trained_models = {}
        for total in sorted(totals, key=lambda total: total.sites):
            assert total.ring
            (site,) = total.sites
            base_model = self.shared | self.get_personal_model(site)
            trained_models[site] = dict(
                updates.apply_update(base_model, total.values["update"], 1 / total.ring.scale)
            )
        return self.personalize_models(server_round, trained_models).items()
