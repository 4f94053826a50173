"""A set of shards as a source. Each fill of a lane's shuffle buffer is read while the one before it is served."""

import copy
from collections.abc import Iterator, Sequence
from concurrent.futures import Future

from msgspec.structs import replace

from streammix import randomness
from streammix.catalog.frozen import frozen_shards, listing_of, named_from
from streammix.catalog.shardset import ShardSet
from streammix.catalog.sidecars import Sidecars
from streammix.checkpoint.listing import FrozenTable, Listing
from streammix.hashing import digest
from streammix.order.layout import Layout, Unit
from streammix.order.source_info import SourceInfo
from streammix.order.work import Window, WorkRange
from streammix.readers.counted import CountedReader
from streammix.readers.joined import SidecarMatcher, slot
from streammix.readers.prefiltered import PrefilteredReader, PrefilteredSlices, is_worth_prefiltering, prefiltered
from streammix.readers.reader import Chunk, Data, LaneContext, Prefilter, Reader
from streammix.readers.sliced import CountedSlices, UncountedSlices
from streammix.readers.thread_pools import ThreadPools
from streammix.readers.uncounted import UncountedReader
from streammix.readers.windows import Fill, WindowReader
from streammix.storage.files import resolved
from streammix.storage.listing import relative_names
from streammix.storage.store import Store

_WindowFill = tuple[Window, Fill]


class ShardData(Data):
    named = True

    def __init__(self, shards: ShardSet, shuffle: bool, sidecars: tuple[Sidecars, ...] = ()) -> None:
        self.shards = shards
        self._listed = shards  # by whose numbers the sidecars go, even where `shards` are frozen
        self.shuffle = shuffle
        self.sidecars = sidecars
        self.folder = relative_names(shards.files)[0]

    def __repr__(self) -> str:
        return f"Shards({self.shards})"

    def info(self, counted: bool, skips: bool) -> SourceInfo:
        info = self.shards.info(counted, skips=skips, shuffle=self.shuffle)
        for sidecars in self.sidecars:
            if not (skips or sidecars.skips):
                sidecars.shards.refuse_damage(counted=False)
            info = sidecars.added_to(info)
        return info

    def listing(self, layout: Layout) -> Listing:
        options = [f"shuffle={self.shuffle}"]
        if self.shards.format.has_rows:
            options.append(f"columns={self.shards.format.columns}")
        if self.shards.format.lazy:
            options.append(f"lazy={self.shards.format.lazy}")
        options += [sidecars.options for sidecars in self.sidecars]
        joined = digest([(sidecars.shards.digest, sidecars.shards.probe().digest) for sidecars in self.sidecars])
        return replace(listing_of(self.shards, layout), options=", ".join(options), sidecars=joined)

    def frozen(self, table: FrozenTable) -> Data:
        return self._with_shards(frozen_shards(self.shards, table, table.layout.data_kind == "counted"))

    def shards_in(self, windows: Sequence[WorkRange], layout: Layout, seed: int) -> list[set[int]]:
        with Store(self.shards.access) as store, ThreadPools() as pools:
            reader = _window_reader_class(layout)(self.shards, store, pools, seed, layout, self.shuffle)
            return [reader.shards_in(work) for work in windows]

    def named_from(self, root: str) -> Data:
        if not (root and self.shards.format.has_rows):
            return self
        return self._with_shards(named_from(self.shards, resolved(self.folder, root)))

    def _with_shards(self, shards: ShardSet) -> Data:
        data = copy.copy(self)
        data.shards = shards
        return data

    def open(self, context: LaneContext, windows: Iterator[Window]) -> Reader:
        layout = context.state.layout
        pools = context.thread_pools
        own_stores = []
        if self.shards.format.lazy:  # its files are read while the stages run, so the lane keeps the store
            store = context.stores.open(self.shards.access, lazy=True)
        else:
            store = Store(self.shards.access)
            own_stores.append(store)

        reader_class = _window_reader_class(layout)
        prefilter = self._usable_prefilter(context)
        if prefilter:
            reader_class = PrefilteredSlices if layout.slicing else PrefilteredReader
        window_reader = reader_class(self.shards, store, pools, context.seed, layout, self.shuffle, context.known_fills)
        matchers = [
            SidecarMatcher(self._listed, store, sidecars, slot(number), pools, layout.group or 1)
            for number, sidecars in enumerate(self.sidecars)
        ]
        own_stores += [matcher.store for matcher in matchers]
        fills = _fills(window_reader, matchers, windows)
        if prefilter:
            fills = prefiltered(fills, prefilter, pools.windows)
        return _ShardReader(self.shards, own_stores, pools, window_reader, bool(matchers), fills)

    def _usable_prefilter(self, context: LaneContext) -> Prefilter | None:
        joins_need_no_row = all(sidecars.own_key == "__key__" for sidecars in self.sidecars)
        if joins_need_no_row and is_worth_prefiltering(context.state.layout, self.shards):
            return context.prefilter
        return None


def _window_reader_class(layout: Layout) -> type[WindowReader]:
    match layout.unit:
        case Unit.SAMPLE | Unit.SAMPLE_OF_SECTION:
            return CountedReader
        case Unit.SLICE if layout.data_kind == "counted":
            return CountedSlices
        case Unit.SLICE:
            return UncountedSlices
        case _:
            return UncountedReader


def _fills(reader: WindowReader, matchers: list[SidecarMatcher], windows: Iterator[Window]) -> Iterator[_WindowFill]:
    """The fills of all the windows, with the rows of their sidecars."""
    for window in windows:
        for fill in reader.fills(window.work):
            problems = fill.problems
            if matchers and fill.samples:
                problems = problems + _match(matchers, fill, reader, window)
            yield window, fill._replace(problems=problems)


def _match(matchers: list[SidecarMatcher], fill: Fill, reader: WindowReader, window: Window) -> list[str]:
    heads = fill.samples.heads()
    is_frozen = bool(window.work.table)  # its shards' numbers are not the sidecars'
    shard_order = None if is_frozen else reader.shard_order(window.work)
    return [problem for matcher in matchers for problem in matcher.match(heads, shard_order)]


class _ShardReader(Reader):
    """Serves one fill while a thread reads the next. After a small read, the next waits until it is needed."""

    def __init__(
        self,
        shards: ShardSet,
        stores: list[Store],
        thread_pools: ThreadPools,
        window_reader: WindowReader,
        is_joined: bool,
        fills: Iterator[_WindowFill],
    ) -> None:
        self._shards = shards
        self._stores = stores
        self._thread_pools = thread_pools
        self._window_reader = window_reader
        self._is_joined = is_joined
        self._fills = fills
        self._current: _WindowFill | None = None
        self._next: Future[_WindowFill | None] | None = None

    def start(self) -> None:
        if self._next is None:
            self._next = self._thread_pools.windows.submit(next, self._fills, None)

    def close(self) -> None:
        """It holds nothing that closing the stores and dropping it does not release."""
        for store in self._stores:
            store.close()
        self._fills = iter(())
        self._next = None
        self._current = None

    def read(self, most: int) -> Chunk | None:
        problems = []
        is_used_up = self._current is None or not (self._current[1].samples or self._current[1].holes)
        if is_used_up:
            problems = self._advance()
        if self._current is None:
            return None
        window, fill = self._current
        holes = 0
        if fill.holes:
            holes, most = fill.holes.next_run(most)
        samples = fill.samples.take(most)
        self.fetched = sum(store.fetched for store in self._stores)
        self.retries = sum(store.retries for store in self._stores)
        return Chunk(window, samples, None, problems, holes, fill.record)

    def _advance(self) -> list[tuple[str | None, str]]:
        """Go on to the next fill, and return its problems."""
        self._current = None  # this frees its buffer for the fill after the next
        with randomness.aside():
            if self._next is None:
                self._current = next(self._fills, None)
            else:
                self._current = self._next.result()
            self._next = None
        if self._current is None:
            return []
        window, fill = self._current
        if self._is_joined or not self._window_reader.is_small_read(window.work):
            self.start()
        return [(self._shards.named_in(text), text) for text in fill.problems]
