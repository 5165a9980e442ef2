"""Site state, loopback server and site processes for a simulated run or comparison."""

import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from fedrad.simulation.launcher import LaunchConfig, SimulatedSite
from fedrad.simulation.policies import write_site_settings
from fedrad_client.site.state import SiteState
from fedrad_common.config.study import MAX_SITES, Study
from fedrad_common.errors import UserError
from fedrad_common.settings_file import require_valid_name
from fedrad_common.storage import StrPath, VersionedModel
from fedrad_common.transport.address import find_free_port
from fedrad_server.federation.coordinator import SiteFailureError
from fedrad_server.membership.server_directory import ServerDirectory
from fedrad_server.transport.grpc_transport import GrpcTransport, TransportClosedError
from fedrad_server.workflows.launch import SiteLauncher


class _Sources(VersionedModel):
    """`sources.json`: each site's data directory."""

    folders: dict[str, Path]


def resolve_site_directories(
    study: Study, sites: Mapping[str, StrPath], output_directory: Path
) -> dict[str, Path]:
    """Return each site's absolute data directory, sorted by site name.

    Raises `UserError` if the sites do not match the study or a directory is invalid.
    """
    site_directories = {site: Path(sites[site]).expanduser().resolve() for site in sorted(sites)}
    if not 0 < len(site_directories) <= MAX_SITES:
        raise UserError(f"Specify 1 to {MAX_SITES} sites, each as `--site NAME=DIR`.")
    study_sites = {*(study.sites or ()), *study.validation_only}
    if study_sites - site_directories.keys() or (
        study.sites and study_sites != site_directories.keys()
    ):
        raise UserError(
            f"The study lists the sites {', '.join(sorted(study_sites))}, but `--site` names "
            f"{', '.join(site_directories)}. The two lists must match."
        )
    for site, directory in site_directories.items():
        require_valid_name(site)
        if not directory.is_dir():
            raise UserError(f"The directory {sites[site]} of the site {site} does not exist.")
        if output_directory.resolve().is_relative_to(directory):
            raise UserError(
                f"`--out` ({output_directory}) must be outside the data of {site} ({directory})."
            )
    if len(set(site_directories.values())) < len(site_directories):
        raise UserError("Two sites have the same directory. Partition it with `fedrad split`.")
    return site_directories


def prepare_sites(
    output_directory: Path,
    site_directories: dict[str, Path],
    studies: Sequence[Study],
    device: str,
    *,
    has_started: bool,
) -> LaunchConfig:
    """Create each site's state directory, with a policy that allows `studies`.

    Raises `UserError` if the run has started with other data directories.
    """
    if has_started and _Sources.load(output_directory / "sources.json").folders != site_directories:
        raise UserError(
            f"{output_directory} holds a run on other directories (see sources.json). "
            "Specify a new `--out`."
        )
    _Sources(folders=site_directories).save(output_directory / "sources.json")
    study = studies[0]
    sites = []
    for name, data_directory in site_directories.items():
        state = SiteState(output_directory.resolve() / "sites" / name)
        state.create_directory()
        state.error_file.unlink(missing_ok=True)
        state.approve_studies([study.name])
        write_site_settings(state, data_directory, studies)
        is_external = name not in (study.sites or ())
        sites.append(
            SimulatedSite(
                name=name,
                data=data_directory,
                state=state.directory,
                validation_only=is_external,
            )
        )
    task_module = study.task_entry.site.partition(":")[0]
    return LaunchConfig(
        sites=sites, device=device, task_module=task_module, sharers=len(study.sites or ())
    )


@contextmanager
def create_loopback_server(
    output_directory: Path, launch: LaunchConfig, study: str
) -> Iterator[tuple[ServerDirectory, SiteLauncher]]:
    """Yield a temporary server directory that has invited the sites, and their launcher."""
    with tempfile.TemporaryDirectory(prefix=".server-", dir=output_directory) as temp_directory:
        server = ServerDirectory.create(
            Path(temp_directory) / "server", "127.0.0.1", find_free_port()
        )
        for site in launch.sites:
            site.invite = Path(temp_directory) / f"{site.name}.invite"
            server.invite_site(
                site.name, site.invite, [study], validation_only=site.validation_only
            )
        yield server, partial(_run_launcher, launch)


@contextmanager
def report_site_errors(launch: LaunchConfig) -> Iterator[None]:
    """Raise site failures as a `UserError` with the sites' own messages.

    A real server receives only an error code, but a simulation can read the sites' state.
    """
    try:
        yield
    except SiteFailureError, TransportClosedError:
        error_files = {site.name: SiteState(site.state).error_file for site in launch.sites}
        errors = [
            f"{site}: {file.read_text(encoding='utf-8')}"
            for site, file in error_files.items()
            if file.exists()
        ]
        raise UserError(
            "\n".join(errors) or "The sites stopped. See site.log in each site's directory."
        ) from None


@contextmanager
def _run_launcher(launch: LaunchConfig, grid: GrpcTransport) -> Iterator[None]:
    """Start the sites. They exit when standard input closes, so they never outlive this process."""
    command = [sys.executable, "-P", "-m", "fedrad.simulation.launcher"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, bufsize=0, start_new_session=True
    ) as sites:
        assert sites.stdin

        def close_transport_on_failure() -> None:
            if sites.wait():
                grid.close()

        threading.Thread(target=close_transport_on_failure, daemon=True).start()
        with suppress(BrokenPipeError):
            sites.stdin.write(launch.model_dump_json().encode() + b"\n")
        yield
