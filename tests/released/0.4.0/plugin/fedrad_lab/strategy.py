"""FedAvg with momentum on the server. It needs only the sites' sum, so rounds stay masked."""

from collections.abc import Iterable

import numpy as np

from fedrad_server.run.journal import Total
from fedrad_server.strategies import FedAvg


class FedAvgM(FedAvg):
    def combined(self, server_round: int, totals: list[Total]) -> Iterable[tuple[str, np.ndarray]]:
        for name, mean in super().combined(server_round, totals):
            if mean.dtype.kind == "f":
                # `state` is stored with each round, so a resumed run keeps its momentum.
                mean = mean + self.options["momentum"] * self.state.get(name, 0)
                self.state[name] = mean - self.shared[name]
            yield name, mean.astype(self.shared[name].dtype)
