"""libjpeg-turbo's cropping decoder, which the wheel `turbojpeg` carries but does not offer to Python."""

import ctypes
from functools import cache
from importlib.machinery import ExtensionFileLoader
from importlib.util import find_spec

import numpy as np

# From turbojpeg.h
_DECOMPRESS = 1
_STOP_ON_WARNING = 0
_RGB = 0


class _Region(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int) for name in ("left", "top", "width", "height")]


class _Scale(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int) for name in ("numerator", "denominator")]


@cache
def library() -> ctypes.CDLL | None:
    spec = find_spec("turbojpeg")
    if not (spec and isinstance(spec.loader, ExtensionFileLoader)):  # PyTurboJPEG's module has the same name
        return None
    found = ctypes.CDLL(spec.origin)
    found.tj3Init.restype = ctypes.c_void_p
    found.tj3GetErrorStr.restype = ctypes.c_char_p
    return found


def decode_part(data: bytes, *, buffer: np.ndarray, top: int, left: int, shrink: int) -> None:
    """Fill `buffer` [rows, columns, RGB] from that corner of the shrunk picture. Any complaint is a ValueError.

    `left` must lie on a border between the file's coded units.
    """
    turbo = library()
    size = ctypes.c_size_t(len(data))
    assert turbo
    # A handle of its own, or a file that lacks a table would be decoded with that of the file before it.
    handle = ctypes.c_void_p(turbo.tj3Init(_DECOMPRESS))
    try:
        if (
            turbo.tj3Set(handle, _STOP_ON_WARNING, 1)
            or turbo.tj3DecompressHeader(handle, data, size)
            or turbo.tj3SetScalingFactor(handle, _Scale(1, shrink))
            or turbo.tj3SetCroppingRegion(handle, _Region(left, top, buffer.shape[1], buffer.shape[0]))
            or turbo.tj3Decompress8(handle, data, size, ctypes.c_void_p(buffer.ctypes.data), 0, _RGB)
        ):
            raise ValueError(turbo.tj3GetErrorStr(handle).decode(errors="replace"))
    finally:
        turbo.tj3Destroy(handle)
