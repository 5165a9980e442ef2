"""HTML rendering. Every value is escaped, so user-supplied names cannot inject markup."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader

from fedrad_common import __version__
from fedrad_common.config.study import Study
from fedrad_common.reporting.document import ReportSection
from fedrad_common.reporting.exports import export_tables_and_plots
from fedrad_common.reporting.formatting import get_title
from fedrad_common.storage import write_text


@cache
def _get_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("fedrad_common.reporting"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {"get_title": get_title, "version": __version__}
    environment.filters["kind"] = lambda block: type(block).__name__
    return environment


def render_page(template_name: str, **context: Any) -> str:
    """Render a template of `templates/`."""
    return _get_environment().get_template(template_name).render(context)


def write_report_page(
    directory: Path, study: Study, sections: Sequence[ReportSection], *, export_files: bool = True
) -> Path:
    """Write `report.html` and return its path. `export_files` adds `tables/` and `figures/`."""
    sections = [section for section in sections if section.nonempty_blocks]
    if export_files:
        export_tables_and_plots(directory, sections)
    path = directory / "report.html"
    write_text(path, render_page("report.html", study=study, sections=sections, files=export_files))
    return path
