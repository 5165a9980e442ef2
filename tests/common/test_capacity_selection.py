import pytest

from fedrad import UserError
from fedrad_common.planning.capacity import select_capacity
from fedrad_common.planning.plan import Capacity
from tests.support.plans import create_profile, create_test_plan

CPU, GPU = Capacity(device="cpu", memory_gb=16), Capacity(device="cuda", memory_gb=80)
SMALL_GPU = Capacity(device="cuda", memory_gb=0.1)


def test_a_cpu_site_among_gpu_sites_is_named():
    with pytest.raises(UserError, match=r"CPU at south; GPU at east, north\..*training\.plan_for"):
        select_capacity({"north": GPU, "south": CPU, "east": GPU}, None)


@pytest.mark.parametrize(
    ("capacities", "plan_for", "expected"),
    [
        ([GPU, SMALL_GPU], None, SMALL_GPU),
        ([CPU, Capacity(device="cpu", memory_gb=32)], None, CPU),
        ([SMALL_GPU, CPU], "cpu", CPU),
        ([GPU, CPU], "cuda", Capacity(device="cuda", memory_gb=16)),
        ([CPU], "cuda", Capacity(device="cuda", memory_gb=16)),
    ],
)
def test_the_smallest_memory_limits_the_selected_plan(capacities, plan_for, expected):
    sites = {f"site-{index}": capacity for index, capacity in enumerate(capacities)}
    assert select_capacity(sites, plan_for) == expected


def test_the_cpu_plan_on_any_gpu_is_that_of_a_cpu_with_enough_memory():
    on_gpu, on_cpu = (
        create_test_plan(create_profile(), select_capacity({"a": capacity}, "cpu"))
        for capacity in (SMALL_GPU, CPU)
    )
    assert on_gpu.sized_for.device == "cpu"
    assert on_gpu.model_dump(exclude={"sized_for"}) == on_cpu.model_dump(exclude={"sized_for"})
