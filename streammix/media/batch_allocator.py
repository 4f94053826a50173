"""Decode images straight into the memory of their batch, so that stacking them copies nothing.

Say that the last batch's "image" was stacked from exactly the 256 images that were decoded for it, in their order. Then
the next batch's images are decoded into the rows of one block [256, 3, 224, 224], and that block is the stacked tensor.

After any other use of the images, such as by a filter, a pool or a `collate_fn`, each gets memory of its own, so that
keeping one keeps no others.
"""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch

Shape = tuple[int, ...]


@dataclass
class _Column:
    """The images of one field and shape in one batch."""

    shape: Shape
    block: np.ndarray | None  # whose rows they are, if they share one
    addresses: list[int] = field(default_factory=list)
    was_stacked: bool = False  # from exactly these images, in this order


class BatchAllocator:
    """Entered for each batch, it gives the decoder its memory. `allocate(size)` gives the bytes for a block."""

    def __init__(self, allocate: Callable[[int], np.ndarray]) -> None:
        self._allocate = allocate
        self._columns: dict[tuple[str, Shape], _Column] = {}
        self._expected_rows: dict[str, int] = {}  # by field, from the last batch
        self._outer: BatchAllocator | None = None  # a source may itself run a mix

    def __enter__(self) -> None:
        self._outer = _current.allocator
        _current.allocator = self

    def __exit__(self, *_: object) -> None:
        _current.allocator = self._outer
        self._expected_rows = {
            name: len(column.addresses) for (name, _), column in self._columns.items() if column.was_stacked
        }
        self._columns = {}

    def image(self, name: str, shape: Shape) -> np.ndarray:
        column = self._columns.get((name, shape))
        if column is None:
            column = self._columns[name, shape] = self._new_column(name, shape)
        row = len(column.addresses)
        if column.block is not None and row == len(column.block):
            column.block = None  # there are more images than last time, so the block cannot be the batch
        image = np.empty(shape, np.uint8) if column.block is None else column.block[row]
        column.addresses.append(image.ctypes.data)
        return image

    def batch_of(self, images: Sequence[torch.Tensor]) -> torch.Tensor | None:
        first = images[0]
        for column in self._columns.values():
            if column.was_stacked or column.shape != first.shape or first.dtype != torch.uint8:
                continue
            addresses = [image.data_ptr() for image in images if image.is_contiguous()]
            column.was_stacked = len(addresses) == len(images) and addresses == column.addresses
            if column.was_stacked and column.block is not None:
                return torch.from_numpy(column.block[: len(images)])
        return None

    def _new_column(self, name: str, shape: Shape) -> _Column:
        rows = self._expected_rows.pop(name, 0)
        if not rows:
            return _Column(shape, None)
        return _Column(shape, self._allocate(rows * math.prod(shape)).reshape(rows, *shape))


class _ThreadState(threading.local):
    allocator: BatchAllocator | None = None


_current = _ThreadState()


@contextmanager
def no_allocator() -> Iterator[None]:
    """A context for decoding images that may be kept beyond the batch that is being made."""
    outer = _current.allocator
    _current.allocator = None
    try:
        yield
    finally:
        _current.allocator = outer


def empty_image(name: str, shape: Shape) -> np.ndarray:
    """Memory for the field of that name in the next sample."""
    allocator = _current.allocator
    if allocator is None:
        return np.empty(shape, np.uint8)
    return allocator.image(name, shape)


def stacked_already(tensors: Sequence[torch.Tensor]) -> torch.Tensor | None:
    """The batch of these tensors of one shape and type, if they were written into one."""
    allocator = _current.allocator
    if allocator is None:
        return None
    return allocator.batch_of(tensors)
