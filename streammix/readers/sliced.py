"""Windows of a source that is shared by bytes: a sample that crosses a window's border is served there in part."""

import math
from bisect import bisect_right
from collections.abc import Iterator
from fractions import Fraction
from functools import partial

import numpy as np

from streammix.catalog.fetching import PAGE, Located, changes, runs
from streammix.formats.protocol import Block, BlockResult, Parsed, ReadContext
from streammix.integers import Numbers
from streammix.order.layout import BLOCK_STEP
from streammix.order.permutations import block_order
from streammix.order.sizing import LARGEST_BLOCK
from streammix.order.work import WorkRange
from streammix.readers.counted import CountedReader
from streammix.readers.reader import PART
from streammix.readers.sample_buffer import Listed
from streammix.readers.uncounted import Gathered, UncountedReader
from streammix.readers.windows import WindowReader

_FIRST_LOOK = 64 << 10  # bytes before a block


class _Sliced(WindowReader):
    def _stretches(self, work: WorkRange) -> list[tuple[int, int]]:
        """The window's units, in stored order."""
        layout, units = self._layout, np.arange(work.start, work.stop)
        together = layout.slicing.together if layout.slicing else 1
        if join_order := self._join_order(work, self._shards.starts // BLOCK_STEP):
            units = np.sort(join_order.stored(join_order.places(work.start, work.stop, together)))
        elif self._shuffle:
            units = np.sort(block_order(work.start, work.stop, layout.units, together, self._pass_seed(work)))
        return [(int(units[low]), int(units[high - 1]) + 1) for low, high in runs(changes(units, 1))]

    def _read_context_for(self, work: WorkRange, with_buffer: bool) -> ReadContext:
        return super()._read_context_for(
            work, with_buffer=False
        )  # the samples are made at once, so that they can be marked

    def _before(self, border: Fraction | int, start: int, end: int, scale: Fraction | int = 1) -> Fraction:
        """The share of a sample that is served before a border. `scale` turns the three into stored bytes."""
        if (end - border) * scale < self._tail:
            return Fraction(1)
        return (border - start) / Fraction(end - start) if border > start else Fraction(0)

    @property
    def _tail(self) -> int:
        return self._layout.slicing.tail if self._layout.slicing else 1


class CountedSlices(_Sliced, CountedReader):
    def _parts(self, work: WorkRange) -> Iterator[tuple[Numbers, bool]]:
        borders = [unit * BLOCK_STEP for stretch in self._stretches(work) for unit in stretch]
        places = list((map if self._local else self._read_context.each)(self._place, borders))
        parts: list[list[tuple[Fraction, Fraction]]] = []
        for low, high in zip(places[::2], places[1::2], strict=True):
            if low < high and parts and math.ceil(parts[-1][-1][1]) <= low:
                parts[-1].append((low, high))
            elif low < high:  # a load cannot hold one sample twice
                parts.append([(low, high)])
        for part in parts:
            self._cuts = {
                number: (max(Fraction(0), low - number), min(Fraction(1), high - number))
                for low, high in part
                for number in (math.floor(low), math.ceil(high) - 1)
                if not low <= number <= high - 1
            }
            numbers = np.concatenate([np.arange(math.floor(low), math.ceil(high)) for low, high in part])
            # Shards that are read from their start stay open, so only a few are taken at a time.
            shards = self._index.firsts.searchsorted(numbers, "right") - 1
            few = self._open_at_once(work) if self._index.is_whole(int(shards[0])) else len(self._index.firsts)
            yield from ((numbers[low:high], False) for low, high in runs(changes((shards - shards[0]) // few)))

    def _place(self, border: int) -> Fraction:
        """The number of samples before a byte of the shards laid end to end."""
        starts, firsts = self._shards.starts, self._index.firsts
        shard = int(starts.searchsorted(border, "right")) - 1
        if border == starts[shard] or not (samples := int(firsts[shard + 1] - firsts[shard])):
            return Fraction(int(firsts[shard]))
        share = Fraction(border - int(starts[shard]), int(starts[shard + 1] - starts[shard]))
        if (
            before := self._index.format.samples_before(self._read_context, self._index.files[shard], share)
        ) is not None:
            return int(firsts[shard]) + before
        bounds = partial(self._bounds, shard)
        scale = Fraction(int(starts[shard + 1] - starts[shard]), max(1, bounds(samples - 1)[1]))
        inner = (border - int(starts[shard])) / scale
        number = bisect_right(range(samples - 1), math.floor(inner), key=lambda number: bounds(number)[1])
        return int(firsts[shard]) + number + self._before(inner, *bounds(number), scale)

    def _bounds(self, shard: int, number: int) -> tuple[int, int]:
        start, end = self._pages(shard, number // PAGE)[number % PAGE].tolist()
        return start, end

    def _samples(self, load: Located, chosen: Numbers, work: WorkRange) -> Listed:
        sample_buffer = super()._samples(load, chosen, work)
        samples = sample_buffer.take(len(sample_buffer))
        for sample, number in zip(samples, load.numbers[chosen].tolist(), strict=True):
            if number in self._cuts:
                sample[PART] = self._cuts[number]
        return Listed(samples)


class UncountedSlices(_Sliced, UncountedReader):
    def _unshuffled(self, work: WorkRange, read_context: ReadContext) -> Iterator[Gathered]:
        outer = [block for stretch in self._stretches(work) for block in self._blocks(*stretch)]
        inner = [
            [(shard, Block(file, at, min(stop, at + LARGEST_BLOCK))) for at in range(start, stop, LARGEST_BLOCK)]
            for shard, (file, start, stop) in outer
        ]
        read = iter(self._read_each([block for blocks in inner for block in blocks], read_context))
        parts: list[BlockResult] = []
        for (shard, block), blocks in zip(outer, inner, strict=True):
            own = [part for _ in blocks for part in next(read)]
            parts += own if self._shards.wholes[shard] else self._cut(block, _founds(own), read_context)
        del read, own
        yield from self._loads_of(parts, work)

    def _cut(self, block: Block, founds: list[Parsed], read_context: ReadContext) -> list[Parsed]:
        """The block's own samples, after those of earlier blocks that reach into it, with their parts marked.

        A format may give a block samples that lie wholly past its end, as tars do, so several may reach into the next.
        """
        follows = not block.start or (founds and founds[0].starts[0] < block.start + self._tail)
        earlier = [] if follows else self._reaching_in(block, read_context)
        for number, found in enumerate(founds := earlier + founds):
            for place in reversed(range(len(found.entries))):
                start, end = found.starts[place], found.ends[place]
                low = self._before(block.start, start, end) if number < len(earlier) else Fraction(0)
                if (high := self._before(block.stop, start, end)) - low == 1:
                    break
                if type(sample := found.entries[place]) is dict and low < high:
                    sample[PART] = low, high
                elif type(sample) is dict:
                    del found.entries[place], found.starts[place], found.ends[place]
        return founds

    def _reaching_in(self, block: Block, read_context: ReadContext) -> list[Parsed]:
        """One sample in each."""
        reaching: list[Parsed] = []
        stop, reach = block.start, _FIRST_LOOK
        while stop:
            earlier = Block(block.file, max(0, stop - reach), stop)
            for found in reversed(_founds(self._shards.format.read_blocks(read_context, [earlier])[0])):
                for entry, start, end in zip(found.entries[::-1], found.starts[::-1], found.ends[::-1], strict=True):
                    if self._before(block.start, start, end) == 1:
                        return reaching
                    reaching[:0] = [Parsed([entry], [start], [end])] * (type(entry) is dict)
            stop, reach = earlier.start, min(2 * reach, LARGEST_BLOCK)
        return reaching


def _founds(parts: list[BlockResult]) -> list[Parsed]:
    """Without a buffer, there are no offsets."""
    each = (found for part in parts for found in (part if isinstance(part, Iterator) else [part]))
    return [found for found in each if isinstance(found, Parsed) and found.entries]
