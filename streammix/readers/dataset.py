"""Any map-style dataset as a source."""

from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np

from streammix import randomness
from streammix.errors import SampleError, StreamMixError
from streammix.hashing import derive
from streammix.order.permutations import permuted
from streammix.order.source_info import SourceInfo
from streammix.order.work import Window
from streammix.readers.reader import Chunk, Data, LaneContext, Reader


def read_items(dataset: Any, indices: list[Any]) -> list[Any]:
    """In one call where the dataset offers that."""
    if not getattr(dataset, "__getitems__", None):
        return [dataset[index] for index in indices]
    items = dataset.__getitems__(indices)
    if isinstance(items, Mapping) or len(items := list(items)) != len(indices):
        raise SampleError(
            f"{type(dataset).__name__}.__getitems__ must return a list with a sample for each of {len(indices)} "
            f"indices, but gave a {type(items).__name__} of {len(items)}."
        )
    return list(items)


def own_copy(item: Any) -> Any:
    """A dict is copied, since the mix adds `__source__` to it and the original may be served again."""
    return dict(item) if isinstance(item, Mapping) else item


class DatasetData(Data):
    def __init__(self, dataset: Any, contents: str = "", draws: bool = True) -> None:
        self.dataset, self.contents, self.draws = dataset, contents, draws

    def __repr__(self) -> str:
        return f"a {type(self.dataset).__name__} of {len(self.dataset):,}" if self.draws else repr(self.dataset)

    def info(self, counted: bool, skips: bool) -> SourceInfo:
        if not (samples := len(self.dataset)):
            raise SampleError("The dataset is empty. Leave it out of the mix.")
        return SourceInfo("counted", f"a dataset of {samples:,} samples{self.contents}", samples=samples)

    def open(self, lane_context: LaneContext, windows: Iterator[Window]) -> Reader:
        return _DatasetReader(self, lane_context, windows)


class _DatasetReader(Reader):
    def __init__(self, data: DatasetData, lane_context: LaneContext, windows: Iterator[Window]) -> None:
        self._data, self._lane_context, self._windows = data, lane_context, windows
        self._window: Window | None = None
        self._indices = np.zeros(0, np.int64)

    def read(self, most: int) -> Chunk | None:
        if self._window is None or not len(self._indices):
            if (window := next(self._windows, None)) is None:
                return None
            self._window, work, lane_context = window, window.work, self._lane_context
            places = np.arange(work.start, work.stop)[work.first : work.last]
            self._indices = permuted(
                places, lane_context.state.layout.units, derive(lane_context.seed, "pass", work.pass_number)
            )
        indices, self._indices = self._indices[:most].tolist(), self._indices[most:]
        try:
            with nullcontext() if self._data.draws else randomness.aside():
                items = read_items(self._data.dataset, indices) if indices else []
        except (StreamMixError, MemoryError):
            raise
        except Exception as error:
            raise SampleError(f"the dataset failed on one of the indices {indices} ({error!r}).") from error
        return Chunk(self._window, [own_copy(item) for item in items], indices)
