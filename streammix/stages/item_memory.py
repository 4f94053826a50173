"""Estimate the memory that an item's value takes."""

import array
import io
import math
import sys
from collections import deque
from collections.abc import Iterable, Mapping
from itertools import islice
from types import MemberDescriptorType, ModuleType
from typing import Any

from streammix.storage.ranged_file import HELD_WHILE_WAITING, RangedFile

_OVERHEAD = 400  # bytes that an item takes beside its value
_DEPTH = 4  # of nested containers that are looked into
_DEPTH_OF_OBJECTS = 6
_ENTRIES_WEIGHED = 8  # of a list
_FIELDS_WEIGHED = 256  # a dict with more is a table, and is weighed like a list
_SMALL = 32


def memory_of(value: Any, opens_objects: bool = True) -> int:
    """An estimate in bytes. It must be the same in every process, since the pool's size follows from it.

    Args:
        opens_objects: False is for the pools of earlier releases' states, which took any other object to be small.
    """
    depth = _DEPTH_OF_OBJECTS if opens_objects else _DEPTH
    return _OVERHEAD + _bytes(value, depth, opens_objects)


def _bytes(value: Any, depth: int, opens_objects: bool) -> int:
    kind = type(value)
    if kind is dict and depth and len(value) <= _FIELDS_WEIGHED:
        return _bytes_of_fields(value, depth, opens_objects)
    if isinstance(value, bytes | bytearray | str):
        return 50 + len(value)
    if kind is int or kind is float or kind is bool or value is None:
        return _SMALL
    if isinstance(value, RangedFile):
        return min(value.size, HELD_WHILE_WAITING)
    array_bytes = getattr(value, "nbytes", None)
    if isinstance(array_bytes, int):
        return 150 + array_bytes
    pillow = sys.modules.get("PIL.Image")  # if nobody has imported it, this is none of its images
    if pillow and isinstance(value, pillow.Image):
        return int(4 * value.width * value.height)
    if not depth:
        return _SMALL
    if isinstance(value, Mapping):
        if opens_objects and len(value) > _FIELDS_WEIGHED:
            return _bytes_of_first(value.items(), len(value), depth)
        return _bytes_of_fields(value, depth, opens_objects)
    if isinstance(value, tuple | list) and value:
        looked_at = value[:: math.ceil(len(value) / _ENTRIES_WEIGHED)]
        seen = sum(8 + _bytes(entry, depth - 1, opens_objects) for entry in looked_at)
        return 50 + seen * len(value) // len(looked_at)
    if opens_objects:
        return _bytes_of_object(value, depth)
    return _SMALL


def _bytes_of_fields(fields: Mapping[Any, Any], depth: int, opens_objects: bool) -> int:
    """This runs for every item of a pool, so text and bytes make no call."""
    total = 150
    for field, value in fields.items():
        if field == "__url__":  # it changes when the data is moved
            continue
        if type(value) is str or type(value) is bytes:
            total += 90 + len(value)
        else:
            total += 40 + _bytes(value, depth - 1, opens_objects)
    return total


def _bytes_of_first(entries: Iterable[Any], count: int, depth: int) -> int:
    """Of a container that cannot be indexed, by its first few entries."""
    return _bytes(list(islice(entries, _ENTRIES_WEIGHED)), depth, True) * max(1, count // _ENTRIES_WEIGHED)


def _bytes_of_object(value: Any, depth: int) -> int:
    """By its attributes, as of a dataclass. Classes, functions, modules and open files belong to no one item."""
    if isinstance(value, io.BytesIO):
        return _SMALL if value.closed else 50 + len(value.getvalue())
    if callable(value) or isinstance(value, ModuleType | io.IOBase):
        return _SMALL
    if isinstance(value, deque):
        return _bytes_of_first(value, len(value), depth)
    if isinstance(value, set | frozenset):  # their order differs between processes
        return 200 + 100 * len(value)
    if isinstance(value, array.array):
        return 50 + len(value) * value.itemsize
    attributes = dict(getattr(value, "__dict__", {}))
    for kind in type(value).__mro__:
        slots = [name for name, member in vars(kind).items() if isinstance(member, MemberDescriptorType)]
        attributes |= {name: getattr(value, name, None) for name in slots}
    if not attributes:
        return _SMALL
    return _bytes(attributes, depth, True)
