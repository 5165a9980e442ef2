"""Epsilon of composed, Poisson-sampled Gaussian steps, from Opacus's PRV accountant."""

import logging
import math
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Annotated, NamedTuple

from pydantic import Field

CALIBRATION_TOLERANCE = 0.005  # the fraction of epsilon that may remain unused


class GaussianSteps(NamedTuple):
    """`count` steps of one sampled Gaussian mechanism, in the format of Opacus's `history`."""

    noise_multiplier: Annotated[float, Field(ge=0.01, le=1e6)]
    sample_rate: Annotated[float, Field(gt=0, le=1)]
    count: Annotated[int, Field(ge=0, le=10**8)]  # type: ignore[assignment]


def merge_history(history: Iterable[GaussianSteps]) -> list[GaussianSteps]:
    """Return one sorted entry for each mechanism that has taken at least one step."""
    counts: Counter[tuple[float, float]] = Counter()
    for steps in history:
        counts[steps.noise_multiplier, steps.sample_rate] += steps.count
    return [
        GaussianSteps(*mechanism, count) for mechanism, count in sorted(counts.items()) if count
    ]


def compute_epsilon(history: Iterable[GaussianSteps], delta: float) -> float:
    """Return an upper bound on the epsilon of `history`, at most 0.02 above the true value."""
    return _compute_merged_epsilon(tuple(merge_history(history)), delta)


def format_epsilon(epsilon: float) -> str:
    """Format with two decimals, rounding up so that the value remains an upper bound."""
    return f"{math.ceil(round(100 * epsilon, 6)) / 100:.2f}"


@lru_cache(16)
def calibrate_noise_multiplier(
    epsilon: float, delta: float, sample_rate: float, step_count: int
) -> float:
    """Return the noise multiplier with which `step_count` steps spend at most `epsilon`."""
    with _suppress_opacus_output():
        from opacus.accountants.utils import get_noise_multiplier

        return get_noise_multiplier(
            target_epsilon=epsilon,
            target_delta=delta,
            sample_rate=sample_rate,
            steps=step_count,
            accountant="prv",
            epsilon_tolerance=CALIBRATION_TOLERANCE * epsilon,
        )


@lru_cache(256)
def _compute_merged_epsilon(history: tuple[GaussianSteps, ...], delta: float) -> float:
    if not history:
        return 0.0
    with _suppress_opacus_output():
        from opacus.accountants import PRVAccountant  # imported lazily, because it loads torch

        accountant = PRVAccountant()
        accountant.history = list(history)
        return max(0.0, float(accountant.get_epsilon(delta)))


@contextmanager
def _suppress_opacus_output() -> Iterator[None]:
    """Suppress the accountant's warnings, and Opacus's logging configuration.

    The warnings concern the bound that sizes the accountant's grid, and log(0) at a sample rate
    of 1. Neither affects the result.
    """
    # Importing Opacus configures the root logger unless it already has a handler.
    handler = logging.NullHandler()
    logging.root.addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"opacus\.accountants")
            yield
    finally:
        logging.root.removeHandler(handler)
