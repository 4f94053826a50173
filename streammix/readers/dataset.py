"""Any map-style dataset as a source."""

import os
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np

from streammix import randomness
from streammix.errors import SampleError, StreamMixError
from streammix.hashing import derive, digest
from streammix.integers import Numbers
from streammix.order.permutations import permuted
from streammix.order.source_info import SourceInfo
from streammix.order.work import Window, WorkRange
from streammix.readers.reader import PREFILTERED_OUT, Chunk, Data, LaneContext, Reader

_ITEMS_MARKED = 64


def read_items(dataset: Any, indices: list[Any]) -> list[Any]:
    """The items at these indices, in one call where the dataset offers that."""
    if not getattr(dataset, "__getitems__", None):
        return [dataset[index] for index in indices]
    items = dataset.__getitems__(indices)
    if not isinstance(items, Mapping):
        items = list(items)
    if not isinstance(items, list) or len(items) != len(indices):
        raise SampleError(
            f"{type(dataset).__name__}.__getitems__ must return a list with a sample for each of {len(indices)} "
            f"indices, but gave a {type(items).__name__} of {len(items)}."
        )
    return items


def own_copy(item: Any) -> Any:
    """A dict is copied, since the mix adds `__source__` to it and the original may be served again."""
    if isinstance(item, Mapping):
        return dict(item)
    return item


def _mark_of(dataset: Any) -> str:
    """A list or tuple is known by a few of its items. Those of other datasets may be random, or costly."""
    if type(dataset) not in (list, tuple, range):
        return ""
    places = np.unique(np.linspace(0, len(dataset) - 1, _ITEMS_MARKED).astype(int)).tolist()
    return digest(ascii([_plain_part(dataset[place], depth=3) for place in places]))


def _plain_part(item: Any, depth: int) -> Any:
    """As much of an item as reads the same in every process. Of a path that is its name, since folders move."""
    if isinstance(item, os.PathLike):
        item = os.fspath(item)
    if isinstance(item, str) and os.path.isabs(item):
        return os.path.basename(item)
    if isinstance(item, np.generic):
        return item.item()
    if isinstance(item, str | bytes | int | float):
        return item
    if depth and isinstance(item, dict):
        return sorted(ascii(_plain_part(value, depth - 1)) for value in item.values())
    if depth and isinstance(item, list | tuple):
        return [_plain_part(value, depth - 1) for value in islice(item, _ITEMS_MARKED)]
    return None


class DatasetData(Data):
    """A dataset with `__len__` and `__getitem__`.

    Args:
        contents: what the fingerprint says of it besides its length.
        draws: see `Data`. False for a dataset of our own.
    """

    def __init__(self, dataset: Any, contents: str = "", draws: bool = True) -> None:
        self.dataset = dataset
        self.contents = contents
        self.draws = draws

    def __repr__(self) -> str:
        if self.draws:
            return f"a {type(self.dataset).__name__} of {len(self.dataset):,}"
        return repr(self.dataset)

    def info(self, counted: bool, skips: bool) -> SourceInfo:
        samples = len(self.dataset)
        if not samples:
            raise SampleError("The dataset is empty. Leave it out of the mix.")
        return SourceInfo(
            "counted", f"a dataset of {samples:,} samples{self.contents}", samples=samples, mark=_mark_of(self.dataset)
        )

    def open(self, context: LaneContext, windows: Iterator[Window]) -> Reader:
        return DatasetReader(self, context, windows)


class DatasetReader(Reader):
    def __init__(self, data: DatasetData, context: LaneContext, windows: Iterator[Window]) -> None:
        self._data = data
        self._context = context
        self._windows = windows
        self._window: Window | None = None
        self._indices: Numbers = np.zeros(0, np.int64)  # what is left of the window
        self._rejected: set[int] = set()  # of those, by the source's split

    def read(self, most: int) -> Chunk | None:
        if self._window is None or not len(self._indices):
            window = next(self._windows, None)
            if window is None:
                return None
            self._window = window
            self._indices = self._indices_of(window.work)
            self._rejected = self._rejected_in(window)
        indices = self._indices[:most].tolist()
        self._indices = self._indices[most:]
        try:
            items = self._prefiltered_items_at(indices)
        except (StreamMixError, MemoryError):
            raise
        except Exception as error:
            raise SampleError(f"the dataset failed on one of the indices {indices} ({error!r}).") from error
        return Chunk(self._window, [own_copy(item) for item in items], indices)

    def _indices_of(self, work: WorkRange) -> Numbers:
        places = np.arange(work.start, work.stop)[work.first : work.last]
        seed = derive(self._context.seed, "pass", work.pass_number)
        return permuted(places, self._context.state.layout.units, seed)

    def _rejected_in(self, window: Window) -> set[int]:
        prefilter = self._context.prefilter
        if prefilter is None:
            return set()
        heads: list[dict[str, Any]] = [{"__key__": index, "__url__": None} for index in self._indices.tolist()]
        return {heads[place]["__key__"] for place in prefilter.rejected(heads, window)}

    def _prefiltered_items_at(self, indices: list[int]) -> list[Any]:
        """The dataset is not asked for those that are rejected."""
        if not self._rejected:
            return self._items_at(indices)
        kept = iter(self._items_at([index for index in indices if index not in self._rejected]))
        return [{PREFILTERED_OUT: True} if index in self._rejected else next(kept) for index in indices]

    def _items_at(self, indices: list[int]) -> list[Any]:
        if not indices:
            return []
        if self._data.draws:
            return read_items(self._data.dataset, indices)
        with randomness.aside():
            return read_items(self._data.dataset, indices)
