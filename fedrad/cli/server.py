"""`fedrad server`: the commands that the coordinator runs."""

import json
from pathlib import Path
from typing import Annotated

import typer

from fedrad.cli import comparison_options, terminal
from fedrad.cli.terminal import (
    DashboardOption,
    JsonOption,
    PortOption,
    RunOption,
    SetOption,
    StudyArgument,
    TokenOption,
)

app = terminal.create_app("Coordinate a study across hospitals.")

DirectoryArgument = Annotated[Path, typer.Argument(metavar="DIR", help="The server directory.")]
SiteArgument = Annotated[str, typer.Argument(help="The site's name.")]


@app.command("init")
def initialize_server(
    directory: DirectoryArgument,
    host: Annotated[str, typer.Option(help="The name or address at which sites reach the server.")],
    port: Annotated[int, typer.Option(min=1, max=65535)] = 8443,
) -> None:
    """Create a server directory with its own certificate authority."""
    from fedrad_server.membership.server_directory import ServerDirectory

    server = ServerDirectory.create(directory, host, port)
    print(
        f"Created {directory}. Sites will connect to {server.address}. Next: fedrad server invite"
    )


@app.command("invite")
def invite_site(
    directory: DirectoryArgument,
    site: SiteArgument,
    out: Annotated[Path, typer.Option(help="The invitation file to write.")],
    study: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Default: the next study started.")
    ] = None,
    days: Annotated[int, typer.Option(min=1, max=365, help="Days until it expires.")] = 14,
    validation_only: Annotated[
        bool, typer.Option("--validation-only", help="The site only tests finished models.")
    ] = False,
) -> None:
    """Write a single-use invitation for a site."""
    from fedrad_server.membership.server_directory import ServerDirectory

    invitation = ServerDirectory(directory).invite_site(
        site, out, study or (), days, validation_only=validation_only
    )
    print(
        f"Wrote {out}. Send it to {site} privately: "
        f"it is single-use, and expires on {invitation.expires:%Y-%m-%d}."
    )


@app.command("revoke")
def revoke_site(directory: DirectoryArgument, site: SiteArgument) -> None:
    """Revoke a site's access, including to a running study."""
    from fedrad_server.membership.server_directory import ServerDirectory

    ServerDirectory(directory).revoke_site(site)
    print(f"Revoked {site}. It needs a new invitation to connect again.")


@app.command("start")
def start_study(
    directory: DirectoryArgument,
    study: StudyArgument,
    out: RunOption,
    overrides: SetOption = None,
    dashboard: DashboardOption = True,
    dashboard_port: PortOption = None,
    dashboard_token: TokenOption = None,
) -> None:
    """Wait for the sites, and run a study."""
    from fedrad_server.workflows.launch import start_server

    dashboard_server = terminal.create_dashboard(dashboard, dashboard_port, dashboard_token)
    loaded_study = terminal.load_study(study, overrides)
    terminal.print_run(start_server(directory, loaded_study, out, dashboard_server))


@app.command("compare")
def compare_methods(
    directory: DirectoryArgument,
    study: StudyArgument,
    out: comparison_options.OutOption,
    vary: comparison_options.VaryOption = None,
    methods: comparison_options.MethodsOption = None,
    folds: comparison_options.FoldsOption = None,
    repeats: comparison_options.RepeatsOption = 1,
    overrides: SetOption = None,
    dashboard: DashboardOption = True,
    dashboard_port: PortOption = None,
    dashboard_token: TokenOption = None,
) -> None:
    """Run several methods at the sites, and write one report with statistics."""
    from fedrad_server.workflows.comparison.grid import ParameterGrid
    from fedrad_server.workflows.comparison.runner import compare_at_sites

    grid = ParameterGrid(
        comparison_options.parse_vary_options(vary),
        comparison_options.load_methods(methods),
        folds,
        repeats,
    )
    dashboard_server = terminal.create_dashboard(dashboard, dashboard_port, dashboard_token)
    loaded_study = terminal.load_study(study, overrides)
    comparison_options.print_comparison(
        compare_at_sites(directory, loaded_study, grid, out, dashboard_server)
    )


@app.command("evaluate")
def evaluate_models(
    directory: DirectoryArgument,
    models: Annotated[list[Path], typer.Argument(metavar="MODEL...", help="Such as run/model.")],
    out: comparison_options.OutOption,
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="name, sites, subgroups or deadline."),
    ] = None,
) -> None:
    """Test finished models at the sites, on patients that no model has used."""
    from fedrad_server.workflows.comparison.model_evaluation import evaluate_at_sites

    settings = terminal.parse_overrides(overrides)
    comparison_options.print_comparison(evaluate_at_sites(directory, models, out, settings))


@app.command("status")
def show_status(directory: DirectoryArgument, as_json: JsonOption = False) -> None:
    """Show the study's progress and the sites."""
    from fedrad_server.reporting import status_tables
    from fedrad_server.reporting.status import get_server_status

    status = get_server_status(directory)
    if as_json:
        print(json.dumps(status, indent=2))
        return
    summary_rows = [["Server", status["address"]]]
    if "study" in status:
        summary_rows.append(["Study", f"{status['study']}, in {status['run']}"])
    summary_rows += status_tables.build_summary_rows(status)
    site_rows = status_tables.build_site_rows(status)
    event_rows = status_tables.build_event_rows(status)
    for rows in (summary_rows, site_rows, event_rows):
        if rows:
            terminal.print_table(rows, align_right=False)
            print()
