"""Put a batch's tensors where the trainer will read them, with as few copies as possible."""

import weakref
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate, get_worker_info

from streammix.media.batch_allocator import stacked_already
from streammix.shared_memory.dev_shm import explaining_full_shm
from streammix.shared_memory.handover import LARGE_BYTES, current_handover, is_plain

_offered: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()  # by a first row's address


def stack(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """`torch.stack` of one dtype; in a worker, into the memory from which the trainer will read."""
    batch = stacked_already(tensors)
    if batch is None:
        batch = _view_of_offered(tensors)
    if batch is None:
        batch = _stack_by_copying(tensors)
    return batch


def offer_stacked(buffer: np.ndarray, start: int) -> None:
    """Note that one batch's own rows lie end to end from `start` on, so `stack` may take them with no copy, once."""
    _offered[buffer.ctypes.data + start] = buffer


def _view_of_offered(tensors: Sequence[torch.Tensor]) -> torch.Tensor | None:
    first = tensors[0]
    if not _offered or not first.numel():
        return None
    address = first.data_ptr()
    buffer = _offered.pop(address, None)
    if buffer is None:
        return None
    rows = buffer[address - buffer.ctypes.data :][: len(tensors) * first.nbytes]
    lie_end_to_end = [one.data_ptr() for one in tensors] == list(range(address, address + len(rows), first.nbytes))
    if not lie_end_to_end:
        return None
    if not all(one.is_contiguous() and not (one.requires_grad or one.is_conj() or one.is_neg()) for one in tensors):
        return None
    return torch.from_numpy(rows).view(first.dtype).view(len(tensors), *first.shape)


def _stack_by_copying(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    handover = current_handover()
    if handover is None:
        with explaining_full_shm():
            batch: torch.Tensor = default_collate(list(tensors))
            return batch
    first = tensors[0]
    size = len(tensors) * first.nbytes
    if size < LARGE_BYTES or not first.is_cpu or first.is_quantized:
        return torch.stack(list(tensors))
    buffer = torch.from_numpy(handover.allocate(size))
    return torch.stack(list(tensors), out=buffer.view(first.dtype).view(len(tensors), *first.shape))


def share_early(batch: Any) -> None:
    """In a plain DataLoader's worker, move the batch's tensors to /dev/shm now.

    torch would do so in its queue's thread, where a failure loses the batch and leaves the trainer waiting for it.
    """
    if get_worker_info() is not None and current_handover() is None:
        _share_tensors([batch])


def _share_tensors(values: Collection[Any]) -> None:
    may_hold_tensors = (torch.Tensor, dict, list, tuple)
    if not any(issubclass(kind, may_hold_tensors) for kind in set(map(type, values))):  # quick for lists of tokens
        return
    for value in values:
        if isinstance(value, torch.Tensor) and is_plain(value):
            value.untyped_storage().share_memory_()
        elif isinstance(value, dict):
            _share_tensors(value.values())
        elif isinstance(value, list | tuple):
            _share_tensors(value)
