"""The Flower `ServerApp` for Flower's simulation runtime.

The run config key `run` is the path of a directory created by `RunDirectory.open_or_create`.
"""

import logging
from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedrad_server.federation.coordinator import SiteFailureError
from fedrad_server.membership.authority import CertificateAuthority
from fedrad_server.run.directory import RunDirectory
from fedrad_server.transport.flower_transport import FlowerTransport
from fedrad_server.transport.node_registry import NodeRegistry
from fedrad_server.workflows.training import run_training

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    """Run or resume the training run that the run config names."""
    run = RunDirectory(Path(str(context.run_config["run"])))
    run_training(create_flower_transport(grid, run), run)


def create_flower_transport(grid: Grid, run: RunDirectory) -> FlowerTransport:
    """Create the transport of `run` on a Flower runtime's `grid`.

    The run gets its own certificate authority, which is deleted when the run finishes. An invalid
    node raises `SiteFailureError` in a simulation, and is logged otherwise.
    """

    def report_invalid_node(message: str) -> None:
        if run.record.simulated:
            raise SiteFailureError(message)
        run.events.record_event("node", message, level=logging.WARNING)

    if not run.authority_file.exists():
        CertificateAuthority.create().save(run.authority_file)
    authority = CertificateAuthority.load(run.authority_file)
    registry = NodeRegistry(grid, authority, run.study.sites or [], report_invalid_node)
    return FlowerTransport(grid, registry)
