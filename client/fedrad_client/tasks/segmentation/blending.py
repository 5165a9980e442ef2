"""Blends the class probabilities of overlapping windows, in memory bounded by the voxel count.

An exported bundle contains a copy of this file, so it imports only its sibling modules.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from .resizing import MIN_LEADING_RATIO, Box

MAX_DENSE_SCORE_COUNT = 2**27  # 512 MB
SPARSE_SLOT_COUNT = 3
CHUNK_SCORE_COUNT = 2**24


class ClassScores:
    """Weighted sums of class probabilities for a volume of `shape`.

    Every class has a slot at each voxel if that fits `MAX_DENSE_SCORE_COUNT`. Otherwise a voxel
    has slots for its `SPARSE_SLOT_COUNT` leading classes, which changes a result only where more
    classes than that compete.
    """

    def __init__(self, class_count: int, shape: Sequence[int], device: torch.device) -> None:
        self.shape = tuple(shape)
        self.slot_count = class_count
        self._classes: torch.Tensor | None = None
        if class_count > max(SPARSE_SLOT_COUNT, MAX_DENSE_SCORE_COUNT // math.prod(shape)):
            self.slot_count = SPARSE_SLOT_COUNT
            # Each voxel's slots hold distinct classes from the start.
            first_classes = torch.arange(self.slot_count, dtype=torch.uint8, device=device)
            self._classes = first_classes.view(-1, 1, 1, 1).repeat(1, *shape)
        self._sums = torch.zeros(self.slot_count, *shape, device=device)

    def add_window(self, box: Box, logits: torch.Tensor, weights: torch.Tensor) -> None:
        """Add the softmax of `logits` (class, x, y, z) times `weights` (x, y, z) at `box`."""
        sums = self._sums[:, *box]
        row_count = max(1, CHUNK_SCORE_COUNT // logits[:, 0].numel())
        for start in range(0, logits.shape[1], row_count):
            rows = slice(start, start + row_count)
            scores = logits[:, rows].float().contiguous().softmax(dim=0).mul_(weights[rows])
            if self._classes is None:
                sums[:, rows] += scores
            else:
                classes = self._classes[:, *box]
                _merge_leading_classes(sums[:, rows], classes[:, rows], scores)

    def find_foreground(self) -> np.ndarray:
        """Return the mask of the voxels whose leading class is not the background."""
        if self._classes is None:
            return (self._sums[1:].amax(dim=0) > self._sums[0]).cpu().numpy()
        leading_slots = self._sums.max(dim=0, keepdim=True).indices
        return (self._classes.gather(0, leading_slots)[0] > 0).cpu().numpy()

    def iterate_probabilities(self, box: Box) -> Iterator[tuple[int, np.ndarray]]:
        """Yield the background and each class that has a slot in `box`, with its probabilities."""
        sums = self._sums[:, *box]
        probabilities = sums / sums.sum(dim=0)
        if self._classes is None:
            yield from enumerate(probabilities.cpu().numpy())
            return
        classes = self._classes[:, *box].contiguous()
        # A class under the mean of the slots cannot lead, also after interpolation.
        candidates = classes[probabilities >= MIN_LEADING_RATIO / self.slot_count].unique().tolist()
        for index in sorted({0, *candidates}):
            yield index, (probabilities * (classes == index)).sum(dim=0).cpu().numpy()


def _merge_leading_classes(sums: torch.Tensor, classes: torch.Tensor, scores: torch.Tensor) -> None:
    """Add `scores` (class, ...) to the slots in place, and keep each voxel's largest sums."""
    scores.scatter_add_(0, classes.long(), sums)
    for slot in range(len(sums)):  # several times faster than `topk` along the first axis
        largest, indices = scores.max(dim=0)
        sums[slot], classes[slot] = largest, indices
        scores.scatter_(0, indices[None], -1)
