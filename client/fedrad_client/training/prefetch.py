"""Overlaps the creation of the next batch with training on the current one."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor


def prefetch_batches[T](batches: Iterator[T]) -> Iterator[T]:
    """Yield `batches`, and advance it by one item in a background thread.

    `batches` must not use torch's global generator, or seeded runs would not be reproducible.
    """
    with ThreadPoolExecutor(1) as executor:
        next_batch = executor.submit(next, batches, None)
        while (batch := next_batch.result()) is not None:
            next_batch = executor.submit(next, batches, None)
            yield batch
