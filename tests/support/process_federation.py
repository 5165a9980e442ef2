"""A real server and stub sites, each in a process that starts quickly and can be killed."""

import json
import logging
import multiprocessing
import os
import time
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NamedTuple, Self

import psutil

from fedrad_client.site.app import create_app
from fedrad_client.site.start import start_site
from fedrad_common.models.directory import Weights
from fedrad_common.transport.address import find_free_port
from fedrad_server.reporting.dashboard import Dashboard
from fedrad_server.run.directory import RunDirectory
from fedrad_server.workflows.launch import start_server
from tests.support.stub_site import (
    StubTrainingHandler,
    create_planned_run,
    create_server_with_invitations,
    create_stub_study,
)
from tests.support.subprocesses import read_peak_memory

SERVER = "server"


class ProcessFederation:
    """Site number n has 10 * n cases, and adds n / 1000 to every weight in each round."""

    def __init__(self, directory: Path, site_count: int, weights: Weights, **settings: Any) -> None:
        self.directory = directory
        self.sites = [f"site-{n:03}" for n in range(1, site_count + 1)]
        self.server = create_server_with_invitations(directory, self.sites)
        create_planned_run(directory / "run", create_stub_study(self.sites, **settings), weights)
        self.processes: dict[str, BaseProcess] = {}
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload([__name__])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for name in self.processes:
            self.kill(name)

    def start(self, *names: str) -> None:
        """Start the named processes, or by default the server and all sites."""
        for name in names or (SERVER, *self.sites):
            self.processes[name] = self._context.Process(
                target=_run_process, args=(self.directory, name)
            )
            self.processes[name].start()

    def kill(self, name: str) -> None:
        """Send SIGKILL to the server or a site, and wait for it to exit."""
        self.processes[name].kill()
        self.processes[name].join()

    def read_finished_rounds(self) -> list[dict[str, Any]]:
        """Return the rounds in `metrics.json`."""
        path = self.directory / "run/metrics.json"
        return json.loads(path.read_bytes())["rounds"] if path.exists() else []

    def read_log(self, name: str) -> str:
        """Return the standard error of the server or a site, across its restarts."""
        return (self.directory / f"{name}.log").read_text()


class ResourceUsage(NamedTuple):
    """The server's resource usage after a round."""

    peak_bytes: int  # peak resident memory since the start
    open_files: int


def measure_usage_by_round(
    directory: Path, site_count: int, weights: Weights, round_count: int
) -> dict[int, ResourceUsage]:
    """Return the server's resource usage by round number, up to at least `round_count`."""
    usage: dict[int, ResourceUsage] = {}
    # The extra rounds keep the server alive for the last measurement.
    with ProcessFederation(directory, site_count, weights, rounds=round_count + 20) as federation:
        federation.start()
        server = psutil.Process(federation.processes[SERVER].pid)
        while round_count not in usage:
            assert federation.processes[SERVER].is_alive(), federation.read_log(SERVER)
            finished_count = len(federation.read_finished_rounds())
            current = ResourceUsage(read_peak_memory(server.pid), server.num_fds())
            usage |= dict.fromkeys(range(len(usage), finished_count + 1), current)
            time.sleep(0.1)
    return usage


def _run_process(directory: Path, name: str) -> None:
    with (directory / f"{name}.log").open("ab") as log:
        os.dup2(log.fileno(), 2)
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("fedrad").setLevel(logging.INFO)
    if name == SERVER:
        run_directory = directory / "run"
        start_server(
            directory / SERVER,
            RunDirectory(run_directory).study,
            run_directory,
            Dashboard(find_free_port()),
        )
    else:
        number = int(name.removeprefix("site-"))
        paths = (directory / entry for entry in (f"{name}.invite", "data", name))
        config: Any = {"cases": 10 * number, "change": number / 1000}
        start_site(*paths, config=config, app=create_app(StubTrainingHandler))  # type: ignore[misc]
