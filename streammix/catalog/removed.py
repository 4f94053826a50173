"""Find what an index knew of shards that are gone.

The order within a counted window rests on the sizes of its samples, those of a removed shard too. Its table outlives
it, in the published index or in this machine's cache, under a name that begins with the shard's mark. A job may resume
on machines that never counted the shard, so a state holds the samples' bounds itself, unless they are very many.
"""

import posixpath
import zlib
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from msgspec.structs import replace

from streammix.catalog.index import Index
from streammix.catalog.index_builder import cached_index
from streammix.catalog.tables import BOUNDS_BYTES, Entry, IndexFolder, table_digest
from streammix.checkpoint.difference import named
from streammix.checkpoint.listing import Shard
from streammix.checkpoint.packed import damaged, expanded
from streammix.errors import StateError, StreamMixError
from streammix.formats.protocol import Bounds, ShardFormat
from streammix.storage.globbing import with_sizes
from streammix.storage.listing import look_up
from streammix.storage.store import Store

_MARK_LENGTH = 12
_MOST_BOUNDS = 1_000_000  # samples of a source. Each takes about two bytes of a state
_MOST_SHARDS = 2000  # whose tables are read for that when a job starts


def counted_shards(store: Store, index: Index, names: Sequence[str]) -> list[Shard]:
    """What a state keeps of an index."""
    shards = list(map(_shard_of, names, index.entries))
    if not index.format.has_table:
        return shards
    unpublished = [number for number in index.shards_in(cached_index()) if shards[number].samples]
    if len(unpublished) > _MOST_SHARDS or sum(shards[number].samples for number in unpublished) > _MOST_BOUNDS:
        return shards
    for number in unpublished:
        bounds = index.bounds(store, number, 0, shards[number].samples)
        shards[number] = replace(shards[number], bounds=_packed(bounds))
    return shards


def _shard_of(name: str, entry: Entry) -> Shard:
    mark = f"{entry.mark:x}" if entry.sections else entry.table[:_MARK_LENGTH]
    return Shard(name, entry.size, entry.samples, mark, entry.extent - entry.size, entry.compressed, entry.sections)


def _packed(bounds: Bounds) -> bytes:
    """The gap before each sample and its size: the first byte of all, then the second, and so on."""
    steps = np.diff(bounds.ravel(), prepend=0).astype("<i8")
    deflater = zlib.compressobj(1, strategy=zlib.Z_RLE)
    return deflater.compress(steps.view(np.uint8).reshape(-1, BOUNDS_BYTES).T.tobytes()) + deflater.flush()


def _table_of(shard: Shard) -> bytes:
    """From the bounds that the state has. Its keys are empty, since nothing of it is served."""
    size = shard.samples * BOUNDS_BYTES
    plain = expanded(shard.bounds, size)
    if len(plain) != size:
        raise damaged()
    steps = np.frombuffer(plain, np.uint8).reshape(BOUNDS_BYTES, -1).T.tobytes()
    return np.frombuffer(steps, "<i8").cumsum().astype("<i8").tobytes() + bytes(shard.samples)


def removed_entries(
    store: Store, format: ShardFormat, shards: dict[int, Shard], folders: Sequence[IndexFolder]
) -> tuple[dict[int, tuple[Entry, IndexFolder]], dict[str, bytes]]:
    """For each shard, its entry and the folder that holds its table. Then, by digest, the tables that none holds."""
    found = {number: (_entry(shard, format, "", 0), folders[0]) for number, shard in shards.items()}
    lacking = {number: shard for number, shard in shards.items() if format.has_table and shard.samples}
    held = {}
    for number in [number for number, shard in lacking.items() if shard.bounds]:
        table = _table_of(lacking.pop(number))
        digest = table_digest(table)
        held[digest] = table
        found[number] = _entry(shards[number], format, digest, len(table)), folders[0]
    for folder in folders:
        if not lacking:
            break
        tables = _tables_in(store, folder, {shard.mark for shard in lacking.values()})
        for number, shard in list(lacking.items()):
            if shard.mark in tables:
                found[number] = _entry(shard, format, *tables[shard.mark]), folder
                del lacking[number]
    if lacking:
        raise StateError(
            f"to go on exactly without {named(list(lacking.values()))}, it needs what the index knew of them. That is "
            f"neither published nor in this machine's cache. Copy {folders[0].url} from a machine that ran the job, "
            "or give the source a new name to start it afresh."
        )
    return found, held


def _entry(shard: Shard, format: ShardFormat, table: str, table_size: int) -> Entry:
    return Entry(
        name=shard.name,
        size=shard.size,
        identity="",
        mark=0,
        samples=shard.samples,
        extent=shard.size + shard.growth,
        table=table,
        table_size=table_size,
        compressed=shard.compressed,
        damaged=1,  # it may have been, and then its table has gaps
        format=format.name,
        sections=shard.sections,
    )


def _tables_in(store: Store, folder: IndexFolder, marks: set[str]) -> dict[str, tuple[str, int]]:
    """Each table's name and size, by its mark. A web server has no listing, and a manifest no replaced shard."""
    sizes = {entry.table: entry.table_size for entry in (folder.chance_manifest(store) or {}).values()}
    with suppress(StreamMixError):
        [match] = look_up(f"{folder.url}/tables", store)
        wanted = [file for file in match.files if posixpath.basename(file.url)[:_MARK_LENGTH] in marks]
        sizes |= {posixpath.basename(file.url): file.size for file in with_sizes(wanted, store)}
    return {table[:_MARK_LENGTH]: (table, size) for table, size in sizes.items()}
