"""Export of a report's tables as CSV and LaTeX, and of its plots as SVG."""

from collections.abc import Sequence
from pathlib import Path

from fedrad_common.reporting.document import Cell, Plots, ReportSection, Score, Table
from fedrad_common.spreadsheet import write_rows
from fedrad_common.storage import write_atomically

_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "\n": " ", "\r": " "}
    | {"[": "{[}", "*": "{*}"}  # at the start of a row, these would be arguments of the line break
)
_MANIFEST_PATH = "tables/.written"


def export_tables_and_plots(directory: Path, sections: Sequence[ReportSection]) -> None:
    """Write `tables/` and `figures/`. Stale exports are deleted, and a user's files are kept."""
    csv_names, texts = [], {}
    for block in (block for section in sections for block in section.nonempty_blocks):
        if isinstance(block, Table):
            csv_names.append(f"tables/{block.name}.csv")
            write_rows(directory / csv_names[-1], format_csv_rows(block))
            texts[f"tables/{block.name}.tex"] = format_latex(block)
        elif isinstance(block, Plots):
            texts |= {f"figures/{plot.name}.svg": plot.svg for plot in block.plots}
    exported_names = [*csv_names, *texts]
    manifest = directory / _MANIFEST_PATH
    previous_names = manifest.read_text(encoding="utf-8").split() if manifest.exists() else []
    for path in (*directory.glob("tables/*"), *directory.glob("figures/*")):
        name = f"{path.parent.name}/{path.name}"
        if name in previous_names and name not in exported_names:
            path.unlink()
    texts[_MANIFEST_PATH] = "\n".join(exported_names)
    for name, text in texts.items():
        with write_atomically(directory / name, durable=False) as temporary_path:
            temporary_path.write_text(text, encoding="utf-8")


def format_csv_rows(table: Table) -> list[list[object]]:
    """Return the header and rows with unrounded numbers. An interval adds two columns."""
    columns: list[list[object]] = []
    for title, *cells in zip(table.header, *table.rows, strict=True):
        columns.append([title, *(c.value if isinstance(c, Score) else c for c in cells)])
        if any(isinstance(cell, Score) and cell.interval for cell in cells):
            for bound in ("low", "high"):
                columns.append([f"{title} {bound}", *(getattr(c, bound, None) for c in cells)])
    return list(map(list, zip(*columns, strict=True)))


def format_latex(table: Table) -> str:
    """Return `table` as a booktabs float, scaled down to the line width if necessary."""
    value_column_count = len(table.header) - table.label_column_count
    alignment = "l" * table.label_column_count + "r" * value_column_count
    caption = f"{table.caption}. {table.note}".strip().translate(_LATEX_ESCAPES)
    lines = [
        "% Needs the packages booktabs and graphicx.",
        r"\begin{table}[htbp]\centering",
        rf"\caption{{{caption}}}",
        rf"\label{{tab:{table.name}}}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{alignment}}}",
        r"\toprule",
        _format_latex_row(table.header),
        r"\midrule",
        *map(_format_latex_row, table.get_display_rows()),
        r"\bottomrule",
        r"\end{tabular}}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _format_latex_row(cells: Sequence[Cell]) -> str:
    return " & ".join(map(_format_latex_cell, cells)) + r" \\"


def _format_latex_cell(cell: Cell) -> str:
    text = str(cell).translate(_LATEX_ESCAPES)
    return text.replace("-", "$-$") if isinstance(cell, Score) else text
