"""The cores and memory that this process may use, within its container's or service's limits."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path, PurePosixPath

import joblib
import psutil
import torch

from fedrad_client.training.device import Device
from fedrad_common.planning.plan import Capacity

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")


@cache
def count_usable_threads() -> int:
    """Return the usable thread count. Cached, because each run lowers torch's own setting."""
    return min(torch.get_num_threads(), joblib.cpu_count())


def measure_capacity(device: Device, site_count: int = 1) -> Capacity:
    """Return the memory of `device` for each of the `site_count` sites that share it.

    On a GPU this is the free memory, since other processes may hold the rest for the whole study.
    """
    if device.is_gpu:
        free_bytes, _ = torch.cuda.mem_get_info(device.torch_device)
        # torch's allocator keeps the memory of this process's earlier runs, and reuses it.
        memory_bytes = free_bytes + torch.cuda.memory_reserved(device.torch_device)
    else:
        memory_bytes = min([psutil.virtual_memory().total, *_read_cgroup_memory_limits()])
    memory_gb = round(memory_bytes / site_count / 2**30, 2)
    return Capacity(device="cuda" if device.is_gpu else "cpu", memory_gb=memory_gb)


def _read_cgroup_memory_limits() -> Iterator[int]:
    """Yield the limits in bytes of this process's cgroup and its ancestors, for v1 and v2."""
    if not CGROUP_MEMBERSHIP_FILE.exists():
        return
    for line in CGROUP_MEMBERSHIP_FILE.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            mount, file_name = CGROUP_ROOT, "memory.max"
        elif "memory" in controllers.split(","):
            mount, file_name = CGROUP_ROOT / "memory", "memory.limit_in_bytes"
        else:
            continue
        cgroup = PurePosixPath(path.lstrip("/"))
        for ancestor in (cgroup, *cgroup.parents):
            try:
                limit = (mount / ancestor / file_name).read_text().strip()
            except OSError:  # a container sees only its own cgroup, mounted as the root
                continue
            if limit != "max":
                yield int(limit)
