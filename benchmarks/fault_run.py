"""Fault injection into masked rounds: python -m benchmarks.fault_run --faults 100 --seed 0

Kills the server and sites and drops connections at seeded times. Checks that no finished round is
lost and that no update is counted twice.
"""

import argparse
import tempfile
from pathlib import Path

from tests.support.fault_injection import run_with_faults

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fault_run")
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        print(run_with_faults(Path(scratch), arguments.faults, arguments.seed))
