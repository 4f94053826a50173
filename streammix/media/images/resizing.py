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

_own = threading.local()


def resizer(box: Box, shrink: int, size: Size) -> Callable[[np.ndarray], bytes]:
    """What gives `box` of an RGB picture at `size`, from the pixels `box.covering(shrink)`.

    Call it on the thread that made it.
    """
    top, left, height, width = (value / shrink for value in box)
    top, left = top % 1, left % 1
    if simd is None:
        within, bilinear = (left, top, left + width, top + height), Image.Resampling.BILINEAR
        return lambda pixels: Image.fromarray(pixels).resize(size[::-1], bilinear, within).tobytes()
    if not hasattr(_own, "tool"):
        _own.tool = simd.Resizer()
        _own.options = simd.ResizeOptions(simd.ResizeAlg.convolution(simd.FilterType.bilinear), use_alpha=False)
        _own.target = lru_cache(4)(lambda height, width: simd.ImageData(width, height, simd.PixelType.U8x3))
    tool, target, kind = _own.tool, _own.target(*size), simd.PixelType.U8x3
    options = _own.options.copy()
    options.crop_box = simd.CropBox(left, top, width, height)
    _, _, rows, columns = box.covering(shrink)
    row = np.dtype((np.void, 3 * columns))  # as one item, or NumPy would copy its bytes one by one

    def resize(pixels: np.ndarray) -> bytes:
        part = pixels.reshape(rows, -1).view(row).tobytes()
        tool.resize(simd.ImageData(columns, rows, kind, part), target, options)
        return bytes(target.get_buffer())

    return resize
