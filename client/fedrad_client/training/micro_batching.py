"""Recovery from GPU out-of-memory errors, by gradient accumulation over micro-batches."""

import gc
import logging
from collections.abc import Callable, Sequence

import torch

log = logging.getLogger("fedrad")

type _Batch = dict[str, torch.Tensor]


class MicroBatcher:
    """Halves the micro-batch size at each out-of-memory error, and keeps it for later steps.

    The mean of the micro-batches' losses equals the batch's loss if that is a mean over samples.
    A loss that pools samples, such as batch Dice, then pools only within a micro-batch.
    `can_split` is False for a loss that compares the samples of a batch with each other.
    """

    def __init__(self, *, can_split: bool = True) -> None:
        self._can_split = can_split
        self._max_size: int | None = None

    def run_with_retries[T](self, compute: Callable[[Sequence[_Batch]], T], batch: _Batch) -> T:
        """Call `compute` with `batch` split into micro-batches of equal size, until they fit.

        `compute` must discard the results of an earlier, failed call. Raises
        torch.OutOfMemoryError if the smallest possible micro-batch does not fit.
        """
        while True:
            micro_batches = self._split_batch(batch)
            try:
                return compute(micro_batches)
            except torch.OutOfMemoryError as error:
                size = _count_samples(micro_batches[0])
                if size == 1 or not self._can_split:
                    raise torch.OutOfMemoryError(
                        f"The GPU ran out of memory in a training step of batch size {size}. Stop "
                        "other processes that use it, or have the coordinator lower "
                        "`training.patch_size` or `training.batch_size`."
                    ) from error
            # Outside the handler, whose traceback still references the failed step's tensors.
            gc.collect()
            torch.cuda.empty_cache()
            self._max_size = size // 2
            log.warning(
                "The GPU ran out of memory at batch size %d. Continuing with gradient "
                "accumulation over micro-batches of at most %d.",
                size,
                self._max_size,
            )

    def _split_batch(self, batch: _Batch) -> list[_Batch]:
        if self._max_size is None:
            return [batch]
        # Equal sizes give equal weights, and let one compiled or captured graph serve them all.
        sample_count = _count_samples(batch)
        size = max(size for size in range(1, self._max_size + 1) if sample_count % size == 0)
        return [
            {name: tensor[start : start + size] for name, tensor in batch.items()}
            for start in range(0, sample_count, size)
        ]


def _count_samples(batch: _Batch) -> int:
    return len(next(iter(batch.values())))
