"""Read the dataset of an `Indexed` source.

Unlike a bare dataset in a mix, it may feed pools and packed rows, whose items a resume makes again in another batch. So
what an item draws from the global generators follows from its pass and its index, and not from its batch.
"""

import errno
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from streammix import randomness
from streammix.errors import SampleError, StorageError, StreamMixError
from streammix.hashing import derive
from streammix.integers import Numbers
from streammix.order.work import Window, WorkRange
from streammix.readers.dataset import DatasetData, DatasetReader, read_items
from streammix.readers.reader import LaneContext, Reader
from streammix.storage.faults import describe, is_transient, lacks_credentials, names_of

_CHANGEABLE = frozenset((dict, list, tuple, np.ndarray, torch.Tensor))
# A disk, a mount, the network or the process has failed, whichever item is asked for.
_ERRNOS_OF_AN_OUTAGE = {
    *(errno.EIO, errno.ESTALE, errno.ENOTCONN, errno.ENODEV),
    *(errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH),
    *(errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOSPC),
}


class _Failure(NamedTuple):
    """Stands for an item that could not be read, until `checked_item` raises its error in the item's turn."""

    error: Exception


def checked_item(item: Any) -> Any:
    """The source's first stage, so that a bad item is raised or skipped as any stage's failure is."""
    if type(item) is _Failure:
        raise item.error
    if item is None:
        raise ValueError("the dataset gave None")
    return item


class IndexedData(DatasetData):
    def __init__(self, dataset: Any, shuffle: bool) -> None:
        super().__init__(dataset, "" if shuffle else ", in their order", draws=False)  # the reader seeds it itself
        self.shuffle = shuffle

    def __repr__(self) -> str:
        return f"Indexed(a {type(self.dataset).__name__} of {len(self.dataset):,})"

    def open(self, context: LaneContext, windows: Iterator[Window]) -> Reader:
        return _IndexedReader(self, context, windows)


class _IndexedReader(DatasetReader):
    """It asks for many items at once, until the dataset is seen to draw. Then it seeds each."""

    def __init__(self, data: IndexedData, context: LaneContext, windows: Iterator[Window]) -> None:
        super().__init__(data, context, windows)
        self._dataset = _by_rows(data.dataset)
        self._shuffle = data.shuffle
        self._only_holds_items = type(data.dataset) in (list, tuple, range, np.ndarray, torch.Tensor)
        self._has_drawn = False

    def _indices_of(self, work: WorkRange) -> Numbers:
        if self._shuffle:
            return super()._indices_of(work)
        return np.arange(work.start, work.stop)[work.first : work.last]

    def _items_at(self, indices: list[int]) -> list[Any]:
        if self._only_holds_items or not indices:
            return [_deep_copy(self._dataset[index]) for index in indices]
        with randomness.borrowed():
            items = self._together(indices)
            if items is None:
                items = [self._seeded_item(index) for index in indices]
        return items

    def _together(self, indices: list[int]) -> list[Any] | None:
        """None if one of them fails or draws."""
        if self._has_drawn:
            return None
        before = randomness.fingerprint()
        try:
            items = read_items(self._dataset, indices)
        except Exception as error:
            _raise_unless_of_an_item(error)
            return None
        self._has_drawn = randomness.fingerprint() != before
        if self._has_drawn:
            return None
        return items

    def _seeded_item(self, index: int) -> Any:
        assert self._window
        randomness.reseed(derive(self._context.seed, "item", self._window.work.pass_number, index))
        try:
            [item] = read_items(self._dataset, [index])
        except Exception as error:
            _raise_unless_of_an_item(error)
            return _Failure(error)
        return item


def _raise_unless_of_an_item(error: Exception) -> None:
    """An outage must never be skipped, so it is told from a bad item as far as its error allows."""
    if isinstance(error, MemoryError | StreamMixError) and not isinstance(error, SampleError):
        raise error
    if _is_outage(error):
        raise StorageError(f"The dataset could not reach its data ({describe(error)}). Resume once it can.") from None


def _is_outage(error: BaseException) -> bool:
    """urllib and requests wrap the socket's error without naming it as their cause."""
    names = names_of(error)
    is_cut_file = "EOFError" in names  # which is transient only where FTP raises it
    if (is_transient(error) and not is_cut_file) or lacks_credentials(error) or "gaierror" in names:
        return True
    if isinstance(error, OSError) and error.errno in _ERRNOS_OF_AN_OUTAGE:
        return True
    inner = error.__cause__ or error.__context__
    return inner is not None and _is_outage(inner)


def _deep_copy(item: Any) -> Any:
    """Of an item that the dataset keeps for later passes, since a stage may change its lists and arrays in place."""
    kind = type(item)
    if kind is dict:
        return {name: _deep_copy(value) for name, value in item.items()}
    if kind is list or kind is tuple:
        is_flat = _CHANGEABLE.isdisjoint(map(type, item))  # so that a long list of tokens costs little
        return kind(item if is_flat else map(_deep_copy, item))
    if kind is np.ndarray:
        return item.copy()
    if kind is torch.Tensor:
        return item.clone()
    return item


def _by_rows(dataset: Any) -> Any:
    """A table's own `[0]` is a column."""
    pyarrow, pandas = sys.modules.get("pyarrow"), sys.modules.get("pandas")  # if it is not imported, this is not its
    if pyarrow and isinstance(dataset, pyarrow.Table | pyarrow.RecordBatch):
        return _ArrowRows(dataset)
    if pandas and isinstance(dataset, pandas.DataFrame):
        return _PandasRows(dataset)
    if pandas and isinstance(dataset, pandas.Series):  # its `[0]` goes by label
        return _PandasValues(dataset)
    return dataset


class _ArrowRows:
    def __init__(self, table: Any) -> None:
        self._table = table

    def __getitem__(self, index: int) -> Any:
        return self._table.slice(index, 1).to_pylist()[0]  # `take` would join all of a column's chunks


class _PandasRows:
    def __init__(self, frame: Any) -> None:
        self._frame = frame

    def __getitems__(self, indices: list[int]) -> Any:
        return _deep_copy(self._frame.iloc[indices].to_dict("records"))


class _PandasValues:
    def __init__(self, series: Any) -> None:
        self._series = series

    def __getitem__(self, index: int) -> Any:
        return _deep_copy(self._series.iloc[index])
