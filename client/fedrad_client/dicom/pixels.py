"""Pixel data through pydicom, with imagecodecs as its decoder plug-in for the JPEG family.

pydicom's own plug-ins hold the GIL, so only one scan would be decoded at a time, and the only one
for 12-bit JPEG is under the GPL.
"""

from collections.abc import Iterator, Sequence

import imagecodecs
import numpy as np
from pydicom import uid
from pydicom.dataset import Dataset
from pydicom.pixels import get_decoder, iter_pixels, pixel_array
from pydicom.pixels.decoders.base import DecodeRunner

_PLUGIN_NAME = "fedrad"
_DECODER_NAMES = {
    **dict.fromkeys(uid.JPEGTransferSyntaxes, "jpeg8_decode"),  # also 12-bit and lossless
    **dict.fromkeys(uid.JPEGLSTransferSyntaxes, "jpegls_decode"),
    **dict.fromkeys(
        (uid.JPEG2000Lossless, uid.JPEG2000, uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL, uid.HTJ2K),
        "jpeg2k_decode",
    ),
}


def is_available(transfer_syntax: str) -> bool:
    """Return whether this plug-in decodes `transfer_syntax`. pydicom requires this name."""
    return transfer_syntax in _DECODER_NAMES


def _decode_frame(frame: bytes, runner: DecodeRunner) -> bytes:
    pixels = getattr(imagecodecs, _DECODER_NAMES[runner.transfer_syntax])(frame)
    runner.set_option("bits_allocated", 8 * pixels.itemsize)
    return pixels.tobytes()


for _transfer_syntax in _DECODER_NAMES:
    get_decoder(_transfer_syntax).add_plugin(_PLUGIN_NAME, (__name__, "_decode_frame"))


def decode_frames(dataset: Dataset, indices: Sequence[int]) -> Iterator[np.ndarray]:
    """Yield the stored values [row, column] of the frames at `indices`, without rescaling."""
    plugin = _PLUGIN_NAME if is_available(dataset.file_meta.TransferSyntaxUID) else ""
    if dataset.BitsAllocated == 1 and dataset.Rows * dataset.Columns % 8:
        # pydicom 3.0 reads a single frame at the wrong offset if it starts within a byte.
        yield from pixel_array(dataset).reshape(-1, dataset.Rows, dataset.Columns)[list(indices)]
    elif indices:  # pydicom treats empty indices as all frames
        yield from iter_pixels(dataset, indices=indices, decoding_plugin=plugin)
