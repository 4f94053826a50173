"""The antialiased bilinear resize of a box that may begin and end inside a pixel."""

import math
import threading

import numpy as np
from PIL import Image

from streammix.pipeline.images.crops import Box, Size

try:
    import cykooz_resizer as simd
except ImportError:  # no wheel for this platform
    simd = None

_own = threading.local()


def resized(pixels: np.ndarray, box: Box, shrink: int, size: Size) -> np.ndarray:
    """`box` of an RGB picture, of which `pixels` are a copy at 1 / `shrink`. Nothing around the box shows."""
    top, left, height, width = (value / shrink for value in box)
    part = pixels[int(top) : math.ceil(top + height), int(left) : math.ceil(left + width)]
    top, left = top % 1, left % 1
    if simd is None:
        within = left, top, left + width, top + height
        return np.asarray(Image.fromarray(part).resize(size[::-1], Image.Resampling.BILINEAR, within))
    if not hasattr(_own, "resizer"):
        _own.resizer = simd.Resizer()
        _own.options = simd.ResizeOptions(simd.ResizeAlg.convolution(simd.FilterType.bilinear))
    source = simd.ImageData(part.shape[1], part.shape[0], simd.PixelType.U8x3, _bytes_of(part))
    target = simd.ImageData(size[1], size[0], simd.PixelType.U8x3)
    _own.options.crop_box = simd.CropBox(left, top, width, height)
    _own.resizer.resize(source, target, _own.options)
    return np.frombuffer(target.get_buffer(), np.uint8).reshape(*size, 3)


def _bytes_of(part: np.ndarray) -> bytes:
    """With each row as one item, since NumPy would copy the rows' bytes one by one."""
    return part.reshape(len(part), -1).view(f"V{part[0].size}").tobytes()
