"""Read windows of a source whose lanes get equal bytes, since its samples give any number of outputs.

A book lies from byte 1,000,000 to 5,000,000, and a window ends at byte 2,000,000. That window serves the book marked
with the share (0, 1/4), and another serves it marked (1/4, 1). The stages then keep that share of the book's outputs.
A sample that reaches past a border by less than the layout's `tail` is not cut.

A pass permutes blocks, so a window may have several from all over the book. It then serves the book once, with a share
as large as all of them, which follows the shares of the windows before it in the pass.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from functools import partial

import numpy as np

from streammix.catalog.fetching import PAGE, Located, changes, runs
from streammix.formats.protocol import Block, BlockResult, Parsed, ReadContext
from streammix.integers import Numbers
from streammix.order.layout import BLOCK_STEP, Slicing
from streammix.order.permutations import block_order, places_in_block_order
from streammix.order.sizing import LARGEST_BLOCK
from streammix.order.work import WorkRange
from streammix.readers.counted import CountedReader, Selection
from streammix.readers.pieces import Piece, pieces_of
from streammix.readers.reader import OUTPUT_SHARE, OutputShare
from streammix.readers.sample_buffer import SampleBuffer
from streammix.readers.uncounted import ShardBlock, UncountedReader, consecutive_ranges
from streammix.readers.windows import WindowReader

_FIRST_LOOK = 64 << 10  # bytes before a block, in which to look for a sample that reaches into it
_LARGEST_TYPICAL = LARGEST_BLOCK // 8  # a request reads two samples past its end, even if none begins in it

_SampleRange = tuple[Fraction, Fraction]  # (2 + 1/4, 5) is the last three quarters of sample 2, and samples 3 and 4


class _SliceReader(WindowReader):
    """Has no arena: its samples are made at once, so that they can be marked."""

    @property
    def _slicing(self) -> Slicing:
        assert self._layout.slicing is not None
        return self._layout.slicing

    def shards_in(self, work: WorkRange) -> set[int]:
        starts = self._shards.starts // BLOCK_STEP
        shards: set[int] = set()
        for start, stop in self._unit_ranges(work):
            shards.update(range(int(starts.searchsorted(start, "right")) - 1, int(starts.searchsorted(stop))))
        return shards

    def _unit_ranges(self, work: WorkRange) -> list[tuple[int, int]]:
        """The window's units, in stored order."""
        together = self._slicing.together
        join_order = self._join_order(work, self._shards.starts // BLOCK_STEP)
        if join_order:
            units = np.sort(join_order.stored(join_order.places(work.start, work.stop, together)))
        elif self._shuffle:
            units = np.sort(block_order(work.start, work.stop, self._layout.units, together, self._pass_seed(work)))
        else:
            units = np.arange(work.start, work.stop)
        return consecutive_ranges(units)

    @property
    def _merges(self) -> bool:
        return self._slicing.merges and self._shuffle

    def _merged_share(self, work: WorkRange, start: int, end: int, before: Callable[[int], Fraction]) -> OutputShare:
        """The window's share of a sample that lies within these bytes of the shards laid end to end.

        Args:
            before: gives the share of the sample that lies before a byte.
        """
        first, stop = start // BLOCK_STEP, -(-end // BLOCK_STEP)
        places = places_in_block_order(first, stop, self._layout.units, self._slicing.together, self._pass_seed(work))

        def share_placed_before(place: int) -> Fraction:
            units = first + np.flatnonzero(places < place)
            ranges = consecutive_ranges(units) if len(units) else []
            return sum((before(high * BLOCK_STEP) - before(low * BLOCK_STEP) for low, high in ranges), Fraction(0))

        return share_placed_before(work.start), share_placed_before(work.stop)

    def _share_before(self, border: Fraction | int, start: int, end: int, scale: Fraction | int = 1) -> Fraction:
        """The share of a sample that is served before a border. `scale` turns the three into stored bytes."""
        if (end - border) * scale < self._slicing.tail:
            return Fraction(1)
        if border <= start:
            return Fraction(0)
        return (border - start) / Fraction(end - start)


class CountedSlices(_SliceReader, CountedReader):
    _shares: dict[int, tuple[Fraction, Fraction]]  # by number, of the samples that the current selections cut

    def _selections(self, work: WorkRange) -> Iterator[Selection]:
        all_ranges = self._sample_ranges(work)
        lists = [all_ranges] if self._merges and all_ranges else _without_shared_samples(all_ranges)
        for ranges in lists:
            self._shares = _shares_of_cut_samples(ranges)
            numbers = np.concatenate([np.arange(math.floor(low), math.ceil(high)) for low, high in ranges])
            if self._merges:
                self._shares = {number: self._merged_share_of(number, work) for number in self._shares}
                numbers = np.unique(numbers)
            shards = self._index.firsts.searchsorted(numbers, "right") - 1
            shards_at_once = len(self._index.firsts)
            if self._index.is_whole(int(shards[0])):  # these stay open, so only a few are taken at a time
                shards_at_once = self._open_at_once(work)
            for low, high in runs(changes((shards - shards[0]) // shards_at_once)):
                yield Selection(numbers[low:high])

    def _merged_share_of(self, number: int, work: WorkRange) -> OutputShare:
        shard = int(self._index.firsts.searchsorted(number, "right")) - 1
        first, stop = self._index.firsts[shard : shard + 2].tolist()
        shard_start, shard_stop = self._shards.starts[shard : shard + 2].tolist()
        scale = Fraction(shard_stop - shard_start, self._bounds(shard, stop - first - 1)[1])
        start, end = (shard_start + bound * scale for bound in self._bounds(shard, number - first))

        def before(border: int) -> Fraction:
            return min(Fraction(1), max(Fraction(0), self._samples_before(border) - number))

        return self._merged_share(work, math.floor(start), math.ceil(end), before)

    def _sample_ranges(self, work: WorkRange) -> list[_SampleRange]:
        borders = [unit * BLOCK_STEP for start_and_stop in self._unit_ranges(work) for unit in start_and_stop]
        if self._is_local:
            places = list(map(self._samples_before, borders))
        else:
            places = list(self._context.each(self._samples_before, borders))
        return [(low, high) for low, high in zip(places[::2], places[1::2], strict=True) if low < high]

    def _samples_before(self, border: int) -> Fraction:
        """The number of samples before a byte of the shards laid end to end."""
        if border == self._shards.size:
            return Fraction(self._index.samples)
        shard = int(self._shards.starts.searchsorted(border, "right")) - 1
        shard_start, shard_stop = self._shards.starts[shard : shard + 2].tolist()
        first, stop = self._index.firsts[shard : shard + 2].tolist()
        samples = stop - first
        if border == shard_start or not samples:
            return Fraction(first)

        share = Fraction(border - shard_start, shard_stop - shard_start)
        if shard in self._shards.holes and not self._index.format.has_table:  # only the file itself could tell
            return Fraction(first + math.floor(share * samples))
        told_by_format = self._index.format.samples_before(self._context, self._index.files[shard], share)
        if told_by_format is not None:
            return Fraction(first + told_by_format)

        # The index's bounds are of the bytes after decompression, so the border is scaled to those.
        bounds = partial(self._bounds, shard)
        scale = Fraction(shard_stop - shard_start, max(1, bounds(samples - 1)[1]))
        offset = (border - shard_start) / scale
        number = bisect_right(range(samples - 1), math.floor(offset), key=lambda number: bounds(number)[1])
        return Fraction(first + number + self._share_before(offset, *bounds(number), scale))

    def _bounds(self, shard: int, number: int) -> tuple[int, int]:
        start, end = self._pages(shard, number // PAGE)[number % PAGE].tolist()
        return start, end

    def _samples(self, located: Located, order: Numbers, work: WorkRange) -> SampleBuffer:
        samples = super()._samples(located, order, work)
        for head, number in zip(samples.heads(), located.numbers[order].tolist(), strict=True):
            if number in self._shares:
                head[OUTPUT_SHARE] = self._shares[number]
        return samples


def _without_shared_samples(ranges: list[_SampleRange]) -> list[list[_SampleRange]]:
    """The ranges in lists, with a new one wherever two ranges cut the same sample. A fill cannot hold it twice."""
    lists: list[list[_SampleRange]] = []
    previous_stop = math.inf
    for low, high in ranges:
        if low < previous_stop:
            lists.append([])
        lists[-1].append((low, high))
        previous_stop = math.ceil(high)
    return lists


def _shares_of_cut_samples(ranges: list[_SampleRange]) -> dict[int, tuple[Fraction, Fraction]]:
    shares = {}
    for low, high in ranges:
        for number in (math.floor(low), math.ceil(high) - 1):
            lies_within = low <= number <= high - 1
            if not lies_within:
                shares[number] = max(Fraction(0), low - number), min(Fraction(1), high - number)
    return shares


class UncountedSlices(_SliceReader, UncountedReader):
    def _read_window(self, work: WorkRange, context: ReadContext) -> list[Piece]:
        context = context._replace(typical=min(context.typical, _LARGEST_TYPICAL))
        blocks = [block for start, stop in self._unit_ranges(work) for block in self._blocks(start, stop)]
        blocks = self._outside_holes(blocks)
        requests = [_as_requests(block) for block in blocks]
        answers = iter(self._read_each([request for of_block in requests for request in of_block], context))
        results: list[tuple[int, Iterable[BlockResult]]] = []
        merged: dict[int, int] = {}  # by shard, the end of the last sample that has its share of the whole window
        for (shard, block), of_block in zip(blocks, requests, strict=True):
            own = [result for _ in of_block for result in next(answers)]
            if self._shards.wholes[shard]:
                results.append((shard, own))
                continue
            marked = self._marked(block, _read_through(own), context, merged.get(shard, 0))
            if self._merges:
                for parsed in marked:
                    merged[shard] = self._merge(parsed, shard, work, merged.get(shard, 0))
            results.append((shard, marked))
        return pieces_of(results)

    def _merge(self, parsed: Parsed, shard: int, work: WorkRange, merged_until: int) -> int:
        """Give the cut samples their shares of the whole window, or remove those that an earlier block has given.

        Returns the end of the last.
        """
        shard_start = int(self._shards.starts[shard])
        last_end = merged_until
        for place in reversed(range(len(parsed.entries))):
            sample, start, end = parsed.entries[place], parsed.starts[place], parsed.ends[place]
            if type(sample) is not dict:
                continue
            if OUTPUT_SHARE not in sample:
                break
            if end <= merged_until:
                del parsed.entries[place], parsed.starts[place], parsed.ends[place]
                continue
            last_end = max(last_end, end)
            before = partial(self._share_before, start=shard_start + start, end=shard_start + end)
            sample[OUTPUT_SHARE] = self._merged_share(work, shard_start + start, shard_start + end, before)
        return last_end

    def _marked(self, block: Block, own: list[Parsed], context: ReadContext, merged_until: int) -> list[Parsed]:
        """The block's own samples, after those of earlier blocks that reach into it, with their shares marked.

        A format may give a block samples that lie wholly past its end, as tars do, so several may reach into the next.
        """
        own_start = own[0].starts[0] if own else min(block.stop, block.file.size)
        begins_with_own_sample = bool(own) and own_start < block.start + self._slicing.tail
        earlier = []
        if block.start and not begins_with_own_sample and own_start > merged_until:
            earlier = self._reaching_into(block, context)
        for parsed in earlier:
            self._mark(parsed, block, began_earlier=True)
        for parsed in own:
            self._mark(parsed, block, began_earlier=False)
        return earlier + own

    def _mark(self, parsed: Parsed, block: Block, began_earlier: bool) -> None:
        """From the last sample back to the first that is whole. One of which the block has no share is removed."""
        for place in reversed(range(len(parsed.entries))):
            start, end = parsed.starts[place], parsed.ends[place]
            low = Fraction(0)
            if began_earlier:
                low = self._share_before(block.start, start, end)
            high = self._share_before(block.stop, start, end)
            if high - low == 1:
                return
            sample = parsed.entries[place]
            if type(sample) is not dict:
                continue
            if low < high:
                sample[OUTPUT_SHARE] = low, high
            else:
                del parsed.entries[place], parsed.starts[place], parsed.ends[place]

    def _reaching_into(self, block: Block, context: ReadContext) -> list[Parsed]:
        """The samples of earlier blocks that reach into this one, each on its own. It looks back in growing steps."""
        reaching: list[Parsed] = []
        stop = block.start
        step = _FIRST_LOOK
        while stop:
            earlier = Block(block.file, max(0, stop - step), stop)
            [results] = self._shards.format.read_blocks(context, [earlier])
            for parsed in reversed(_read_through(results)):
                for entry, start, end in reversed(list(zip(*parsed, strict=True))):
                    if self._share_before(block.start, start, end) == 1:
                        return reaching
                    if type(entry) is dict:
                        reaching.insert(0, Parsed([entry], [start], [end]))
            stop = earlier.start
            step = min(2 * step, LARGEST_BLOCK)
        return reaching


def _as_requests(shard_block: ShardBlock) -> list[ShardBlock]:
    """A long block, as blocks that can be fetched side by side."""
    shard, (file, start, stop) = shard_block
    return [(shard, Block(file, at, min(stop, at + LARGEST_BLOCK))) for at in range(start, stop, LARGEST_BLOCK)]


def _read_through(results: list[BlockResult]) -> list[Parsed]:
    """All that the results hold. Without an arena, none of them is `Offsets`."""
    chunks: list[Parsed] = []
    for result in results:
        if isinstance(result, Iterator):
            chunks += result
        elif isinstance(result, Parsed):
            chunks.append(result)
    return [parsed for parsed in chunks if parsed.entries]
