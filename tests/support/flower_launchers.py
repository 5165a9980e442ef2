"""Faster launchers for Flower's SuperNode and its ClientApp processes.

A study sends each site about 30 messages. For each, a stock SuperNode waits up to 4 s between
polls, and then starts a process that spends about 6 s on imports. These launchers run the same
Flower entry points, still with a new process per message, but poll more often and fork each
process from a server that has done the imports.

Run as a script, this module is that fork server.
"""

import json
import socketserver
import sys
from importlib import import_module
from pathlib import Path

SOCKET_NAME = "clientapp.sock"  # relative, since a socket's path is limited to 107 bytes
POLL_INTERVAL_S = 0.2
PRELOADED_MODULES = ("flwr.supernode.cli", "fedrad_client.site.flower_app", "monai")
SCRIPTS = {
    "flwr-clientapp": f"""
import json, socket, sys

with socket.socket(socket.AF_UNIX) as connection:
    connection.connect({SOCKET_NAME!r})
    connection.sendall(json.dumps(sys.argv).encode())
""",
    "flower-supernode": f"""
import os, time, types
from flwr.supernode import cli, start_client_internal

os.environ["FLWR_SUPEREXEC_TASK_POLL_INTERVAL"] = "{POLL_INTERVAL_S}"
start_client_internal.time = types.SimpleNamespace(sleep=lambda _: time.sleep({POLL_INTERVAL_S}))
cli.flower_supernode()
""",
}


def write_launchers(directory: Path) -> None:
    """Create `directory` with the launchers. It must precede Flower's own scripts in `PATH`."""
    directory.mkdir()
    for name, code in SCRIPTS.items():
        (directory / name).write_text(f"#!{sys.executable}{code}")
        (directory / name).chmod(0o755)


class _ClientAppHandler(socketserver.StreamRequestHandler):
    def handle(self) -> None:
        sys.argv = json.load(self.rfile)
        import_module("flwr.supernode.cli").flwr_clientapp()


if __name__ == "__main__":
    # Bind first, so that a launcher that connects during the imports waits in the backlog.
    with socketserver.ForkingUnixStreamServer(SOCKET_NAME, _ClientAppHandler) as server:
        for module in PRELOADED_MODULES:
            import_module(module)
        server.serve_forever()
