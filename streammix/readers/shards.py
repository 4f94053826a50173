"""Read a lane's windows of a set of shards, each while the one before it is served."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future

from streammix import randomness
from streammix.catalog.shardset import ShardSet
from streammix.catalog.sidecars import Sidecars
from streammix.order.layout import Layout
from streammix.order.source_info import SourceInfo
from streammix.order.work import Window, WorkRange
from streammix.readers.counted import CountedReader
from streammix.readers.joined import Matcher, slot
from streammix.readers.reader import Chunk, Data, LaneContext, Reader
from streammix.readers.sliced import CountedSlices, UncountedSlices
from streammix.readers.thread_pools import ThreadPools
from streammix.readers.uncounted import UncountedReader
from streammix.readers.windows import Load, WindowReader
from streammix.storage.listing import relative_names
from streammix.storage.store import Store


def open_windows(
    shards: ShardSet, store: Store, thread_pools: ThreadPools, seed: int, layout: Layout, shuffle: bool
) -> WindowReader:
    """One lane's reader. It holds nothing that closing the store and dropping it does not release."""
    kinds = (UncountedSlices, CountedSlices) if layout.slicing else (UncountedReader, CountedReader)
    kind: type[WindowReader] = kinds[layout.data_kind == "counted"]
    return kind(shards, store, thread_pools, seed, layout, shuffle)


class ShardData(Data):
    named = True

    def __init__(self, shards: ShardSet, shuffle: bool, sidecars: tuple[Sidecars, ...] = ()) -> None:
        self.shards, self.shuffle, self.sidecars = shards, shuffle, sidecars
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

    def open(self, lane_context: LaneContext, windows: Iterator[Window]) -> Reader:
        store = Store(self.shards.access)
        reader = open_windows(
            self.shards, store, lane_context.thread_pools, lane_context.seed, lane_context.state.layout, self.shuffle
        )
        matchers = [
            Matcher(
                self.shards,
                store,
                sidecars,
                slot(number),
                lane_context.thread_pools,
                lane_context.state.layout.group or 1,
            )
            for number, sidecars in enumerate(self.sidecars)
        ]

        def matched(window: Window, load: Load) -> tuple[Window, Load]:
            if not (matchers and load.samples):
                return window, load
            samples, order = load.samples.heads(), reader.shard_order(window.work)
            problems = [problem for matcher in matchers for problem in matcher.match(samples, order)]
            return window, Load(load.samples, load.problems + problems)

        loads = (matched(window, load) for window in windows for load in reader.loads(window.work))
        stores = [store, *(matcher.store for matcher in matchers)]
        return _Prefetcher(
            self.shards,
            stores,
            lane_context.thread_pools,
            loads,
            lambda work: reader.is_small_read(work) and not matchers,
        )


class _Prefetcher(Reader):
    """Serves one load while the next is fetched. After a trifle, the next is read when it is needed."""

    def __init__(
        self,
        shards: ShardSet,
        stores: list[Store],
        thread_pools: ThreadPools,
        loads: Iterator[tuple[Window, Load]],
        is_small_read: Callable[[WorkRange], bool],
    ) -> None:
        self._shards, self._stores, self._thread_pools, self._loads, self._is_small_read = (
            shards,
            stores,
            thread_pools,
            loads,
            is_small_read,
        )
        self._next: Future[tuple[Window, Load] | None] | None = None
        self._ready: tuple[Window, Load] | None = None

    def start(self) -> None:
        self._next = self._next or self._thread_pools.windows.submit(next, self._loads, None)

    def close(self) -> None:
        for store in self._stores:
            store.close()
        self._loads, self._next, self._ready = iter(()), None, None

    def read(self, most: int) -> Chunk | None:
        problems = []
        if not (self._ready and self._ready[1].samples):
            self._ready = None  # its buffer is free for the load after the next
            with randomness.aside():
                self._ready, self._next = self._next.result() if self._next else next(self._loads, None), None
            if self._ready is None:
                return None
            if not self._is_small_read(self._ready[0].work):
                self.start()
            problems = [(self._shards.named_in(text), text) for text in self._ready[1].problems]
        self.fetched = sum(store.fetched for store in self._stores)
        self.retries = sum(store.retries for store in self._stores)
        return Chunk(self._ready[0], self._ready[1].samples.take(most), None, problems)
