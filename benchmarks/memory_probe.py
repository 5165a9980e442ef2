"""`python -m benchmarks.memory_probe FILE MODULE ...` runs MODULE and writes its peak memory."""

import runpy
import sys
from pathlib import Path

from tests.support.subprocesses import read_peak_memory

output_file, sys.argv = Path(sys.argv[1]), sys.argv[2:]
try:
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
finally:
    output_file.write_text(str(read_peak_memory()))
