"""Random spatial and intensity transforms, computed on the training device."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch.nn import functional

from fedrad_client.training.device import Device

CONTROL_POINT_COUNT = 4  # along each axis, of the elastic and bias fields
BIAS_FIELD_PROBABILITY = 0.5
THICK_SLICE_FACTOR = 2

# The strengths that each name in the study's `training.augmentation` enables.
_STRENGTHS_BY_KIND = {
    "rotate": ("max_rotation_rad", "mirror_axes"),
    "zoom": ("max_log_zoom", "max_log_stretch", "max_shift", "elastic_voxels"),
    "intensity": ("max_gain", "max_offset", "max_log_gamma", "log_bias_deviation"),
    "noise": ("max_noise", "thick_slice_probability"),
}


@dataclass(frozen=True, kw_only=True)
class AugmentationStrengths:
    """The ranges of the random transforms. The default of each field disables its transform."""

    warp_probability: float = 0  # of rotation, zoom, stretch and elastic deformation together
    max_rotation_rad: float = 0
    max_log_zoom: float = 0
    max_log_stretch: float = 0  # of each axis separately
    max_shift: float = 0  # of a slice, relative to half of its side
    elastic_voxels: float = 0  # standard deviation at the control points, along the finest axis
    mirror_axes: tuple[int, ...] = ()
    max_gain: float = 0
    max_offset: float = 0
    max_log_gamma: float = 0
    log_bias_deviation: float = 0
    noise_probability: float = 0
    max_noise: float = 0  # standard deviation
    thick_slice_probability: float = 0

    def select_kinds(self, kinds: Collection[str]) -> Self:
        """Return a copy with only the transforms in `kinds`. `flip` mirrors every axis."""
        changes: dict[str, Any] = {
            name: getattr(AugmentationStrengths, name)
            for kind, names in _STRENGTHS_BY_KIND.items()
            if kind not in kinds
            for name in names
        }
        if "flip" in kinds:
            changes["mirror_axes"] = (0, 1, 2)
        return replace(self, **changes)


@dataclass
class Augmenter:
    """Draws every transform from `rng`, so that a seed reproduces it."""

    strengths: AugmentationStrengths
    device: Device
    rng: np.random.Generator

    def draw_control_offsets(self, size: Sequence[int], spacing_mm: Sequence[float]) -> np.ndarray:
        """Return where a regular lattice across a patch of `size` voxels lies in the scan.

        The result has shape (3, n, n, n): offsets from the patch's centre, in voxels. Trilinear
        interpolation between the control points reproduces an affine transform exactly.
        """
        strengths, spacing = self.strengths, np.array(spacing_mm)
        axes = [np.linspace(1 - side, side - 1, CONTROL_POINT_COUNT) / 2 for side in size]
        offsets = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1)
        for axis in strengths.mirror_axes:
            offsets[..., axis] *= self.rng.choice([-1, 1])
        if self.rng.random() < strengths.warp_probability:
            offsets = (offsets * spacing) @ self._draw_matrix(spacing).T / spacing
            deviations = strengths.elastic_voxels * spacing.min() / spacing
            offsets += self.rng.normal(size=offsets.shape) * deviations
        return np.moveaxis(offsets, -1, 0)

    def draw_axial_transforms(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return orthogonal matrices (count, 3, 3) and in-plane zoom factors (count,).

        Each matrix mirrors, and rotates about the z axis. A transform that is not warped has no
        zoom and a multiple of a right angle, so it needs no interpolation.
        """
        strengths = self.strengths
        angles = self.rng.uniform(-1, 1, count) * strengths.max_rotation_rad
        log_zooms = self.rng.uniform(-1, 1, count) * strengths.max_log_zoom
        is_warped = self.rng.random(count) < strengths.warp_probability
        angles = np.where(is_warped, angles, np.rint(angles / (np.pi / 2)) * np.pi / 2)
        matrices = np.tile(np.eye(3), (count, 1, 1))
        matrices[:, 0, 0] = matrices[:, 1, 1] = np.cos(angles)
        matrices[:, 1, 0] = np.sin(angles)
        matrices[:, 0, 1] = -np.sin(angles)
        for axis in strengths.mirror_axes:
            matrices[:, :, axis] *= self.rng.choice([-1, 1], (count, 1))
        return matrices, np.exp(log_zooms * is_warped)

    def augment_slices(self, images: torch.Tensor) -> torch.Tensor:
        """Return 2D `images` (batch, channel, x, y), each with its own transform and intensities.

        It applies the affine transforms, with reflection padding, and gain, offset and noise.
        """
        strengths, count = self.strengths, len(images)
        geometry = strengths.max_rotation_rad, strengths.max_log_zoom, strengths.max_shift
        if strengths.mirror_axes or any(geometry):
            matrices, zooms = self.draw_axial_transforms(count)
            shifts = self.rng.uniform(-1, 1, (count, 2, 1)) * strengths.max_shift
            linear = matrices[:, :2, :2] * zooms[:, None, None]
            theta = self.device.to_tensor(np.concatenate([linear, shifts], axis=2, dtype="f4"))
            grid = functional.affine_grid(theta, list(images.shape), align_corners=False)
            images = functional.grid_sample(
                images, grid, "bilinear", "reflection", align_corners=False
            )
        changes = self.device.to_tensor(self._draw_intensity_changes(count).astype(np.float32))
        gains, offsets, deviations = changes.view(3, count, 1, 1, 1)
        noise = self.device.sample_normal(images.shape, self.rng)
        return images * gains + offsets + deviations * noise

    def change_intensities(self, image: torch.Tensor) -> torch.Tensor:
        """Return a copy of `image` (channel, *spatial axes) with altered contrast and noise."""
        strengths = self.strengths
        if self.rng.random() < strengths.thick_slice_probability:
            image = _simulate_thick_slices(image)
        if strengths.max_log_gamma or strengths.log_bias_deviation:
            image = torch.stack([self._change_contrast(channel) for channel in image])
        gain, offset, deviation = self._draw_intensity_changes(1)[:, 0].tolist()
        image = image * gain + offset
        if deviation:
            image += self.device.sample_normal(image.shape, self.rng) * deviation
        return image

    def _draw_intensity_changes(self, count: int) -> np.ndarray:
        """Return (3, count): the gains, the offsets and the standard deviations of the noise."""
        strengths = self.strengths
        gains = 1 + self.rng.uniform(-strengths.max_gain, strengths.max_gain, count)
        offsets = self.rng.uniform(-strengths.max_offset, strengths.max_offset, count)
        deviations = np.zeros(count)
        if strengths.max_noise:
            is_noisy = self.rng.random(count) < strengths.noise_probability
            deviations[is_noisy] = self.rng.uniform(0, strengths.max_noise, is_noisy.sum())
        return np.stack([gains, offsets, deviations])

    def _draw_uniform(self, bound: float) -> float:
        return self.rng.uniform(-bound, bound)

    def _draw_matrix(self, spacing_mm: np.ndarray) -> np.ndarray:
        """Return a rotation and scaling of physical coordinates."""
        strengths = self.strengths
        # Rotating through thick slices blurs them, so those angles are smaller.
        isotropy = np.minimum.outer(spacing_mm, spacing_mm)
        isotropy = isotropy / np.maximum.outer(spacing_mm, spacing_mm)
        angles = np.triu(self.rng.uniform(-1, 1, (3, 3)), 1) * strengths.max_rotation_rad * isotropy
        rotation = torch.linalg.matrix_exp(torch.from_numpy(angles - angles.T)).numpy()
        log_scales = self.rng.uniform(-1, 1, 3) * strengths.max_log_stretch
        return rotation * np.exp(log_scales + self._draw_uniform(strengths.max_log_zoom))

    def _change_contrast(self, channel: torch.Tensor) -> torch.Tensor:
        """Apply a gamma curve and a bias field to a 3D channel, keeping its mean and deviation."""
        gamma = np.exp(self._draw_uniform(self.strengths.max_log_gamma))
        changed = (channel - channel.min()).pow_(gamma)
        if self.strengths.log_bias_deviation and self.rng.random() < BIAS_FIELD_PROBABILITY:
            control_shape = (1, *[CONTROL_POINT_COUNT] * 3)
            log_bias = self.rng.normal(0, self.strengths.log_bias_deviation, control_shape)
            changed *= interpolate_field(np.exp(log_bias), channel.shape, self.device)[0]
        scale = channel.std() / changed.std().clamp(min=1e-6)
        return changed.sub_(changed.mean()).mul_(scale).add_(channel.mean())


def interpolate_field(control: np.ndarray, size: Sequence[int], device: Device) -> torch.Tensor:
    """Interpolate values at control points (component, n, n, n) to (component, *size)."""
    field = device.to_tensor(control.astype(np.float32))
    identity = torch.eye(CONTROL_POINT_COUNT, device=field.device)[None]
    # A matrix product for each axis is several times faster than trilinear `interpolate`.
    for side in size:
        weights = functional.interpolate(identity, side, mode="linear", align_corners=True)[0]
        field = torch.tensordot(field, weights, dims=([1], [0]))
    return field


def _simulate_thick_slices(image: torch.Tensor) -> torch.Tensor:
    thick = functional.avg_pool1d(image.flatten(0, 2), THICK_SLICE_FACTOR, ceil_mode=True)
    return functional.interpolate(thick[None], image.shape[-1], mode="linear").view(image.shape)
