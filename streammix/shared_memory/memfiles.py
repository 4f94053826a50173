"""Anonymous files that a worker fills, and that the trainer's process opens through /proc.

They need no space in /dev/shm, and leave nothing behind after a kill. Both sides keep a file mapped, which spares page
faults and is safe because it never shrinks. Its first byte is its status:

    FREE  the worker may fill it
    SENT  it is on its way to the trainer
    HELD  the trainer has a tensor in it; it is FREE again once that tensor is gone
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
_MFD_CLOEXEC = 1
_PR_GET_DUMPABLE = 3

_mapped: dict[str, tuple[int, memoryview]] = {}  # in the trainer's process: by path, the inode and its memory
_forks = 0  # of this process so far


def _count_fork() -> None:
    global _forks
    _forks += 1


os.register_at_fork(before=_count_fork)


def can_share() -> bool:
    """Whether the trainer can open this process's files. Once a process has changed its user, nobody can."""
    if sys.platform != "linux":
        return False
    try:
        os.close(_create())
        proc_shows_our_pid = os.readlink("/proc/self") == str(os.getpid())
        return proc_shows_our_pid and bool(ctypes.CDLL(None).prctl(_PR_GET_DUMPABLE) == 1)
    except (OSError, AttributeError):  # no /proc, or no such call
        return False


def _create() -> int:
    # Through libc, since a Python that was built for an old one, as conda's are, has no `os.memfd_create`.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"streammix-batch", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(descriptor)


class MemFile:
    """The worker's side. Only what is written takes memory."""

    def __init__(self, capacity: int) -> None:
        self._file = open(_create(), "r+b", buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._file.truncate(START + capacity)
        self.path = f"/proc/{os.getpid()}/fd/{self._file.fileno()}"
        self.capacity = capacity
        self.memory = mmap.mmap(self._file.fileno(), 0)
        self._lent: weakref.ref[np.ndarray] | None = None

    @property
    def status(self) -> int:
        return self.memory[0]

    def mark_sent(self) -> None:
        self.memory[0] = SENT

    def lend(self, size: int) -> np.ndarray:
        """The first `size` bytes of the contents, for the worker to fill."""
        contents = np.frombuffer(self.memory, np.uint8, size, START)
        self._lent = weakref.ref(contents)
        return contents

    def lent(self) -> np.ndarray | None:
        """What `lend` gave, while this process still uses it."""
        if self._lent is None:
            return None
        return self._lent()

    def write(self, data: bytes) -> None:
        end = self.memory.tell() + len(data)
        if end > len(self.memory):
            self.memory.resize(2 * end)
        self.memory.write(data)


def mapping(path: str, size: int) -> memoryview:
    """The trainer's side: a file's memory, of `size` bytes or more."""
    with open(path, "r+b", buffering=0) as file:
        stat = os.fstat(file.fileno())
        inode, memory = _mapped.get(path, (None, memoryview(b"")))
        if inode != stat.st_ino or len(memory) < size:
            # Unlike mmap, torch holds no descriptor, of which many workers would need hundreds.
            own_path = f"/proc/self/fd/{file.fileno()}"
            tensor = torch.from_file(own_path, shared=True, size=stat.st_size, dtype=torch.uint8, device="cpu")
            memory = tensor.numpy().data
            _mapped[path] = stat.st_ino, memory
    return memory


def borrowed(path: str, size: int) -> np.ndarray:
    """The trainer's side: a file's contents, with no copy. The file is FREE again once nothing refers to them."""
    memory = mapping(path, START + size)
    memory[0] = HELD
    contents = np.frombuffer(memory, np.uint8, size, START)
    weakref.finalize(contents, _give_back, memory, _forks).atexit = False
    return contents


def _give_back(memory: memoryview, forks_when_borrowed: int) -> None:
    if forks_when_borrowed == _forks:  # after a fork, another process may still be looking at the contents
        memory[0] = FREE


def unmap_batches() -> None:
    """Free the files of workers that have ended. Those of live workers are mapped again when they are next used."""
    _mapped.clear()
