"""The 8-bit encoding of generated images, which covers normalised intensities up to a limit."""

import numpy as np

INTENSITY_LIMIT = 3.0


def encode_images(scaled_images: np.ndarray) -> np.ndarray:
    """Encode intensities that were divided by `INTENSITY_LIMIT` as uint8, clipped to [-1, 1]."""
    return np.rint((np.clip(scaled_images, -1, 1) + 1) * 127.5).astype(np.uint8)


def decode_images(images: np.ndarray) -> np.ndarray:
    """Decode uint8 images to float32 intensities from `-INTENSITY_LIMIT` to `INTENSITY_LIMIT`."""
    return (images.astype(np.float32) / 127.5 - 1) * INTENSITY_LIMIT
