"""A counted source: how many samples each shard holds, and where they lie.

Samples are numbered through all the shards. With shards of 100, 50 and 80 samples, `firsts` is [0, 100, 150, 230], and
sample 120 is the 21st of the second shard. That shard's table gives its bounds and its key (see `tables`).
"""

from collections.abc import Sequence

import numpy as np

from streammix.catalog.tables import BOUNDS_BYTES, Entry, IndexFolder, could_be_bounds, is_table_of, scan
from streammix.errors import ShardError, StorageError
from streammix.formats.protocol import Bounds, ShardFormat, digest_of
from streammix.storage.files import File, is_local, printable, redact
from streammix.storage.store import Store

_Held = dict[str, bytes]

_SMALL_TABLE = 64 << 10


class Index:
    """Entries are held for every shard. Offsets load on demand, so memory does not grow with the samples.

    Args:
        homes: the index folder that holds each shard's table.
        held: tables that could not be stored, by digest.
    """

    def __init__(
        self, format: ShardFormat, files: Sequence[File], entries: list[Entry], homes: list[IndexFolder], held: _Held
    ) -> None:
        self.format = format
        self.files = files
        self.entries = entries
        self.firsts = np.cumsum([0, *(entry.samples for entry in entries)])  # each shard's first sample, then the total
        self.samples = int(self.firsts[-1])
        self.extent = sum(entry.extent for entry in entries)
        self.digest = digest_of(*map(_content_mark, entries))
        # Like `firsts`, for the sections: row groups, or else whole shards.
        self.sections = self.firsts
        if not format.has_table:
            sizes, times = np.array([(0, 1), *(run for entry in entries for run in entry.sections)]).T
            self.sections = np.cumsum(np.repeat(sizes, times))
        self._homes = homes
        self._held = held

    def rearranged(
        self, files: Sequence[File], places: Sequence[int | tuple[Entry, IndexFolder]], held: _Held
    ) -> "Index":
        """The index of these files. Each is a shard of this one, or comes with its entry and its table's folder."""
        known = [(self.entries[place], self._homes[place]) if isinstance(place, int) else place for place in places]
        return Index(self.format, files, [entry for entry, _ in known], [home for _, home in known], self._held | held)

    def shards_in(self, folder: IndexFolder) -> list[int]:
        """Those whose tables have their home there."""
        return [shard for shard, home in enumerate(self._homes) if home.url == folder.url]

    def is_whole(self, shard: int) -> bool:
        """Whether it, or each of its sections, can only be read from its start."""
        return self.entries[shard].compressed or not self.files[shard].ranges or not self.format.has_table

    def keys(self, store: Store, shard: int) -> list[str]:
        entry = self.entries[shard]
        prefix = self.format.prefix(self.files[shard])
        if not self.format.has_table:
            return [f"{prefix}{row}" for row in range(entry.samples)]
        stored = self._table(store, shard, entry.samples * BOUNDS_BYTES, entry.table_size)
        keys = stored.decode("utf-8", "surrogateescape").split("\0")[:-1]
        if len(keys) != entry.samples:
            raise self.mismatch(shard, 0)
        if prefix:
            return [prefix + key for key in keys]
        return keys

    def bounds(self, store: Store, shard: int, first: int, stop: int) -> Bounds:
        """Where a shard's samples from `first` to `stop` lie.

        A small table is checked by its digest, and a part of a large one against its neighbours.
        """
        entry = self.entries[shard]
        if not self.format.has_table:
            width = entry.extent // entry.samples
            numbers = np.arange(first, min(stop, entry.samples))
            return (numbers[:, None] + (0, 1)) * width

        before = max(0, first - 1)
        after = min(stop + 1, entry.samples)
        reads_whole_table = after - before == entry.samples and entry.table_size <= _SMALL_TABLE
        if reads_whole_table:
            table = self._table(store, shard, 0, entry.table_size)
            if not is_table_of(table, entry):
                raise self.mismatch(shard, 0)
            data = table[: entry.samples * BOUNDS_BYTES]
        else:
            data = self._table(store, shard, before * BOUNDS_BYTES, after * BOUNDS_BYTES)
        if not could_be_bounds(data, entry, self.format.grain):
            raise self.mismatch(shard, 0)
        return np.frombuffer(data, "<i8").reshape(-1, 2)[first - before : stop - before]

    def mismatch(self, shard: int, offset: int) -> ShardError:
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
            again, data = scan(store, self.format, self.files[shard], entry.name, lambda _: None)
            if again.table != entry.table:
                raise self.mismatch(shard, 0)
            self._held[entry.table] = data
        return self._held[entry.table][start:stop]


def _content_mark(entry: Entry) -> bytes:
    """What stands for a shard's contents in the index's digest."""
    if entry.sections:
        return f"{entry.mark} ".encode()
    return entry.table.encode()
