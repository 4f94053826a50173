"""Carry a batch from a worker to the trainer through reused shared memory, not through the pickle pipe.

The worker pickles into an anonymous file, which the trainer's process opens through /proc. That needs no room in
/dev/shm, and leaves nothing behind after a kill. A file's first byte says whether it is still unread. Both sides keep
the file mapped, which halves the cost of the two copies and is safe because it never shrinks.
"""

import ctypes
import mmap
import os
import pickle
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from streammix.errors import SampleError

_UNREAD, _READ = b"\1", b"\0"
_MFD_CLOEXEC, _PR_GET_DUMPABLE = 1, 3

_mapped: dict[tuple[str, int], memoryview] = {}  # in the trainer's process, by path and inode


class _Ticket:
    """Turns back into the value when the trainer's process unpickles it."""

    def __init__(self, *recipe: Any) -> None:
        self._recipe = recipe

    def __reduce__(self) -> tuple[Any, ...]:
        return self._recipe


def _collect(path: str, size: int) -> Any:
    with open(path, "r+b", buffering=0) as file:
        status = os.fstat(file.fileno())
        memory = _mapped.get((path, status.st_ino))
        if memory is None or len(memory) < size:
            # Unlike mmap, torch holds no descriptor, of which many workers would need hundreds.
            own = f"/proc/self/fd/{file.fileno()}"
            tensor = torch.from_file(own, shared=True, size=status.st_size, dtype=torch.uint8, device="cpu")
            memory = _mapped[path, status.st_ino] = tensor.numpy().data
        value = pickle.loads(memory[1:size])
        file.write(_READ)
    return value


def unmap_batches() -> None:
    """Free the files of workers that have ended. Those of live workers are mapped again when they are next used."""
    _mapped.clear()


@contextmanager
def refusing_unpicklable() -> Iterator[None]:
    """For pickling in the worker's own thread. torch's queue would hang on a batch that cannot be pickled."""
    try:
        yield
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise SampleError(
            f"A batch cannot be sent from its worker ({error}). Keep open files, generators and lambdas out of "
            "samples, or use num_workers=0."
        ) from error


def _anonymous_file() -> int:
    """By way of libc, since a Python that was built for an old one, as conda's are, has no `os.memfd_create`."""
    if (descriptor := ctypes.CDLL(None, use_errno=True).memfd_create(b"streammix-batch", _MFD_CLOEXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(descriptor)


def _can_share() -> bool:
    """Whether the trainer can open this process's files. Once a process has changed its user, nobody can."""
    if sys.platform != "linux":
        return False
    try:
        os.close(_anonymous_file())
        return os.readlink("/proc/self") == str(os.getpid()) and bool(ctypes.CDLL(None).prctl(_PR_GET_DUMPABLE) == 1)
    except (OSError, AttributeError):  # no /proc, or no such call
        return False


class _File:
    def __init__(self) -> None:
        self.descriptor = _anonymous_file()
        os.ftruncate(self.descriptor, mmap.PAGESIZE)
        self.memory = mmap.mmap(self.descriptor, 0)

    def write(self, data: bytes) -> None:
        if (end := self.memory.tell() + len(data)) > len(self.memory):
            self.memory.resize(2 * end)  # only what is written takes memory
        self.memory.write(data)


class Handover:
    """It must live as long as its worker process, since a ticket may be collected late."""

    def __init__(self) -> None:
        self._files: list[_File] = []
        self._shared = _can_share()

    def send(self, value: Any) -> _Ticket:
        if not self._shared:
            with refusing_unpicklable():
                return _Ticket(pickle.loads, (bytes(ForkingPickler.dumps(value)),))
        file = next((file for file in self._files if os.pread(file.descriptor, 1, 0) == _READ), None)
        if file is None:
            self._files.append(file := _File())
        file.memory.seek(0)
        file.write(_UNREAD)
        with refusing_unpicklable():
            ForkingPickler(file, 4).dump(value)
        return _Ticket(_collect, (f"/proc/{os.getpid()}/fd/{file.descriptor}", file.memory.tell()))
