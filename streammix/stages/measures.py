"""What a pool arranges its items by: the checked results of users' functions, and the items' memory."""

import math
import sys
from collections.abc import Hashable, Mapping
from numbers import Real
from typing import Any

_OVERHEAD = 400  # bytes that an item takes beside its value
_LONGEST_KEY = 1000  # characters, or entries
_DEPTH = 4


def checked_length(length: Any, longest: float) -> float:
    if type(length) not in (int, float):
        length = _plain(length)
        if isinstance(length, bool) or not isinstance(length, Real):
            raise TypeError(f"a length must be a number, but is {length!r:.40}")
    if not 0 <= length < math.inf:
        raise ValueError(f"a length must be finite and at least 0, but is {length}")
    if length > longest:
        raise ValueError(f"its length of {length} is over batch_length={longest}; cut it, or raise that")
    return length if type(length) is int else float(length)


def checked_key(key: Any, depth: int = _DEPTH) -> Hashable:
    """One that JSON can hold, so that it reaches a service's client as it is."""
    key = _plain(key)
    if isinstance(key, str | tuple | list) and len(key) > _LONGEST_KEY:
        raise ValueError(f"a key has at most {_LONGEST_KEY:,} characters or entries, but has {len(key):,}")
    if key is None or isinstance(key, str | int) or (isinstance(key, float) and math.isfinite(key)):
        return key
    if isinstance(key, tuple | list) and depth:
        return tuple(checked_key(entry, depth - 1) for entry in key)
    raise TypeError(f"a key must be text, a finite number, None or a tuple of them, but is {key!r:.40}")


def _plain(value: Any) -> Any:
    return value.item() if getattr(value, "shape", None) == () else value


def memory_of(value: Any) -> int:
    """An estimate in bytes. It must be the same in every process, since the pool's size follows from it."""
    return _OVERHEAD + _bytes(value, _DEPTH)


def _bytes(value: Any, depth: int) -> int:
    if isinstance(value, bytes | bytearray | str):
        return 50 + len(value)
    if isinstance(size := getattr(value, "nbytes", None), int):
        return 150 + size
    if isinstance(value, Mapping) and depth:
        # A sample's address changes when the data is moved.
        return 150 + sum(40 + _bytes(entry, depth - 1) for field, entry in value.items() if field != "__url__")
    if isinstance(value, tuple | list) and depth and value:
        looked_at = value[:: -(-len(value) // 8)]
        return 50 + sum(8 + _bytes(entry, depth - 1) for entry in looked_at) * len(value) // len(looked_at)
    if (images := sys.modules.get("PIL.Image")) and isinstance(value, images.Image):
        return int(4 * value.width * value.height)
    return 32
