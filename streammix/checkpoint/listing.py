"""A source's table of shards, by which a resume tells which of them were added, removed or replaced.

It holds no URL, ETag or time, since a shard that was moved or copied is the same shard.

After a change, the passes that were open finish in a *frozen* table, whose units are numbered as they were. If 1.tar
was removed from [0.tar, 1.tar, 2.tar] and 3.tar was added, the source has:

    the listing:  [0.tar, 2.tar, 3.tar]     for the passes to come
    table 1:      [0.tar, a hole, 2.tar]    for the rest of the open passes
    table 2:      [3.tar]                   for the newest open pass too

A `WorkRange` names its table, with 0 for the listing.
"""

import base64
import zlib
from collections.abc import Iterator, Sequence
from functools import lru_cache

import msgspec
from msgspec.structs import astuple, replace

from streammix.checkpoint.packed import damaged, unpack
from streammix.integers import Count, Positive, Signed
from streammix.order.cursor import FillRecord
from streammix.order.layout import Layout

_FASTEST = 1  # zlib's level


class Shard(msgspec.Struct, frozen=True, array_like=True, gc=False):
    name: str  # below the listing's common folder
    size: Count
    # The rest is set only if the source is counted.
    samples: Count = 0
    mark: str = ""  # of its contents
    growth: Signed = 0  # the bytes that decompression adds
    compressed: bool = False
    sections: tuple[tuple[Count, Count], ...] = ()  # so many samples, so many times
    bounds: bytes = b""  # packed, of its samples, if only this machine's cache has them. See catalog/removed.py

    @property
    def version(self) -> tuple[int, int, str]:
        """Equal for two copies of a file."""
        return self.size, self.samples, self.mark


class Sizing(msgspec.Struct, frozen=True, omit_defaults=True):
    """What was learnt by looking into a few shards, and shapes the order within a window."""

    expansion: float = 1
    section: Count = 0
    open_bytes: Count = 0


class Listing(msgspec.Struct, frozen=True, omit_defaults=True):
    shards: Sequence[Shard]
    options: str = ""  # those on which a position rests. A state does not go on with others
    sample: str = ""  # what a sample is, where options decide that. With another, a fresh pass begins
    contents: str = ""  # if uncounted: a digest of the samples that were probed
    sidecars: str = ""  # a digest of the joined files
    folder: str = ""  # a digest of the last part of the common folder's name
    sizing: Sizing = Sizing()


class FrozenTable(msgspec.Struct, frozen=True):
    # For each shard, how far its place in the listing is from its place here, which compresses well. Or else a hole.
    entries: tuple[Signed | Shard, ...]
    layout: Layout  # it differs from the listing's only in its units and its typical sample
    sizing: Sizing
    fills: tuple[FillRecord, ...] = ()  # of the windows that were begun when a hole came into them

    def places(self) -> Iterator[int | Shard]:
        """For each shard its place in the listing, or the shard itself if it is a hole."""
        for number, entry in enumerate(self.entries):
            yield entry if isinstance(entry, Shard) else number + entry

    @property
    def holes(self) -> dict[int, Shard]:
        return {number: entry for number, entry in enumerate(self.entries) if isinstance(entry, Shard)}


def entries_of(places: Sequence[int | Shard]) -> tuple[int | Shard, ...]:
    """The inverse of `FrozenTable.places`."""
    return tuple(place if isinstance(place, Shard) else place - number for number, place in enumerate(places))


class Tables(msgspec.Struct, frozen=True, omit_defaults=True):
    """All that a state knows of one source's shards."""

    listing: Listing
    frozen: dict[Positive, FrozenTable] = {}
    # The shards that were removed during the newest open pass. One that comes back waits for the next.
    removed_in_pass: Count = 0
    removed: tuple[Shard, ...] = ()


class _Columns(msgspec.Struct, array_like=True):
    """The listing's shards by field, which takes half the space."""

    tables: Tables
    columns: list[list[object]]


def pack_tables(tables: Tables) -> str:
    columns = list(map(list, zip(*map(astuple, tables.listing.shards), strict=True)))
    without_shards = replace(tables, listing=replace(tables.listing, shards=()))
    plain = msgspec.json.encode([_Columns(without_shards, columns)])
    return base64.b64encode(zlib.compress(plain, _FASTEST)).decode()


@lru_cache(4)
def unpack_tables(text: str) -> Tables:
    try:
        [stored] = unpack(base64.b64decode(text, validate=True), list[_Columns], 1)
        shards = msgspec.convert(list(zip(*stored.columns, strict=True)), list[Shard])
    except ValueError:
        raise damaged() from None
    for table in stored.tables.frozen.values():
        if not all(isinstance(place, Shard) or 0 <= place < len(shards) for place in table.places()):
            raise damaged()
    return replace(stored.tables, listing=replace(stored.tables.listing, shards=shards))


def frozen_table(text: str, number: int) -> FrozenTable:
    """From a source's packed tables."""
    table = unpack_tables(text).frozen.get(number)
    if table is None:
        raise damaged()
    return table
