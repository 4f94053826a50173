"""Find what an index knew of shards that are gone.

The order within a counted window rests on the sizes of its samples, those of a removed shard too. Its table outlives
it, in the published index or in this machine's cache, under a name that begins with the shard's mark.
"""

import posixpath
from collections.abc import Sequence
from contextlib import suppress

from streammix.catalog.tables import Entry, IndexFolder
from streammix.checkpoint.difference import named
from streammix.checkpoint.listing import Shard
from streammix.errors import StateError, StreamMixError
from streammix.formats.protocol import ShardFormat
from streammix.storage.globbing import with_sizes
from streammix.storage.listing import look_up
from streammix.storage.store import Store

_MARK_LENGTH = 12


def shard_of(name: str, entry: Entry) -> Shard:
    """What a state keeps of an index's entry."""
    mark = f"{entry.mark:x}" if entry.sections else entry.table[:_MARK_LENGTH]
    return Shard(name, entry.size, entry.samples, mark, entry.extent - entry.size, entry.compressed, entry.sections)


def removed_entries(
    store: Store, format: ShardFormat, shards: dict[int, Shard], folders: Sequence[IndexFolder]
) -> dict[int, tuple[Entry, IndexFolder]]:
    """For each shard, its entry and the folder that holds its table."""
    found = {number: (_entry(shard, format, "", 0), folders[0]) for number, shard in shards.items()}
    lacking = {number: shard for number, shard in shards.items() if format.has_table and shard.samples}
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
    return found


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
