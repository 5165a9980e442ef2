"""The document model of a report, which is rendered as HTML, CSV, LaTeX and SVG."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, Self

from markupsafe import Markup

from fedrad_common.statistics.results import Estimate

MIN_DISPLAYED_P_VALUE = 0.001


@dataclass(frozen=True)
class Score:
    """A number in a table, with an optional 95% interval."""

    value: float
    low: float | None = None
    high: float | None = None
    format_spec: str = ".3f"  # or `p` for a p-value

    @classmethod
    def from_estimate(cls, estimate: Estimate | None) -> Self | None:
        """Return the score of `estimate`, or None. A difference is shown with its sign."""
        if not estimate:
            return None
        sign_spec = "+z" if estimate.against else ""
        format_spec = sign_spec + get_format_spec(estimate.measure)
        return cls(estimate.value, estimate.low, estimate.high, format_spec)

    @classmethod
    def from_optional(cls, value: float | None, format_spec: str = ".3f") -> Self | None:
        """Return a score without an interval, or None if `value` is None."""
        return None if value is None else cls(value, format_spec=format_spec)

    @property
    def text(self) -> str:
        """The formatted value."""
        if self.format_spec != "p":
            return format(self.value, self.format_spec)
        if self.value < MIN_DISPLAYED_P_VALUE:
            return f"<{MIN_DISPLAYED_P_VALUE}"
        return f"{self.value:.3f}"

    @property
    def interval(self) -> str:
        """The formatted interval, or an empty string."""
        if self.low is None:
            return ""
        return f"{self.low:{self.format_spec}} to {self.high:{self.format_spec}}"

    def __str__(self) -> str:
        return f"{self.text} ({self.interval})" if self.interval else self.text


def get_format_spec(metric_name: str) -> str:
    """Return two decimals for a metric in millimetres, and three for any other."""
    return ".2f" if metric_name.endswith("_mm") else ".3f"


Cell = str | int | Score | None


@dataclass(frozen=True)
class Table:
    """A table, which is omitted from the report if it has no rows."""

    name: str  # the stem of its exported files
    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    label_column_count: int = 1  # the leading columns, which identify a row
    note: str = ""
    bold_rows: Container[int] = ()

    def get_display_rows(self) -> Iterator[list[Cell]]:
        """Yield the rows with dashes for None, and blanks for labels that repeat the row above."""
        previous_row: Sequence[Cell] = []
        for row in self.rows:
            lengths = range(1, self.label_column_count)
            repeated_count = max((n for n in lengths if row[:n] == previous_row[:n]), default=0)
            cells = ("-" if cell is None else cell for cell in row[repeated_count:])
            yield [*[""] * repeated_count, *cells]
            previous_row = row

    def to_text_rows(self) -> list[list[str]]:
        """Return the header and the display rows as strings."""
        return [list(self.header), *(list(map(str, row)) for row in self.get_display_rows())]


@dataclass(frozen=True)
class Plot:
    """An inline SVG figure."""

    name: str  # the stem of its exported file
    svg: Markup
    caption: str = ""


@dataclass(frozen=True)
class Plots:
    """A grid of plots, which is omitted from the report if it is empty."""

    plots: Sequence[Plot]

    @classmethod
    def from_svgs(cls, name: str, svgs: Sequence[Markup]) -> Self:
        """Return plots named `name-1`, `name-2` and so on."""
        return cls([Plot(f"{name}-{number}", svg) for number, svg in enumerate(svgs, start=1)])


@dataclass(frozen=True)
class Text:
    """A paragraph or, with `collapsed_title`, a collapsed block of preformatted text."""

    content: str
    style: Literal["", "lead", "note", "quiet", "code"] = ""
    collapsed_title: str = ""


@dataclass(frozen=True)
class Bullets:
    """An unordered list."""

    lines: Sequence[str]


@dataclass(frozen=True)
class Picture:
    """An embedded PNG image."""

    caption: str
    png_base64: str


Block = Table | Plots | Text | Bullets | Picture


@dataclass(frozen=True)
class ReportSection:
    """A titled sequence of blocks, which is omitted from the report if all are empty."""

    title: str
    blocks: Sequence[Block | None]

    @property
    def nonempty_blocks(self) -> list[Block]:
        return [
            block
            for block in self.blocks
            if block and getattr(block, "rows", True) and getattr(block, "plots", True)
        ]
