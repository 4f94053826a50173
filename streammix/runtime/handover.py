"""Carry a batch from a worker to the trainer through reused shared memory, not through the pickle pipe.

The batch is pickled into one file. A large tensor has a file of its own, into which it is stacked and from which the
trainer uses it, so that it is never copied.
"""

import errno
import io
import os
import pickle
import threading
import weakref
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate, get_worker_info

from streammix.errors import ConfigError, SampleError
from streammix.media.batch_allocator import stacked_already
from streammix.runtime.memfiles import FREE, HELD, SENT, START, MemFile, borrowed, can_share, mapping, unmap_batches

__all__ = [
    "Handover",
    "explaining_full_shm",
    "explaining_no_room_for_locks",
    "offer_stacked",
    "refusing_unpicklable",
    "room_for",
    "share_early",
    "stack",
    "unmap_batches",
]

_LARGE = 1 << 20  # a smaller tensor is copied, so that keeping it keeps no file
_MOST_FILES, _MOST_HELD = 64, 8
_ENLARGE_SHM = "Enlarge it (docker run --shm-size=8g; in Kubernetes, an emptyDir with medium: Memory)"

_handovers: dict[int, "Handover"] = {}  # each worker's, by its process id
_offered: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()  # by a first row's address


class Handover:
    """One for each worker process, for as long as that lives, since a ticket may be collected late."""

    def __init__(self) -> None:
        self._shared = can_share()
        self._pickles: list[MemFile] = []
        self._tensors: list[MemFile] = []
        self._lock = threading.Lock()  # stages on threads may stack too
        _handovers[os.getpid()] = self

    def send(self, value: Any) -> "_Ticket":
        if not self._shared:
            self._dump(value, piped := io.BytesIO())
            return _Ticket(pickle.loads, (piped.getvalue(),))
        file = next((file for file in self._pickles if file.turn == FREE), None)
        if file is None:
            self._pickles.append(file := MemFile(0))
        file.memory[0] = SENT
        file.memory.seek(START)
        self._dump(value, file)
        return _Ticket(_collect, (file.path, file.memory.tell()))

    def room(self, size: int) -> np.ndarray:
        """Bytes for a tensor: if it is large, in a file that nobody uses."""
        if size < _LARGE or not self._shared:
            return np.empty(size, np.uint8)
        with self._lock:
            return self._room_in_file(size)

    def _room_in_file(self, size: int) -> np.ndarray:
        for file in self._tensors:
            if size <= file.room < 4 * size and file.turn == FREE and file.lent() is None:
                return file.lend(size)
        if len(held := [file for file in self._tensors if file.turn == HELD]) >= _MOST_HELD:
            self._tensors.remove(held[0])  # the trainer keeps its batches, and the file is now its alone
        if len(self._tensors) == _MOST_FILES:
            return np.empty(size, np.uint8)
        self._tensors.append(file := MemFile(1 << size.bit_length()))
        return file.lend(size)

    def _dump(self, value: Any, file: Any) -> None:
        pickler = ForkingPickler(file, 4)
        torchs = pickler.dispatch_table[torch.Tensor]
        pickler.dispatch_table[torch.Tensor] = lambda one: self._reduce(one) if _is_plain(one) else torchs(one)
        with refusing_unpicklable():
            pickler.dump(value)

    def _reduce(self, tensor: torch.Tensor) -> tuple[Any, ...]:
        form = tensor.dtype, tuple(tensor.shape), torch.empty_like(tensor, device="meta").stride()
        if tensor.stride() != form[2] or not (file := self._unsent_file_at(tensor.data_ptr())):
            _tensor_in(contents := self.room(tensor.nbytes), *form).copy_(tensor)
            if not (file := self._unsent_file_at(contents.ctypes.data)):
                return _tensor_in, (contents, *form)
        file.memory[0] = SENT
        return _tensor_in, (_Ticket(borrowed, (file.path, tensor.nbytes)), *form)

    def _unsent_file_at(self, address: int) -> MemFile | None:
        lent = ((file, file.lent()) for file in self._tensors if file.turn == FREE)
        return next((file for file, contents in lent if contents is not None and contents.ctypes.data == address), None)


def room_for(size: int) -> np.ndarray:
    """Bytes for tensors; in a worker, in the memory from which the trainer will read."""
    handover = _handovers.get(os.getpid())
    return handover.room(size) if handover else np.empty(size, np.uint8)


def offer_stacked(room: np.ndarray, start: int) -> None:
    """One batch's own rows lie end to end from `start` on, so `stack` may take them as they lie, once."""
    _offered[room.ctypes.data + start] = room


def _as_they_lie(tensors: Sequence[torch.Tensor]) -> torch.Tensor | None:
    first = tensors[0]
    if not (_offered and first.numel()) or (room := _offered.pop(address := first.data_ptr(), None)) is None:
        return None
    rows = room[address - room.ctypes.data :][: len(tensors) * first.nbytes]
    if [one.data_ptr() for one in tensors] != list(range(address, address + len(rows), first.nbytes)):
        return None
    if not all(one.is_contiguous() and not (one.requires_grad or one.is_conj() or one.is_neg()) for one in tensors):
        return None
    return torch.from_numpy(rows).view(first.dtype).view(len(tensors), *first.shape)


def stack(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """`torch.stack` of one dtype; in a worker, into the memory from which the trainer will read."""
    if (stacked := stacked_already(tensors)) is not None or (stacked := _as_they_lie(tensors)) is not None:
        return stacked
    first = tensors[0]
    if not (handover := _handovers.get(os.getpid())):
        with explaining_full_shm():
            batch: torch.Tensor = default_collate(list(tensors))
            return batch
    if len(tensors) * first.nbytes < _LARGE or not first.is_cpu or first.is_quantized:
        return torch.stack(list(tensors))
    room = torch.from_numpy(handover.room(len(tensors) * first.nbytes))
    return torch.stack(list(tensors), out=room.view(first.dtype).view(len(tensors), *first.shape))


@contextmanager
def refusing_unpicklable() -> Iterator[None]:
    """For pickling in the worker's own thread. torch's queue would hang on a batch that cannot be pickled."""
    try:
        with explaining_full_shm():
            yield
    except (pickle.PicklingError, TypeError, AttributeError, RecursionError) as error:
        raise SampleError(
            f"A batch cannot be sent from its worker ({error}). Keep open files, generators, lambdas and values that "
            "are nested hundreds deep out of samples, or use num_workers=0."
        ) from error


@contextmanager
def explaining_full_shm() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "/torch_" not in str(error) or "No space left" not in str(error):
            raise
        raise ConfigError(
            f"/dev/shm has no room for the tensors that torch passes from a worker. {_ENLARGE_SHM}, or use "
            "streammix.Loader, which passes none there unless a collate_fn calls torch's default_collate: "
            "streammix.Collate() does that work."
        ) from error


@contextmanager
def explaining_no_room_for_locks() -> Iterator[None]:
    """For the start of a DataLoader's workers. Each lock of their queues takes a page of /dev/shm."""
    try:
        yield
    except OSError as error:
        if error.errno != errno.ENOSPC or error.filename is not None:
            raise
        raise ConfigError(
            f"/dev/shm is full, and workers need some kB there for their locks. {_ENLARGE_SHM}, delete what ended "
            "programs have left in it, or use num_workers=0."
        ) from error


def share_early(batch: Any) -> None:
    """In a plain DataLoader's worker, move the batch's tensors to /dev/shm now.

    torch would do so in its queue's thread, where a failure loses the batch and leaves the trainer waiting for it.
    """
    if get_worker_info() is not None and os.getpid() not in _handovers:
        _share_tensors([batch])


def _share_tensors(values: Collection[Any]) -> None:
    may_hold_tensors = (torch.Tensor, dict, list, tuple)
    if not any(issubclass(kind, may_hold_tensors) for kind in set(map(type, values))):  # quick for lists of tokens
        return
    for value in values:
        if isinstance(value, torch.Tensor) and _is_plain(value):
            value.untyped_storage().share_memory_()
        elif isinstance(value, dict):
            _share_tensors(value.values())
        elif isinstance(value, list | tuple):
            _share_tensors(value)


class _Ticket:
    """Turns into what it stands for when the trainer's process unpickles it."""

    def __init__(self, *weight_schedule: Any) -> None:
        self._weight_schedule = weight_schedule

    def __reduce__(self) -> tuple[Any, ...]:
        return self._weight_schedule


def _collect(path: str, end: int) -> Any:
    memory = mapping(path, end)
    value = pickle.loads(memory[START:end])
    memory[0] = FREE
    return value


def _is_plain(tensor: torch.Tensor) -> bool:
    """The rest is left to torch, as is a tensor that it has put in /dev/shm already."""
    if not tensor.is_cpu or tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        return False
    return bool(tensor.numel()) and not tensor.requires_grad and not tensor.untyped_storage().is_shared()


def _tensor_in(
    contents: np.ndarray, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]
) -> torch.Tensor:
    return torch.from_numpy(contents).view(dtype).as_strided(shape, strides)
