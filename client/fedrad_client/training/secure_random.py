"""Cryptographically secure sampling for differential privacy. None of it can be seeded."""

import os
import ssl
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

MANTISSA_BITS = 52
NOISE_BLOCK_SIZE = 2**20  # limits the memory of float64 intermediates
THREAD_BLOCK_SIZE = 2**17
MAX_THREAD_COUNT = 8


def draw_poisson_sample(patient_count: int, sample_rate: float) -> list[int]:
    """Return the indices of patients, each included independently with `sample_rate`."""
    uniform = _convert_to_uniform(_generate_bits(patient_count))
    return np.flatnonzero(uniform.numpy() < sample_rate).tolist()


def add_noise(
    values: torch.Tensor, standard_deviation: float, random_bits: torch.Tensor | None = None
) -> None:
    """Add Gaussian noise to the one-dimensional `values`, in place.

    `random_bits` is an int64 for each value, from `BackgroundRandomBits`, and must not be used
    again. By default the bits are generated here.
    """
    for start in range(0, len(values), NOISE_BLOCK_SIZE):
        block = values[start : start + NOISE_BLOCK_SIZE]
        if random_bits is None:
            bits = _generate_bits(len(block))
        else:
            bits = random_bits[start : start + NOISE_BLOCK_SIZE]
        uniform = _convert_to_uniform(bits.to(block.device, non_blocking=True))
        # Added in float64 and then rounded, so that the low bits reveal nothing about the input.
        block.copy_(torch.special.ndtri(uniform).mul_(standard_deviation).add_(block))


class BackgroundRandomBits:
    """Fills a buffer from the kernel's generator in background threads, while a GPU computes.

    Unlike `ssl.RAND_bytes`, `os.urandom` releases the GIL. With `pin_memory`, the copy to the GPU
    does not block the training thread either.
    """

    def __init__(self, count: int, *, pin_memory: bool) -> None:
        self._bits = torch.empty(count, dtype=torch.int64, pin_memory=pin_memory)
        executor = ThreadPoolExecutor(min(MAX_THREAD_COUNT, os.cpu_count() or 1))
        array = self._bits.numpy()
        self._futures = [
            executor.submit(_fill_from_kernel, array[start : start + THREAD_BLOCK_SIZE])
            for start in range(0, count, THREAD_BLOCK_SIZE)
        ]
        executor.shutdown(wait=False)

    def wait_for_bits(self) -> torch.Tensor:
        """Return the `count` int64 values once all have been generated."""
        for future in self._futures:
            future.result()
        return self._bits


def _fill_from_kernel(block: np.ndarray) -> None:
    block[:] = np.frombuffer(os.urandom(block.nbytes), block.dtype)


def _generate_bits(count: int) -> torch.Tensor:
    """Return int64 values from OpenSSL's generator, the faster one on a single thread."""
    return torch.tensor(np.frombuffer(ssl.RAND_bytes(8 * count), np.int64))


def _convert_to_uniform(bits: torch.Tensor) -> torch.Tensor:
    """Map int64 values to float64 values strictly between 0 and 1. Overwrites `bits`."""
    return bits.bitwise_and_(2**MANTISSA_BITS - 1).double().add_(0.5).mul_(2.0**-MANTISSA_BITS)
