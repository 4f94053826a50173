"""Fetch a counted source's samples by position or by key."""

import os
import tempfile
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streammix.catalog.fetching import Pages, fetch, locate, pages_of
from streammix.catalog.index import Index
from streammix.catalog.shardset import ShardSet
from streammix.errors import ConfigError
from streammix.formats.bytewise import SCAN_CHUNK
from streammix.formats.expanding import Expanded, decompressor_bytes
from streammix.formats.protocol import ReadContext, Sample
from streammix.storage.arena import ArenaBuffer
from streammix.storage.cache import CHUNK
from streammix.storage.files import File, is_local, printable
from streammix.storage.store import Access, Store, concurrently

_LOCAL_READS = 4
_REMOTE_READS = 64
_LARGEST_SECTION = 128_000_000  # bytes of memory


def check_reach(shards: ShardSet) -> None:
    """Refuse shards in which a single sample costs far too much. The usual case is told before a long scan."""
    if shards.format.has_table:
        _check_first_is_plain(shards)
    else:
        _check_row_groups(shards)


def _check_first_is_plain(shards: ShardSet) -> None:
    first = shards.files[0]
    with Store(shards.access) as store:
        if store.cache:
            return
        if not first.ranges or decompressor_bytes(store.read(first, 0, 512)):
            raise needs_cache(first)


def _check_row_groups(shards: ShardSet) -> None:
    for file, entry in zip(shards.files, shards.index().entries, strict=True):
        rows = max((size for size, _ in entry.sections), default=0)
        size = rows * entry.extent // max(1, entry.samples) * shards.expansion
        if size > _LARGEST_SECTION:
            raise ConfigError(
                f"{printable(file.shown)} has a row group of about {size:,.0f} bytes, over {_LARGEST_SECTION:,}, and a "
                "row can only be read from its group's start. Write smaller row groups, ask for fewer columns, or "
                "stream the files with Shards."
            )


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
    """Random access to a counted source. No file or thread outlives a call; each process has its own connections."""

    def __init__(self, index: Index, access: Access) -> None:
        self.index = index
        self._access = access
        self._threads = _REMOTE_READS
        if all(is_local(file.url) for file in index.files):
            self._threads = _LOCAL_READS
        self._stores: dict[int, tuple[Store, Pages]] = {}  # by process; inherited ones are kept, but never used
        self._hashes: tuple[NDArray[np.int64], NDArray[np.intp]] | None = None
        self._check_cache()

    def __reduce__(self) -> tuple[Any, ...]:
        return Lookup, (self.index, self._access)

    def read(self, positions: Sequence[int]) -> dict[int, Sample]:
        """The samples at these positions, each fetched once."""
        numbers = sorted(set(positions))
        if not numbers:
            return {}
        store, pages = self._store_and_pages()
        context = ReadContext(store, turn=threading.Lock(), each=self._each)
        located = locate(self.index, context, pages, np.array(numbers))
        samples = fetch(self.index, context, {}, located, np.arange(len(numbers)))
        return dict(zip(numbers, samples, strict=True))

    def candidates(self, key: str) -> list[int]:
        """The positions whose key has this key's hash. The first call reads every key, and keeps 16 bytes for each."""
        if self._hashes is None:
            index = self.index
            store, _ = self._store_and_pages()

            def hashed(shard: int) -> NDArray[np.int64]:
                return np.fromiter(map(hash, index.keys(store, shard)), np.int64)

            hashes = np.concatenate(list(self._each(hashed, range(len(index.files)))))
            self._hashes = hashes, np.argsort(hashes, kind="stable")
        hashes, order = self._hashes
        low = hashes.searchsorted(hash(key), "left", order)
        high = hashes.searchsorted(hash(key), "right", order)
        return list(order[low:high].tolist())

    def _store_and_pages(self) -> tuple[Store, Pages]:
        pid = os.getpid()
        if pid not in self._stores:
            store = _PlainCopies(self._access, self.index)
            self._stores.setdefault(pid, (store, pages_of(self.index, store)))  # another thread may have been first
        return self._stores[pid]

    def _each(self, work: Callable[[Any], Any], items: Iterable[Any]) -> Iterable[Any]:
        items = list(items)
        if len(items) < 2:
            return map(work, items)
        return concurrently(work, items, self._threads)

    def _check_cache(self) -> None:
        """Shards that can only be read from their start need a cache that holds plain copies of them all."""
        index = self.index
        cache = self._access.cache
        shards = [shard for shard, entry in enumerate(index.entries) if entry.samples and index.is_whole(shard)]
        if not shards or not index.format.has_table:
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


class _PlainCopies(Store):
    """Views of a whole shard are of its bytes after decompression, which are kept in the cache."""

    def __init__(self, access: Access, index: Index) -> None:
        super().__init__(access)
        self._grain = index.format.grain
        self._wholes = {file: index.entries[shard] for shard, file in enumerate(index.files) if index.is_whole(shard)}

    def view(self, file: File, start: int, stop: int, buffer: ArenaBuffer | None) -> bytes:
        cache = self.cache
        entry = self._wholes.get(file)
        if cache is None or entry is None:
            return self.read(file, start, stop)
        key = f"{file.cache_key}-plain"

        def expand(low: int, high: int) -> bytes:
            """All of the shard is stored, since its next sample would cost as much again."""
            # A local shard's stored bytes bypass the cache, where they would push the plain copies out.
            store: Store = self
            if is_local(file.url):
                store = Store(Access(limits=self.limits))
            source = Expanded(store, file, SCAN_CHUNK, grain=self._grain)
            starts = range(0, entry.extent, CHUNK)
            with tempfile.TemporaryFile() as plain:  # other readers must not see it before its checksum holds
                plain.writelines(source.read_range(at, min(entry.extent, at + CHUNK)) for at in starts)
                source.verify(not entry.damaged)
                plain.seek(0)
                for at in starts:
                    cache.put(key, at // CHUNK, plain.read(CHUNK))
                plain.seek(low)
                return plain.read(high - low)

        return cache.read(key, entry.extent, start, stop, expand)
