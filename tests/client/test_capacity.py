import psutil
import pytest
import torch

from fedrad_client.site import capacity
from fedrad_client.site.capacity import measure_capacity
from fedrad_client.training.device import Device

GB = 2**30


def test_gpu_capacity_is_free_memory_plus_the_allocator_cache(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (10 * GB, 80 * GB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 2 * GB)
    measured = measure_capacity(Device(torch.device("cuda"), None), 3)
    assert (measured.device, measured.memory_gb) == ("cuda", 4)


@pytest.mark.parametrize(
    ("membership", "limits", "expected_bytes"),
    [
        ("0::/", {"memory.max": GB}, GB),
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": GB // 2, "c/memory.max": 1}, GB // 2),
        ("3:cpu:/\n2:memory:/docker/id", {"memory/memory.limit_in_bytes": GB}, GB),
        ("0::/", {"memory.max": "max"}, psutil.virtual_memory().total),
    ],
    ids=["v2 container", "v2 service", "v1 container", "unlimited"],
)
def test_cpu_capacity_is_the_lowest_cgroup_limit(
    monkeypatch, tmp_path, membership, limits, expected_bytes
):
    for name, content in {"membership": membership, **limits}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(capacity, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(capacity, "CGROUP_MEMBERSHIP_FILE", tmp_path / "membership")
    assert measure_capacity(Device.from_name("cpu")).memory_gb == round(expected_bytes / GB, 2)
