"""Start groups of processes, and measure their memory."""

import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil


@contextmanager
def start_processes(
    log: Path,
    *commands: Sequence[object],
    program: Sequence[object] = (sys.executable, "-m"),
    **options: Any,
) -> Iterator[list[subprocess.Popen[bytes]]]:
    """Start `program` once per command, and kill the processes and their children on exit.

    Their output is appended to `log`. `options` are passed to `subprocess.Popen`.
    """
    with log.open("ab") as output:
        processes = [
            subprocess.Popen(
                [*map(str, program), *map(str, command)], stdout=output, stderr=output, **options
            )
            for command in commands
        ]
    try:
        yield processes
    except Exception:
        print(log.read_text()[-3000:], file=sys.stderr)
        raise
    finally:
        for process in processes:
            for member in list_process_tree(process):
                with suppress(psutil.NoSuchProcess):
                    member.kill()
            process.wait()


def list_process_tree(process: subprocess.Popen[bytes]) -> list[psutil.Process]:
    """Return `process` and then its descendants, or an empty list if it has exited."""
    if process.poll() is not None:
        return []
    root = psutil.Process(process.pid)
    return [root, *root.children(recursive=True)]


def read_peak_memory(pid: int | str = "self") -> int:
    """Return a process's peak resident memory in bytes.

    Unlike `ru_maxrss`, it does not start at the parent's size.
    """
    status = Path(f"/proc/{pid}/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])
