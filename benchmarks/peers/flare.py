"""NVIDIA FLARE's FedAvg recipe in its simulator, from an environment of its own.

Its docs advise other settings for memory than its defaults, so each figure is the better one.
"""

import os
import time
from contextlib import suppress
from pathlib import Path
from statistics import median

import numpy as np
import psutil

from benchmarks.harness import SITE_COUNT, RoundCost
from benchmarks.peers.environment import install_peer
from tests.support.subprocesses import list_process_tree, read_peak_memory, start_processes

ROUND_COUNT = 6
REQUIREMENT = "nvflare==2.9.0"
JOB_SCRIPT = Path(__file__).parent / "flare_job/job.py"


def measure_empty_round(directory: Path, channels: tuple[int, ...]) -> RoundCost:
    """Return the lower round time and server memory of FLARE's two configurations."""
    python = install_peer("flare", REQUIREMENT, ("torch", "monai"))
    seconds, memory = zip(
        *(
            _run_job(python, directory / settings, settings, channels)
            for settings in ("default", "lean")
        ),
        strict=True,
    )
    return RoundCost(min(seconds), server_memory=min(memory))


def _run_job(
    python: Path, directory: Path, settings: str, channels: tuple[int, ...]
) -> tuple[float, int]:
    directory.mkdir(parents=True)
    environment = os.environ | {"PATH": f"{python.parent}:{os.environ['PATH']}"}
    if settings == "lean":
        environment["MALLOC_ARENA_MAX"] = "4"
    command = (JOB_SCRIPT, directory, settings, SITE_COUNT, ROUND_COUNT, *channels)
    memory = 0
    with start_processes(directory / "log", command, program=[python], env=environment) as (job,):
        while processes := list_process_tree(job):
            for process in processes[1:]:
                with suppress(psutil.Error, OSError, IndexError):  # it has just exited
                    if "simulator_worker" not in " ".join(process.cmdline()):
                        memory = max(memory, read_peak_memory(process.pid))
            time.sleep(0.5)
        round_start_times = np.loadtxt(directory / "site-1.times")
        assert len(round_start_times) == ROUND_COUNT
    return median(np.diff(round_start_times[1:])), memory
