"""HarmoFL's amplitude normalisation. It is part of the network, so prediction applies it too.

Frequencies are in cycles per image, so one stored amplitude applies to images of any size. The
entry at frequency zero is the signed mean, because normalised scans can be negative.
"""

from collections.abc import Sequence

import torch
from torch import nn


def add_amplitude_normalization(network: nn.Module, shape: Sequence[int]) -> None:
    """Add an `amplitude` buffer to `network`, and a hook that applies it to the input images.

    `shape` is the scan's channel count, followed by an odd frequency count for each axis.
    """
    network.register_buffer("amplitude", torch.zeros(*shape))
    network.register_forward_pre_hook(
        lambda module, inputs: (normalize_input(module, inputs[0]), *inputs[1:])
    )


def normalize_input(network: nn.Module, images: torch.Tensor) -> torch.Tensor:
    """Apply the network's amplitude normalisation to `images`, if it has one.

    Calling a submodule bypasses the network's hook, so the caller must apply this first.
    """
    amplitude = getattr(network, "amplitude", None)
    return images if amplitude is None else replace_amplitudes(images, amplitude)


def compute_amplitudes(images: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Return the low-frequency amplitudes of each image, with shape (batch, *shape)."""
    spectrum, window_index, zero_index = _compute_spectrum(images, shape)
    amplitudes = spectrum[window_index].abs()
    amplitudes[zero_index] = spectrum[zero_index].real
    return amplitudes


def replace_amplitudes(images: torch.Tensor, amplitude: torch.Tensor) -> torch.Tensor:
    """Replace the low-frequency amplitudes of `images`, and keep their phases.

    Channels beyond `len(amplitude)` are unchanged.
    """
    spectrum, window_index, zero_index = _compute_spectrum(images, amplitude.shape)
    spectrum[window_index] = amplitude * torch.exp(1j * spectrum[window_index].angle())
    spectrum[zero_index] = amplitude[zero_index].to(spectrum.dtype)
    scan = torch.fft.ifftn(spectrum, dim=list(range(2, images.ndim)), norm="forward").real
    return torch.cat([scan, images[:, len(amplitude) :]], dim=1)


def _compute_spectrum(
    images: torch.Tensor, shape: Sequence[int]
) -> tuple[torch.Tensor, tuple, tuple]:
    """Return the spectrum, the index of its low-frequency window, and that of frequency zero."""
    scan = images[:, : shape[0]].float()
    spectrum = torch.fft.fftn(scan, dim=list(range(2, images.ndim)), norm="forward")
    indices = [
        torch.fft.fftfreq(side, 1 / side, device=images.device).round().long() % length
        for side, length in zip(shape[1:], images.shape[2:], strict=True)
    ]
    return spectrum, (..., *torch.meshgrid(indices, indexing="ij")), (..., *[0] * len(indices))
