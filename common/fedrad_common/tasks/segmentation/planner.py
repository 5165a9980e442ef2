"""Plans a segmentation study from the fingerprint and the device."""

import math
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import numpy as np

from fedrad_common.aggregation.sums import Sums
from fedrad_common.config.study import Study
from fedrad_common.errors import UserError
from fedrad_common.networks.shape import NetworkShape
from fedrad_common.planning.fingerprint import SIZE_BINS, compute_medians, compute_quantile
from fedrad_common.planning.intensities import infer_modality, plan_preprocessing
from fedrad_common.planning.plan import (
    Capacity,
    NetworkPlan,
    Plan,
    PreprocessingPlan,
    SchedulePlan,
)
from fedrad_common.registry import NetworkEntry, get_entry
from fedrad_common.tasks.segmentation import geometry, schedule
from fedrad_common.tasks.segmentation.plan import SegmentationPlan


@dataclass(frozen=True)
class Budget:
    """The sizes that a device affords."""

    network: str
    width: int  # of the first level
    max_width: int
    min_patch_voxels: int  # a small target still needs its surroundings
    max_patch_voxels: int
    bottleneck_side: int
    batch_size: int
    steps_per_round: int
    learning_rate: float
    rounds: int | None = None  # None: as many as fit `schedule.CPU_TRAINING_SECONDS`


MAX_WIDTH = 320
BUDGETS = {
    "cpu": Budget(
        network="residual-unet",
        width=16,
        max_width=MAX_WIDTH,
        min_patch_voxels=150_000,
        max_patch_voxels=200_000,
        bottleneck_side=6,
        batch_size=1,
        steps_per_round=32,
        learning_rate=4e-3,
    ),
    "cuda": Budget(
        network="residual-unet",
        width=32,
        max_width=MAX_WIDTH,
        min_patch_voxels=80**3,
        max_patch_voxels=128**3,
        bottleneck_side=4,
        batch_size=2,
        steps_per_round=50,
        learning_rate=2e-3,
        rounds=200,
    ),
}
# Under patient-level DP the noise, and not the device, limits what can be learned.
DP_BUDGET_CHANGES: dict[str, Any] = {
    "network": "compact-unet",
    "width": 12,
    "max_width": 48,
    "bottleneck_side": 8,
    "batch_size": 2,
    "learning_rate": 0.02,
    "rounds": 40,
}
TARGET_QUANTILE, TARGET_MARGIN = 0.9, 1.25  # the patch holds most targets, with some context
MIN_LABEL_VOXEL_COUNT, SUFFICIENT_LABEL_VOXEL_COUNT = 1000, 4500
SLICE_THICKNESS_QUANTILE = 0.25
SCAN_MARGIN = 1.12  # a patch that holds the whole scan varies less between draws
MAX_WHOLE_SCAN_PATCHES = 1.5  # up to this volume, a scan is predicted in one window
TRAINING_BYTES_PER_VOXEL_AND_FEATURE = 120
USABLE_MEMORY_FRACTION = 0.6
MIN_CONNECTED_FRACTION = 0.95
MIN_MIRROR_CASE_COUNT, MAX_MIRROR_IMBALANCE = 10, 0.5
LEFT_RIGHT_AXIS = 0
CT_WINDOW_MARGIN = 0.5  # neighbouring tissues outside the labels' range help to find their edges
SERVER_MOMENTUM = 0.5
DECAY_START_FRACTION = 0.4
EARLY_STOPPING_FRACTION = 0.5


def create_plan(study: Study, fingerprint: Sums, capacity: Capacity, site_count: int) -> Plan:
    """Return the plan for the weakest site's `capacity`. The study's own settings take priority.

    Raises `UserError` if no mask has one of the labels, or `training.patch_size` does not suit
    the network.
    """
    label_case_counts = fingerprint["part_volumes_mm3"].sum(axis=1)
    _require_all_labels(study, label_case_counts)
    budget = BUDGETS[capacity.device]
    if study.has_patient_dp:
        budget = replace(budget, **DP_BUDGET_CHANGES)
    entry = get_entry(NetworkEntry, study.network.name if study.network else budget.network)
    options = study.network.options if study.network else {}
    budget = _apply_study_settings(budget, study, entry, options, capacity)

    scan_mm = compute_medians(fingerprint["extent_mm"])
    target_mm = _get_target_extent_mm(fingerprint)
    region_mm = np.minimum(target_mm * TARGET_MARGIN, scan_mm * SCAN_MARGIN)
    spacing_mm = _plan_spacing_mm(study, fingerprint, region_mm, budget, capacity)
    scan_size = scan_mm / spacing_mm
    patch = geometry.fit_patch(
        region_mm / spacing_mm,
        scan_size * SCAN_MARGIN,
        spacing_mm,
        (budget.min_patch_voxels, budget.max_patch_voxels),
    )
    patch = np.array(study.training.patch_size or patch)
    strides, kernels = geometry.plan_levels(patch, spacing_mm, budget.bottleneck_side)
    patch, multiple = _round_patch(study, entry, patch, strides, scan_mm)
    has_whole_scans = np.maximum(scan_size / patch, 1).prod() <= MAX_WHOLE_SCAN_PATCHES
    if capacity.device == "cpu" and entry.allows_strided_stem and len(strides) > 2:
        strides, kernels = strides[1:], kernels[1:]

    preprocessing = _plan_preprocessing(study, fingerprint, spacing_mm)
    shape = NetworkShape(
        in_channels=len(fingerprint["landmarks"]) + 3 * preprocessing.position_channels,
        out_channels=len(study.label_names) + 1,
        widths=[min(budget.width * 2**level, budget.max_width) for level in range(len(strides))],
        strides=strides,
        kernels=kernels,
    )

    cases_per_site = float(fingerprint["cases"]) / site_count
    samples_per_case = study.training.samples_per_case
    step_count = max(budget.steps_per_round, math.ceil(cases_per_site / budget.batch_size))
    if samples_per_case:
        step_count = math.ceil(samples_per_case * cases_per_site / budget.batch_size)
    patch_count = step_count * budget.batch_size
    round_count = budget.rounds or schedule.plan_cpu_round_count(
        patch_count * schedule.estimate_patch_seconds(shape, patch),
        site_count,
        len(study.label_names),
        has_whole_scans=has_whole_scans,
    )
    validation_case_count = cases_per_site * study.split.validation / (1 - study.split.validation)
    window_count = validation_case_count * (np.ceil(scan_size / patch).prod() * 2 + 1)
    validation_interval = schedule.plan_validation_interval(window_count, patch_count, round_count)

    is_target_centered = not has_whole_scans and bool((target_mm <= patch * spacing_mm).all())
    return Plan(
        sized_for=capacity,
        modality=infer_modality(study, fingerprint),
        preprocessing=preprocessing,
        network=NetworkPlan(name=entry.name, options=options, shape=shape),
        patch_size=patch.tolist(),
        patch_multiple=multiple.tolist() if entry.takes_any_size else None,
        batch_size=budget.batch_size,
        samples_per_case=samples_per_case or math.ceil(patch_count / cases_per_site),
        learning_rate=budget.learning_rate,
        rounds=round_count,
        schedule=_plan_schedule(study, step_count, round_count, validation_interval),
        task=_plan_patches(study, fingerprint, label_case_counts, is_target_centered).model_dump(),
    )


def _require_all_labels(study: Study, label_case_counts: np.ndarray) -> None:
    counts = zip(study.label_names, label_case_counts, strict=True)
    missing_names = [name for name, case_count in counts if not case_count]
    if missing_names:
        raise UserError(
            f"No {study.planning_split_name} mask at any site contains {', '.join(missing_names)}. "
            "Check the values under `labels` in the study against those in the masks."
        )


def _apply_study_settings(
    budget: Budget, study: Study, entry: NetworkEntry, options: dict[str, Any], capacity: Capacity
) -> Budget:
    """Return `budget` with the study's settings, and with a patch that fits the memory."""
    width = options.get("width") or options.get("feature_size") or budget.width
    batch_size = study.training.batch_size or budget.batch_size
    bytes_per_voxel = TRAINING_BYTES_PER_VOXEL_AND_FEATURE * width * entry.memory_factor
    memory_bytes = USABLE_MEMORY_FRACTION * capacity.memory_gb * 2**30
    return replace(
        budget,
        width=width,
        max_width=MAX_WIDTH if options else budget.max_width,
        max_patch_voxels=min(
            budget.max_patch_voxels, int(memory_bytes / bytes_per_voxel / batch_size)
        ),
        batch_size=batch_size,
        learning_rate=study.training.learning_rate
        or budget.learning_rate * entry.learning_rate_factor,
        rounds=study.rounds or budget.rounds,
    )


def _get_target_extent_mm(fingerprint: Sums) -> np.ndarray:
    """Return the sides of a box that holds all labels of most cases."""
    histograms = fingerprint["target_extent_mm"]
    return np.array([compute_quantile(each, SIZE_BINS, TARGET_QUANTILE) for each in histograms])


def _plan_spacing_mm(
    study: Study, fingerprint: Sums, region_mm: np.ndarray, budget: Budget, capacity: Capacity
) -> np.ndarray:
    """Return the typical spacing. A CPU coarsens it, so that its small patch has more context."""
    if study.preprocessing.spacing:
        return np.array(study.preprocessing.spacing)
    max_voxel_mm3 = 0.0
    if capacity.device == "cpu":
        smallest_label_mm3 = compute_medians(fingerprint["part_volumes_mm3"]).min()
        max_voxel_mm3 = min(
            np.clip(
                region_mm.prod() / budget.max_patch_voxels,
                smallest_label_mm3 / SUFFICIENT_LABEL_VOXEL_COUNT,
                smallest_label_mm3 / MIN_LABEL_VOXEL_COUNT,
            ),
            compute_medians(fingerprint["extent_mm"]).prod() / budget.max_patch_voxels,
        )
    spacing_mm = compute_medians(fingerprint["spacing_mm"])
    # Slice thickness varies most between scans, and the median would blur the thinner half.
    slice_axis = np.argmax(spacing_mm)
    histogram = fingerprint["spacing_mm"][slice_axis]
    spacing_mm[slice_axis] = compute_quantile(histogram, SIZE_BINS, SLICE_THICKNESS_QUANTILE)
    return np.array(geometry.coarsen_spacing(spacing_mm, max_voxel_mm3))


def _round_patch(
    study: Study,
    entry: NetworkEntry,
    patch: np.ndarray,
    strides: list[list[int]],
    scan_mm: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the nearest patch that the network accepts, and the multiple of each side."""
    multiple = np.lcm(np.prod(strides, axis=0), entry.patch_multiple)
    patch = np.maximum(np.round(patch / multiple), 1).astype(int) * multiple
    if (patch == multiple).all():  # instance normalization needs two voxels at the last level
        patch[np.argmax(scan_mm)] *= 2
    requested = study.training.patch_size
    if requested and (tuple(patch) != requested or len(strides) < geometry.MIN_LEVEL_COUNT):
        raise UserError(
            f"training.patch_size {list(requested)} does not suit {entry.name}: its sides must be "
            f"multiples of {multiple.tolist()}, and the longest at least "
            f"{geometry.MIN_PATCH_SIDE}. Try {np.maximum(patch, geometry.MIN_PATCH_SIDE).tolist()}."
        )
    return patch, multiple


def _plan_preprocessing(
    study: Study, fingerprint: Sums, spacing_mm: np.ndarray
) -> PreprocessingPlan:
    is_in_hu = infer_modality(study, fingerprint) == "CT"
    plan = plan_preprocessing(
        study, fingerprint, spacing_mm, is_in_hu=is_in_hu, window_margin=CT_WINDOW_MARGIN
    )
    plan.zscore_excludes_air = not study.has_patient_dp
    requested = study.preprocessing.position_channels
    plan.position_channels = study.has_patient_dp if requested is None else requested
    return plan


def _plan_schedule(
    study: Study, step_count: int, round_count: int, validation_interval: int
) -> SchedulePlan:
    if study.has_patient_dp:  # its steps are few and noisy, and `PrivacyPlan` counts them
        return SchedulePlan()
    stopping_rounds = math.ceil(EARLY_STOPPING_FRACTION * round_count)
    return SchedulePlan(
        optimizer="muon",
        decay_start=DECAY_START_FRACTION,
        steps_per_round=None if study.training.samples_per_case else step_count,
        server_momentum=0 if study.privacy.dp else SERVER_MOMENTUM,
        validation_interval=validation_interval,
        early_stopping_rounds=None if study.rounds else stopping_rounds,
    )


def _plan_patches(
    study: Study, fingerprint: Sums, label_case_counts: np.ndarray, is_target_centered: bool
) -> SegmentationPlan:
    is_connected = fingerprint["part_is_one_piece"] >= MIN_CONNECTED_FRACTION * label_case_counts
    is_strong = not study.has_patient_dp  # whose noise already regularizes
    return SegmentationPlan(
        connected_labels=list(compress(study.label_names, is_connected)),
        is_target_centered=is_target_centered and is_strong,
        has_strong_augmentation=is_strong,
        mirror_axes=_find_mirror_axes(study, fingerprint, label_case_counts) if is_strong else [],
    )


def _find_mirror_axes(study: Study, fingerprint: Sums, label_case_counts: np.ndarray) -> list[int]:
    """Return the left-right axis if every label occurs about as often mirrored as not."""
    imbalances = np.abs(fingerprint["label_handedness"]) / label_case_counts[:, None]
    is_symmetric = (
        label_case_counts.min() >= MIN_MIRROR_CASE_COUNT
        and imbalances.max() <= MAX_MIRROR_IMBALANCE
    )
    return [LEFT_RIGHT_AXIS] if is_symmetric and "rotate" in study.training.augmentation else []
