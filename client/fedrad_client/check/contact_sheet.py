"""One slice of every case with its masks, for a visual check that masks and scans are aligned."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Self

import numpy as np
from PIL import Image

from fedrad_client.imaging.volume import Volume
from fedrad_client.tasks.overlay import (
    TITLE_HEIGHT,
    SliceView,
    draw_legend,
    extract_slices,
    paste_panel,
    save_overlay,
)
from fedrad_common.reporting.colors import get_label_colors

TILE_SIZE_PX = 240
COLUMN_COUNT = 6
TILES_PER_PAGE = 48
MAX_TITLE_LENGTH = 28


@dataclass
class Tile:
    """A case's axial slice. Value `n` in its label map is the label `names[n - 1]`."""

    view: SliceView
    names: Sequence[str]

    @classmethod
    def from_volume(cls, scan: Volume, label_map: np.ndarray, names: Sequence[str]) -> Self:
        """Extract the slice, subsampled to about `TILE_SIZE_PX`. `label_map` has `scan.size`."""
        axial = extract_slices(scan, label_map, label_map)[0]
        step = max(1, min(axial.gray.shape) // TILE_SIZE_PX)
        gray, labels = (plane[::step, ::step].copy() for plane in (axial.gray, axial.labels))
        return cls(SliceView(gray, labels, axial.extent_mm), names)


def write_contact_sheets(directory: Path, tiles: Mapping[str, Tile]) -> list[Path]:
    """Replace the `contact-sheet-N.png` files in `directory`. The keys of `tiles` are case IDs."""
    for stale_path in directory.glob("contact-sheet-*.png"):
        stale_path.unlink()
    names = list(dict.fromkeys(name for tile in tiles.values() for name in tile.names))
    colors = dict(zip(names, get_label_colors(names), strict=True))
    row_height = TILE_SIZE_PX + TITLE_HEIGHT
    paths = []
    for page, case_ids in enumerate(batched(tiles, TILES_PER_PAGE, strict=False), start=1):
        height = math.ceil(len(case_ids) / COLUMN_COUNT) * row_height + TITLE_HEIGHT
        sheet = Image.new("RGB", (COLUMN_COUNT * TILE_SIZE_PX, height))
        for index, case_id in enumerate(case_ids):
            row, column = divmod(index, COLUMN_COUNT)
            corner = (column * TILE_SIZE_PX, row * row_height)
            tile = tiles[case_id]
            tile_colors = [colors[name] for name in tile.names]
            title = _shorten_title(case_id)
            paste_panel(sheet, corner, TILE_SIZE_PX, title, tile.view, tile_colors)
        path = directory / f"contact-sheet-{page}.png"
        draw_legend(sheet, colors)
        save_overlay(path, sheet)
        paths.append(path)
    return paths


def _shorten_title(case_id: str) -> str:
    return case_id if len(case_id) <= MAX_TITLE_LENGTH else f"{case_id[:12]}...{case_id[-13:]}"
