"""multiprocessing's private names."""

from typing import Any


def descriptor_of(array: Any) -> int:
    """The open file behind a `RawArray`. Every process that shares the array has it."""
    (arena, _, _), _ = array._wrapper._state
    return int(arena.fd)
