"""Windows of a source with an index, which tells exactly which bytes to fetch."""

from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import numpy as np

from streammix.catalog.index import Pages, Spans
from streammix.formats.tar.samples import Sample
from streammix.formats.tar.sequential import TarBytes
from streammix.plan.deal import Piece
from streammix.plan.layout import chunk_for
from streammix.plan.order import Numbers, block_order, shuffled
from streammix.readers.stock import Listed
from streammix.readers.windows import Load, WindowReader
from streammix.storage.arena import Room

_WORTH_A_VIEW = 16 << 10  # bytes of a sample
_LARGEST_RANGE = 4 << 20
_CHEAPER_THAN_A_REQUEST = 1 << 20  # bytes between two wanted samples


class _Located(NamedTuple):
    numbers: Numbers  # of samples in the whole source, ascending
    shards: Numbers
    spans: Spans


class CountedReader(WindowReader):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._index = self._shards.index()
        self._pages = Pages()
        self._open: dict[int, TarBytes] = {}
        self._held: dict[int, Sample] = {}  # a source that fits its budget is fetched only once
        self._problems = self._shards.indexed_problems()

    def loads(self, piece: Piece) -> Iterator[Load]:
        # The index leaves out what is damaged, so the lane that begins a pass reports it.
        problems = [] if piece.start or piece.first else self._problems
        passed = 0
        self._open.clear()
        for numbers, shards_go_on in self._parts(piece):
            if range(len(numbers))[piece.within(passed, len(numbers))]:
                for load in self._fitting(self._locate(numbers), piece.budget):
                    chosen = self._chosen(piece, passed, len(load.numbers))
                    passed += len(load.numbers)
                    if len(chosen):
                        yield Load(self._samples(load, chosen, piece), problems)
                        problems = []
            else:
                passed += len(numbers)
            if not shards_go_on:
                self._open.clear()

    def _parts(self, piece: Piece) -> Iterator[tuple[Numbers, bool]]:
        """The window's samples, in parts that fit the budget if they are of typical size."""
        layout, seed = self._layout, self._pass_seed(piece)
        if layout.block:
            numbers = np.arange(piece.start, piece.stop)
            if self._shuffle:
                numbers = np.sort(block_order(piece.start, piece.stop, layout.units, layout.block, seed))
            yield numbers, False
            return
        # The pass permutes whole shards. A few at once each give a slice to every part, from front to back.
        firsts = self._index.firsts
        order = shuffled(len(firsts) - 1, seed) if self._shuffle else np.arange(len(firsts) - 1)
        edges = np.append(0, np.cumsum(np.diff(firsts)[order]))
        lows = firsts[order] + np.maximum(piece.start, edges[:-1]) - edges[:-1]
        highs = firsts[order] + np.minimum(piece.stop, edges[1:]) - edges[:-1]
        runs = list(zip(lows[lows < highs].tolist(), highs[lows < highs].tolist(), strict=True))
        groups = -(-len(runs) // self._open_at_once(piece))
        for group in range(groups):
            together = sorted(runs[len(runs) * group // groups : len(runs) * (group + 1) // groups])
            parts = -(-sum(high - low for low, high in together) * layout.typical // piece.budget)
            for part in range(parts):
                cuts = [[low + (high - low) * edge // parts for edge in (part, part + 1)] for low, high in together]
                yield np.concatenate([np.arange(low, high) for low, high in cuts]), part + 1 < parts

    def _locate(self, numbers: Numbers) -> _Located:
        index = self._index
        shards = index.firsts.searchsorted(numbers, "right") - 1
        within = numbers - index.firsts[shards]

        def read(run: tuple[int, int]) -> Spans:
            first, last = run[0], run[1] - 1
            return index.spans(self._store, int(shards[first]), int(within[first]), int(within[last]) + 1, self._pages)

        runs = _runs((np.diff(numbers) != 1) | (np.diff(shards) != 0))
        spans = list(map(read, runs)) if self._local else self._crew.read_all(read, runs, False)
        return _Located(numbers, shards, np.concatenate(spans))

    @staticmethod
    def _fitting(part: _Located, budget: int) -> Iterator[_Located]:
        """Large samples may have come together, and then the part is served in several loads."""
        sizes = part.spans[:, 1] - part.spans[:, 0]
        total = int(sizes.sum())
        loads = -(-total // (budget * 9 // 8))
        for low, high in _runs(np.diff((np.cumsum(sizes) - sizes) // -(-total // loads)) != 0):
            yield _Located(part.numbers[low:high], part.shards[low:high], part.spans[low:high])

    def _samples(self, load: _Located, chosen: Numbers, piece: Piece) -> Listed:
        if self._index.extent > piece.budget:
            room = self._room(piece) if self._layout.typical >= _WORTH_A_VIEW else None
            fetched = self._fetch(load, np.sort(chosen), piece, room)
            return Listed([fetched[place] for place in chosen.tolist()], has_views=bool(room))
        numbers = load.numbers.tolist()
        if missing := sorted(place for place in chosen.tolist() if numbers[place] not in self._held):
            fetched = self._fetch(load, np.array(missing), piece, None)
            self._held.update({numbers[place]: fetched[place] for place in missing})
        return Listed([dict(self._held[numbers[place]]) for place in chosen.tolist()])

    def _fetch(self, load: _Located, wanted: Numbers, piece: Piece, room: Room | None) -> list[Any]:
        """A list as long as the load, with the samples at the places in `wanted`."""
        index, (_, shards, spans) = self._index, load
        fetched: list[Any] = [None] * len(shards)

        def read(ranges: list[tuple[int, int]]) -> None:
            for low, high in ranges:
                shard, start, stop = int(shards[low]), int(spans[low, 0]), int(spans[high - 1, 1])
                file = index.files[shard]
                if not index.sequential(shard):
                    data = self._store.view(file, start, stop, room)
                else:
                    if shard not in self._open:
                        self._open[shard] = TarBytes(self._store, file, chunk_for(piece.budget))
                    data = self._open[shard].read_range(start, stop)
                    if load.numbers[high - 1] + 1 == index.firsts[shard + 1]:
                        self._open.pop(shard).verify(not index.entries[shard].damaged)
                fetched[low:high] = index.parse(self._store, shard, spans[low:high], data, self._crew.turn)

        def reader(where: tuple[int, int]) -> object:
            """The ranges of a sequential shard go to one thread, in order."""
            return shard if index.sequential(shard := int(shards[where[0]])) else where

        tasks = [list(ranges) for _, ranges in groupby(_ranges(load, wanted), reader)]
        self._crew.read_all(read, tasks, self._local)
        return fetched


def _runs(apart: Any) -> list[tuple[int, int]]:
    """Cut `len(apart) + 1` items into runs, after each item where `apart` is true."""
    return list(pairwise([0, *(np.flatnonzero(apart) + 1).tolist(), len(apart) + 1]))


def _ranges(load: _Located, wanted: Numbers) -> Iterator[tuple[int, int]]:
    """Stretches of the load that adjoin in a shard and together cover `wanted`."""
    starts, ends = load.spans.T
    stretch = np.append(0, np.cumsum((np.diff(load.shards) != 0) | (starts[1:] != ends[:-1])))
    far = starts[wanted[1:]] - ends[wanted[:-1]] > _CHEAPER_THAN_A_REQUEST
    for low, high in _runs((np.diff(stretch[wanted]) != 0) | far):
        run = wanted[low:high]
        for first, stop in _runs(np.diff((starts[run] - starts[run[0]]) // _LARGEST_RANGE) != 0):
            yield int(run[first]), int(run[stop - 1]) + 1
