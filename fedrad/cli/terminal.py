"""Options, logging and table output that several commands share."""

import logging
import sys
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedrad_common.errors import UserError

if TYPE_CHECKING:
    from fedrad_common.config.study import Study
    from fedrad_server.reporting.dashboard import Dashboard
    from fedrad_server.run.directory import RunDirectory
    from fedrad_server.run.metrics import PrivacyRecord

DeviceOption = Annotated[
    str, typer.Option(envvar="FEDRAD_DEVICE", help="auto, cpu, cuda or cuda:N.")
]
StudyArgument = Annotated[Path, typer.Argument(metavar="STUDY", help="The study file.")]
StudyOption = Annotated[Path | None, typer.Option(help="Read the data as this study would.")]
SettingsOption = Annotated[
    Path | None, typer.Option(envvar="FEDRAD_STATE", help="The state directory with site.yaml.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
RunOption = Annotated[Path, typer.Option(help="The run directory. An existing run is resumed.")]
DashboardOption = Annotated[bool, typer.Option(help="Serve a read-only dashboard for the run.")]
PortOption = Annotated[
    int | None,
    typer.Option(
        min=1, max=65535, envvar="FEDRAD_DASHBOARD_PORT", help="Default: 8780, or a free port."
    ),
]
TokenOption = Annotated[
    str | None,
    typer.Option(envvar="FEDRAD_DASHBOARD_TOKEN", help="Allow remote access with this token."),
]
SetOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a study key, such as rounds=5."),
]


def create_app(help_text: str) -> typer.Typer:
    """Create a command group with fedrad's Typer settings."""
    return typer.Typer(
        help=help_text, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
    )


class StandardErrorHandler(logging.Handler):
    """Log handler that prints timestamped lines to the current `sys.stderr`."""

    def emit(self, record: logging.LogRecord) -> None:
        # A progress bar replaces `sys.stderr` while it runs, so the stream cannot be cached.
        print(time.strftime("%H:%M:%S"), self.format(record), file=sys.stderr, flush=True)


def parse_pairs(option: str, metavar: str, arguments: Iterable[str] | None) -> dict[str, str]:
    """Parse the `KEY=VALUE` arguments of a repeated option.

    Raises `UserError`, which names `option` and `metavar`, for a malformed or duplicate key.
    """
    values: dict[str, str] = {}
    for text in arguments or ():
        key, equals, value = (token.strip() for token in text.partition("="))
        if key in values:
            raise UserError(f"`{option} {text}` repeats a name. Specify '{key}' only once.")
        if not (key and equals and value):
            raise UserError(f"`{option} {text}` is not of the form {metavar}.")
        values[key] = value
    return values


def load_study(path: Path, overrides: list[str] | None = None) -> Study:
    """Load a study file and apply the `--set` arguments in `overrides`."""
    from fedrad_common.config.study import Study

    return Study.load(path, parse_overrides(overrides))


def parse_overrides(overrides: list[str] | None) -> dict[str, Any]:
    """Parse `--set` arguments. Values are YAML."""
    from fedrad_common.settings_file import parse_yaml

    arguments = parse_pairs("--set", "KEY=VALUE", overrides)
    return {key: parse_yaml(text, f"--set {key}") for key, text in arguments.items()}


def create_dashboard(enabled: bool, port: int | None, token: str | None) -> Dashboard | None:
    """Return the dashboard that the options specify, or None if it is disabled."""
    from fedrad_server.reporting.dashboard import Dashboard

    return Dashboard(port, token) if enabled else None


def print_table(rows: list[list[str]], *, align_right: bool = True) -> None:
    """Print rows as aligned columns. The first column is always left-aligned."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    justify = str.rjust if align_right else str.ljust
    for first_cell, *other_cells in rows:
        cells = [first_cell.ljust(widths[0]), *map(justify, other_cells, widths[1:], strict=True)]
        print("  ".join(cells).rstrip())


def print_scores(study: Study, pooled: Mapping[str, Any], sites: Mapping[str, Any]) -> None:
    """Print the pooled scores, their breakdown, and the scores of each site."""
    from fedrad_common.reporting.formatting import (
        format_score,
        get_detail_rows,
        get_summary_columns,
    )

    headings = get_summary_columns(study)
    rows = {f"All {pooled['cases']} cases": pooled}
    rows |= {f"  {label}": scores for label, scores in get_detail_rows(pooled).items()}
    rows |= {f"{site} ({scores['cases']})": scores for site, scores in sites.items() if scores}
    lines = [
        [title, *(format_score(scores, key) for key in headings)] for title, scores in rows.items()
    ]
    print_table([["", *headings.values()], *lines])


def print_ranking(title: str, evaluation: RunDirectory) -> None:
    """Print the methods of an evaluation with their pooled estimates."""
    from fedrad_common.reporting.comparison import build_ranking_table

    pooled = evaluation.load_statistics().pooled
    if pooled:
        print(f"\n{title}, with 95% intervals")
        print_table(build_ranking_table(evaluation.study, pooled).to_text_rows())
    else:
        print(f"\n{title}: none, because the sites were absent or have too few test patients.")


def print_run(run: RunDirectory) -> None:
    """Print the test scores, privacy guarantees and output paths of a finished run."""
    assert run.metrics.test
    print()
    if run.metrics.test.pooled:
        print("Test scores")
        print_scores(run.study, run.metrics.test.pooled, run.metrics.test.sites)
    else:
        print("There is no test score: the sites have too few test patients.")
    external = run.open_external_evaluation()
    if external:
        print_ranking("External sites", external)
    print(f"\nPrivacy: {_describe_privacy(run.metrics.privacy)}")
    if run.study.is_personalized:
        print(f"Model:   one per site, in studies/{run.study.name}/model of its state directory")
    else:
        print(f"Model:   {run.path / 'model'}")
    print(f"Report:  {run.path / 'report.html'}")


def _describe_privacy(privacy: PrivacyRecord) -> str:
    from fedrad_common.privacy.accounting import format_epsilon

    masking = "masked" if privacy.secure_aggregation else "not masked"
    if not privacy.dp:
        return f"{masking}, no differential privacy"
    max_epsilon = max((site.epsilon for site in privacy.sites.values()), default=0)
    return (
        f"{masking}, epsilon {format_epsilon(max_epsilon)} at delta {privacy.dp.delta:g} "
        f"for each {privacy.dp.unit}"
    )
