"""Windows of a source without an index: blocks of bytes, or whole shards."""

from collections import deque
from collections.abc import Iterator
from itertools import groupby
from typing import TypeVar

import numpy as np

from streammix.catalog.fetching import changes, runs
from streammix.formats.protocol import Block, BlockResult, Offsets, Parsed, ReadContext, Sample
from streammix.order.join_order import JoinOrder
from streammix.order.permutations import block_order, permuted, shuffled
from streammix.order.sizing import kept_together
from streammix.order.work import WorkRange
from streammix.readers.sample_buffer import count_of, sample_buffer_of
from streammix.readers.windows import Load, WindowReader

T = TypeVar("T")

_ROOMY_BLOCK_SAMPLES = 12

Gathered = tuple[list[list[Sample] | Offsets], list[str]]  # a load's samples and its problems


class UncountedReader(WindowReader):
    def loads(self, work: WorkRange) -> Iterator[Load]:
        # A block's overlap stays in the buffer with it, so it must be small beside the block.
        roomy = self._layout.block >= _ROOMY_BLOCK_SAMPLES * self._layout.typical
        read_context = self._read_context_for(work, with_buffer=roomy and not self._shards.format.has_rows)
        passed = 0
        for parts, problems in self._unshuffled(work, read_context):
            size = sum(map(count_of, parts))
            yield Load(
                sample_buffer_of(_emptied(parts), self._chosen(work, passed, size), read_context.buffer), problems
            )
            passed += size
            if work.last is not None and passed >= work.last:
                return

    def _unshuffled(self, work: WorkRange, read_context: ReadContext) -> Iterator[Gathered]:
        units, shards, layout = np.arange(work.start, work.stop), self._shards, self._layout
        section, seed = shards.probe().section if shards.format.has_rows else 0, self._pass_seed(work)
        if 0 < layout.block < section:
            # Lanes share sections. A section's blocks stay together, or each of them would decode it again.
            if self._shuffle:
                units = np.sort(block_order(work.start, work.stop, layout.units, kept_together(layout, section), seed))
            stretches = [(int(units[low]), int(units[high - 1]) + 1) for low, high in runs(changes(units, 1))]
            parts = self._read([block for stretch in stretches for block in self._blocks(*stretch)], read_context)
            parts = [parts[place] for place in shuffled(len(parts), seed)] if self._shuffle else parts
        else:
            if join_order := self._join_order(work, shards.starts) if layout.block else None:
                units = join_order.places(work.start, work.stop, unit=layout.block)
            elif self._shuffle:
                units = permuted(units, layout.units, seed)
            if layout.block:
                blocks = [block for unit in units.tolist() for block in self._blocks(unit, unit + 1, join_order)]
                parts = self._read(blocks, read_context._replace(slack=layout.block))
            else:
                parts = [
                    shards.format.read(read_context.store, shards.files[unit], read_context.chunk) for unit in units
                ]
        yield from self._loads_of(parts, work)

    def _loads_of(self, parts: list[BlockResult], work: WorkRange) -> Iterator[Gathered]:
        # In stored order, blocks and whole shards must keep their turns. Shuffled, they are served together.
        groups = [list(group) for _, group in groupby(parts, lambda part: self._shuffle or isinstance(part, Iterator))]
        parts.clear()
        if not groups:  # a row group may belong to none of these blocks, but every window gives a load
            yield [], []
        while groups:
            yield from self._fill(groups.pop(0), work)

    def _blocks(self, first: int, last: int, join_order: JoinOrder | None = None) -> Iterator[tuple[int, Block]]:
        """Units of the shards laid end to end, as a block in each shard that they touch."""
        starts, low = (join_order or self._shards).starts, first * self._layout.block
        high = min(last * self._layout.block, self._shards.size)
        for place in range(int(starts.searchsorted(low, "right")) - 1, int(starts.searchsorted(high))):
            start, stop = int(starts[place]), int(starts[place + 1])
            shard = int(join_order.order[place]) if join_order else place
            yield shard, Block(self._shards.files[shard], max(low, start) - start, min(high, stop) - start)

    def _read(self, blocks: list[tuple[int, Block]], read_context: ReadContext) -> list[BlockResult]:
        return [part for parts in self._read_each(blocks, read_context) for part in parts]

    def _read_each(self, blocks: list[tuple[int, Block]], read_context: ReadContext) -> list[list[BlockResult]]:
        """A whole shard belongs to its first block."""
        format, wholes, parts = self._shards.format, self._shards.wholes, list[list[BlockResult]]()
        new = {shard: block.file for shard, block in blocks if shard not in wholes}
        wholes.update(
            zip(
                new,
                read_context.each(lambda file: format.is_whole(read_context.store, file), new.values()),
                strict=True,
            )
        )
        read = iter(format.read_blocks(read_context, [block for shard, block in blocks if not wholes[shard]]))
        for shard, (file, start, _) in blocks:
            if wholes[shard]:
                self._arena = None  # it would stand idle beside this shard's loads, and double the memory
                parts.append(
                    [Parsed([], [], []) if start else format.read(read_context.store, file, read_context.chunk)]
                )
            else:
                parts.append(next(read))
        return parts

    def _fill(self, parts: list[BlockResult], work: WorkRange) -> Iterator[Gathered]:
        """Loads of the blocks that were read, topped up in turns from a few of the unread parts at once."""
        waiting = deque(part for part in parts if isinstance(part, Iterator))
        founds = [part for part in parts if not isinstance(part, Iterator)]
        parts.clear()
        reading: list[Iterator[Parsed]] = []
        while True:
            load: Gathered = [], []
            size = 0
            while True:
                size += _gather(founds, load)
                while waiting and len(reading) < self._open_at_once(work):
                    reading.append(waiting.popleft())
                if not reading or size >= self._reach(work) * 7 // 8:
                    break
                results = list(self._read_context.each(_next_entries, reading))
                reading = [shard for shard, found in zip(reading, results, strict=True) if found]
                founds += filter(None, results)
                del results
            yield load
            if not reading:
                return


def _next_entries(shard: Iterator[Parsed]) -> Parsed | None:
    return next((found for found in shard if found.entries), None)


def _gather(founds: list[Parsed | Offsets], load: Gathered) -> int:
    """Move the entries into the load, and return their bytes."""
    (parts, problems), size = load, 0
    for found in _emptied(founds):
        if isinstance(found, Offsets):
            size += found.size
            parts.append(found)
        elif found.entries:
            size += found.ends[-1] - found.starts[0]
            parts.append(found.samples())
            problems += found.problems()
    return size


def _emptied(items: list[T]) -> list[T]:
    """The items, taken out of a list that a paused generator holds, so that serving them frees them."""
    taken = items.copy()
    items.clear()
    return taken
