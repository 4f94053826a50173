"""A source's shards as a state's table: the listing to store, and a frozen table to read. See checkpoint/listing.py."""

import copy

from streammix.catalog.index import Index
from streammix.catalog.index_builder import BESIDE_SHARDS, cached_index
from streammix.catalog.removed import counted_shards, removed_entries
from streammix.catalog.shardset import ShardSet, starts_of
from streammix.catalog.tables import IndexFolder
from streammix.checkpoint.difference import folder_mark
from streammix.checkpoint.listing import FrozenTable, Listing, Shard, Sizing
from streammix.formats.protocol import Probe
from streammix.order.layout import Layout
from streammix.storage.files import File, printable
from streammix.storage.listing import normal_url, relative_names
from streammix.storage.store import Store


def listing_of(shards: ShardSet, layout: Layout) -> Listing:
    folder, names = relative_names(shards.files)
    names = list(map(printable, names))
    contents = ""
    if layout.data_kind == "counted":
        with Store(shards.access) as store:
            rows = counted_shards(store, shards.index(), names)
    else:
        rows = [Shard(name, file.size) for name, file in zip(names, shards.files, strict=True)]
        contents = shards.probe().digest

    section = shards.probe().section if shards.format.has_rows else 0
    open_bytes = 0
    if layout.limits_open_shards:
        with Store(shards.access) as store:
            open_bytes = shards.open_bytes(store)
    sizing = Sizing(shards.expansion, section, open_bytes)
    return Listing(rows, contents=contents, folder=folder_mark(printable(folder)), sizing=sizing)


def files_of(table: FrozenTable, listed: list[File], folder: str) -> list[File]:
    """A hole is a file of its old size, which is never read."""
    files = []
    for place in table.places():
        if isinstance(place, Shard):
            files.append(File(f"{folder}/{place.name}", place.size, ranges=listed[0].ranges))
        else:
            files.append(listed[place])
    return files


class FrozenShards(ShardSet):
    """It answers as the shards did when the table was frozen, so that every window is cut and shuffled as it was."""

    def __init__(self, listed: ShardSet, table: FrozenTable, counted: bool) -> None:
        vars(self).update(vars(listed))
        self._listed = listed
        self._sizing = table.sizing
        self.files = files_of(table, listed.files, relative_names(listed.files)[0])
        self.starts = starts_of(self.files)
        self.size = int(self.starts[-1])
        self.holes = frozenset(table.holes)
        self.fills_to_rebuild = table.fills
        self.wholes = {}
        self.frozen = {}
        self._index = self._index_of(table) if counted else None

    def probe(self) -> Probe:
        return self._listed.probe()._replace(expansion=self._sizing.expansion, section=self._sizing.section)

    def open_bytes(self, store: Store) -> int:
        return self._sizing.open_bytes

    def _index_of(self, table: FrozenTable) -> Index:
        listed = self._listed.index()
        published = f"{relative_names(listed.files)[0]}/{BESIDE_SHARDS}"
        if self.location is not None:
            published = normal_url(self.location)
        with Store(self.access) as store:
            removed, held = removed_entries(store, self.format, table.holes, [cached_index(), IndexFolder(published)])
        places = [place if isinstance(place, int) else removed[number] for number, place in enumerate(table.places())]
        return listed.rearranged(self.files, places, held)


def frozen_shards(listed: ShardSet, table: FrozenTable, counted: bool) -> ShardSet:
    """It is made once, when the state is loaded, and goes to the workers with the listed shards."""
    if (table, counted) not in listed.frozen:
        listed.frozen[table, counted] = FrozenShards(listed, table, counted)
    return listed.frozen[table, counted]


def named_from(shards: ShardSet, folder: str) -> ShardSet:
    """The same shards, whose rows' keys begin with their path from this folder."""
    format = copy.copy(shards.format)
    format.folder = folder
    return shards.with_format(format)
