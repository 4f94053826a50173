"""Reusable buffers for the raw bytes that a worker has read ahead.

An `Arena` hands out one large `ArenaBuffer` for each group of blocks that is read and shuffled together. Samples stay
there until they are served. Reusing the buffers spares the reads their page faults. And a sample is copied only once,
into memory that is still in the CPU's cache, which takes a third of the time.
"""

import mmap
import threading
import weakref
from collections import deque
from contextlib import suppress

import numpy as np

_ALIGNMENT = 512  # so that a buffer of tar blocks is one array of records


class ArenaBuffer:
    """A buffer from which reads claim consecutive parts. Threads may share it."""

    def __init__(self, memory: mmap.mmap, view: memoryview) -> None:
        self.memory = memory  # a slice of it is a copy, as bytes
        self.view = view  # of all of it
        self._unclaimed = view
        self._lock = threading.Lock()

    def claim(self, size: int) -> memoryview | None:
        """The next `size` bytes, or None if they do not fit."""
        padded = size + -size % _ALIGNMENT
        with self._lock:
            if size > len(self._unclaimed):
                return None
            claimed = self._unclaimed[:size]
            self._unclaimed = self._unclaimed[padded:]
        return claimed

    def offset_of(self, claimed: memoryview) -> int:
        return np.asarray(claimed).ctypes.data - np.asarray(self.view).ctypes.data


class Arena:
    """A buffer's memory comes back once the buffer and all views into it are gone, so nothing in use is overwritten."""

    def __init__(self) -> None:
        self._free: deque[mmap.mmap] = deque(maxlen=2)

    def allocate(self, size: int) -> ArenaBuffer:
        memory = self._memory(size)
        lease = np.frombuffer(memory, np.uint8)  # every view keeps it alive
        weakref.finalize(lease, self._free.append, memory).atexit = False
        return ArenaBuffer(memory, lease.data)

    def _memory(self, size: int) -> mmap.mmap:
        if self._free:
            memory = self._free.pop()
            if len(memory) == size:
                return memory
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)  # anonymous, so only what is touched is resident
        with suppress(AttributeError, OSError):  # not every system has huge pages
            memory.madvise(mmap.MADV_HUGEPAGE)
        return memory


def keep_freed_batches() -> None:
    """Make glibc keep the memory of freed batches for the next ones.

    By default it hands a freed batch back to the kernel, and faulting that in again costs more than filling it. Once it
    has seen a block of 31 MiB freed, it keeps twice as much. The pages of this block are never touched.
    """
    bytes(31 << 20)
