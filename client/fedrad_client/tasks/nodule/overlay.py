"""Renders one row per nodule: its contours in three planes, and the network's attention map."""

import numpy as np
from matplotlib import colormaps
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage

from fedrad_client.tasks.nodule.inference import NodulePrediction
from fedrad_client.tasks.nodule.windows import sample_window
from fedrad_client.tasks.overlay import FONT_SIZE, TITLE_HEIGHT, draw_legend

PANEL_SIZE = 236  # pixels
PANEL_PITCH = PANEL_SIZE + 4
FIELD_OF_VIEW_FACTOR = 1.3  # times the window's longest side
PREDICTION_COLOR = (255, 210, 0)
REFERENCE_COLOR = (0, 220, 255)
# The directions that point down and right in each panel, in radiological orientation.
_PLANES = {
    "axial (R at left)": ((0, -1, 0), (-1, 0, 0)),
    "coronal (R at left)": ((0, 0, -1), (-1, 0, 0)),
    "sagittal (A at left)": ((0, 0, -1), (0, -1, 0)),
}


def render_nodule_row(prediction: NodulePrediction, mask: np.ndarray, caption: str) -> Image.Image:
    """Render the predicted `mask`, which is on the region's grid, and any reference mask."""
    region = prediction.region
    window_size = prediction.inputs[0].shape[2:]
    field_of_view_mm = FIELD_OF_VIEW_FACTOR * (prediction.spacing_mm * window_size).max()
    center = np.rint(prediction.center_mm / region.spacing_mm).clip(0, np.subtract(mask.shape, 1))
    volumes = [region.image, mask, np.zeros_like(mask) if region.mask is None else region.mask]
    attention = prediction.segmentation.attention
    if attention is not None:
        volumes.append(prediction.resample_to_region(attention - attention.min()))

    panels: dict[str, np.ndarray] = {}
    attention_panels: dict[str, np.ndarray] = {}
    for title, (down, right) in _PLANES.items():
        directions = np.column_stack([down, right, np.cross(down, right)])
        planes = sample_window(
            volumes,
            region.spacing_mm,
            center * region.spacing_mm,
            directions * field_of_view_mm / PANEL_SIZE,
            (PANEL_SIZE, PANEL_SIZE, 1),
        )[..., 0].numpy()
        pixels = np.repeat(planes[0].clip(0, 2)[..., None] * 127.5, 3, axis=2)
        if attention is not None and not attention_panels:
            heatmap = colormaps["inferno"](planes[3] / (planes[3].max() or 1))[..., :3]
            attention_panels["attention, axial"] = (pixels + 255 * heatmap * 1.5) / 2.5
        for plane, color in ((planes[2], REFERENCE_COLOR), (planes[1], PREDICTION_COLOR)):
            inside = plane > 0.5
            pixels[inside & ~ndimage.binary_erosion(inside, iterations=2)] = color
        panels[title] = pixels

    row = Image.new("RGB", (4 * PANEL_PITCH, PANEL_SIZE + 2 * TITLE_HEIGHT))
    draw = ImageDraw.Draw(row)
    font = ImageFont.load_default(FONT_SIZE)
    draw.text((6, 8), f"{caption}. Each panel is {field_of_view_mm:.0f} mm wide.", font=font)
    for index, (title, pixels) in enumerate((panels | attention_panels).items()):
        row.paste(Image.fromarray(pixels.astype(np.uint8)), (index * PANEL_PITCH, 2 * TITLE_HEIGHT))
        draw.text((index * PANEL_PITCH + 6, TITLE_HEIGHT + 6), title, "silver", font)
    return row


def stack_nodule_rows(rows: list[Image.Image], *, has_reference: bool) -> Image.Image:
    """Stack the rows of one case vertically, above a legend."""
    canvas = Image.new("RGB", (rows[0].width, len(rows) * rows[0].height + TITLE_HEIGHT))
    for index, row in enumerate(rows):
        canvas.paste(row, (0, index * row.height))
    colors = {"prediction": PREDICTION_COLOR}
    if has_reference:
        colors["reference"] = REFERENCE_COLOR
    draw_legend(canvas, colors)
    return canvas
