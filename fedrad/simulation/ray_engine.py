"""Simulation on Flower's Ray engine. The driver reads a `RayJob` from standard input.

It runs in a separate process, because Ray reads its settings from the environment on import.
"""

import logging
import os
import subprocess
import sys
import tempfile
import threading
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from pydantic import BaseModel

from fedrad.simulation.launcher import LaunchConfig
from fedrad_common.errors import UserError
from fedrad_common.transport import flower
from fedrad_server.federation.coordinator import SiteFailureError

log = logging.getLogger("fedrad")

SITE_FAILURE_EXIT_STATUS = 3


class RayJob(BaseModel):
    """The run and the sites that the driver process simulates."""

    run: Path
    launch: LaunchConfig
    address: str | None  # of a running cluster


def run_on_ray(job: RayJob) -> None:
    """Run `job` in a driver process, and forward its log.

    Raises `SiteFailureError` if a site fails, and `UserError` for any other failure.
    """
    if not find_spec("ray"):
        raise UserError("The ray engine needs Ray: pip install 'flwr[simulation]'")
    with tempfile.TemporaryDirectory(prefix="fedrad-ray-") as home:
        # Without this file, Ray queries cloud metadata addresses even with statistics disabled.
        (Path(home) / "ray_bootstrap_config.yaml").write_text("{}\n")
        environment = {"HOME": home, "RAY_USAGE_STATS_ENABLED": "0"}
        # User site-packages are under the real HOME, so pass the search path explicitly.
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
        if not job.address:  # despite its name, this binds Ray to loopback on any system
            environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        command = [sys.executable, "-P", "-c", f"from {__name__} import main; main()"]
        with (
            (job.run / "ray.log").open("ab") as log_file,
            subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log_file,
                env=os.environ | environment,
                text=True,
            ) as engine,
        ):
            assert engine.stdin and engine.stdout
            print(job.model_dump_json(), file=engine.stdin, flush=True)
            for line in engine.stdout:
                log.info(line.rstrip())
    if engine.returncode == SITE_FAILURE_EXIT_STATUS:
        raise SiteFailureError
    if engine.returncode:
        last_line = (job.run / "ray.log").read_text(errors="replace").strip().rpartition("\n")[2]
        raise UserError(
            f"{last_line}\nThe ray engine has stopped. {job.run / 'ray.log'} has its log."
        )


class _SiteRouter(ClientApp):
    """Route a message to the site at its partition index. Any worker may serve any site."""

    def __init__(self, launch: LaunchConfig) -> None:
        super().__init__()
        self._launch = launch

    def __call__(self, message: Message, context: Context) -> Message:
        from fedrad_client.site.flower_app import app

        site = self._launch.sites[int(context.node_config["partition-id"])]
        config = self._launch.get_node_config(site) | {
            "site": site.name,
            "state": str(site.state),
            "data": str(site.data),
            "device": self._launch.device,
        }
        handler = logging.FileHandler(site.state / "site.log", encoding="utf-8", delay=True)
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
        log.setLevel(logging.INFO)
        log.addHandler(handler)
        try:
            return app(message, replace(context, node_config=config))
        finally:
            log.removeHandler(handler)
            handler.close()


def main() -> None:
    """Read a `RayJob` from standard input, and run it."""
    job = RayJob.model_validate_json(sys.stdin.readline())
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    log.addHandler(logging.StreamHandler(os.fdopen(os.dup(1), "w")))
    log.setLevel(logging.INFO)
    os.dup2(2, 1)
    import ray

    from fedrad_server.app import app

    ray.init(job.address or "local", include_dashboard=False, log_to_driver=False)
    site_count = len(job.launch.sites)
    resources = ray.cluster_resources()
    gpu_count = 0 if job.launch.device == "cpu" else resources.get("GPU", 0)
    worker_count = min(site_count, int(resources["CPU"]))
    if gpu_count:
        worker_count = min(worker_count, int(gpu_count))
    # Ray limits each worker's threads to its CPUs, and a worker runs one site at a time.
    job.launch.sharers = 1 if job.address or gpu_count else worker_count
    worker_resources = {
        "num_cpus": 1 if job.address else resources["CPU"] // worker_count,
        "num_gpus": min(gpu_count, 1),
    }
    try:
        flower.run_on_ray(
            app, {"run": str(job.run)}, _SiteRouter(job.launch), site_count, worker_resources
        )
    except SiteFailureError:
        sys.exit(SITE_FAILURE_EXIT_STATUS)
    except UserError as error:
        sys.exit(str(error))


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)  # Ray's processes exit with their driver
