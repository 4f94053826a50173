"""Read windows of a source with an index, which tells exactly which bytes to fetch.

The pass gives a window its sample numbers, say 64 to 95 and 512 to 543. The index turns them into two byte ranges.
Those are fetched, and the 64 samples are shuffled. After a resume, only the unserved ones are fetched.
"""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np

from streammix.catalog.fetching import Located, changes, fetch, locate, pages_of, runs
from streammix.formats.protocol import Opened, Sample
from streammix.formats.rows import own_copy
from streammix.hashing import derive
from streammix.integers import Numbers
from streammix.order.layout import Unit
from streammix.order.permutations import block_order, permuted, shuffled
from streammix.order.work import WorkRange
from streammix.readers.holes import Holes
from streammix.readers.sample_buffer import SampleBuffer, SampleList
from streammix.readers.windows import Fill, WindowReader

_WORTH_A_VIEW = 16 << 10  # bytes of a sample. Smaller ones are copied at once, and not kept in the arena


class Selection(NamedTuple):
    """Samples of a window that fit the budget together, if they are of typical size."""

    numbers: Numbers  # ascending
    keeps_shards_open: bool = False  # the next selection goes on in the same shards


class _SectionRange(NamedTuple):
    """A window's samples from `start` to `stop`, which all lie in one section."""

    start: int
    stop: int
    section: int


class CountedReader(WindowReader):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._index = self._shards.index()
        self._pages = pages_of(self._index, self._context.store)
        self._open_sections: dict[int, Opened] = {}
        self._held: dict[int, Sample] = {}  # a source that fits its budget is fetched only once
        self._problems = self._shards.counted_problems()

    def fills(self, work: WorkRange) -> Iterator[Fill]:
        # The index leaves out what is damaged, so the lane that begins a pass reports it.
        problems = []
        if work.start == 0 and work.first == 0:
            problems = self._problems
        context = self._context
        if self._is_local:
            context = context._replace(each=map)  # looking into a local index is not worth a thread

        passed = 0
        self._open_sections.clear()
        for numbers, keeps_shards_open in self._selections(work):
            unserved = range(len(numbers))[work.within(passed, len(numbers))]
            if unserved:
                selected = locate(self._index, context, self._pages, numbers)
                for located in _cut_to_fit(selected, self._budget_in_shard(work)):
                    order = self._serving_order(work, passed, len(located.numbers))
                    passed += len(located.numbers)
                    if len(order):
                        yield self._fill(located, order, work, problems)
                        problems = []
            else:
                passed += len(numbers)
            if not keeps_shards_open:
                self._open_sections.clear()

    def shards_in(self, work: WorkRange) -> set[int]:
        numbers = np.concatenate([selection.numbers for selection in self._selections(work)])
        return set((self._index.firsts.searchsorted(numbers, "right") - 1).tolist())

    def _fill(self, located: Located, order: Numbers, work: WorkRange, problems: list[str]) -> Fill:
        if not self._shards.holes:
            return Fill(self._samples(located, order, work), problems)
        is_hole = np.isin(located.shards[order], list(self._shards.holes))
        return Fill(self._samples(located, order[~is_hole], work), problems, Holes(is_hole))

    def _budget_in_shard(self, work: WorkRange) -> int:
        if self._index.format.lazy:  # the few samples that were probed need not have had files of the usual size
            return max(1, work.budget * self._index.extent // (self._index.samples * self._layout.typical))
        return super()._budget_in_shard(work)

    def _selections(self, work: WorkRange) -> Iterator[Selection]:
        if self._unit is Unit.SAMPLE:
            yield Selection(self._numbers_in_blocks(work))
            return
        ranges = self._section_ranges(work)
        groups = -(-len(ranges) // self._open_at_once(work))
        for group in range(groups):
            yield from self._side_by_side(sorted(_nth_share(ranges, group, groups)), work)

    def _numbers_in_blocks(self, work: WorkRange) -> Numbers:
        """The window's samples, where the pass permutes blocks of them."""
        layout = self._layout
        join_order = self._join_order(work, self._index.firsts)
        if join_order:
            return np.sort(join_order.stored(join_order.places(work.start, work.stop, layout.block)))
        if self._shuffle:
            return np.sort(block_order(work.start, work.stop, layout.units, layout.block, self._pass_seed(work)))
        return np.arange(work.start, work.stop)

    def _section_ranges(self, work: WorkRange) -> list[_SectionRange]:
        """The window's samples, where the pass permutes whole sections."""
        firsts = self._index.sections
        order = np.arange(len(firsts) - 1)
        if self._shuffle:
            order = shuffled(len(order), self._pass_seed(work))
        join_order = self._join_order(work, self._index.firsts)
        if join_order:
            order = order[np.argsort(join_order.groups_of(firsts[order]), kind="stable")]

        # The sections laid end to end in the pass's order, and what the window covers of each.
        edges = np.append(0, np.cumsum(np.diff(firsts)[order]))
        starts = firsts[order] + np.maximum(work.start, edges[:-1]) - edges[:-1]
        stops = firsts[order] + np.minimum(work.stop, edges[1:]) - edges[:-1]
        covered = np.column_stack([starts, stops, order])[starts < stops]
        return [_SectionRange(*row) for row in covered.tolist()]

    def _side_by_side(self, ranges: list[_SectionRange], work: WorkRange) -> Iterator[Selection]:
        """Each of these sections gives a share to every selection, from front to back."""
        seed = self._pass_seed(work)
        by_section = [self._numbers_of(one, seed) for one in ranges]
        memory = sum(map(len, by_section)) * self._layout.typical
        count = -(-memory // work.budget)
        for number in range(count):
            shares = [_as_array(_nth_share(numbers, number, count)) for numbers in by_section]
            yield Selection(np.concatenate(shares), keeps_shards_open=number + 1 < count)

    def _numbers_of(self, section_range: _SectionRange, seed: int) -> range | Numbers:
        """Lanes that share a row group each take rows from all over it, since a sorted table may be just one."""
        start, stop, section = section_range
        first, end = self._index.sections[section : section + 2].tolist()
        is_whole_section = stop - start == end - first
        if self._index.format.has_table or not self._shuffle or is_whole_section:
            return range(start, stop)
        rows = permuted(np.arange(start, stop) - first, end - first, derive(seed, section))
        return np.sort(rows) + int(first)

    def _samples(self, located: Located, order: Numbers, work: WorkRange) -> SampleBuffer:
        """Fetch the samples at the places in `order`."""
        if not len(order):
            return SampleList([])
        if self._index.extent <= self._budget_in_shard(work):
            return self._held_samples(located, order, work)
        format = self._index.format
        is_worth_views = not (format.has_rows or format.lazy) and self._layout.typical >= _WORTH_A_VIEW
        context = self._context_for(work, with_buffer=is_worth_views)
        fetched = fetch(self._index, context, self._open_sections, located, np.sort(order))
        return SampleList([fetched[place] for place in order.tolist()], has_views=context.buffer is not None)

    def _held_samples(self, located: Located, order: Numbers, work: WorkRange) -> SampleList:
        """Copies of samples that are kept for later passes."""
        numbers = located.numbers.tolist()
        missing = sorted(place for place in order.tolist() if numbers[place] not in self._held)
        if missing:
            context = self._context_for(work, with_buffer=False)
            fetched = fetch(self._index, context, self._open_sections, located, np.array(missing))
            self._held.update({numbers[place]: fetched[place] for place in missing})
        copy: Any = dict
        if self._index.format.has_rows:
            copy = own_copy
        elif self._index.format.lazy:
            copy = deepcopy  # so that each pass finds the files at their start
        return SampleList([copy(self._held[numbers[place]]) for place in order.tolist()])


def _cut_to_fit(located: Located, budget: int) -> list[Located]:
    """Large samples may have come together, and then a selection is served as several fills."""
    sizes = located.bounds[:, 1] - located.bounds[:, 0]
    total = int(sizes.sum())
    fills = -(-total // (budget * 9 // 8))
    if fills == 1:
        return [located]
    fill_bytes = -(-total // fills)
    fill_of_each = (np.cumsum(sizes) - sizes) // fill_bytes
    return [
        Located(located.numbers[low:high], located.shards[low:high], located.bounds[low:high])
        for low, high in runs(changes(fill_of_each))
    ]


def _nth_share(items: Any, number: int, shares: int) -> Any:
    """One of so many nearly equal slices of a sequence."""
    return items[len(items) * number // shares : len(items) * (number + 1) // shares]


def _as_array(numbers: range | Numbers) -> Numbers:
    if isinstance(numbers, range):
        return np.arange(numbers.start, numbers.stop)
    return numbers
