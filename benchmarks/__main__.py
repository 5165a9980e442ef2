import argparse
import json
import os
import sys
import tempfile
import traceback
from dataclasses import asdict
from importlib import import_module
from pathlib import Path

BENCHMARK_NAMES = (
    "empty-round",
    "dp-step",
    "dropout-samples",
    "time-to-dice",
    "dicom-to-cache",
    "predict",
    "surface-metrics",
)


def main() -> None:
    """Run the selected benchmarks, and exit with 1 if any of them failed."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("--only", choices=BENCHMARK_NAMES, action="append")
    parser.add_argument("--json", type=Path, help="also write the results here")
    parser.add_argument(
        "--data",
        type=Path,
        default=os.environ.get("FEDRAD_TEST_DATA"),
        help="the directory that holds pancreas-ct/ (default: $FEDRAD_TEST_DATA)",
    )
    arguments = parser.parse_args()
    results, failed = [], []
    for name in arguments.only or BENCHMARK_NAMES:
        module = import_module(f"benchmarks.{name.replace('-', '_')}")
        try:
            with tempfile.TemporaryDirectory() as scratch:
                for comparison in module.run_comparisons(Path(scratch), arguments.data):
                    print(comparison, flush=True)
                    results.append(asdict(comparison) | {"ratio": comparison.ratio})
                    if arguments.json:
                        arguments.json.write_text(json.dumps(results, indent=2) + "\n")
        except Exception:  # run the remaining benchmarks regardless
            traceback.print_exc()
            failed.append(name)
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


main()
