"""Windows of a source without an index: blocks of bytes, or whole shards."""

from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import groupby
from typing import NamedTuple, TypeVar

import numpy as np

from streammix.formats.tar.blocks import can_enter, fetch_block, parse_block
from streammix.formats.tar.rows import Fetched, Rows, in_groups, with_rows
from streammix.formats.tar.samples import Found, Sample
from streammix.formats.tar.sequential import read_shard
from streammix.plan.deal import Piece
from streammix.plan.layout import chunk_for
from streammix.plan.order import permuted
from streammix.readers.stock import count_of, stock_of
from streammix.readers.windows import Load, WindowReader
from streammix.storage.arena import Room
from streammix.storage.files import File

T = TypeVar("T")

_KEYS_REMEMBERED = 4096  # by each open shard
_ROOMY_BLOCK_SAMPLES = 12


class _Gathered(NamedTuple):
    parts: list[list[Sample] | Rows]
    problems: list[str]


class UncountedReader(WindowReader):
    def loads(self, piece: Piece) -> Iterator[Load]:
        # A block's overlap stays in the room with it, so it must be small beside the block.
        room = self._room(piece) if self._layout.block >= _ROOMY_BLOCK_SAMPLES * self._layout.typical else None
        passed = 0
        for parts, problems in self._unshuffled(piece, room):
            size = sum(map(count_of, parts))
            yield Load(stock_of(_emptied(parts), self._chosen(piece, passed, size), room), problems)
            passed += size
            if piece.last is not None and passed >= piece.last:
                return

    def _unshuffled(self, piece: Piece, room: Room | None) -> Iterator[_Gathered]:
        units = np.arange(piece.start, piece.stop)
        if self._shuffle:
            units = permuted(units, self._layout.units, self._pass_seed(piece))
        parts: list[Found | Rows | File]
        if self._layout.block:
            parts = self._blocks([part for unit in units.tolist() for part in self._ranges(unit)], room)
        else:
            parts = [self._shards.files[unit] for unit in units]
        # In stored order, blocks and whole shards must keep their turns. Shuffled, they are served together.
        groups = [list(group) for _, group in groupby(parts, lambda part: self._shuffle or isinstance(part, File))]
        del parts
        while groups:
            yield from self._fill(groups.pop(0), piece)

    def _ranges(self, block: int) -> Iterator[tuple[int, int, int]]:
        """A block of the shards laid end to end, as a range in each shard that it touches."""
        starts, low = self._shards.starts, block * self._layout.block
        high = min(low + self._layout.block, self._shards.size)
        for shard in range(int(starts.searchsorted(low, "right")) - 1, int(starts.searchsorted(high))):
            start, stop = int(starts[shard]), int(starts[shard + 1])
            yield shard, max(low, start) - start, min(high, stop) - start

    def _blocks(self, ranges: list[tuple[int, int, int]], room: Room | None) -> list[Found | Rows | File]:
        """The blocks that lie in the room become rows. The parser takes those that cannot."""
        store, crew = self._store, self._crew
        parts: list[Found | Rows | File | Fetched] = []
        for group in in_groups(crew.read_each(partial(self._read, room), ranges, self._local)):
            parts += crew.parse(partial(with_rows, group, room.whole, store.limits.member_bytes)) if room else group
        rest = [part for part in parts if isinstance(part, Fetched)]
        parsed = crew.read_each(partial(parse_block, store, self._layout.typical, crew.turn), rest, self._local)
        return [next(parsed) if isinstance(part, Fetched) else part for part in parts]

    def _read(self, room: Room | None, where: tuple[int, int, int]) -> Found | Fetched | File:
        """A shard that cannot be entered belongs whole to its first block, and is returned unread."""
        shard, start, stop = where
        file = self._shards.files[shard]
        if shard not in self._shards.enterable:
            self._shards.enterable[shard] = can_enter(self._store, file)
        if self._shards.enterable[shard]:
            return fetch_block(self._store, file, start, stop, self._layout.typical, self._crew.turn, room)
        self._arena = None  # it would stand idle beside this shard's loads, and double the memory
        return Found([], [], []) if start else file

    def _fill(self, parts: list[Found | Rows | File], piece: Piece) -> Iterator[_Gathered]:
        """Loads of the blocks that were read, topped up in turns from a few of the whole shards at once."""
        waiting = deque(part for part in parts if isinstance(part, File))
        founds = [part for part in parts if not isinstance(part, File)]
        parts.clear()
        reading: list[Iterator[Found]] = []
        while True:
            load, size = _Gathered([], []), 0
            while True:
                size += _gather(founds, load)
                while waiting and len(reading) < self._open_at_once(piece):
                    reading.append(
                        read_shard(self._store, waiting.popleft(), chunk_for(piece.budget), _KEYS_REMEMBERED)
                    )
                if not reading or size >= piece.budget * 7 // 8:
                    break
                results = self._crew.read_all(_next_entries, reading, self._local)
                reading = [shard for shard, found in zip(reading, results, strict=True) if found]
                founds += filter(None, results)
                del results
            yield load
            if not reading:
                return


def _next_entries(shard: Iterator[Found]) -> Found | None:
    return next((found for found in shard if found.entries), None)


def _gather(founds: list[Found | Rows], load: _Gathered) -> int:
    """Move the entries into the load, and return their bytes."""
    size = 0
    for found in _emptied(founds):
        if isinstance(found, Rows):
            size += found.size
            load.parts.append(found)
        elif found.entries:
            size += found.ends[-1] - found.starts[0]
            load.parts.append(found.samples())
            load.problems.extend(found.problems())
    return size


def _emptied(items: list[T]) -> list[T]:
    """The items, taken out of a list that a paused generator holds, so that serving them frees them."""
    taken = items.copy()
    items.clear()
    return taken
