"""A counted source: how many samples each shard holds, and where they lie."""

import hashlib
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streammix.catalog.tables import SPAN_BYTES, Entry, IndexFolder, could_be_spans, is_table_of, scan
from streammix.errors import ShardError, StorageError
from streammix.formats.tar.headers import Buffer, decode_name
from streammix.formats.tar.samples import Sample, SampleParser
from streammix.storage.files import File, is_local, printable, redact
from streammix.storage.store import Store

Spans = NDArray[np.int64]  # a row for each sample: its start and end

_PAGE = 1024  # samples
_PAGES_KEPT = 512
_SMALL_TABLE = 64 << 10


class Index:
    """Entries are held for every shard. Offsets load on demand, so memory does not grow with the samples.

    Args:
        homes: the index folder that holds each shard's table.
        held: tables that could not be stored, by digest.
    """

    def __init__(
        self, files: Sequence[File], entries: Sequence[Entry], homes: Sequence[IndexFolder], held: dict[str, bytes]
    ) -> None:
        self.files = files
        self.entries = entries
        self.firsts = np.cumsum([0, *(entry.samples for entry in entries)])  # each shard's first sample, then the total
        self.samples = int(self.firsts[-1])
        self.extent = sum(entry.extent for entry in entries)
        self.digest = hashlib.blake2b("".join(entry.table for entry in entries).encode(), digest_size=8).hexdigest()
        self._homes = homes
        self._held = held

    def __reduce__(self) -> tuple[Any, ...]:
        return Index, (self.files, self.entries, self._homes, self._held)

    def sequential(self, shard: int) -> bool:
        return self.entries[shard].compressed or not self.files[shard].ranges

    def keys(self, store: Store, shard: int) -> list[str]:
        entry = self.entries[shard]
        keys = decode_name(self._table(store, shard, entry.samples * SPAN_BYTES, entry.table_size)).split("\0")[:-1]
        if len(keys) != entry.samples:
            raise self._mismatch(shard, 0)
        return keys

    def spans(self, store: Store, shard: int, first: int, stop: int, pages: "Pages | None" = None) -> Spans:
        """Where a shard's samples from `first` to `stop` lie."""
        entry = self.entries[shard]

        def read(low: int, high: int) -> bytes:
            """A small table is checked by its digest, and a part of a large one against its neighbours."""
            whole = pages is not None and entry.samples <= _PAGE and entry.table_size <= _SMALL_TABLE
            before, after = max(0, low - 1), min(high + 1, entry.samples)
            table = self._table(store, shard, before * SPAN_BYTES, entry.table_size if whole else after * SPAN_BYTES)
            data = table[: (after - before) * SPAN_BYTES]
            if (whole and not is_table_of(table, entry)) or not could_be_spans(data, entry):
                raise self._mismatch(shard, 0)
            return data[(low - before) * SPAN_BYTES : (high - before) * SPAN_BYTES]

        if pages is None or (stop - 1) // _PAGE != first // _PAGE:
            data = read(first, stop)
        else:
            low = first // _PAGE * _PAGE
            page = pages.get((entry.table, low), lambda: read(low, low + _PAGE))
            data = page[(first - low) * SPAN_BYTES : (stop - low) * SPAN_BYTES]
        return np.frombuffer(data, "<i8").reshape(-1, 2)

    def parse(
        self, store: Store, shard: int, spans: Spans, data: Buffer, turn: AbstractContextManager[object] = nullcontext()
    ) -> list[Sample]:
        """The samples in `data`, which holds these adjoining spans. They must lie exactly where the index says."""
        start = int(spans[0, 0])
        with turn:
            parser = SampleParser(self.files[shard].shown, store.limits, offset=start, remember=0)
            parser.feed(data)
            parser.close()
            found = parser.take()
            samples = found.samples()
        if len(samples) != len(spans) or found.ends != spans[:, 1].tolist():
            raise self._mismatch(shard, start)
        return samples

    def _mismatch(self, shard: int, offset: int) -> ShardError:
        return ShardError(
            f"{printable(self.files[shard].shown)} does not match its index near byte {offset:,}: one of them has "
            f"changed or is damaged. Delete {printable(redact(self._homes[shard].url))}, and it is counted again."
        )

    def _table(self, store: Store, shard: int, start: int, stop: int) -> bytes:
        entry = self.entries[shard]
        if entry.table not in self._held:
            table = self._homes[shard].table(entry)
            try:
                return store.read(table, start, stop)
            except StorageError:
                if not is_local(table.url):
                    raise
            # The cache was cleared, or this object was pickled to another machine.
            again, data = scan(store, self.files[shard], entry.name)
            if again.table != entry.table:
                raise self._mismatch(shard, 0)
            self._held[entry.table] = data
        return self._held[entry.table][start:stop]


class Pages:
    """The most recently used pages of offsets. Threads may share it."""

    def __init__(self) -> None:
        self._pages: OrderedDict[tuple[str, int], bytes] = OrderedDict()

    def get(self, key: tuple[str, int], read: Callable[[], bytes]) -> bytes:
        page = self._pages[key] = self._pages.pop(key, b"") or read()
        if len(self._pages) > _PAGES_KEPT:
            self._pages.popitem(last=False)
        return page
