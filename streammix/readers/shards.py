"""Read a lane's windows of a set of shards, each while the one before it is served."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future

from streammix import randomness
from streammix.catalog.shardset import ShardSet
from streammix.catalog.twins import Twins
from streammix.plan.deal import Piece, Window
from streammix.plan.layout import Facts, Layout
from streammix.readers.counted import CountedReader
from streammix.readers.crew import Crew
from streammix.readers.joined import Matcher, slot
from streammix.readers.reader import Chunk, Data, Reader, Seat
from streammix.readers.sliced import CountedSlices, UncountedSlices
from streammix.readers.uncounted import UncountedReader
from streammix.readers.windows import Load, WindowReader
from streammix.storage.listing import relative_names
from streammix.storage.store import Store


def open_windows(shards: ShardSet, store: Store, crew: Crew, seed: int, layout: Layout, shuffle: bool) -> WindowReader:
    """One lane's reader. It holds nothing that closing the store and dropping it does not release."""
    kinds = (UncountedSlices, CountedSlices) if layout.slicing else (UncountedReader, CountedReader)
    kind: type[WindowReader] = kinds[layout.data_kind == "counted"]
    return kind(shards, store, crew, seed, layout, shuffle)


class ShardData(Data):
    named = True

    def __init__(self, shards: ShardSet, shuffle: bool, twins: tuple[Twins, ...] = ()) -> None:
        self.shards, self.shuffle, self.twins = shards, shuffle, twins
        self.folder = relative_names(shards.files)[0]

    def __repr__(self) -> str:
        return f"Shards({self.shards})"

    def facts(self, counted: bool, skips: bool) -> Facts:
        facts = self.shards.facts(counted, skips=skips, shuffle=self.shuffle)
        for twins in self.twins:
            if not (skips or twins.skips):
                twins.shards.refuse_damage(counted=False)
            facts = twins.added_to(facts)
        return facts

    def open(self, seat: Seat, windows: Iterator[Window]) -> Reader:
        store = Store(self.shards.access)
        reader = open_windows(self.shards, store, seat.crew, seat.seed, seat.state.layout, self.shuffle)
        matchers = [
            Matcher(self.shards, store, twins, slot(number), seat.crew, seat.state.layout.group or 1)
            for number, twins in enumerate(self.twins)
        ]

        def matched(window: Window, load: Load) -> tuple[Window, Load]:
            if not (matchers and load.samples):
                return window, load
            samples, order = load.samples.heads(), reader.shard_order(window.piece)
            problems = [problem for matcher in matchers for problem in matcher.match(samples, order)]
            return window, Load(load.samples, load.problems + problems)

        loads = (matched(window, load) for window in windows for load in reader.loads(window.piece))
        stores = [store, *(matcher.store for matcher in matchers)]
        return _Prefetcher(
            self.shards, stores, seat.crew, loads, lambda piece: reader.is_trifle(piece) and not matchers
        )


class _Prefetcher(Reader):
    """Serves one load while the next is fetched. After a trifle, the next is read when it is needed."""

    def __init__(
        self,
        shards: ShardSet,
        stores: list[Store],
        crew: Crew,
        loads: Iterator[tuple[Window, Load]],
        is_trifle: Callable[[Piece], bool],
    ) -> None:
        self._shards, self._stores, self._crew, self._loads, self._is_trifle = shards, stores, crew, loads, is_trifle
        self._next: Future[tuple[Window, Load] | None] | None = None
        self._ready: tuple[Window, Load] | None = None

    def start(self) -> None:
        self._next = self._next or self._crew.windows.submit(next, self._loads, None)

    def close(self) -> None:
        for store in self._stores:
            store.close()
        self._loads, self._next, self._ready = iter(()), None, None

    def read(self, most: int) -> Chunk | None:
        problems = []
        if not (self._ready and self._ready[1].samples):
            self._ready = None  # its room is free for the load after the next
            with randomness.aside():
                self._ready, self._next = self._next.result() if self._next else next(self._loads, None), None
            if self._ready is None:
                return None
            if not self._is_trifle(self._ready[0].piece):
                self.start()
            problems = [(self._shards.named_in(text), text) for text in self._ready[1].problems]
        self.fetched = sum(store.fetched for store in self._stores)
        self.retries = sum(store.retries for store in self._stores)
        return Chunk(self._ready[0], self._ready[1].samples.take(most), None, problems)
