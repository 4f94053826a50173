"""Let decoded images lie where their batch will, so that stacking them copies nothing.

While a batch is drawn and collated, a tray gives the decoder its memory. If the last batch was stacked from exactly the
images that were decoded for it, the tray lays the next ones out as the rows of one block. Any other use of them, such
as a filter, a pool or a `collate_fn`, leaves each in memory of its own, so that keeping one keeps no others.
"""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch

_current = threading.local()


@dataclass
class _Pile:
    """The images of one field and shape in one batch."""

    shape: tuple[int, ...]
    block: np.ndarray | None
    addresses: list[int] = field(default_factory=list)
    stacked: bool = False


class BatchAllocator:
    """`room(size)` gives the bytes for a batch."""

    def __init__(self, room: Callable[[int], np.ndarray]) -> None:
        self._room = room
        self._piles: dict[tuple[str, tuple[int, ...]], _Pile] = {}
        self._expected: dict[str, int] = {}  # by field, how many images were stacked as they came in the last batch

    @contextmanager
    def for_batch(self) -> Iterator[None]:
        outer, _current.allocator = getattr(_current, "allocator", None), self  # a source may itself run a mix
        try:
            yield
        finally:
            _current.allocator, piles, self._piles = outer, self._piles, {}
            self._expected = {name: len(pile.addresses) for (name, _), pile in piles.items() if pile.stacked}

    def image(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        if (pile := self._piles.get((name, shape))) is None:
            rows = self._expected.pop(name, 0)
            block = self._room(rows * math.prod(shape)).reshape(rows, *shape) if rows else None
            pile = self._piles[name, shape] = _Pile(shape, block)
        if pile.block is not None and len(pile.addresses) == len(pile.block):
            pile.block = None
        image = np.empty(shape, np.uint8) if pile.block is None else pile.block[len(pile.addresses)]
        pile.addresses.append(image.ctypes.data)
        return image

    def batch_of(self, images: Sequence[torch.Tensor]) -> torch.Tensor | None:
        for pile in self._piles.values():
            if not pile.stacked and pile.shape == images[0].shape and images[0].dtype == torch.uint8:
                pile.stacked = pile.addresses == [image.is_contiguous() and image.data_ptr() for image in images]
                if pile.stacked and pile.block is not None:
                    return torch.from_numpy(pile.block[: len(images)])
        return None


@contextmanager
def no_allocator() -> Iterator[None]:
    """For images that may be kept beyond the batch that is being made."""
    outer, _current.allocator = getattr(_current, "allocator", None), None
    try:
        yield
    finally:
        _current.allocator = outer


def empty_image(name: str, shape: tuple[int, ...]) -> np.ndarray:
    """For the field of that name in the next sample."""
    allocator: BatchAllocator | None = getattr(_current, "allocator", None)
    return allocator.image(name, shape) if allocator else np.empty(shape, np.uint8)


def stacked_already(tensors: Sequence[torch.Tensor]) -> torch.Tensor | None:
    """The batch of these tensors of one shape and type, if they were written into one."""
    allocator: BatchAllocator | None = getattr(_current, "allocator", None)
    return allocator.batch_of(tensors) if allocator else None
