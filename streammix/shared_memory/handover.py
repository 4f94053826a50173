"""Carry a batch from a worker to the trainer through reused shared memory, not through the pickle pipe.

The batch is pickled into one file, and only that file's path goes through the pipe. A large tensor has a file of its
own, into which it is stacked and from which the trainer uses it, so that it is never copied.

So {"image": a tensor of 38 MB, "label": a tensor of 2 kB} takes two files. One holds the pixels. The other holds the
pickle, with the labels and the first file's path in it.
"""

import io
import os
import pickle
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch

from streammix.errors import SampleError
from streammix.shared_memory.dev_shm import explaining_full_shm
from streammix.shared_memory.memfiles import FREE, HELD, START, MemFile, borrowed, can_share, mapping

LARGE_BYTES = 1 << 20  # a smaller tensor is copied, so that keeping it keeps no file
_MOST_FILES = 64
_MOST_HELD = 8

_handovers: dict[int, "Handover"] = {}  # each worker's, by its process id


class Handover:
    """A worker's files. There is one for as long as the process lives, since the trainer may open a file late."""

    def __init__(self) -> None:
        self._can_share = can_share()
        self._pickle_files: list[MemFile] = []
        self._tensor_files: list[MemFile] = []
        self._lock = threading.Lock()  # stages on threads may stack too
        _handovers[os.getpid()] = self

    def send(self, value: Any) -> "_CallOnUnpickle":
        """A small object for the pipe, which becomes `value` when the trainer's process unpickles it."""
        if not self._can_share:
            pickled = io.BytesIO()
            self._dump(value, pickled)
            return _CallOnUnpickle(pickle.loads, pickled.getvalue())
        file = self._free_pickle_file()
        file.mark_sent()
        file.memory.seek(START)
        self._dump(value, file)
        return _CallOnUnpickle(_load, file.path, file.memory.tell())

    def allocate(self, size: int) -> np.ndarray:
        """Bytes for a tensor: if it is large, in a file that nobody uses."""
        if size < LARGE_BYTES or not self._can_share:
            return np.empty(size, np.uint8)
        with self._lock:
            return self._allocate_in_file(size)

    def _free_pickle_file(self) -> MemFile:
        for file in self._pickle_files:
            if file.status == FREE:
                return file
        self._pickle_files.append(MemFile(0))
        return self._pickle_files[-1]

    def _allocate_in_file(self, size: int) -> np.ndarray:
        for file in self._tensor_files:
            fits = size <= file.capacity < 4 * size
            if fits and file.status == FREE and file.lent() is None:
                return file.lend(size)
        held = [file for file in self._tensor_files if file.status == HELD]
        if len(held) >= _MOST_HELD:
            self._tensor_files.remove(held[0])  # the trainer keeps its batches, and the file is now its alone
        if len(self._tensor_files) == _MOST_FILES:
            return np.empty(size, np.uint8)
        file = MemFile(1 << size.bit_length())
        self._tensor_files.append(file)
        return file.lend(size)

    def _dump(self, value: Any, file: Any) -> None:
        pickler = ForkingPickler(file, 4)
        reduce_as_torch_does = pickler.dispatch_table[torch.Tensor]

        def reduce_tensor(tensor: torch.Tensor) -> Any:
            if is_plain(tensor):
                return self._reduce(tensor)
            return reduce_as_torch_does(tensor)

        pickler.dispatch_table[torch.Tensor] = reduce_tensor
        with refusing_unpicklable():
            pickler.dump(value)

    def _reduce(self, tensor: torch.Tensor) -> tuple[Any, ...]:
        """Pickle a tensor as the path of its file, or as its bytes if it gets no file."""
        dense_strides = torch.empty_like(tensor, device="meta").stride()
        description = tensor.dtype, tuple(tensor.shape), dense_strides
        file = None
        if tensor.stride() == dense_strides:
            file = self._unsent_file_at(tensor.data_ptr())
        if file is None:
            contents = self.allocate(tensor.nbytes)
            _tensor_in(contents, *description).copy_(tensor)
            file = self._unsent_file_at(contents.ctypes.data)
            if file is None:
                return _tensor_in, (contents, *description)
        file.mark_sent()
        return _tensor_in, (_CallOnUnpickle(borrowed, file.path, tensor.nbytes), *description)

    def _unsent_file_at(self, address: int) -> MemFile | None:
        for file in self._tensor_files:
            if file.status != FREE:
                continue
            contents = file.lent()
            if contents is not None and contents.ctypes.data == address:
                return file
        return None


def current_handover() -> Handover | None:
    """This process's, if it is a worker of a `streammix.Loader`."""
    return _handovers.get(os.getpid())


def allocate_bytes(size: int) -> np.ndarray:
    """Bytes for tensors; in a worker, in the memory from which the trainer will read."""
    handover = current_handover()
    if handover is None:
        return np.empty(size, np.uint8)
    return handover.allocate(size)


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


class _CallOnUnpickle:
    """Unpickles as `function(*arguments)`."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._function = function
        self._arguments = arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._function, self._arguments


def _load(path: str, end: int) -> Any:
    memory = mapping(path, end)
    value = pickle.loads(memory[START:end])
    memory[0] = FREE
    return value


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether its bytes are all there is to send. Others are left to torch, as is one already in /dev/shm."""
    if not tensor.is_cpu or tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        return False
    return bool(tensor.numel()) and not tensor.requires_grad and not tensor.untyped_storage().is_shared()


def _tensor_in(
    contents: np.ndarray, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]
) -> torch.Tensor:
    return torch.from_numpy(contents).view(dtype).as_strided(shape, strides)
