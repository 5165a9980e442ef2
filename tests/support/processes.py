"""Run the command line in subprocesses, and poll for conditions."""

import subprocess
import sys
import time


def build_command(*arguments):
    """Return the argument list that runs `fedrad` with this interpreter."""
    return [sys.executable, "-m", "fedrad", *map(str, arguments)]


def run_fedrad(*arguments, expected_status=0, **options):
    """Run a command, check its exit status, and return its output.

    The output includes standard error if `expected_status` is not 0.
    """
    result = subprocess.run(
        build_command(*arguments), capture_output=True, text=True, timeout=400, **options
    )
    assert result.returncode == expected_status, result.stdout + result.stderr
    assert "Traceback" not in result.stderr
    return result.stdout + result.stderr if expected_status else result.stdout


def wait_until(condition, timeout_s=120):
    """Poll `condition` and return its first truthy result, or fail after `timeout_s`."""
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return result
