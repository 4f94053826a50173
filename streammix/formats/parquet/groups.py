"""Read the asked columns of a file's rows forwards, a few at a time however large their row group is."""

import io
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from itertools import pairwise
from typing import Any

import numpy as np

from streammix.errors import ShardError, StreamMixError
from streammix.formats.parquet.footer import Footer, parquet_module, range_of
from streammix.formats.protocol import Bench, Sample
from streammix.formats.rows import FLAW, weight_of
from streammix.plan.order import Numbers
from streammix.storage.faults import describe
from streammix.storage.files import File, printable
from streammix.storage.store import Store

_LEAST_CHUNK = 256 << 10
_LOOKUP_CHUNK = 8 << 20
_MOST_ROWS = 4096  # that are decoded at once


class _Stored(io.RawIOBase):
    """The file as pyarrow reads it. What was fetched ahead is served from memory."""

    def __init__(self, store: Store, file: File) -> None:
        self._store, self._file, self._position = store, file, 0
        self._ahead: list[tuple[int, bytes]] = []
        self.fault: Exception | None = None  # of the storage, which pyarrow would report as its own

    def fetch_ahead(self, ranges: list[tuple[int, int]], most: int) -> None:
        """The smallest that fit, with one request for those that adjoin."""
        ranges = sorted(ranges, key=lambda one: one[1] - one[0])
        fitting = int(np.cumsum([stop - start for start, stop in ranges]).searchsorted(most, "right"))
        joined: list[list[int]] = []
        for start, stop in sorted(ranges[:fitting]):
            if joined and start - joined[-1][1] <= (stop - start) // 16:  # some writers put a little between them
                joined[-1][1] = stop
            else:
                joined.append([start, stop])
        self._ahead = [(start, self._store.read(self._file, start, stop)) for start, stop in joined]

    def has(self, start: int, stop: int) -> bool:
        return any(at <= start and stop <= at + len(data) for at, data in self._ahead)

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def read(self, size: int = -1) -> Any:
        start, stop = self._position, min(self._file.size, self._position + size)
        self._position = stop
        for at, data in self._ahead:
            if at <= start and stop <= at + len(data):
                return data[start - at : stop - at]
        try:
            return self._store.read(self._file, start, stop)
        except (StreamMixError, CancelledError) as error:
            self.fault = error
            raise


class RowReader:
    """Rows that cannot be decoded come back with a flaw: the rest of a row group, from a damaged page on."""

    def __init__(self, bench: Bench, file: File, footer: Footer, columns: Sequence[str] | None) -> None:
        self._bench, self._file, self._footer, self._columns = bench, file, footer, columns
        self._chunk = max(_LEAST_CHUNK, bench.chunk or _LOOKUP_CHUNK)
        self._stored = _Stored(bench.store, file)
        self._group, self._first, self._stop = -1, 0, 0  # the open row group, and the rows of `_batch`
        self._batches: Iterator[Any] = iter(())
        self._batch: Any = None
        self._flaw = ""
        self._may_be_large = False

    def take(self, numbers: Numbers) -> list[Sample]:
        """The rows of these ascending numbers, none of which lies before an earlier call's."""
        rows: list[Sample] = []
        groups = self._footer.firsts.searchsorted(numbers, "right") - 1
        while (at := len(rows)) < len(numbers):
            if groups[at] != self._group:
                self._open(np.unique(groups[at:]).tolist())
            if not self._flaw and numbers[at] >= self._stop:
                self._next_batch()
                continue
            stop = self._footer.firsts[self._group + 1] if self._flaw else self._stop
            wanted = numbers[at : numbers.searchsorted(stop)]
            rows += [{FLAW: self._flaw} for _ in wanted] if self._flaw else self._rows(wanted)
        return rows

    def _open(self, groups: list[int]) -> None:
        """The first of these, which are all that the call needs."""
        footer, group = self._footer, groups[0]
        chunks = list(footer.chunks(group, self._columns))
        if not all(self._stored.has(*range_of(chunk)) for chunk in chunks):
            ranges = [range_of(chunk) for one in groups for chunk in footer.chunks(one, self._columns)]
            small = sum(stop - start for start, stop in ranges) <= 4 * self._chunk
            self._stored.fetch_ahead(ranges if small else list(map(range_of, chunks)), 4 * self._chunk)
        self._group, self._stop, self._flaw, self._batch = group, int(footer.firsts[group]), "", None
        size, count = sum(chunk.total_uncompressed_size for chunk in chunks), footer.firsts[group + 1] - self._stop
        self._may_be_large = size > self._bench.store.limits.member_bytes
        self._refuse_over(size // count, self._stop)
        rows = min(_MOST_ROWS, self._chunk // max(1, size // count, self._bench.typical))
        self._batches = self._decoded(max(1, int(rows)), max(64 << 10, 2 * self._chunk // max(2, len(chunks))))

    def _decoded(self, rows: int, buffer: int) -> Iterator[Any]:
        options = {"buffer_size": buffer, "pre_buffer": False, "page_checksum_verification": True}
        reader = parquet_module().ParquetFile(self._stored, metadata=self._footer.metadata, **options).reader
        owners, columns = self._footer.owners, self._columns
        # By number, since pyarrow takes a dot in a name for a path.
        leaves = [at for at, owner in enumerate(owners) if not columns or owner in columns]
        batches: Iterator[Any] = reader.iter_batches(rows, [self._group], leaves, use_threads=False)
        return batches

    def _next_batch(self) -> None:
        try:
            self._batch = None
            self._batch = next(self._batches)
            self._first, self._stop = self._stop, self._stop + len(self._batch)
        except MemoryError:
            raise
        except Exception as error:  # pyarrow has many classes
            if self._stored.fault:
                raise self._stored.fault from None
            self._flaw = f"has a damaged row group, number {self._group:,} ({describe(error)}). Copy or write it again"

    def _rows(self, numbers: Numbers) -> list[Sample]:
        places = numbers - self._first
        adjoin = places[-1] - places[0] < len(places)
        batch = self._batch.slice(int(places[0]), len(places)) if adjoin else self._batch.take(places)
        try:
            with self._bench.turn:
                rows: list[Sample] = [{} for _ in places]
                stored = batch.schema.names
                for name in self._columns or stored:
                    if name not in stored:  # a partition column
                        continue
                    for row, value in zip(rows, _values(batch.column(name)), strict=True):
                        row[name] = value
        except (ValueError, OverflowError) as error:  # text that is not UTF-8; a date that Python has not
            if len(numbers) > 1:
                return [row for at in range(len(numbers)) for row in self._rows(numbers[at : at + 1])]
            return [{FLAW: f"has a bad value in column {name!r} ({describe(error)}). Mend that row"}]
        for number, row in zip(numbers.tolist(), rows, strict=True) if self._may_be_large else ():
            self._refuse_over(weight_of(row), number)
        return rows

    def _refuse_over(self, size: int, row: int) -> None:
        if size > (most := self._bench.store.limits.member_bytes):
            raise ShardError(
                f"{printable(self._file.shown)} has a row of about {size:,} bytes at or after row {row:,}, over the "
                f"limit of {most:,}. If that is right, raise Limits(member_bytes=...)."
            )


def _values(column: Any) -> list[Any]:
    """As pyarrow gives them, but a list of numbers as an array."""
    from pyarrow import types

    kind = column.type
    is_list = types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)
    if not is_list or not (types.is_integer(kind.value_type) or types.is_floating(kind.value_type)):
        return list(column.to_pylist())
    flat = column.flatten()
    if column.null_count or flat.null_count:
        return [one.as_py() if not one.is_valid or one.values.null_count else _array(one.values) for one in column]
    numbers = _array(flat)
    if types.is_fixed_size_list(kind):
        return [row.copy() for row in numbers.reshape(len(column), kind.list_size)]
    edges = np.asarray(column.offsets.to_pylist())
    return [numbers[start:stop].copy() for start, stop in pairwise((edges - edges[0]).tolist())]


def _array(numbers: Any) -> Any:
    return np.array(numbers.to_numpy())
