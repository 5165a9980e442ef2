"""Matplotlib figures as inline SVG."""

import io
import math
from collections.abc import Callable
from typing import Any

from markupsafe import Markup

MAX_SERIES_COUNT = 20
MAX_LABEL_LENGTH = 44
_LEGEND_WIDTH_CHARACTERS = 58
_LEGEND_HANDLE_CHARACTERS = 6
_LEGEND_ROW_INCHES = 0.17

_STYLE = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def get_series_color(index: int) -> Any:
    """Return one of ten saturated colours, or from index 10 one of their light variants."""
    from matplotlib import colormaps

    return colormaps["tab20"](2 * (index % 10) + index // 10 % 2)


def add_legend(axes: Any) -> None:
    """Add a legend of up to three columns below `axes`, and enlarge the figure to fit it."""
    labels, figure = axes.get_legend_handles_labels()[1], axes.figure
    entry_width = max(map(len, labels)) + _LEGEND_HANDLE_CHARACTERS
    column_count = min(max(_LEGEND_WIDTH_CHARACTERS // entry_width, 1), 3)
    figure.legend(frameon=False, ncols=column_count, fontsize=8, loc="outside lower center")
    row_count = math.ceil(len(labels) / column_count)
    figure.set_figheight(figure.get_figheight() + _LEGEND_ROW_INCHES * row_count)


def truncate_label(label: str) -> str:
    """Return `label`, shortened with an ellipsis to at most `MAX_LABEL_LENGTH` characters."""
    if len(label) <= MAX_LABEL_LENGTH:
        return label
    return label[: MAX_LABEL_LENGTH - 1] + "\N{HORIZONTAL ELLIPSIS}"


def render_svg(
    draw: Callable[[Any], None], size_inches: tuple[float, float] = (4.6, 3.1)
) -> Markup:
    """Call `draw` with the axes of a new figure, and return the figure's `<svg>` element."""
    # Imported here, so that a server does not load matplotlib until a page is requested.
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context(_STYLE):  # type: ignore[arg-type]
        figure, svg = Figure(figsize=size_inches, layout="constrained"), io.StringIO()
        draw(figure.subplots())
        figure.savefig(
            svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    return Markup("<svg" + svg.getvalue().partition("<svg")[2])  # matplotlib escapes its text
