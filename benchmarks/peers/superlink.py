"""A stock SuperLink and SuperNodes on loopback, with TLS."""

from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.harness import SITE_COUNT, RoundCost
from tests.support.superlink import run_flower_app

ROUND_COUNT = 2


def measure_empty_round(directory: Path, channels: tuple[int, ...]) -> RoundCost:
    """Return the median time of the rounds after the first."""
    directory.mkdir()
    times_file = directory / "times"
    run_config = (
        f'rounds={ROUND_COUNT} sites={SITE_COUNT} channels="{channels}" times="{times_file}"'
    )
    output = run_flower_app(
        directory, Path(__file__).with_name("superlink_app"), run_config, [""] * SITE_COUNT
    )
    assert times_file.exists(), output
    return RoundCost(median(np.diff(np.loadtxt(times_file)[1:])))
