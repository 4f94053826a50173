"""How many streams a server takes on, and which are open."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any, NamedTuple

from streammix.service.refusals import Refusal


class Caps(NamedTuple):
    """The most that a server takes on."""

    lanes: int  # of one run
    streams: int  # open at once
    memory: int  # bytes, for all open streams
    idle_seconds: float = 600  # a client that reads nothing for so long gives up its slot


class OpenStreams:
    """The slots and the memory that open streams hold. A request that finds either taken is refused."""

    def __init__(self, caps: Caps) -> None:
        self._caps = caps
        self._streams: dict[int, asyncio.Task[Any] | None] = {}  # by slot
        self.reserved = 0  # bytes

    def __len__(self) -> int:
        return len(self._streams)

    def cancel(self) -> None:
        for task in filter(None, self._streams.values()):
            task.cancel()

    @contextmanager
    def slot(self) -> Iterator[int]:
        if len(self._streams) >= self._caps.streams:
            raise Refusal(503, f"All {self._caps.streams} streams are taken. Add a replica, or raise --max-streams.")
        slot = next(slot for slot in count() if slot not in self._streams)
        self._streams[slot] = asyncio.current_task()
        try:
            yield slot
        finally:
            del self._streams[slot]

    @contextmanager
    def reservation(self, memory: int) -> Iterator[None]:
        if self.reserved + memory > self._caps.memory:
            raise Refusal(
                503, "The buffer memory is all taken. Add a replica, raise --max-memory, or lower the mix's buffer."
            )
        self.reserved += memory
        try:
            yield
        finally:
            self.reserved -= memory
