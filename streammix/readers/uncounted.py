"""Read windows of a source without an index, whose units are blocks of bytes or whole shards.

With blocks of 4 MB, a window of units 32 to 63 is 32 blocks that the pass has picked from all over the shards laid end
to end. The format finds the samples that belong to each, and all of those are shuffled together. What can only be read
from its start, such as a compressed shard or a row group, is read a chunk at a time until a fill is full.
"""

from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import chain, groupby, starmap
from typing import TypeVar

import numpy as np

from streammix.catalog.fetching import changes, runs
from streammix.formats.protocol import Block, BlockResult, Parsed, ReadContext
from streammix.integers import Numbers
from streammix.order.cursor import FillRecord
from streammix.order.join_order import JoinOrder
from streammix.order.layout import Unit
from streammix.order.permutations import block_order, permuted, shuffled
from streammix.order.sizing import kept_together
from streammix.order.work import WorkRange
from streammix.readers.holes import Holes
from streammix.readers.pieces import Piece, PieceName, UnshuffledFill, WindowFills, pieces_of
from streammix.readers.sample_buffer import sample_buffer_of
from streammix.readers.shard_shares import ShardShare, shares_between
from streammix.readers.windows import Fill, WindowReader

T = TypeVar("T")

# What was read past a block's end stays in the arena with it, so it must be small beside the block.
_LEAST_SAMPLES_IN_ARENA_BLOCK = 12

ShardBlock = tuple[int, Block]  # with the number of its shard


class UncountedReader(WindowReader):
    def fills(self, work: WorkRange) -> Iterator[Fill]:
        has_large_blocks = self._layout.block >= _LEAST_SAMPLES_IN_ARENA_BLOCK * self._layout.typical
        context = self._context_for(work, with_buffer=has_large_blocks and not self._shards.format.has_rows)
        pieces = self._read_window(work, context)
        window_fills = WindowFills(self._shards, work.key, self._known_fills)
        for unshuffled, is_last in chain(window_fills.rebuilt(pieces), self._unshuffled_fills(pieces, work)):
            record = window_fills.record(unshuffled.runs, is_last)
            yield self._shuffled(unshuffled, record, work, context)
            if work.last is not None and record.end >= work.last:
                return
        window_fills.check_end()

    def shards_in(self, work: WorkRange) -> set[int]:
        if self._unit is Unit.SHARD:
            return set(self._permuted_units(work).tolist())
        if self._unit is Unit.SHARD_SHARE:
            return {share.shard for share in self._shard_shares(work)}
        return {shard for shard, _ in self._blocks_in(work)}

    def _shuffled(self, fill: UnshuffledFill, record: FillRecord, work: WorkRange, context: ReadContext) -> Fill:
        order = self._serving_order(work, record.passed, record.size)
        holes = None
        if self._shards.holes and record.size:
            in_holes = [shard in self._shards.holes for (shard, _), _ in fill.runs]
            is_hole = np.repeat(in_holes, [size for _, size in fill.runs])
            holes = Holes(is_hole[order])
            places_without_holes = np.cumsum(~is_hole) - 1
            order = places_without_holes[order[~is_hole[order]]]
        samples = sample_buffer_of(_take_all(fill.samples), order, context.buffer)
        is_served = record.end <= work.first
        return Fill(samples, fill.problems, holes, None if is_served else record)

    def _read_window(self, work: WorkRange, context: ReadContext) -> list[Piece]:
        holes = self._shards.holes
        if self._unit is Unit.SHARD:
            shards = [shard for shard in self._permuted_units(work).tolist() if shard not in holes]
            return pieces_of((shard, [self._read_whole(shard, context)]) for shard in shards)
        if self._unit is Unit.SHARD_SHARE:
            seed = self._pass_seed(work) if self._shuffle else 0
            shares = [share for share in self._shard_shares(work) if share.shard not in holes]
            return pieces_of((one.shard, [one.of(self._read_whole(one.shard, context), seed)]) for one in shares)

        blocks = self._blocks_in(work)
        if not self._shares_sections:
            return self._read(blocks, context._replace(slack=self._layout.block))
        pieces = self._read(blocks, context)
        if self._shuffle:
            return [pieces[place] for place in shuffled(len(pieces), self._pass_seed(work))]
        return pieces

    def _read_whole(self, shard: int, context: ReadContext) -> Iterator[Parsed]:
        return self._shards.format.read(context.store, self._shards.files[shard], context.chunk)

    def _shard_shares(self, work: WorkRange) -> list[ShardShare]:
        low, high = work.start * self._layout.block, work.stop * self._layout.block
        return shares_between(low, high, self._shards.starts, self.shard_order(work))

    @property
    def _shares_sections(self) -> bool:
        """Whether lanes share row groups."""
        return self._shards.format.has_rows and self._layout.block < self._shards.probe().section

    def _blocks_in(self, work: WorkRange) -> list[ShardBlock]:
        if self._shares_sections:
            return self._blocks_kept_together(work)
        join_order = self._join_order(work, self._shards.starts)
        if join_order:
            units = join_order.places(work.start, work.stop, unit=self._layout.block)
        else:
            units = self._permuted_units(work)
        return [block for unit in units.tolist() for block in self._blocks(unit, unit + 1, join_order)]

    def _permuted_units(self, work: WorkRange) -> Numbers:
        units = np.arange(work.start, work.stop)
        if self._shuffle:
            return permuted(units, self._layout.units, self._pass_seed(work))
        return units

    def _blocks_kept_together(self, work: WorkRange) -> list[ShardBlock]:
        """A section's blocks stay together, or each of them would decode it again."""
        units = np.arange(work.start, work.stop)
        if self._shuffle:
            together = kept_together(self._layout, self._shards.probe().section)
            units = np.sort(block_order(work.start, work.stop, self._layout.units, together, self._pass_seed(work)))
        return [block for start, stop in consecutive_ranges(units) for block in self._blocks(start, stop)]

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

    def _read(self, blocks: list[ShardBlock], context: ReadContext) -> list[Piece]:
        blocks = self._outside_holes(blocks)
        return pieces_of(zip([shard for shard, _ in blocks], self._read_each(blocks, context), strict=True))

    def _outside_holes(self, blocks: list[ShardBlock]) -> list[ShardBlock]:
        return [(shard, block) for shard, block in blocks if shard not in self._shards.holes]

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

    def _unshuffled_fills(self, pieces: list[Piece], work: WorkRange) -> Iterator[tuple[UnshuffledFill, bool]]:
        """Each with whether it is the window's last."""
        if self._shuffle or not pieces:  # a row group may belong to none of these blocks, but every window gives a fill
            yield from self._fill_from(pieces, work)
            return
        # In stored order, blocks that are read already and shards that are not must keep their turns.
        turns = [list(turn) for _, turn in groupby(_take_all(pieces), lambda piece: piece.is_unread)]
        while turns:
            for fill, ends_turn in self._fill_from(turns.pop(0), work):
                yield fill, ends_turn and not turns

    def _fill_from(self, pieces: list[Piece], work: WorkRange) -> Iterator[tuple[UnshuffledFill, bool]]:
        """The first fill has the blocks that are read already. All are topped up from a few unread ones in turns."""
        waiting = deque((name, result) for name, result in pieces if isinstance(result, Iterator))
        ready = [(name, result) for name, result in pieces if not isinstance(result, Iterator)]
        pieces.clear()
        reading: list[tuple[PieceName, Iterator[Parsed]]] = []
        enough = self._budget_in_shard(work) * 7 // 8
        while True:
            fill = UnshuffledFill([], [], [])
            size = 0
            while True:
                size += sum(starmap(fill.add, _take_all(ready)))
                while waiting and len(reading) < self._open_at_once(work):
                    reading.append(waiting.popleft())
                if not reading or size >= enough:
                    break
                chunks = list(self._context.each(_next_chunk, [unread for _, unread in reading]))
                ready += [(name, chunk) for (name, _), chunk in zip(reading, chunks, strict=True) if chunk is not None]
                reading = [unread for unread, chunk in zip(reading, chunks, strict=True) if chunk is not None]
                del chunks
            yield fill, not reading
            if not reading:
                return


def consecutive_ranges(numbers: Numbers) -> list[tuple[int, int]]:
    """Ascending numbers as starts and stops: [3, 4, 5, 9] gives [(3, 6), (9, 10)]."""
    return [(int(numbers[low]), int(numbers[high - 1]) + 1) for low, high in runs(changes(numbers, 1))]


def _next_chunk(unread: Iterator[Parsed]) -> Parsed | None:
    return next((parsed for parsed in unread if parsed.entries), None)


def _take_all(items: list[T]) -> list[T]:
    """Take the items out of a list that a paused generator holds, so that serving them frees them."""
    taken = items.copy()
    items.clear()
    return taken
