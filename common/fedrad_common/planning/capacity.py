"""Selection of the device type and memory that a federation's plan is sized for."""

from collections.abc import Mapping
from typing import Literal

from fedrad_common.errors import UserError
from fedrad_common.planning.plan import Capacity

# Large enough never to limit a CPU plan.
UNCONSTRAINED_CPU_MEMORY_GB = 64.0


def select_capacity(
    capacities: Mapping[str, Capacity], plan_for: Literal["cpu", "cuda"] | None
) -> Capacity:
    """Return the capacity to plan for, from each site's capacity and `training.plan_for`.

    The memory is the smallest site's. GPU sites do not limit a CPU plan, so that it is the same on
    any GPU. Raises UserError if the sites' device types differ and `plan_for` is None.
    """
    cpu_sites = sorted(site for site, capacity in capacities.items() if capacity.device == "cpu")
    gpu_sites = sorted(capacities.keys() - cpu_sites)
    if cpu_sites and gpu_sites and plan_for is None:
        raise UserError(
            f"The sites' devices differ: CPU at {', '.join(cpu_sites)}; GPU at "
            f"{', '.join(gpu_sites)}. Restart each CPU site with a working GPU (`--device cuda` "
            "reports why it has none), or set `training.plan_for` in the study: `cpu` gives every "
            "site the smaller CPU plan, and `cuda` the GPU plan, which is very slow on a CPU."
        )
    if plan_for == "cuda" or (plan_for is None and not cpu_sites):
        memory_gb = min(capacity.memory_gb for capacity in capacities.values())
        return Capacity(device="cuda", memory_gb=memory_gb)
    cpu_memories_gb = [capacities[site].memory_gb for site in cpu_sites]
    return Capacity(
        device="cpu", memory_gb=min(cpu_memories_gb, default=UNCONSTRAINED_CPU_MEMORY_GB)
    )
