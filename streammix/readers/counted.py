"""Windows of a source with an index, which tells exactly which bytes to fetch."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from streammix.catalog.fetching import Located, changes, fetch, locate, pages_of, runs
from streammix.formats.protocol import Opened, Sample
from streammix.formats.rows import own_copy
from streammix.hashing import derive
from streammix.integers import Numbers
from streammix.order.permutations import block_order, permuted, shuffled
from streammix.order.work import WorkRange
from streammix.readers.sample_buffer import Listed
from streammix.readers.windows import Load, WindowReader

_WORTH_A_VIEW = 16 << 10  # bytes of a sample


class CountedReader(WindowReader):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._index = self._shards.index()
        self._pages = pages_of(self._index, self._read_context.store)
        self._open: dict[int, Opened] = {}
        self._held: dict[int, Sample] = {}  # a source that fits its budget is fetched only once
        self._problems = self._shards.counted_problems()

    def loads(self, work: WorkRange) -> Iterator[Load]:
        # The index leaves out what is damaged, so the lane that begins a pass reports it.
        problems = [] if work.start or work.first else self._problems
        passed, read_context = 0, self._read_context._replace(each=map) if self._local else self._read_context
        self._open.clear()
        for numbers, shards_go_on in self._parts(work):
            if range(len(numbers))[work.within(passed, len(numbers))]:
                for load in self._fitting(locate(self._index, read_context, self._pages, numbers), self._reach(work)):
                    chosen = self._chosen(work, passed, len(load.numbers))
                    passed += len(load.numbers)
                    if len(chosen):
                        yield Load(self._samples(load, chosen, work), problems)
                        problems = []
            else:
                passed += len(numbers)
            if not shards_go_on:
                self._open.clear()

    def _parts(self, work: WorkRange) -> Iterator[tuple[Numbers, bool]]:
        """The window's samples, in parts that fit the budget if they are of typical size."""
        layout, seed = self._layout, self._pass_seed(work)
        join_order = self._join_order(work, self._index.firsts)
        if layout.block:
            numbers = np.arange(work.start, work.stop)
            if join_order:
                numbers = np.sort(join_order.stored(join_order.places(work.start, work.stop, layout.block)))
            elif self._shuffle:
                numbers = np.sort(block_order(work.start, work.stop, layout.units, layout.block, seed))
            yield numbers, False
            return
        # The pass permutes whole sections. A few at once each give a slice to every part, from front to back.
        firsts = self._index.sections
        order = shuffled(len(firsts) - 1, seed) if self._shuffle else np.arange(len(firsts) - 1)
        if join_order:
            order = order[np.argsort(join_order.groups_of(firsts[order]), kind="stable")]
        edges = np.append(0, np.cumsum(np.diff(firsts)[order]))
        lows = firsts[order] + np.maximum(work.start, edges[:-1]) - edges[:-1]
        highs = firsts[order] + np.minimum(work.stop, edges[1:]) - edges[:-1]
        stretches = np.column_stack([lows, highs, order])[lows < highs].tolist()
        groups = -(-len(stretches) // self._open_at_once(work))
        for group in range(groups):
            chosen = sorted(stretches[len(stretches) * group // groups : len(stretches) * (group + 1) // groups])
            together = [self._numbers(low, high, section, seed) for low, high, section in chosen]
            parts = -(-sum(map(len, together)) * layout.typical // work.budget)
            for part in range(parts):
                cuts = [one[len(one) * part // parts : len(one) * (part + 1) // parts] for one in together]
                cuts = [np.arange(cut.start, cut.stop) if isinstance(cut, range) else cut for cut in cuts]
                yield np.concatenate(cuts), part + 1 < parts

    def _numbers(self, low: int, high: int, section: int, seed: int) -> Any:
        """Lanes that share a row group each take rows from all over it, since a sorted table may be just one."""
        first, stop = self._index.sections[section : section + 2].tolist()
        if self._index.format.has_table or not self._shuffle or high - low == stop - first:
            return range(low, high)
        return first + np.sort(permuted(np.arange(low, high) - first, stop - first, derive(seed, section)))

    @staticmethod
    def _fitting(part: Located, budget: int) -> list[Located]:
        """Large samples may have come together, and then the part is served in several loads."""
        sizes = part.bounds[:, 1] - part.bounds[:, 0]
        total = int(sizes.sum())
        if (loads := -(-total // (budget * 9 // 8))) == 1:
            return [part]
        cuts = runs(changes((np.cumsum(sizes) - sizes) // -(-total // loads)))
        return [Located(part.numbers[low:high], part.shards[low:high], part.bounds[low:high]) for low, high in cuts]

    def _samples(self, load: Located, chosen: Numbers, work: WorkRange) -> Listed:
        fits, has_rows = self._index.extent <= self._reach(work), self._index.format.has_rows
        read_context = self._read_context_for(
            work, with_buffer=not (fits or has_rows) and self._layout.typical >= _WORTH_A_VIEW
        )
        if not fits:
            fetched = fetch(self._index, read_context, self._open, load, np.sort(chosen))
            return Listed([fetched[place] for place in chosen.tolist()], has_views=bool(read_context.buffer))
        numbers = load.numbers.tolist()
        if missing := sorted(place for place in chosen.tolist() if numbers[place] not in self._held):
            fetched = fetch(self._index, read_context, self._open, load, np.array(missing))
            self._held.update({numbers[place]: fetched[place] for place in missing})
        copy: Any = own_copy if has_rows else dict
        return Listed([copy(self._held[numbers[place]]) for place in chosen.tolist()])
