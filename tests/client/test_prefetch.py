import pytest

from fedrad_client.training.prefetch import prefetch_batches
from tests.support.processes import wait_until


def test_one_batch_is_prefetched_and_errors_are_raised_in_order():
    created = []

    def create_batches():
        for index in range(3):
            created.append(index)
            yield index
        raise OSError("read failed")

    batches = prefetch_batches(create_batches())
    assert next(batches) == 0
    wait_until(lambda: len(created) > 1, timeout_s=10)
    assert created == [0, 1]
    assert [next(batches), next(batches)] == [1, 2]
    with pytest.raises(OSError, match="read failed"):
        next(batches)
