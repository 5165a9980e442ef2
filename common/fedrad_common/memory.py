"""Allocator tuning that retains freed memory for reuse."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # from glibc's malloc.h
_TRIM_THRESHOLD_BYTES = 1 << 30
_MMAP_THRESHOLD_BYTES = 64 << 20


def retain_freed_memory(*, single_arena: bool = False) -> None:
    """Stop glibc from returning freed blocks to the kernel. Other C libraries are left unchanged.

    Each step and round frees the blocks that the next one needs, and zeroing new pages takes a
    tenth of a training step and more of a transfer. Use `single_arena` in a process with many
    threads, each of which would otherwise retain its own memory.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, _MMAP_THRESHOLD_BYTES)
        libc.mallopt(_M_TRIM_THRESHOLD, _TRIM_THRESHOLD_BYTES)
        if single_arena:
            libc.mallopt(_M_ARENA_MAX, 1)
