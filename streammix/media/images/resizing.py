"""The antialiased bilinear resize of a box that may begin and end inside a pixel."""

import threading
from collections.abc import Callable
from functools import lru_cache

import numpy as np
from PIL import Image

from streammix.media.images.crops import Box, Size

try:
    import cykooz_resizer as simd
except ImportError:  # no wheel for this platform
    simd = None

_per_thread = threading.local()


def resizer(box: Box, shrink: int, size: Size) -> Callable[[np.ndarray], bytes]:
    """A function that gives `box` of an RGB picture at `size`, from the pixels `box.covering(shrink)`.

    Call it on the thread that made it.
    """
    top, left, height, width = (value / shrink for value in box)
    top, left = top % 1, left % 1  # within the first of those pixels
    if simd is None:
        within = left, top, left + width, top + height
        bilinear = Image.Resampling.BILINEAR
        return lambda pixels: Image.fromarray(pixels).resize(size[::-1], bilinear, within).tobytes()
    if not hasattr(_per_thread, "tool"):
        _prepare_thread()
    tool = _per_thread.tool
    target = _per_thread.target(*size)
    pixel_type = simd.PixelType.U8x3
    options = _per_thread.options.copy()
    options.crop_box = simd.CropBox(left, top, width, height)
    _, _, rows, columns = box.covering(shrink)
    row = np.dtype((np.void, 3 * columns))  # as one item, or NumPy would copy its bytes one by one

    def resize(pixels: np.ndarray) -> bytes:
        part = pixels.reshape(rows, -1).view(row).tobytes()
        tool.resize(simd.ImageData(columns, rows, pixel_type, part), target, options)
        return bytes(target.get_buffer())

    return resize


def _prepare_thread() -> None:
    """Make what this thread reuses for all its pictures."""
    bilinear = simd.ResizeAlg.convolution(simd.FilterType.bilinear)
    _per_thread.tool = simd.Resizer()
    _per_thread.options = simd.ResizeOptions(bilinear, use_alpha=False)
    _per_thread.target = lru_cache(4)(lambda height, width: simd.ImageData(width, height, simd.PixelType.U8x3))
