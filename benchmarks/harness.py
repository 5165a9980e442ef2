"""Result types and measurement helpers that the benchmarks share."""

import json
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tests.support.subprocesses import start_processes

SITE_COUNT = 4
SITE_NAMES = [f"site-{index}" for index in range(SITE_COUNT)]


@dataclass
class Comparison:
    """`ours` and `theirs` are costs, so a ratio above 1 means that fedrad is better."""

    name: str
    peer: str
    ours: float
    theirs: float
    unit: str

    @property
    def ratio(self) -> float:
        return self.theirs / self.ours

    def __str__(self) -> str:
        return (
            f"{self.name}: fedrad {self.ours:.3g} {self.unit}, "
            f"{self.peer} {self.theirs:.3g} {self.unit}, ratio {self.ratio:.2f}"
        )


@dataclass
class RoundCost:
    """The cost of one round. Fields that are not measured for a peer are None."""

    seconds: float
    site_bytes: int | None = None  # uploaded and downloaded
    server_memory: int | None = None  # peak resident bytes


def count_threads_per_site(site_count: int) -> int:
    """Return one site's equal fraction of the cores, and at least 1."""
    return max(1, (os.cpu_count() or 1) // site_count)


def measure_command(directory: Path, *command: object) -> tuple[float, int]:
    """Return the seconds from launch to exit and the peak bytes of `python -m COMMAND`."""
    start_time, memory_file = time.perf_counter(), directory / "memory"
    probed_command = ("benchmarks.memory_probe", memory_file, *command)
    with start_processes(directory / "log", probed_command) as (process,):
        assert process.wait() == 0
    return time.perf_counter() - start_time, int(memory_file.read_text())


def count_round_bytes(log_file: Path, round_: int) -> int:
    """Return the bytes of one round's messages, from a JSON Lines log."""
    lines = map(json.loads, log_file.read_text().splitlines())
    return sum(line["bytes"] for line in lines if line.get("round") == round_)


def read_json(path: Path) -> Any:
    """Return the parsed content of a JSON file."""
    return json.loads(path.read_bytes())
