"""Label colours, shared by all overlays and plots."""

from collections.abc import Sequence
from itertools import cycle

Color = tuple[int, int, int]

NAMED_COLORS = {"head": (255, 221, 0), "body": (40, 200, 70), "tail": (240, 50, 40)}
OTHER_COLORS = [(60, 150, 255), (230, 90, 230), (0, 220, 220), (255, 150, 40), (170, 140, 255)]


def get_label_colors(names: Sequence[str]) -> list[Color]:
    """Return an RGB colour for each label name. Colours repeat after eight labels."""
    reserved = [NAMED_COLORS.get(name.lower()) for name in names]
    palette = (*NAMED_COLORS.values(), *OTHER_COLORS)
    unused = cycle([color for color in palette if color not in reserved])
    return [color or next(unused) for color in reserved]
