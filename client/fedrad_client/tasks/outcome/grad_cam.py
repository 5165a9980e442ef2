"""Computes and renders Grad-CAM heatmaps of a lesion."""

from contextlib import ExitStack

import numpy as np
import torch
from matplotlib import colormaps
from PIL import Image, ImageDraw, ImageFont
from torch import nn
from torch.nn import functional

from fedrad_common.networks.probes import compute_log_odds

MIN_FEATURE_MAP_SIZE = 6  # the last stage of a small network is too coarse to localise anything
SLICE_COUNT = 3
MAX_OPACITY = 0.6
# In pixels.
PANEL_SIZE = 160
TITLE_HEIGHT = 22
FONT_SIZE = 12


def compute_heatmaps(network: nn.Module, images: torch.Tensor, sizes: torch.Tensor) -> np.ndarray:
    """Return signed heatmaps (image, x, y), which are positive where the image raises the risk."""
    activations: list[torch.Tensor] = []

    def record_input(_: nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        activations.append(inputs[0])

    with torch.enable_grad(), ExitStack() as hooks:
        for layer in network.modules():
            if isinstance(layer, nn.Conv2d):
                hooks.enter_context(layer.register_forward_pre_hook(record_input))
        score = compute_log_odds(network, images.detach().requires_grad_(), sizes).sum()
    # The deepest activation that is large enough, except for CBAM's two pooled channels.
    features = max(
        reversed(activations),
        key=lambda tensor: (tensor.shape[-1] >= MIN_FEATURE_MAP_SIZE, tensor.shape[1] > 2),
    )
    (gradients,) = torch.autograd.grad(score, features)
    heatmaps = (gradients.mean((2, 3), True) * features.detach()).sum(dim=1, keepdim=True)
    return functional.interpolate(heatmaps, images.shape[2:], mode="bicubic")[:, 0].cpu().numpy()


def render_heatmaps(images: np.ndarray, heatmaps: np.ndarray) -> Image.Image:
    """Render each of `images` (image, x, y) twice, without and with its heatmap."""
    canvas = Image.new("RGB", (max(2 * len(images), 3) * PANEL_SIZE, PANEL_SIZE + TITLE_HEIGHT))
    low, high = images.min(), images.max()
    heatmaps = heatmaps / (np.abs(heatmaps).max() or 1)
    for index, (image, heatmap) in enumerate(zip(images, heatmaps, strict=True)):
        gray = np.repeat((image[..., None] - low) / ((high - low) or 1), 3, axis=-1)
        colors = colormaps["bwr"]((heatmap > 0).astype(float))[..., :3]
        blended = gray + MAX_OPACITY * np.abs(heatmap)[..., None] * (colors - gray)
        for column, pixels in enumerate((gray, blended), start=2 * index):
            panel = Image.fromarray((255 * pixels[::-1, ::-1].swapaxes(0, 1)).astype(np.uint8))
            corner = column * PANEL_SIZE + 2, TITLE_HEIGHT
            canvas.paste(panel.resize((PANEL_SIZE - 4,) * 2), corner)
    title = "Grad-CAM: red raises the network's risk, and blue lowers it"
    ImageDraw.Draw(canvas).text((4, 4), title, font=ImageFont.load_default(FONT_SIZE))
    return canvas
