"""Read the asked columns of a file's rows forwards, a few at a time however large their row group is."""

import io
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import Any

import numpy as np

from streammix.errors import ShardError, StreamMixError
from streammix.formats.parquet.footer import Footer, parquet_module, range_of
from streammix.formats.parquet.sizes import list_bytes, may_repeat_long_values, text_bytes
from streammix.formats.parquet.values import SharedTexts, values_of
from streammix.formats.protocol import ReadContext, Sample
from streammix.formats.rows import FLAW, weight_of
from streammix.integers import Numbers
from streammix.storage.faults import describe
from streammix.storage.files import File, printable
from streammix.storage.store import Store

_LEAST_CHUNK = 256 << 10
_LOOKUP_CHUNK = 8 << 20
_MOST_ROWS = 4096  # that are decoded at once
_MOST_REPEATED_BYTES = 16 << 20  # and the same for what they take from dictionaries
_MOST_REFERENCES = 1 << 16  # to a dictionary, that are measured at once
_REPEATS_GROWTH = 4  # text that is decoded to this many times its stored size has repeats
_LEAST_LONG_ROW = 256  # bytes
_MOST_LIST_GROWTH = 10_000  # of a whole row group. Beyond it, the mean size of its rows is not trusted


class _Stored(io.RawIOBase):
    """The file as pyarrow reads it. What was fetched ahead is served from memory."""

    def __init__(self, store: Store, file: File) -> None:
        self._store = store
        self._file = file
        self._position = 0
        self._ahead: list[tuple[int, bytes]] = []
        self.fault: Exception | None = None  # of the storage, which pyarrow would report as its own

    def fetch_ahead(self, ranges: list[tuple[int, int]], most: int) -> None:
        """Fetch the smallest ranges that fit in `most` bytes, with one request for those that adjoin."""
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
        start = self._position
        stop = min(self._file.size, start + size)
        self._position = stop
        return self.read_range(start, stop)

    def read_range(self, start: int, stop: int) -> bytes:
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

    def __init__(self, context: ReadContext, file: File, footer: Footer, columns: Sequence[str] | None) -> None:
        self._context = context
        self._file = file
        self._footer = footer
        self._columns = columns
        self._chunk = max(_LEAST_CHUNK, context.chunk or _LOOKUP_CHUNK)
        self._stored = _Stored(context.store, file)
        self._group = -1  # the open row group
        self._batches: Iterator[Any] = iter(())
        self._batch: Any = None  # the latest of those, which holds the rows from `_first` to `_stop`
        self._first = 0
        self._stop = 0
        self._flaw = ""  # of the open row group's remaining rows
        self._may_be_large = False
        self._text_widths: dict[str, float] = {}  # by column that has text or bytes: a row's stored bytes
        self._repeating: set[str] = set()  # those of them that have long values again and again
        self._texts = SharedTexts()

    def take(self, numbers: Numbers) -> list[Sample]:
        """The rows of these ascending numbers, none of which lies before an earlier call's."""
        rows: list[Sample] = []
        groups = self._footer.firsts.searchsorted(numbers, "right") - 1
        while len(rows) < len(numbers):
            at = len(rows)
            if groups[at] != self._group:
                self._open(np.unique(groups[at:]).tolist())
            if self._flaw:
                group_stop = self._footer.firsts[self._group + 1]
                rows += [{FLAW: self._flaw} for _ in numbers[at : numbers.searchsorted(group_stop)]]
            elif numbers[at] >= self._stop:
                self._next_batch()
            else:
                rows += self._rows(numbers[at : numbers.searchsorted(self._stop)])
        return rows

    def _fetch_ahead(self, chunks: list[Any], groups: list[int]) -> None:
        """Fetch all the groups if they are small, and else the `chunks` of the first."""
        of_first = [range_of(chunk) for chunk in chunks]
        if all(self._stored.has(start, stop) for start, stop in of_first):
            return
        most = 4 * self._chunk
        of_others = [range_of(chunk) for group in groups[1:] for chunk in self._footer.chunks(group, self._columns)]
        ranges = of_first + of_others
        if sum(stop - start for start, stop in ranges) > most:
            ranges = of_first
        self._stored.fetch_ahead(ranges, most)

    def _open(self, groups: list[int]) -> None:
        """Begin to decode the first of these row groups. The others are those that the same `take` needs next."""
        footer = self._footer
        group = groups[0]
        chunks = list(footer.chunks(group, self._columns))
        self._fetch_ahead(chunks, groups)
        self._group = group
        self._stop = int(footer.firsts[group])
        self._flaw = ""
        self._batch = None

        count = int(footer.firsts[group + 1]) - self._stop
        size = self._checked_size(chunks, count)
        row_bytes = max(1, size // count, self._context.typical)
        rows = max(1, min(_MOST_ROWS, self._chunk // row_bytes))  # in a batch
        leaves = footer.leaves(self._columns)
        buffer = max(64 << 10, 2 * self._chunk // max(2, len(chunks)))

        # A long text that many rows share is stored once, but would be decoded once for each of them.
        self._text_widths = {}
        self._repeating = set()
        kept_encoded = []  # leaves that are read as dictionaries, so that each value is made once
        for leaf, chunk in zip(leaves, chunks, strict=True):
            if chunk.physical_type != "BYTE_ARRAY":
                continue
            name = footer.owners[leaf]
            self._text_widths[name] = self._text_widths.get(name, 0) + chunk.total_uncompressed_size / count
            if not may_repeat_long_values(chunk, rows / count, self._stored.read_range):
                continue
            longest = self._longest_row(leaf, max(1, _MOST_REFERENCES * count // chunk.num_values), buffer)
            self._refuse_over(longest, self._stop)
            if longest < _LEAST_LONG_ROW:
                continue
            self._repeating.add(name)
            if footer.kinds[name] in ("text", "bytes") and not hasattr(footer.schema.field(name).type, "storage_type"):
                kept_encoded.append(leaf)
            else:
                rows = max(1, min(rows, _MOST_REPEATED_BYTES // longest))
        self._batches = self._decoded(leaves, rows, buffer, read_dictionary=kept_encoded or None)

    def _checked_size(self, chunks: list[Any], count: int) -> int:
        """The open row group's decoded size. One whose rows are over the limit is refused before that is done."""
        limit = self._context.store.limits.member_bytes
        size = sum(max(chunk.total_uncompressed_size, list_bytes(chunk, count)) for chunk in chunks)
        self._may_be_large = size > limit
        self._refuse_over(size // count, self._stop)
        stored = sum(chunk.total_compressed_size for chunk in chunks)
        if size > max(limit, _MOST_LIST_GROWTH * stored):
            raise ShardError(
                f"{printable(self._file.shown)} has a row group, number {self._group:,}, whose {stored:,} bytes expand "
                f"to about {size:,}, so a row in it may be over the limit of {limit:,}. If that is right, raise "
                "Limits(member_bytes=...), or write smaller row groups."
            )
        return int(size)

    def _longest_row(self, leaf: int, rows: int, buffer: int) -> int:
        """The most bytes that a row takes from this leaf's dictionary. Only the references to it are decoded."""
        longest = 0
        with suppress(Exception):  # damage is reported when the rows themselves are read
            for batch in self._decoded([leaf], rows, buffer, read_dictionary=[leaf]):
                longest = max(longest, int(text_bytes(batch.column(0)).max()))
        if self._stored.fault:
            raise self._stored.fault
        return longest

    def _decoded(self, leaves: list[int], rows: int, buffer: int, **options: Any) -> Iterator[Any]:
        options |= {"buffer_size": buffer, "pre_buffer": False, "page_checksum_verification": True}
        reader = parquet_module().ParquetFile(self._stored, metadata=self._footer.metadata, **options).reader
        batches: Iterator[Any] = reader.iter_batches(rows, [self._group], leaves, use_threads=False)
        return batches

    def _next_batch(self) -> None:
        try:
            self._batch = None
            self._batch = next(self._batches)
            self._first = self._stop
            self._stop += len(self._batch)
        except MemoryError as error:
            raise ShardError(
                f"{printable(self._file.shown)} has rows at or after row {self._stop:,} that do not fit in memory "
                f"({describe(error)}). Leave the large column out of columns=, or give the job more memory."
            ) from None
        except Exception as error:  # pyarrow has many classes
            if self._stored.fault:
                raise self._stored.fault from None
            self._flaw = f"has a damaged row group, number {self._group:,} ({describe(error)}). Copy or write it again"

    def _rows(self, numbers: Numbers) -> list[Sample]:
        places = numbers - self._first
        try:
            with self._context.turn:
                rows: list[Sample] = [{} for _ in places]
                stored = self._batch.schema.names
                for name in self._columns or stored:
                    if name not in stored:  # a partition column
                        continue
                    for row, value in zip(rows, self._values(name, places), strict=True):
                        row[name] = value
        except (ValueError, OverflowError) as error:  # text that is not UTF-8; a date that Python has not
            if len(numbers) > 1:
                return [row for at in range(len(numbers)) for row in self._rows(numbers[at : at + 1])]
            return [{FLAW: f"has a bad value in column {name!r} ({describe(error)}). Mend that row"}]
        if self._may_be_large:
            for number, row in zip(numbers.tolist(), rows, strict=True):
                self._refuse_over(weight_of(row), number)
        return rows

    def _values(self, name: str, places: Numbers) -> list[Any]:
        column = self._batch.column(name)
        values = _values_at(column, places)
        if name in self._repeating or self._has_repeats(name, column):
            self._repeating.add(name)
            return self._texts.share_all(values)
        return values

    def _has_repeats(self, name: str, column: Any) -> bool:
        if name not in self._text_widths:
            return False
        if "dictionary<" in str(column.type):  # a categorical column stays encoded until its values are made
            return True
        width = column.get_total_buffer_size() / len(column)
        return bool(width > max(_LEAST_LONG_ROW, _REPEATS_GROWTH * self._text_widths[name]))

    def _refuse_over(self, size: int, row: int) -> None:
        most = self._context.store.limits.member_bytes
        if size > most:
            raise ShardError(
                f"{printable(self._file.shown)} has a row of about {size:,} bytes at or after row {row:,}, over the "
                f"limit of {most:,}. If that is right, raise Limits(member_bytes=...)."
            )


def _values_at(column: Any, places: Numbers) -> list[Any]:
    first, last = int(places[0]), int(places[-1])
    span = column.slice(first, last + 1 - first)
    if len(span) == len(places):
        return values_of(span)
    try:
        return values_of(column.take(places))
    except NotImplementedError:  # pyarrow has no `take` for view types
        values = values_of(span)
        return [values[place - first] for place in places.tolist()]
