"""Read windows of a source without an index, whose units are blocks of bytes or whole shards.

With blocks of 4 MB, a window of units 32 to 63 is 32 blocks that the pass has picked from all over the shards laid end
to end. The format finds the samples that belong to each, and all of those are shuffled together. What can only be read
from its start, such as a compressed shard or a row group, is read a chunk at a time until a fill is full.
"""

from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import groupby
from typing import NamedTuple, TypeVar

import numpy as np

from streammix.catalog.fetching import changes, runs
from streammix.formats.protocol import Block, BlockResult, Offsets, Parsed, ReadContext
from streammix.integers import Numbers
from streammix.order.join_order import JoinOrder
from streammix.order.layout import Unit
from streammix.order.permutations import block_order, permuted, shuffled
from streammix.order.sizing import kept_together
from streammix.order.work import WorkRange
from streammix.readers.sample_buffer import BlockSamples, count_of, sample_buffer_of
from streammix.readers.shard_shares import shares_between
from streammix.readers.windows import Fill, WindowReader

T = TypeVar("T")

# What was read past a block's end stays in the arena with it, so it must be small beside the block.
_LEAST_SAMPLES_IN_ARENA_BLOCK = 12

ShardBlock = tuple[int, Block]  # with the number of its shard


class UnshuffledFill(NamedTuple):
    samples: list[BlockSamples]
    problems: list[str]


class UncountedReader(WindowReader):
    def fills(self, work: WorkRange) -> Iterator[Fill]:
        has_large_blocks = self._layout.block >= _LEAST_SAMPLES_IN_ARENA_BLOCK * self._layout.typical
        context = self._context_for(work, with_buffer=has_large_blocks and not self._shards.format.has_rows)
        passed = 0
        for samples, problems in self._unshuffled_fills(self._read_window(work, context), work):
            size = sum(map(count_of, samples))
            order = self._serving_order(work, passed, size)
            yield Fill(sample_buffer_of(_take_all(samples), order, context.buffer), problems)
            passed += size
            if work.last is not None and passed >= work.last:
                return

    def _read_window(self, work: WorkRange, context: ReadContext) -> list[BlockResult]:
        if self._unit is Unit.SHARD:
            files = [self._shards.files[shard] for shard in self._permuted_units(work)]
            return [self._shards.format.read(context.store, file, context.chunk) for file in files]
        if self._unit is Unit.SHARD_SHARE:
            return self._read_shard_shares(work, context)

        section_bytes = 0
        if self._shards.format.has_rows:
            section_bytes = self._shards.probe().section
        if self._layout.block < section_bytes:
            return self._read_shared_sections(work, context, section_bytes)

        join_order = self._join_order(work, self._shards.starts)
        if join_order:
            units = join_order.places(work.start, work.stop, unit=self._layout.block)
        else:
            units = self._permuted_units(work)
        blocks = [block for unit in units.tolist() for block in self._blocks(unit, unit + 1, join_order)]
        return self._read(blocks, context._replace(slack=self._layout.block))

    def _read_shard_shares(self, work: WorkRange, context: ReadContext) -> list[BlockResult]:
        low, high = work.start * self._layout.block, work.stop * self._layout.block
        results: list[BlockResult] = []
        for share in shares_between(low, high, self._shards.starts, self.shard_order(work)):
            chunks = self._shards.format.read(context.store, self._shards.files[share.shard], context.chunk)
            results.append(share.of(chunks, self._pass_seed(work) if self._shuffle else 0))
        return results

    def _permuted_units(self, work: WorkRange) -> Numbers:
        units = np.arange(work.start, work.stop)
        if self._shuffle:
            return permuted(units, self._layout.units, self._pass_seed(work))
        return units

    def _read_shared_sections(self, work: WorkRange, context: ReadContext, section_bytes: int) -> list[BlockResult]:
        """Where lanes share sections. A section's blocks stay together, or each of them would decode it again."""
        seed = self._pass_seed(work)
        units = np.arange(work.start, work.stop)
        if self._shuffle:
            together = kept_together(self._layout, section_bytes)
            units = np.sort(block_order(work.start, work.stop, self._layout.units, together, seed))
        blocks = [block for start, stop in consecutive_ranges(units) for block in self._blocks(start, stop)]
        results = self._read(blocks, context)
        if self._shuffle:
            return [results[place] for place in shuffled(len(results), seed)]
        return results

    def _blocks(self, start: int, stop: int, join_order: JoinOrder | None = None) -> Iterator[ShardBlock]:
        """A range of units of the shards laid end to end, as a block in each shard that it touches."""
        shard_starts = self._shards.starts
        if join_order:
            shard_starts = join_order.starts
        low = start * self._layout.block
        high = min(stop * self._layout.block, self._shards.size)
        for place in range(int(shard_starts.searchsorted(low, "right")) - 1, int(shard_starts.searchsorted(high))):
            shard = place
            if join_order:
                shard = int(join_order.order[place])
            begins, ends = shard_starts[place : place + 2].tolist()
            yield shard, Block(self._shards.files[shard], max(low, begins) - begins, min(high, ends) - begins)

    def _read(self, blocks: list[ShardBlock], context: ReadContext) -> list[BlockResult]:
        return [result for results in self._read_each(blocks, context) for result in results]

    def _read_each(self, blocks: list[ShardBlock], context: ReadContext) -> list[list[BlockResult]]:
        """The results of each block. A shard that can only be read from its start belongs to its first block."""
        format = self._shards.format
        is_whole = self._shards.wholes
        unseen = {shard: block.file for shard, block in blocks if shard not in is_whole}
        answers = context.each(partial(format.is_whole, context.store), unseen.values())
        is_whole.update(zip(unseen, answers, strict=True))

        of_plain_blocks = iter(format.read_blocks(context, [block for shard, block in blocks if not is_whole[shard]]))
        results: list[list[BlockResult]] = []
        for shard, block in blocks:
            if not is_whole[shard]:
                results.append(next(of_plain_blocks))
                continue
            self._arena = None  # it would stand idle beside this shard's fills, and double the memory
            if block.start == 0:
                results.append([format.read(context.store, block.file, context.chunk)])
            else:
                results.append([Parsed([], [], [])])
        return results

    def _unshuffled_fills(self, results: list[BlockResult], work: WorkRange) -> Iterator[UnshuffledFill]:
        if not results:  # a row group may belong to none of these blocks, but every window gives a fill
            yield UnshuffledFill([], [])
        elif self._shuffle:
            yield from self._fill_from(results, work)
        else:
            # In stored order, blocks that are read already and shards that are not must keep their turns.
            turns = [list(turn) for _, turn in groupby(_take_all(results), _is_unread)]
            while turns:
                yield from self._fill_from(turns.pop(0), work)

    def _fill_from(self, results: list[BlockResult], work: WorkRange) -> Iterator[UnshuffledFill]:
        """The first fill has the blocks that are read already. All are topped up from a few unread ones in turns."""
        waiting = deque(result for result in results if isinstance(result, Iterator))
        ready = [result for result in results if not isinstance(result, Iterator)]
        results.clear()
        reading: list[Iterator[Parsed]] = []
        enough = self._budget_in_shard(work) * 7 // 8
        while True:
            fill = UnshuffledFill([], [])
            size = 0
            while True:
                size += _move_into(fill, ready)
                while waiting and len(reading) < self._open_at_once(work):
                    reading.append(waiting.popleft())
                if not reading or size >= enough:
                    break
                chunks = list(self._context.each(_next_chunk, reading))
                reading = [unread for unread, chunk in zip(reading, chunks, strict=True) if chunk is not None]
                ready += [chunk for chunk in chunks if chunk is not None]
                del chunks
            yield fill
            if not reading:
                return


def consecutive_ranges(numbers: Numbers) -> list[tuple[int, int]]:
    """Ascending numbers as starts and stops: [3, 4, 5, 9] gives [(3, 6), (9, 10)]."""
    return [(int(numbers[low]), int(numbers[high - 1]) + 1) for low, high in runs(changes(numbers, 1))]


def _is_unread(result: BlockResult) -> bool:
    return isinstance(result, Iterator)


def _next_chunk(unread: Iterator[Parsed]) -> Parsed | None:
    return next((parsed for parsed in unread if parsed.entries), None)


def _move_into(fill: UnshuffledFill, ready: list[Parsed | Offsets]) -> int:
    """Returns the bytes that were moved."""
    size = 0
    for result in _take_all(ready):
        if isinstance(result, Offsets):
            size += result.size
            fill.samples.append(result)
        elif result.entries:
            size += result.ends[-1] - result.starts[0]
            fill.samples.append(result.samples())
            fill.problems.extend(result.problems())
    return size


def _take_all(items: list[T]) -> list[T]:
    """Take the items out of a list that a paused generator holds, so that serving them frees them."""
    taken = items.copy()
    items.clear()
    return taken
