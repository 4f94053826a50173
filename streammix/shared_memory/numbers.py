"""Numbers and bytes in shared memory, since persistent workers never see a plain attribute change."""

import fcntl
import multiprocessing
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.context import get_spawning_popen
from typing import Any

from streammix.internals.sharedctypes import descriptor_of

_LENGTH_BYTES = 4

_threads_lock = threading.RLock()  # a lock on a file keeps only other processes out


def _renew_lock() -> None:
    """In a forked child, where a thread that no longer exists may hold it."""
    global _threads_lock
    _threads_lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


class SharedNumbers:
    """An array of 64-bit integers."""

    def __init__(self, size_or_values: int | Sequence[int] = 1) -> None:
        self._cells = multiprocessing.RawArray("q", size_or_values)

    def __reduce_ex__(self, protocol: Any) -> Any:
        # Shared memory can be pickled only for a process that is starting. Any other copy is independent.
        if get_spawning_popen():
            return super().__reduce_ex__(protocol)
        return SharedNumbers, (self._cells[:],)

    def __getitem__(self, index: int) -> int:
        return int(self._cells[index])

    def __setitem__(self, index: int, value: int) -> None:
        self._cells[index] = value

    def read(self, start: int, stop: int) -> tuple[int, ...]:
        return tuple(self._cells[start:stop])

    def write(self, start: int, values: Sequence[int]) -> None:
        self._cells[start : start + len(values)] = values


class SharedBytes:
    """Up to `size` bytes. Call `read` and `write` within `locked()`."""

    def __init__(self, size: int, content: bytes) -> None:
        self._size = size
        self._cells: Any = multiprocessing.RawArray("c", _LENGTH_BYTES + size)
        self.write(content)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if get_spawning_popen():
            return super().__reduce_ex__(protocol)
        with self.locked():
            return SharedBytes, (self._size, self.read())

    def copy(self) -> "SharedBytes":
        with self.locked():
            return SharedBytes(self._size, self.read())

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Unlike multiprocessing's locks, it works under every start method, and a killed process lets go of it."""
        descriptor = descriptor_of(self._cells)
        with _threads_lock:
            fcntl.lockf(descriptor, fcntl.LOCK_EX)
            try:
                yield
            finally:
                fcntl.lockf(descriptor, fcntl.LOCK_UN)

    def read(self) -> bytes:
        length = int.from_bytes(self._cells[:_LENGTH_BYTES])
        return bytes(self._cells[_LENGTH_BYTES : _LENGTH_BYTES + length])

    def write(self, content: bytes) -> None:
        self._cells.raw = len(content).to_bytes(_LENGTH_BYTES) + content
