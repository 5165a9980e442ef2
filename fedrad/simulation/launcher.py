"""Launcher process for a simulation's sites. It reads a `LaunchConfig` from standard input.

Without a GPU it imports torch and MONAI once and then forks, which saves each site seconds and
shares the libraries' memory. It exits with status 1 if a site exits without notifying the server.
"""

import logging
import multiprocessing
import os
import sys
import threading
from importlib import import_module
from multiprocessing.connection import wait
from pathlib import Path

from pydantic import BaseModel

from fedrad_client.site.state import SiteState
from fedrad_common.errors import UserError
from fedrad_common.storage import write_text


class SimulatedSite(BaseModel):
    """The name, invitation and directories of one simulated site."""

    name: str
    invite: Path | None = None
    validation_only: bool = False
    data: Path
    state: Path


class LaunchConfig(BaseModel):
    """Everything needed to start the sites of a simulation."""

    sites: list[SimulatedSite]
    device: str
    task_module: str
    sharers: int  # the number of sites that share the machine's cores and memory

    def get_node_config(self, site: SimulatedSite) -> dict[str, bool | float | int | str]:
        """Return the node config entries that describe the other sites to `site`."""
        config: dict[str, bool | float | int | str] = {"sharers": self.sharers}
        for other_site in self.sites:
            if other_site != site:
                config[f"other.{other_site.name}.state"] = str(other_site.state)
                config[f"other.{other_site.name}.data"] = str(other_site.data)
        return config


def _run_site(launch: LaunchConfig, site: SimulatedSite) -> None:
    from fedrad_client.site.start import SiteStoppedError, start_site

    threading.Thread(target=_exit_with_parent, daemon=True).start()
    os.umask(0o077)
    with (site.state / "site.log").open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("fedrad").setLevel(logging.INFO)
    assert site.invite
    try:
        start_site(
            site.invite,
            site.data,
            site.state,
            device=launch.device,
            once=True,
            config=launch.get_node_config(site),
        )
    except SiteStoppedError:
        pass
    except UserError as error:
        write_text(SiteState(site.state).error_file, str(error))
        sys.exit(2)


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def main() -> int:
    """Run the sites until they finish or standard input closes, and return the exit status."""
    launch = LaunchConfig.model_validate_json(sys.stdin.readline())
    import torch

    # CUDA does not survive a fork. Counting the devices does not initialise it.
    can_fork = sys.platform == "linux" and not torch.cuda.device_count()
    if can_fork:
        # An optimiser's first use imports torch._dynamo, which takes seconds.
        for module in ("fedrad_client.site.start", launch.task_module, "torch._dynamo"):
            import_module(module)
    context = (
        multiprocessing.get_context("fork") if can_fork else multiprocessing.get_context("spawn")
    )
    processes = [context.Process(target=_run_site, args=(launch, site)) for site in launch.sites]
    for process in processes:
        process.start()
    running = {
        process.sentinel: (process, site)
        for process, site in zip(processes, launch.sites, strict=True)
    }
    try:
        while running:
            for sentinel in wait([sys.stdin.fileno(), *running]):
                if sentinel not in running:  # standard input was closed
                    return 0
                process, site = running.pop(sentinel)
                process.join()
                if process.exitcode:
                    _record_crash(SiteState(site.state), process.exitcode)
                    return 1
        return 0
    finally:
        for process in processes:
            process.kill()
            process.join()


def _record_crash(state: SiteState, exit_code: int) -> None:
    if not state.error_file.exists():
        write_text(
            state.error_file,
            f"its process ended with code {exit_code} (-9 usually means too little memory). "
            f"See {state.directory / 'site.log'}. The same command resumes the run.",
        )


if __name__ == "__main__":
    os._exit(main())  # torch's shutdown takes a second, and there is nothing to flush
