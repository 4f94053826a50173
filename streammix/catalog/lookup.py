"""Fetch a counted source's samples by position or by key."""

import os
import tempfile
import threading
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from streammix.catalog.index import Index, Pages
from streammix.errors import ConfigError
from streammix.formats.tar.samples import Sample
from streammix.formats.tar.sequential import TarBytes
from streammix.storage.cache import CHUNK, DiskCache
from streammix.storage.files import File, is_local, printable
from streammix.storage.store import Access, Store, concurrently

T = TypeVar("T")
U = TypeVar("U")

_LOCAL_READS = 4
_REMOTE_READS = 64
_LARGEST_RANGE = 4 << 20
_OFFSETS_AT_ONCE = 1024  # samples; one of the index's pages


class _Wanted(NamedTuple):
    position: int
    shard: int
    start: int
    end: int


def needs_cache(file: File) -> ConfigError:
    if file.ranges:
        why, fix = "is compressed", "store the shards uncompressed"
    else:
        why, fix = "is on a server that ignores ranges", "copy the shards to a disk"
    return ConfigError(
        f'{printable(file.shown)} {why}, so it can only be read from its start. Pass cache="some/folder" to keep a '
        f"plain copy there, or {fix}, or stream them with Shards."
    )


class Lookup:
    """No file or thread outlives a call, and each process makes its own connections."""

    def __init__(self, index: Index, access: Access) -> None:
        self.index = index
        self._access = access
        self._local = all(is_local(file.url) for file in index.files)
        self._pages = Pages()
        self._stores: dict[int, Store] = {}  # by process; those inherited through fork are kept, but never used
        self._hashes: tuple[NDArray[np.int64], NDArray[np.intp]] | None = None
        self._check_cache()

    def __reduce__(self) -> tuple[Any, ...]:
        return Lookup, (self.index, self._access)

    def read(self, positions: Sequence[int]) -> dict[int, Sample]:
        """The samples at these positions, each fetched once."""
        index, store, turn = self.index, self._store(), threading.Lock()
        numbers = sorted(set(positions))
        shards = (index.firsts.searchsorted(numbers, "right") - 1).tolist()
        places = [(shard, number - int(index.firsts[shard])) for shard, number in zip(shards, numbers, strict=True)]

        def locate(page: list[tuple[int, int]]) -> list[_Wanted]:
            (shard, low), (_, high) = page[0], page[-1]
            spans, first = index.spans(store, shard, low, high + 1, self._pages), int(index.firsts[shard])
            return [_Wanted(first + within, shard, *spans[within - low].tolist()) for _, within in page]

        def fetch(runs: list[list[_Wanted]]) -> list[Sample]:
            samples = []
            for run in runs:
                data = self._bytes(store, run[0].shard, run[0].start, run[-1].end)
                spans = np.array([(one.start, one.end) for one in run])
                samples += index.parse(store, run[0].shard, spans, data, turn)
            return samples

        def reader(run: list[_Wanted]) -> object:
            """A sequential shard goes to one thread, so that it is expanded once."""
            return run[0].shard if index.sequential(run[0].shard) else run[0]

        pages = [list(page) for _, page in groupby(places, lambda place: (place[0], place[1] // _OFFSETS_AT_ONCE))]
        wanted = [one for page in self._each(locate, pages) for one in page]
        fetched = self._each(fetch, [list(runs) for _, runs in groupby(_adjoining(wanted), reader)])
        return dict(zip(numbers, (sample for samples in fetched for sample in samples), strict=True))

    def candidates(self, key: str) -> list[int]:
        """The positions whose key has this key's hash. The first call reads every key, and keeps 16 bytes for each."""
        if self._hashes is None:
            index, store = self.index, self._store()

            def hashed(shard: int) -> NDArray[np.int64]:
                return np.fromiter(map(hash, index.keys(store, shard)), np.int64)

            hashes = np.concatenate(self._each(hashed, range(len(index.files))))
            self._hashes = hashes, np.argsort(hashes, kind="stable")
        hashes, order = self._hashes
        low, high = hashes.searchsorted(hash(key), "left", order), hashes.searchsorted(hash(key), "right", order)
        return list(order[low:high].tolist())

    def _store(self) -> Store:
        return self._stores.get(os.getpid()) or self._stores.setdefault(os.getpid(), Store(self._access))

    def _each(self, work: Callable[[T], U], items: Sequence[T]) -> list[U]:
        if len(items) < 2:
            return list(map(work, items))
        return concurrently(work, items, _LOCAL_READS if self._local else _REMOTE_READS)

    def _bytes(self, store: Store, shard: int, start: int, stop: int) -> bytes:
        file, entry = self.index.files[shard], self.index.entries[shard]
        if not self.index.sequential(shard):
            return store.read(file, start, stop)
        cache, key = store.cache, f"{file.key}-plain"
        assert isinstance(cache, DiskCache)

        def expand(low: int, high: int) -> bytes:
            """All of the shard is stored, since its next sample would cost as much again."""
            # A local shard's stored bytes bypass the cache, where they would push the plain copies out.
            direct = Store(Access(limits=store.limits)) if is_local(file.url) else store
            source, starts = TarBytes(direct, file, _LARGEST_RANGE), range(0, entry.extent, CHUNK)
            with tempfile.TemporaryFile() as plain:  # other readers must not see it before its checksum holds
                plain.writelines(source.read_range(at, min(entry.extent, at + CHUNK)) for at in starts)
                source.verify(not entry.damaged)
                plain.seek(0)
                for at in starts:
                    cache.put(key, at // CHUNK, plain.read(CHUNK))
                plain.seek(low)
                return plain.read(high - low)

        return cache.read(key, entry.extent, start, stop, expand)

    def _check_cache(self) -> None:
        index, cache = self.index, self._access.cache
        shards = [shard for shard, entry in enumerate(index.entries) if entry.samples and index.sequential(shard)]
        if not shards:
            return
        if cache is None:
            raise needs_cache(index.files[shards[0]])
        # Remote bytes pass through the same cache, and would push the plain copies out.
        size = sum(index.entries[shard].extent for shard in shards)
        size += sum(file.size for file in index.files if not is_local(file.url))
        if size > cache.size:
            raise ConfigError(
                f"Random access to these shards takes {size:,} bytes of cache, but it holds {cache.size:,}, so reads "
                "would expand whole shards again and again. Raise Cache(size=...), or stream them with Shards."
            )


def _adjoining(wanted: list[_Wanted]) -> list[list[_Wanted]]:
    """Runs of samples that one range covers."""
    runs: list[list[_Wanted]] = []
    for one in wanted:
        run = runs[-1] if runs else None
        if run and (run[-1].shard, run[-1].end) == (one.shard, one.start) and one.end - run[0].start <= _LARGEST_RANGE:
            run.append(one)
        else:
            runs.append([one])
    return runs
