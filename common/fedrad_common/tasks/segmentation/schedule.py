"""Plans the length of a segmentation study, and how often it validates."""

import math

import numpy as np

from fedrad_common.networks.shape import NetworkShape

# Of one training step on one AVX2 core in float32. The estimate depends on the plan alone, so
# that a study is the same on every machine.
CONVOLUTIONS_PER_LEVEL = 3
TRAINING_FLOPS_PER_MULTIPLICATION = 6
CORE_FLOPS_PER_SECOND = 60e9
SECONDS_PER_VOXEL = 1e-7
SECONDS_PER_SCORE = 2e-8

CPU_TRAINING_SECONDS = 1600  # core-seconds, summed over the sites
MAX_BUDGETED_SITE_COUNT = 4  # further sites add their own computation
LABELS_PER_BUDGET, MAX_BUDGET_FACTOR = 6, 2.2
WHOLE_SCAN_BUDGET_FACTOR = 0.75  # no patch is spent on the search for the target
MIN_ROUND_COUNT, MAX_ROUND_COUNT = 40, 200

MAX_VALIDATION_TIME_FRACTION = 0.06
MIN_VALIDATION_COUNT = 8
FORWARD_TIME_FRACTION = 1 / 3  # of a training step


def estimate_patch_seconds(shape: NetworkShape, patch: np.ndarray) -> float:
    """Return the core-seconds that training on one patch takes on a CPU."""
    voxel_counts = patch.prod() / np.cumprod(np.prod(shape.strides, axis=1))
    weight_counts = np.prod(shape.kernels, axis=1) * np.square(shape.widths)
    multiplications = CONVOLUTIONS_PER_LEVEL * voxel_counts @ weight_counts
    return float(
        multiplications * TRAINING_FLOPS_PER_MULTIPLICATION / CORE_FLOPS_PER_SECOND
        + patch.prod() * (SECONDS_PER_VOXEL + shape.out_channels * SECONDS_PER_SCORE)
    )


def plan_cpu_round_count(
    round_seconds: float, site_count: int, label_count: int, *, has_whole_scans: bool
) -> int:
    """Return how many rounds fit the CPU budget, if one takes `round_seconds` at each site."""
    budget_seconds = CPU_TRAINING_SECONDS * np.clip(
        label_count / LABELS_PER_BUDGET, 1, MAX_BUDGET_FACTOR
    )
    if has_whole_scans:
        budget_seconds *= WHOLE_SCAN_BUDGET_FACTOR
    round_count = budget_seconds / min(site_count, MAX_BUDGETED_SITE_COUNT) / round_seconds
    return int(np.clip(round(round_count, -1), MIN_ROUND_COUNT, MAX_ROUND_COUNT))


def plan_validation_interval(window_count: float, patch_count: int, round_count: int) -> int:
    """Return the rounds between validations of `window_count` windows.

    A site trains on `patch_count` patches in each round.
    """
    time_ratio = window_count * FORWARD_TIME_FRACTION / patch_count
    interval = math.ceil(time_ratio / MAX_VALIDATION_TIME_FRACTION)
    return max(1, min(interval, round_count // MIN_VALIDATION_COUNT))
