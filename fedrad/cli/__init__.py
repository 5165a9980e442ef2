"""The command line. Commands import their dependencies lazily, so that `--help` is fast."""

import atexit
import gc
import logging
import signal
import sys

from fedrad.cli import client, server
from fedrad.cli.local import app
from fedrad.cli.terminal import StandardErrorHandler
from fedrad_common.errors import UserError, format_os_error

app.add_typer(server.app, name="server")
app.add_typer(client.app, name="client")


def main() -> None:
    """Run the command line. User errors and OS errors exit with status 2, without a traceback."""
    log = logging.getLogger("fedrad")
    log.addHandler(StandardErrorHandler())
    log.setLevel(logging.INFO)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    # The final garbage collection over torch's objects would take most of a second.
    atexit.register(gc.freeze)
    try:
        app(prog_name="fedrad")
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    except OSError as error:
        print(f"Error: {format_os_error(error)}", file=sys.stderr)
        sys.exit(2)
