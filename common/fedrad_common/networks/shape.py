"""The architecture parameters that a planner passes to a network builder."""

from dataclasses import dataclass


@dataclass
class NetworkShape:
    """Channel counts and per-level layer geometry of a network.

    `widths`, `strides` and `kernels` have one entry per level, starting at full resolution.
    """

    in_channels: int
    out_channels: int
    widths: list[int]
    strides: list[list[int]]
    kernels: list[list[int]]
