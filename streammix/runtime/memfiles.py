"""Anonymous files that a worker fills, and that the trainer's process opens through /proc.

They need no room in /dev/shm, and leave nothing behind after a kill. A file's first byte says whose turn it is. Both
sides keep it mapped, which spares page faults and is safe because it never shrinks.
"""

import ctypes
import mmap
import os
import sys
import weakref

import numpy as np
import torch

FREE, SENT, HELD = 0, 1, 2
START = 64  # of the contents, aligned for any tensor
_MFD_CLOEXEC, _PR_GET_DUMPABLE = 1, 3

_mapped: dict[str, tuple[int, memoryview]] = {}  # in the trainer's process: by path, the inode and its memory
_forks: list[None] = []
os.register_at_fork(before=lambda: _forks.append(None))


def can_share() -> bool:
    """Whether the trainer can open this process's files. Once a process has changed its user, nobody can."""
    if sys.platform != "linux":
        return False
    try:
        os.close(_create())
        return os.readlink("/proc/self") == str(os.getpid()) and bool(ctypes.CDLL(None).prctl(_PR_GET_DUMPABLE) == 1)
    except (OSError, AttributeError):  # no /proc, or no such call
        return False


def _create() -> int:
    """By way of libc, since a Python that was built for an old one, as conda's are, has no `os.memfd_create`."""
    if (descriptor := ctypes.CDLL(None, use_errno=True).memfd_create(b"streammix-batch", _MFD_CLOEXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(descriptor)


class MemFile:
    """The worker's side. Only what is written takes memory."""

    def __init__(self, room: int) -> None:
        self._file = open(_create(), "r+b", buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._file.truncate(START + room)
        self.path = f"/proc/{os.getpid()}/fd/{self._file.fileno()}"
        self.room = room
        self.memory = mmap.mmap(self._file.fileno(), 0)
        self._lent: weakref.ref[np.ndarray] | None = None

    @property
    def turn(self) -> int:
        return self.memory[0]

    def lent(self) -> np.ndarray | None:
        """What `lend` gave, while this process still uses it."""
        return None if self._lent is None else self._lent()

    def lend(self, size: int) -> np.ndarray:
        self._lent = weakref.ref(contents := np.frombuffer(self.memory, np.uint8, size, START))
        return contents

    def write(self, data: bytes) -> None:
        if (end := self.memory.tell() + len(data)) > len(self.memory):
            self.memory.resize(2 * end)
        self.memory.write(data)


def mapping(path: str, size: int) -> memoryview:
    """The trainer's side: a file's memory, of `size` bytes or more."""
    with open(path, "r+b", buffering=0) as file:
        status = os.fstat(file.fileno())
        inode, memory = _mapped.get(path, (None, memoryview(b"")))
        if inode != status.st_ino or len(memory) < size:
            # Unlike mmap, torch holds no descriptor, of which many workers would need hundreds.
            own = f"/proc/self/fd/{file.fileno()}"
            memory = (
                torch.from_file(own, shared=True, size=status.st_size, dtype=torch.uint8, device="cpu").numpy().data
            )
            _mapped[path] = status.st_ino, memory
    return memory


def borrowed(path: str, size: int) -> np.ndarray:
    """The trainer's side: a file's contents where they lie. It is the worker's turn once nothing refers to them."""
    memory = mapping(path, START + size)
    memory[0] = HELD
    contents = np.frombuffer(memory, np.uint8, size, START)
    weakref.finalize(contents, _give_back, memory, len(_forks)).atexit = False
    return contents


def _give_back(memory: memoryview, forks: int) -> None:
    if forks == len(_forks):  # or another process may still be looking at them
        memory[0] = FREE


def unmap_batches() -> None:
    """Free the files of workers that have ended. Those of live workers are mapped again when they are next used."""
    _mapped.clear()
