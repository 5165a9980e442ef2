"""Seven sites of pancreas-sized phantoms: Dice per label, time, and each site's peak memory.

`python -m benchmarks.large_scans DIR T1` has no peer. It shows that the plan handles scans
that are far larger than a patch.
"""

import argparse
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.harness import read_json
from fedrad.demo.phantoms import LABELS, write_site
from fedrad_common.config.study import Study
from tests.support.subprocesses import list_process_tree, read_peak_memory, start_processes

SITE_COUNT = 7
SIZE, SPACING_MM = (320, 320, 72), (1.15, 1.15, 3.0)


def main() -> None:
    """Generate the sites if they are missing, and simulate the study on them."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("contrast", choices=["T1", "T2"])
    parser.add_argument("--cases", type=int, default=12, help="at each site")
    parser.add_argument("--seed", type=int, default=0, help="of the phantoms")
    arguments, simulate_options = parser.parse_known_args()

    directory, site_options = arguments.directory, []
    for index in range(SITE_COUNT):
        site_directory = directory / f"site-{index + 1}"
        if not site_directory.exists():
            write_site(
                site_directory,
                index,
                arguments.cases,
                SIZE,
                SPACING_MM,
                arguments.contrast,
                arguments.seed,
            )
        site_options.append(f"--site={site_directory.name}={site_directory}")
    Study(name="phantoms", task="segmentation", modality="MR", labels=LABELS).save(
        directory / "study.yaml"
    )

    command = [
        "fedrad",
        "simulate",
        directory / "study.yaml",
        *site_options,
        "--out",
        directory / "run",
    ]
    start_time, peak_gb = time.monotonic(), 0.0
    with start_processes(directory / "log", command + simulate_options) as (process,):
        while process.poll() is None:
            with suppress(psutil.Error, OSError, IndexError):  # a site may just have exited
                children = list_process_tree(process)[1:]
                peak_gb = max([peak_gb, *(read_peak_memory(each.pid) / 1e9 for each in children)])
            time.sleep(0.5)
        test = read_json(directory / "run" / "metrics.json")["test"]["pooled"]
    dice = ", ".join(f"{label} {scores['dice']:.3f}" for label, scores in test["parts"].items())
    print(f"{arguments.contrast}: Dice {dice} on {test['cases']} test cases")
    print(f"{time.monotonic() - start_time:.0f} s; at most {peak_gb:.2f} GB at a site")


if __name__ == "__main__":
    main()
