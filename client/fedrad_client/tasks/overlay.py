"""Renders label maps over a scan in three planes, in radiological orientation."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage

from fedrad_client.imaging.preprocessing import subsample_voxels
from fedrad_client.imaging.volume import Volume
from fedrad_common.reporting.colors import Color, get_label_colors
from fedrad_common.storage import write_atomically

# In pixels.
PANEL_SIZE = 320
TITLE_HEIGHT = 26
FONT_SIZE = 14

FILL_OPACITY = 0.45
SOFT_TISSUE_WINDOW_HU = (-160, 240)
# Each plane's name, its normal axis, and the anatomical direction at the panel's left.
_PLANES = (("axial", 2, "R"), ("coronal", 1, "R"), ("sagittal", 0, "A"))


class SliceView(NamedTuple):
    """One slice of a scan as 8-bit grey values, with its labels and its physical size."""

    gray: np.ndarray
    labels: np.ndarray
    extent_mm: np.ndarray


def render_overlay(
    scan: Volume, label_maps: Mapping[str, np.ndarray], names: Sequence[str]
) -> Image.Image:
    """Render one row of three planes for each titled label map of a canonical `scan`.

    All rows show the slices where the first nonempty map has the most labels.
    """
    maps = list(label_maps.values())
    guide = next((labels for labels in maps if labels.any()), maps[0])
    colors = get_label_colors(names)
    row_height = PANEL_SIZE + TITLE_HEIGHT
    canvas = Image.new("RGB", (3 * PANEL_SIZE, len(maps) * row_height + TITLE_HEIGHT))
    for row, (title, labels) in enumerate(label_maps.items()):
        for column, view in enumerate(extract_slices(scan, labels, guide)):
            plane, _, direction = _PLANES[column]
            corner = column * PANEL_SIZE, row * row_height
            panel_title = f"{title}, {plane} ({direction} at left)"
            paste_panel(canvas, corner, PANEL_SIZE, panel_title, view, colors)
    draw_legend(canvas, dict(zip(names, colors, strict=True)))
    return canvas


def extract_slices(scan: Volume, labels: np.ndarray, guide: np.ndarray) -> list[SliceView]:
    """Return the axial, coronal and sagittal slices in which `guide` has the most labels."""
    indices = _select_slice_indices(guide) if guide.any() else [side // 2 for side in scan.size]
    low, high = np.percentile(subsample_voxels(scan.voxels[0]), (1, 99.5))
    if low < -500 and high > 0:  # CT: air and bone would leave soft tissue without contrast
        low, high = SOFT_TISSUE_WINDOW_HU
    views = []
    for _, axis, _ in _PLANES:
        selection = (slice(None),) * axis + (indices[axis],)
        gray = np.clip((scan.voxels[0][selection] - low) / ((high - low) or 1), 0, 1) * 255
        extent_mm = np.delete(np.multiply(scan.size, scan.spacing_mm), axis)
        views.append(SliceView(gray.astype(np.uint8), labels[selection], extent_mm))
    return views


def paste_panel(
    canvas: Image.Image,
    corner: tuple[int, int],
    size: int,
    title: str,
    view: SliceView,
    colors: list[Color],
) -> None:
    """Draw `title` at `corner`, and `view` centred in the square of `size` pixels below it."""
    left, top = corner
    panel = _render_panel(view, size - 8, colors)
    position = left + (size - panel.width) // 2, top + TITLE_HEIGHT + (size - panel.height) // 2
    canvas.paste(panel, position)
    ImageDraw.Draw(canvas).text((left + 6, top + 6), title, font=ImageFont.load_default(FONT_SIZE))


def draw_legend(canvas: Image.Image, colors: Mapping[str, Color]) -> None:
    """Write each name in its colour into the bottom `TITLE_HEIGHT` pixels of `canvas`."""
    draw = ImageDraw.Draw(canvas)
    font = ImageFont.load_default(FONT_SIZE)
    left = 6
    for name, color in colors.items():
        draw.text((left, canvas.height - TITLE_HEIGHT + 4), name, fill=color, font=font)
        left += int(font.getlength(name)) + 18


def save_overlay(path: Path, overlay: Image.Image) -> None:
    """Write `overlay` atomically, with fast compression."""
    with write_atomically(path, durable=False) as temporary_path:
        overlay.save(temporary_path, compress_level=1)


def _select_slice_indices(labels: np.ndarray) -> list[int]:
    """Return, per axis, the slice with the most labels and then the most labelled voxels."""
    coordinates = np.unravel_index(np.flatnonzero(labels.T), labels.shape, order="F")
    values = labels[coordinates]
    selected = []
    for axis, indices in enumerate(coordinates):
        counts = np.zeros((labels.shape[axis], int(values.max()) + 1))
        np.add.at(counts, (indices, values), 1)
        selected.append(int(np.log1p(counts).sum(axis=1).argmax()))
    return selected


def _render_panel(view: SliceView, size: int, colors: list[Color]) -> Image.Image:
    width, height = np.maximum(view.extent_mm * size / view.extent_mm.max(), 1).astype(int)

    def resize_plane(plane: np.ndarray, resampling: Image.Resampling) -> np.ndarray:
        oriented = np.ascontiguousarray(plane[::-1, ::-1].T, np.uint8)
        return np.asarray(Image.fromarray(oriented).resize((width, height), resampling))

    pixels = resize_plane(view.gray, Image.Resampling.BILINEAR)[..., None]
    labels = resize_plane(view.labels, Image.Resampling.NEAREST)
    is_boundary = ndimage.morphological_gradient(labels, 3) > 0
    opacity = np.where(is_boundary, 1, FILL_OPACITY) * (labels > 0)
    label_colors = np.array([(0, 0, 0), *colors])[labels]
    return Image.fromarray((pixels + opacity[..., None] * (label_colors - pixels)).astype(np.uint8))
