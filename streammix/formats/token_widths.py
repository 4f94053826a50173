"""Tell by their look whether bare tokens are read in the wrong width, which gives no error.

As uint16, the uint32 tokens [464, 70000] are [464, 0, 4464, 1]. As uint32, the uint16 tokens [464, 318] are [20840912].
So one token's upper half is far smaller than its lower half, and two tokens side by side have halves that are alike.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_NAMES = {8: "int64", 4: "uint32", 2: "uint16"}  # by width in bytes, from the widest
_FEWEST_TO_JUDGE = 32  # values
_BEYOND_ANY_VOCABULARY = 1 << 21
_MOST_BYTES_IN_USE = 224  # by text. The lower halves of wider tokens take all 256 values.


def likelier_dtype(head: bytes, dtype: np.dtype[Any]) -> str | None:
    """None unless the look of `head` speaks against `dtype`."""
    if not dtype.isnative:  # whoever spells out a byte order knows the file
        return None
    head = _without_padding(head)
    for width, name in _NAMES.items():
        if not _have_small_upper_halves(head, width):
            continue
        if width == dtype.itemsize:
            return _unsigned_if_negative(head, dtype)
        if width < dtype.itemsize or _values(head, width).max() < _BEYOND_ANY_VOCABULARY:
            return name
    if dtype.itemsize > 1 and _look_like_bytes(head):
        return "uint8"
    if dtype.itemsize > 2 and _are_too_large(_values(head, dtype.itemsize)):
        return "uint16"
    return _unsigned_if_negative(head, dtype)


def _have_small_upper_halves(head: bytes, width: int) -> bool:
    """Of two tokens side by side, the first would hardly ever exceed all the second ones."""
    lower, upper = _halves(head, width)
    exceeding = np.count_nonzero(lower > upper.max(initial=0))
    return bool(exceeding >= max(_FEWEST_TO_JUDGE, len(lower) / 4))


def _look_like_bytes(head: bytes) -> bool:
    """Even and odd bytes have the same frequencies, and are not simply random."""
    even, odd = (np.bincount(half, minlength=256) for half in _halves(head, 2))
    in_use = np.count_nonzero(even + odd)
    if in_use > _MOST_BYTES_IN_USE or even.sum() < _FEWEST_TO_JUDGE * max(8, in_use / 8):
        return False
    return bool(np.minimum(even, odd).sum() > 0.8 * even.sum())


def _are_too_large(values: NDArray[Any]) -> bool:
    """Most are, as signed numbers too, and their upper parts vary as tokens do."""
    if len(values) < _FEWEST_TO_JUDGE:
        return False
    sizes = np.minimum(values, -values)
    return bool(np.mean(sizes >= _BEYOND_ANY_VOCABULARY) > 0.5 and len(np.unique(values >> 16)) > 8)


def _unsigned_if_negative(head: bytes, dtype: np.dtype[Any]) -> str | None:
    """No vocabulary overflows 32 bits, so there a negative value, such as a label of -100, is meant."""
    if dtype.itemsize <= 2 and np.frombuffer(head, dtype).min(initial=0) < 0:
        return f"u{dtype.name}"
    return None


def _halves(head: bytes, width: int) -> tuple[NDArray[Any], NDArray[Any]]:
    halves = _values(head, width // 2)
    return halves[::2], halves[1::2]


def _without_padding(head: bytes) -> bytes:
    """Its pieces of 8 bytes, but for those that repeat the one before."""
    pieces = _values(head, 8)
    return np.delete(pieces, np.flatnonzero(pieces[1:] == pieces[:-1])).tobytes()


def _values(head: bytes, width: int) -> NDArray[Any]:
    return np.frombuffer(head, f"<u{width}", len(head) // width)
