"""What a pool arranges its items by: the checked results of users' functions, and the items' memory."""

import math
import sys
from collections.abc import Hashable, Mapping
from numbers import Real
from typing import Any, cast

from streammix.storage.ranged_file import RangedFile

_OVERHEAD = 400  # bytes that an item takes beside its value
_LAZY_FILE = 128 << 10  # what one holds once a stage has read its header
_LONGEST_KEY = 1000  # characters, or entries
_DEPTH = 4  # of nested containers that are looked into
_ENTRIES_WEIGHED = 8  # of a list


def checked_length(length: Any, longest: float) -> float:
    if type(length) not in (int, float):
        length = _plain(length)
        if isinstance(length, bool) or not isinstance(length, Real):
            raise TypeError(f"a length must be a number, but is {length!r:.40}")
    if not 0 <= length < math.inf:
        raise ValueError(f"a length must be finite and at least 0, but is {length}")
    if length > longest:
        raise ValueError(f"its length of {length} is over batch_length={longest}; cut it, or raise that")
    if type(length) is int:
        return length
    return float(length)


def checked_key(key: Any, depth: int = _DEPTH) -> Hashable:
    """A key that JSON can hold, so that it reaches a service's client as it is."""
    key = _plain(key)
    if isinstance(key, str | tuple | list) and len(key) > _LONGEST_KEY:
        raise ValueError(f"a key has at most {_LONGEST_KEY:,} characters or entries, but has {len(key):,}")
    is_finite_float = isinstance(key, float) and math.isfinite(key)
    if key is None or isinstance(key, str | int) or is_finite_float:
        return cast(Hashable, key)
    if isinstance(key, tuple | list) and depth:
        return tuple(checked_key(entry, depth - 1) for entry in key)
    raise TypeError(f"a key must be text, a finite number, None or a tuple of them, but is {key!r:.40}")


def _plain(value: Any) -> Any:
    """A scalar of NumPy or torch becomes Python's."""
    if getattr(value, "shape", None) == ():
        return value.item()
    return value


def memory_of(value: Any) -> int:
    """An estimate in bytes. It must be the same in every process, since the pool's size follows from it."""
    return _OVERHEAD + _bytes(value, _DEPTH)


def _bytes(value: Any, depth: int) -> int:
    if isinstance(value, bytes | bytearray | str):
        return 50 + len(value)
    if isinstance(value, RangedFile):
        return min(value.size, _LAZY_FILE)
    array_bytes = getattr(value, "nbytes", None)
    if isinstance(array_bytes, int):
        return 150 + array_bytes
    if isinstance(value, Mapping) and depth:
        # A sample's address changes when the data is moved.
        return 150 + sum(40 + _bytes(entry, depth - 1) for field, entry in value.items() if field != "__url__")
    if isinstance(value, tuple | list) and depth and value:
        looked_at = value[:: math.ceil(len(value) / _ENTRIES_WEIGHED)]
        return 50 + sum(8 + _bytes(entry, depth - 1) for entry in looked_at) * len(value) // len(looked_at)
    pillow = sys.modules.get("PIL.Image")  # if nobody has imported it, this is none of its images
    if pillow and isinstance(value, pillow.Image):
        return int(4 * value.width * value.height)
    return 32
