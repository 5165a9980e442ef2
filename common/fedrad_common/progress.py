"""Progress reporting: a bar on a terminal, and periodic log lines otherwise."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

log = logging.getLogger("fedrad")
LOG_INTERVAL_S = 15


@contextmanager
def track_progress(
    title: str, total: int, completed: int = 0, *, log_lines: bool = True
) -> Iterator[Callable[[], None]]:
    """Yield a function to call after each of the `total` items."""
    shows_bar = sys.stderr.isatty() and log.isEnabledFor(logging.INFO)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    bar = Progress(*columns, console=Console(stderr=True), transient=True)
    task_id = bar.add_task(title, total=total, completed=completed)
    last_log_time = time.monotonic()

    def advance_progress() -> None:
        nonlocal last_log_time
        bar.advance(task_id)
        if log_lines and not shows_bar and time.monotonic() - last_log_time > LOG_INTERVAL_S:
            last_log_time = time.monotonic()
            log.info("%s: %d of %d", title, bar.tasks[0].completed, total)

    if shows_bar:
        with bar:
            yield advance_progress
    else:
        yield advance_progress
