"""Options and output of the commands that compare methods."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedrad.cli import terminal

if TYPE_CHECKING:
    from fedrad_server.run.comparison import ComparisonDirectory

VaryOption = Annotated[
    list[str] | None,
    typer.Option(metavar="KEY=A,B", help="A study key with its values. All combinations are run."),
]
MethodsOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Named study variants, such as ablations.")
]
FoldsOption = Annotated[int | None, typer.Option(help="Number of cross-validation folds.")]
RepeatsOption = Annotated[int, typer.Option(help="Number of seeds to train with.")]
OutOption = Annotated[Path, typer.Option(help="Output directory. Finished runs are skipped.")]


def parse_vary_options(arguments: list[str] | None) -> dict[str, Any]:
    """Parse `--vary` arguments into a list of values per study key."""
    from fedrad_common.settings_file import parse_yaml

    parse_pairs = terminal.parse_pairs("--vary", "KEY=A,B", arguments)
    return {key: parse_yaml(f"[{text}]", f"--vary {key}") for key, text in parse_pairs.items()}


def load_methods(path: Path | None) -> dict[str, Any]:
    """Read the `--methods` file, if there is one."""
    from fedrad_server.workflows.comparison.grid import read_methods

    return read_methods(path) if path else {}


def print_comparison(comparison: ComparisonDirectory) -> None:
    """Print the internal and external rankings, and the path of the report."""
    record = comparison.record
    for title, relative_path in (
        ("Test scores", record.internal),
        ("External sites", record.external),
    ):
        evaluation = comparison.open_evaluation(relative_path)
        if evaluation:
            terminal.print_ranking(title, evaluation)
    print(f"\nReport: {comparison.path / 'report.html'}")
