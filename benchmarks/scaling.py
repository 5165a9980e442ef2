"""Each command at a base size and at ten times that: python -m benchmarks.scaling [AXIS ...]

The commands run in this process, so that import time does not hide their growth. For the same
reason, scans are tiny where the case count varies, and sites are stubs where the site count or the
round count does.
"""

import io
import shlex
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import chdir, redirect_stdout
from pathlib import Path

import numpy as np

from benchmarks.dicom_to_cache import write_dicom_site
from fedrad.cli import app
from fedrad.demo.phantoms import LABELS, write_site
from fedrad_common.config.study import Study
from tests.support import scans
from tests.support.process_federation import SERVER, ProcessFederation

Timings = Iterator[tuple[str, float]]

SIMULATION_ARGUMENTS = (
    "study.yaml --site a=sites/site-1 --site b=sites/site-2 --site c=sites/site-3"
)
SCAN_COMMANDS = (
    "split data --sites 3 --out sites",
    "convert data --out converted",
    "client check data --study study.yaml --state checked",
    f"simulate {SIMULATION_ARGUMENTS} --out run",
    "predict run/model data --out predictions",
    "evaluate run/model data --out scores",
)


def _time_commands(*commands: str) -> Timings:
    for command in commands:
        arguments, start_time = shlex.split(command), time.perf_counter()
        with redirect_stdout(io.StringIO()):
            app(arguments, standalone_mode=False)
        name = " ".join(arguments[: 1 + (arguments[0] in ("client", "server"))])
        yield name, time.perf_counter() - start_time


def _time_case_count(count: int) -> Timings:
    scans.write_site(Path("data"), count)
    scans.create_study(rounds=2).save(Path("study.yaml"))
    yield from _time_commands(
        *SCAN_COMMANDS, f"compare {SIMULATION_ARGUMENTS} --vary strategy=fedavg,local --out both"
    )


def _time_voxel_count(millions: int) -> Timings:
    scale = (millions / 2) ** (1 / 3)
    size = np.round(np.multiply((160, 160, 80), scale)).astype(int)
    write_site(Path("data"), 0, 12, size, np.divide((2.3, 2.3, 2.7), scale))
    settings = {"name": "large", "task": "segmentation", "labels": LABELS, "rounds": 2}
    Study.from_dict(settings | {"preprocessing": {"spacing": [4, 4, 4]}}).save(Path("study.yaml"))
    yield from _time_commands(*SCAN_COMMANDS)


def _time_dicom_file_count(file_count: int) -> Timings:
    write_dicom_site(Path("data"), file_count // 50, (128, 128, 50), (3.0, 3.0, 3.0), None)
    yield from _time_commands(*SCAN_COMMANDS[:2], "client check data --state checked")


def _time_federation(sites: int = 4, rounds: int = 5) -> Timings:
    weights = {"w": np.zeros((1000, 1000), np.float32)}
    with ProcessFederation(Path.cwd(), sites, weights, rounds=rounds) as federation:
        federation.start()
        federation.processes[SERVER].join()
        yield "all rounds", sum(each["seconds"] for each in federation.read_finished_rounds())
    yield from _time_commands("server status server", "report run", "client audit --state site-001")


AXES: dict[str, tuple[int, Callable[[int], Timings]]] = {
    "cases": (100, _time_case_count),
    "million-voxels": (2, _time_voxel_count),
    "dicom-files": (1000, _time_dicom_file_count),
    "sites": (4, _time_federation),
    "rounds": (40, lambda rounds: _time_federation(rounds=rounds)),
}


def _collect_timings(time_workload: Callable[[int], Timings], size: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        return dict(time_workload(size))


if __name__ == "__main__":
    _collect_timings(_time_case_count, 12)  # warm-up, which imports everything
    for axis in sys.argv[1:] or AXES:
        base_size, time_workload = AXES[axis]
        small, large = (
            _collect_timings(time_workload, base_size),
            _collect_timings(time_workload, 10 * base_size),
        )
        for name, seconds in small.items():
            print(
                f"{base_size} and {10 * base_size} {axis}, {name}: "
                f"{seconds:.2f} and {large[name]:.2f} s, {large[name] / seconds:.1f} times",
                flush=True,
            )
