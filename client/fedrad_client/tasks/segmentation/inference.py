"""Segments a preprocessed scan with sliding windows, then with windows centred on each target.

An exported bundle contains a copy of this file, so it imports only its sibling modules at run
time.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from monai.data.utils import compute_importance_map, dense_patch_slices
from torch.nn import functional

from .blending import ClassScores
from .components import find_target_centers, remove_small_components
from .resizing import Box, resize_argmax

if TYPE_CHECKING:
    from fedrad_common.planning.plan import Plan
    from fedrad_common.tasks.segmentation.plan import SegmentationPlan

FINAL_OVERLAP = 0.5
SEARCH_OVERLAP = 0.25
# Up to this multiple of the patch, one longer window is faster than two that mostly overlap.
MAX_WINDOW_STRETCH = 1.5
# The weight of each pass of centred windows, relative to the previous pass.
REFINEMENT_WEIGHT = 1000.0
# Shifts by odd voxel counts average out the artefacts of the network's strides.
FINAL_SHIFTS_VOXELS = ((0, 0, 0), (3, 3, 1), (-3, 0, -1), (0, -3, 2))

Network = Callable[[torch.Tensor], torch.Tensor]


@torch.inference_mode()
def segment_image(
    network: Network,
    image: np.ndarray,
    size: Sequence[int],
    plan: Plan,
    task_plan: SegmentationPlan,
    label_names: Sequence[str],
    *,
    device: torch.device | None = None,
    is_final: bool = True,
) -> np.ndarray:
    """Return the label map of `image` (channel, x, y, z), resized to `size`.

    `network` maps a float32 window (1, channel, x, y, z) on `device` to logits. Validation sets
    `is_final` to False, which uses fewer windows and no mirroring.
    """
    predictor = _WindowPredictor(network, image, plan, device or torch.device("cpu"))
    mirror_axes = task_plan.mirror_axes if is_final else []
    if task_plan.is_target_centered:
        predictor.add_windows(predictor.list_sliding_windows(SEARCH_OVERLAP))
        predictor.add_windows(predictor.list_centered_windows([(0, 0, 0)]), REFINEMENT_WEIGHT)
        if is_final:
            boxes = predictor.list_centered_windows(FINAL_SHIFTS_VOXELS)
            predictor.add_windows(boxes, REFINEMENT_WEIGHT**2, mirror_axes)
    else:
        boxes = predictor.list_sliding_windows(FINAL_OVERLAP if is_final else 0)
        predictor.add_windows(boxes, mirror_axes=mirror_axes)
    scores = predictor.scores
    label_map = resize_argmax(scores.iterate_probabilities, scores.slot_count, scores.shape, size)
    remove_small_components(
        label_map, [label_names.index(name) + 1 for name in task_plan.connected_labels]
    )
    return label_map


class _WindowPredictor:
    """Accumulates the network's predictions for windows of one image in `scores`."""

    def __init__(
        self, network: Network, image: np.ndarray, plan: Plan, device: torch.device
    ) -> None:
        self._network = network
        self._shape = np.array(image.shape[1:])
        self._window = np.array(plan.patch_size)
        if plan.patch_multiple:
            is_stretched = (self._window < self._shape) & (
                self._shape <= MAX_WINDOW_STRETCH * self._window
            )
            rounded_shape = -(-self._shape // plan.patch_multiple) * plan.patch_multiple
            self._window = np.where(is_stretched, rounded_shape, self._window)
        # Along an axis where the image is shorter than the window, it lies in the window's middle.
        self._box_size = np.minimum(self._window, self._shape)
        before = (self._window - self._box_size) // 2
        after = self._window - self._box_size - before
        self._padding = np.column_stack([before, after])[::-1].ravel().tolist()
        self._unpadded = tuple(map(slice, before, before + self._box_size))
        self._image = torch.tensor(image, device=device)
        weights = compute_importance_map(tuple(self._window.tolist()), "gaussian", device=device)
        self._weights = weights[self._unpadded]
        self.scores = ClassScores(plan.network.shape.out_channels, image.shape[1:], device)

    def list_sliding_windows(self, overlap: float) -> list[Box]:
        """Return boxes that cover the image, with the fraction `overlap` between neighbours."""
        steps = np.maximum(self._box_size * (1 - overlap), 1).astype(int)
        return dense_patch_slices(self._shape.tolist(), self._box_size.tolist(), steps.tolist())

    def list_centered_windows(self, shifts_voxels: Sequence[Sequence[int]]) -> list[Box]:
        """Return the distinct boxes around the largest components found so far, at each shift."""
        centers = find_target_centers(self.scores.find_foreground())[:, None] + shifts_voxels
        corners = np.rint(centers.reshape(-1, 3) - self._box_size / 2).astype(int)
        corners = np.unique(np.clip(corners, 0, self._shape - self._box_size), axis=0)
        return [tuple(map(slice, corner, corner + self._box_size)) for corner in corners]

    def add_windows(
        self, boxes: Iterable[Box], weight: float = 1, mirror_axes: Sequence[int] = ()
    ) -> None:
        """Predict each box, and also its mirror image along each of `mirror_axes`."""
        weights = self._weights * weight
        for box in boxes:
            window = functional.pad(self._image[:, *box], self._padding)
            window = window[None].float().contiguous()
            self._add_logits(box, self._network(window), weights)
            for axis in mirror_axes:
                self._add_logits(box, self._network(window.flip(2 + axis)).flip(2 + axis), weights)

    def _add_logits(self, box: Box, logits: torch.Tensor, weights: torch.Tensor) -> None:
        self.scores.add_window(box, logits[0][:, *self._unpadded].to(weights.device), weights)
