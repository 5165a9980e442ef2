"""Starts the training workflow on fedrad's gRPC transport, and writes the run's report."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

from fedrad_common.config.study import MAX_SITES, Study
from fedrad_common.errors import UserError
from fedrad_common.memory import retain_freed_memory
from fedrad_common.storage import lock_directory
from fedrad_common.transport.flower import create_context
from fedrad_server.membership.server_directory import ServerDirectory
from fedrad_server.reporting.dashboard import Dashboard
from fedrad_server.reporting.run_report import write_report
from fedrad_server.run.directory import RunDirectory
from fedrad_server.transport.grpc_transport import GrpcTransport
from fedrad_server.transport.service import open_transport
from fedrad_server.workflows.training import run_training

log = logging.getLogger("fedrad")

# Returns a context manager that is active while the server listens, such as simulated sites.
SiteLauncher = Callable[[GrpcTransport], AbstractContextManager[object]]


def check_deployable(study: Study) -> None:
    """Raise `UserError` if `study` uses a setting that only a simulation supports."""
    if study.strategy_entry.pools_data:
        raise UserError(
            f"The strategy '{study.strategy.name}' pools the scans, which never leave a site. "
            "Use it in a simulation, or choose fedavg."
        )
    if study.dirichlet:
        raise UserError("`dirichlet` moves patients between sites. Use it in a simulation only.")


def start_server(
    server_path: Path, study: Study, output_directory: Path, dashboard: Dashboard | None = None
) -> RunDirectory:
    """Run `study` with the invited sites, or resume it if `output_directory` contains it."""
    server_directory = ServerDirectory(server_path)
    check_deployable(study)
    with lock_directory(server_path, "server"):
        started_study = None
        if (output_directory / "run.json").exists():
            existing_run = RunDirectory(output_directory)
            started_study = existing_run.study if existing_run.has_started else None
        run = RunDirectory.open_or_create(
            output_directory,
            resolve_study_sites(server_directory, study, started_study),
            accepts_new_sites=not study.sites,
        )
        return serve_run(server_directory, run, dashboard=dashboard)


def serve_run(
    server_directory: ServerDirectory,
    run: RunDirectory,
    launch_sites: SiteLauncher = nullcontext,
    dashboard: Dashboard | None = None,
) -> RunDirectory:
    """Listen for sites, complete `run`, and return it reloaded."""

    def run_engine() -> None:
        with start_listening(server_directory, launch_sites) as transport:
            run_training(transport, RunDirectory(run.path))

    server_directory.set_current_run(run.path)
    return complete_run(run, run_engine, dashboard)


@contextmanager
def start_listening(
    server_directory: ServerDirectory, launch_sites: SiteLauncher
) -> Iterator[GrpcTransport]:
    """Prepare this process as a server, open the transport and launch any simulated sites."""
    retain_freed_memory(single_arena=True)
    create_context()  # Flower cannot create a message before this call
    with open_transport(server_directory) as transport, launch_sites(transport):
        log.info("Listening at %s", server_directory.address)
        yield transport


def complete_run(
    run: RunDirectory, run_engine: Callable[[], None], dashboard: Dashboard | None
) -> RunDirectory:
    """Call `run_engine` unless `run` has finished, write the report, and return the run reloaded.

    The report is not a stage of the workflow, because an engine may run that in another process.
    """
    if run.finished:
        log.info("%s has already finished. Name a new `--out` to run it again.", run.path)
    else:
        with (
            lock_directory(run.path, "run"),
            dashboard.serve_run(run.path) if dashboard else nullcontext(),
        ):
            run_engine()
        run = RunDirectory(run.path)
    write_report(run)
    return run


def resolve_study_sites(
    server_directory: ServerDirectory, study: Study, started_study: Study | None = None
) -> Study:
    """Return `study` with `sites` and `validation_only` spelled as in the invitations.

    If it lists no sites, they are those of `started_study`, so that later invitations and
    revocations do not prevent resuming; otherwise they are the sites invited to the study.
    Raises `UserError` for a listed site that is not invited, or an invalid number of sites.
    """
    members = server_directory.load_members()
    spellings = {site.casefold(): site for site in members}
    listed_sites = [*(study.sites or ()), *study.validation_only]
    unknown_sites = [site for site in listed_sites if site.casefold() not in spellings]
    if unknown_sites:
        raise UserError(
            f"The study lists {', '.join(unknown_sites)} among its sites, but the invited sites "
            f"are: {', '.join(members) or 'none'}. Fix the study, or invite them."
        )
    if study.sites:
        sites = {spellings[site.casefold()] for site in study.sites}
    elif started_study:
        return _replace_sites(study, started_study.sites or (), started_study.validation_only)
    else:
        sites = set(list_invited_sites(server_directory, study.name))
        if not 0 < len(sites) <= MAX_SITES:
            raise UserError(
                f"{len(sites)} sites are invited to '{study.name}'; a study takes 1 to "
                f"{MAX_SITES}. Run `fedrad server invite`, or list the sites under `sites` in the "
                "study."
            )
    validation_sites = {spellings[site.casefold()] for site in study.validation_only}
    validation_sites |= {site for site in sites if members[site].validation_only}
    return _replace_sites(study, sites, validation_sites)


def list_invited_sites(server_directory: ServerDirectory, study_name: str) -> list[str]:
    """Return the unrevoked sites whose invitations name `study_name` or no study, sorted."""
    return sorted(
        site
        for site, member in server_directory.load_members().items()
        if not member.revoked and (not member.studies or study_name in member.studies)
    )


def _replace_sites(study: Study, sites: Iterable[str], validation_sites: Iterable[str]) -> Study:
    study = study.model_copy(update={"validation_only": sorted(validation_sites)})
    return study.with_sites(sorted(sites))
