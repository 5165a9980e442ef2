"""Nesterov momentum on the sites' mean update."""

from collections.abc import Iterable, Iterator

import numpy as np

from fedrad_common.models.directory import Weights


def apply_momentum(
    previous: Weights, means: Iterable[tuple[str, np.ndarray]], state: Weights, momentum: float
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the next model from the `previous` one and the sites' `means`, and update `state`.

    Counters and batch norm's running statistics stay plain means.
    """
    for name, mean in means:
        if mean.dtype.kind != "f" or name.endswith(("running_mean", "running_var")):
            yield name, mean
            continue
        key = f"velocity/{name}"
        state[key] = np.asarray(momentum * state.get(key, 0) + (mean - previous[name]), mean.dtype)
        yield name, np.asarray(mean + momentum * state[key])
