"""Reusable buffers for the raw bytes that a worker has read ahead.

An `Arena` hands out one `Room`, a large buffer, for each group of blocks that is read and shuffled together. Samples
stay there until they are served. Reusing the buffers spares the reads their page faults. And a sample is copied only
once, into memory that is still in the CPU's cache, which takes a third of the time.
"""

import mmap
import threading
import weakref
from collections import deque
from contextlib import suppress

import numpy as np

_ALIGNMENT = 512  # so that a room of tar blocks is one array of records


class Room:
    """A buffer from which reads claim consecutive parts. Threads may share it."""

    def __init__(self, memory: mmap.mmap, lease: memoryview) -> None:
        self.memory = memory  # a slice of it is a copy, as bytes
        self._rest = self.whole = lease
        self._lock = threading.Lock()

    def claim(self, size: int) -> memoryview | None:
        """The next `size` bytes, or None if they do not fit."""
        padded = size + -size % _ALIGNMENT
        with self._lock:
            if size > len(self._rest):
                return None
            claimed, self._rest = self._rest[:size], self._rest[padded:]
        return claimed

    def offset_of(self, claimed: memoryview) -> int:
        return np.asarray(claimed).ctypes.data - np.asarray(self.whole).ctypes.data


class Arena:
    """A room's memory comes back once the room and all views into it are gone, so nothing in use is overwritten."""

    def __init__(self) -> None:
        self._free: deque[mmap.mmap] = deque(maxlen=2)

    def room(self, size: int) -> Room:
        memory = self._free.pop() if self._free else None
        if memory is None or len(memory) != size:
            memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)  # anonymous, so only what is touched is resident
            with suppress(AttributeError, OSError):  # not every system has huge pages
                memory.madvise(mmap.MADV_HUGEPAGE)
        lease = np.frombuffer(memory, np.uint8)
        weakref.finalize(lease, self._free.append, memory).atexit = False
        return Room(memory, lease.data)


def keep_freed_batches() -> None:
    """Make glibc keep the memory of freed batches for the next ones.

    By default it hands a freed batch back to the kernel, and faulting that in again costs more than filling it. Once it
    has seen a block of 31 MiB freed, it keeps twice as much. The pages of this block are never touched.
    """
    bytes(31 << 20)
