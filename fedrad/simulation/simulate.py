"""Simulation with the production code: a server, one process per site, gRPC and mutual TLS."""

from collections.abc import Mapping
from pathlib import Path

from fedrad.simulation.environment import (
    create_loopback_server,
    prepare_sites,
    report_site_errors,
    resolve_site_directories,
)
from fedrad.simulation.policies import log_required_policies
from fedrad.simulation.ray_engine import RayJob, run_on_ray
from fedrad_common.config.study import Study
from fedrad_common.errors import UserError, suggest_alternative
from fedrad_common.storage import StrPath
from fedrad_server.reporting.dashboard import Dashboard
from fedrad_server.run.directory import RunDirectory
from fedrad_server.workflows.launch import complete_run, serve_run

ENGINES = ("grpc", "ray")


def simulate(
    study: Study | StrPath,
    sites: Mapping[str, StrPath],
    out: StrPath,
    *,
    device: str = "auto",
    note: str | None = None,
    engine: str = "grpc",
    ray_address: str | None = None,
    dashboard: Dashboard | None = None,
) -> RunDirectory:
    """Run a study, or resume it if `out` already holds it.

    `sites` maps site names to data directories. `note` is shown at the top of the report. `engine`
    "ray" uses Flower's simulation engine, locally or on the cluster at `ray_address`. The returned
    run's `metrics` are those of `metrics.json`. Raises `UserError` for invalid input.
    """
    if engine not in ENGINES:
        raise UserError(f"There is no engine '{engine}'. {suggest_alternative(engine, ENGINES)}")
    if ray_address and engine != "ray":
        raise UserError("`--ray-address` requires `--engine ray`. Add it, or remove the address.")
    if not isinstance(study, Study):
        study = Study.load(study)
    out = Path(out)
    if study.validation_only and engine == "ray":
        raise UserError("`validation_only` requires the default engine, grpc. Remove one of them.")
    site_directories = resolve_site_directories(study, sites, out)
    study = study.with_sites(list(site_directories))
    run = RunDirectory.open_or_create(out, study, simulated=True, note=note)
    launch = prepare_sites(out, site_directories, [study], device, has_started=bool(run.plan))
    with report_site_errors(launch):
        if engine == "ray":
            job = RayJob(run=out.resolve(), launch=launch, address=ray_address)
            run = complete_run(run, lambda: run_on_ray(job), dashboard)
        else:
            with create_loopback_server(out, launch, study.name) as (server, site_launcher):
                run = serve_run(server, run, site_launcher, dashboard)
    log_required_policies(run)
    return run
