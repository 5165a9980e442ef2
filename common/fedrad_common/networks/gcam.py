"""GCAM, AGA-Net's attention module: spatial, channel and spherical attention around a nodule.

Lengths are in mm, and positions are relative to the window's centre. Each case has its own sphere.
"""

from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional

from fedrad_common.networks.cbam import (
    CHANNEL_REDUCTION,
    SPATIAL_KERNEL_SIZE,
    AttentionGates,
    AttentionOutput,
)

INITIAL_NODULE_LOGIT = -3.0
INITIAL_RADIUS_MM = 4.0
MIN_SIGMA_MM = 1.0
EDGE_GRADIENT_SCALE = 0.5  # per mm
MIN_CHANNEL_HIDDEN_SIZE = 4
RADIUS_HIDDEN_SIZE = 64
SPATIAL_AXES = (2, 3, 4)


class Sphere(NamedTuple):
    """One sphere per case."""

    center_mm: torch.Tensor  # (batch, 3)
    radius_mm: torch.Tensor  # (batch,)


def _get_coordinates_mm(features: torch.Tensor, spacing_mm: torch.Tensor) -> list[torch.Tensor]:
    """Return the voxel coordinates along each axis, shaped to broadcast over `features`."""
    coordinates = []
    for axis, side in enumerate(features.shape[2:]):
        offsets = torch.arange(side, device=features.device) - (side - 1) / 2
        shape = (side if other == axis else 1 for other in range(3))
        coordinates.append((offsets * spacing_mm[:, [axis]]).view(-1, 1, *shape))
    return coordinates


def compute_equivalent_radius_mm(
    probabilities: torch.Tensor, spacing_mm: torch.Tensor
) -> torch.Tensor:
    """Return the radius of the sphere with the volume of `probabilities` (batch, 1, x, y, z)."""
    voxel_count = probabilities.sum((1, *SPATIAL_AXES))
    volume = voxel_count * spacing_mm[:, 0] * spacing_mm[:, 1] * spacing_mm[:, 2]
    return (3 / (4 * torch.pi) * volume) ** (1 / 3)


def fit_sphere(
    probabilities: torch.Tensor, spacing_mm: torch.Tensor, *, weighted: bool = True
) -> Sphere:
    """Return the sphere with the centroid and volume of `probabilities` (batch, 1, x, y, z).

    With `weighted`, voxels on the uncertain boundary contribute less to the centroid.
    """
    weights = probabilities
    if weighted:
        padded = functional.pad(probabilities, [1] * 6, mode="replicate")
        differences = (
            padded[:, :, 2:, 1:-1, 1:-1] - padded[:, :, :-2, 1:-1, 1:-1],
            padded[:, :, 1:-1, 2:, 1:-1] - padded[:, :, 1:-1, :-2, 1:-1],
            padded[:, :, 1:-1, 1:-1, 2:] - padded[:, :, 1:-1, 1:-1, :-2],
        )
        steps = 2 * spacing_mm.T[..., None, None, None, None]
        x, y, z = (
            (difference / step).square()
            for difference, step in zip(differences, steps, strict=True)
        )
        weights = probabilities * torch.exp(-(x + y + z) / (2 * EDGE_GRADIENT_SCALE**2))
    moments = [
        (weights * coordinates).sum(SPATIAL_AXES)
        for coordinates in _get_coordinates_mm(probabilities, spacing_mm)
    ]
    center_mm = torch.cat(moments, dim=1) / weights.sum(SPATIAL_AXES).clamp(min=1e-6)
    return Sphere(center_mm, compute_equivalent_radius_mm(probabilities, spacing_mm))


def build_nodule_head(channels: int) -> nn.Conv3d:
    """Build a 1x1x1 convolution to nodule logits, initialised to predict background."""
    head = nn.Conv3d(channels, 1, 1)
    assert head.bias is not None
    nn.init.constant_(head.bias, INITIAL_NODULE_LOGIT)
    return head


def _build_mlp_layers(input_size: int, hidden_size: int, output_size: int) -> list[nn.Module]:
    return [nn.Linear(input_size, hidden_size), nn.ReLU(), nn.Linear(hidden_size, output_size)]


class _ChannelMlp(nn.Sequential):
    """Linear layers on pooled features, which may have trailing axes of length one."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return super().forward(input.flatten(1)).reshape(input.shape)


class _SingleChannelConv3d(nn.Conv3d):
    """A 3D convolution with one output channel, computed in 2D with the slices as channels.

    The 3D kernel would leave most SIMD lanes idle.
    """

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        radius = SPATIAL_KERNEL_SIZE // 2
        slices = torch.arange(input.shape[-1], device=input.device)
        taps = torch.arange(-radius, radius + 1, device=input.device).view(-1, 1, 1)
        bands = (slices - slices[:, None] == taps).to(self.weight.dtype)
        weight = torch.einsum("cxyt,toi->ocixy", self.weight[0], bands).flatten(1, 2)
        planes = functional.conv2d(input.movedim(-1, 2).flatten(1, 2), weight, padding=radius)
        assert self.bias is not None
        return planes.movedim(1, -1)[:, None] + self.bias


def build_3d_gates(channels: int) -> tuple[nn.Module, nn.Module]:
    """Build AGA-Net's channel gate and spatial gate, for `Gcam` and for the CBAM ablation."""
    hidden_size = max(channels // CHANNEL_REDUCTION, MIN_CHANNEL_HIDDEN_SIZE)
    return (
        _ChannelMlp(*_build_mlp_layers(channels, hidden_size, channels)),
        _SingleChannelConv3d(2, 1, SPATIAL_KERNEL_SIZE, padding=SPATIAL_KERNEL_SIZE // 2),
    )


class Gcam(AttentionGates):
    """A weighted sum of spatial, channel and spherical attention. The options are ablations."""

    def __init__(
        self,
        channels: int,
        *,
        geometry: bool = True,
        adaptive_radius: bool = True,
        weighted_centre: bool = True,
        learned_fusion: bool = True,
    ) -> None:
        super().__init__(*build_3d_gates(channels))
        self._uses_geometry = geometry
        self._adapts_radius = adaptive_radius
        self._weights_center = weighted_centre
        # The attribute names below are keys of stored weights.
        self.fusion = nn.Parameter(torch.tensor([0.4, 0.3, 0.3]), learned_fusion)
        if geometry:
            self.guess = build_nodule_head(channels)  # the auxiliary segmentation head
            self.gate = nn.Conv3d(channels, 1, 1)
        if geometry and adaptive_radius:
            self.radius = nn.Sequential(*_build_mlp_layers(channels, RADIUS_HIDDEN_SIZE, 1))
            self.spread = nn.Parameter(torch.tensor([0.7, 0.2, 0.1]))  # coefficients of sigma

    def forward(
        self, features: torch.Tensor, spacing_mm: torch.Tensor, sphere: Sphere | None = None
    ) -> AttentionOutput:
        """Apply attention. `sphere` overrides the one fitted to the auxiliary segmentation."""
        means = features.mean(SPATIAL_AXES)
        attention = self.fusion[0] * self.compute_spatial_attention(features)
        logits = None
        if self._uses_geometry:
            logits = self.guess(features).float()
            if sphere is None:
                probabilities = logits.detach().sigmoid()
                sphere = fit_sphere(probabilities, spacing_mm, weighted=self._weights_center)
            sigma = self._compute_sigma_mm(sphere, means).view(-1, 1, 1, 1, 1)
            centers = sphere.center_mm.T[..., None, None, None, None]
            axes = _get_coordinates_mm(features, spacing_mm)
            x, y, z = (
                torch.exp(-((coordinates - center) / sigma).square() / 2)
                for coordinates, center in zip(axes, centers, strict=True)
            )
            attention = attention + self.fusion[2] * self.gate(features).sigmoid() * (x * y * z)
        channel_attention = self.fusion[1] * self.channel(means).sigmoid()[..., None, None, None]
        attended = features * attention + features * channel_attention
        return AttentionOutput(attended, attention, logits)

    def _compute_sigma_mm(self, sphere: Sphere, means: torch.Tensor) -> torch.Tensor:
        if not self._adapts_radius:
            return torch.full_like(sphere.radius_mm, INITIAL_RADIUS_MM)
        regressed_radius = (self.radius(means)[:, 0].float() + INITIAL_RADIUS_MM).relu()
        mean = (sphere.radius_mm + regressed_radius) / 2
        deviation = ((sphere.radius_mm - mean).square() + 1e-6).sqrt()
        mean_weight, deviation_weight, offset = self.spread
        return (mean_weight * mean + deviation_weight * deviation + offset).clamp(min=MIN_SIGMA_MM)
