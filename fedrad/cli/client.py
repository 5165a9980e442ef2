"""`fedrad client`: the commands that a hospital runs."""

import os
from pathlib import Path
from typing import Annotated

import typer

from fedrad.cli import terminal
from fedrad.cli.terminal import DeviceOption, JsonOption, SettingsOption, StudyOption
from fedrad_common.errors import UserError, format_count

app = terminal.create_app("Take part in studies as a hospital.")

StateOption = Annotated[
    Path,
    typer.Option(envvar="FEDRAD_STATE", help="Directory for the site's key, cache and results."),
]


@app.callback()
def _restrict_file_permissions() -> None:
    os.umask(0o077)


@app.command("init")
def initialize_site(state: StateOption) -> None:
    """Write a commented site.yaml. The file is optional."""
    from fedrad_client.site.state import SiteState

    SiteState(state).write_settings_template()
    print(f"Wrote {SiteState(state).settings_file}")


@app.command("check")
def check_readiness(
    data: Annotated[Path, typer.Argument(envvar="FEDRAD_DATA", help="Scan directory; read-only.")],
    study: StudyOption = None,
    invite: Annotated[
        Path | None, typer.Option(envvar="FEDRAD_INVITE", help="Test the connection; not consumed.")
    ] = None,
    state: SettingsOption = None,
    device: DeviceOption = "auto",
    as_json: JsonOption = False,
) -> None:
    """Validate the data, the connection and the device. Exits with status 2 on any problem."""
    from fedrad.cli.check_output import print_check_result
    from fedrad_client.check.site import check_site

    loaded_study = terminal.load_study(study) if study else None
    result = check_site(data, study=loaded_study, invite=invite, state=state, device=device)
    print_check_result(result, as_json=as_json)
    if result.findings:
        raise UserError(f"The check found {format_count(len(result.findings), 'problem')}.")


@app.command("start")
def start_client(
    invite: Annotated[Path, typer.Option(envvar="FEDRAD_INVITE", help="The invitation file.")],
    data: Annotated[Path, typer.Option(envvar="FEDRAD_DATA", help="Scan directory; read-only.")],
    state: StateOption,
    device: DeviceOption = "auto",
    once: Annotated[
        bool, typer.Option("--once", envvar="FEDRAD_ONCE", help="Exit when a study has finished.")
    ] = False,
) -> None:
    """Connect to the server and process its requests."""
    from fedrad_client.site.start import start_site

    start_site(invite, data, state, device=device, once=once)


@app.command("approve")
def approve_study(
    study: Annotated[str, typer.Argument(help="The study's name.")], state: StateOption
) -> None:
    """Approve a study that the invitation does not name."""
    from fedrad_client.site.state import SiteState

    SiteState(state).check_exists()
    SiteState(state).approve_studies([study])
    print(f"Approved {study}.")


@app.command("results")
def copy_results(
    state: StateOption,
    out: Annotated[Path, typer.Option(help="A new directory.")],
    study: Annotated[str | None, typer.Option(help="Default: the last to finish.")] = None,
) -> None:
    """Copy a finished study's model and this site's reports to a directory."""
    from fedrad_client.site.state import SiteState

    print(f"Study:  {SiteState(state).copy_results(out, study)}")
    outputs = (
        ("Model: ", "model"),
        ("Report:", "report.html"),
        ("Report:", "evaluation/report.html"),
    )
    for title, relative_path in outputs:
        if (out / relative_path).exists():
            print(title, out / relative_path)


@app.command("budget")
def show_budget(state: StateOption, as_json: JsonOption = False) -> None:
    """Show the privacy budget that this site has spent across all studies."""
    from fedrad.cli.privacy_output import print_budget
    from fedrad_client.privacy.ledger import Ledger
    from fedrad_client.site.state import SiteState

    site = SiteState(state)
    site.check_exists()
    print_budget(
        Ledger.load_or_default(site.ledger_file).build_report(site.load_settings().policy), as_json
    )


@app.command("audit")
def verify_audit_log(state: StateOption, as_json: JsonOption = False) -> None:
    """Verify and summarise the audit log. Exits with status 2 if its hash chain is broken."""
    from fedrad.cli.privacy_output import print_audit
    from fedrad_client.site.state import SiteState

    SiteState(state).check_exists()
    print_audit(SiteState(state), as_json)
