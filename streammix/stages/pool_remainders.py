"""Read again what waited in pools when the number of lanes changed.

A `PoolRemainder` says, for example: "run the stages on these two ranges of work; of the first 6 items, the 2nd and the
5th are yet to be served". A lane's pool takes in its remainders first, all 6 items of this one, with `SERVED` in place
of the other four. Only then does it go on to the lane's own windows.

It owns the cursor's `pool.remainders_done`.
"""

import sys
from collections.abc import Iterator
from concurrent.futures import CancelledError
from enum import IntEnum

from msgspec.structs import replace

from streammix.checkpoint.packed import unpack_bits
from streammix.order.cursor import Place
from streammix.order.work import PoolRemainder, RemainingWork, Window
from streammix.readers.reader import LaneContext
from streammix.stages.ending import Ending
from streammix.stages.items import SERVED, Item
from streammix.stages.ledger import Tally
from streammix.stages.pool_origins import note_other_items, origin_of, unpack_origins
from streammix.stages.runner import StageRunner
from streammix.stages.source import Source

_READ_AT_ONCE = 64  # items; many of them were served already, and are let go before more are made


class _Fit(IntEnum):
    """How the items that are made again compare with those that had the slots."""

    SAME = 0
    OTHER_SAMPLES = 1  # some samples give none now, or gave none then, as when their shard is gone
    OTHER_ITEMS = 2


class RemainderReader:
    """Reads one lane's remainders in turn, and knows which of them still have slots in the pool.

    Args:
        done: how many the saved cursor had served completely.
    """

    def __init__(self, source: Source, lane: LaneContext, ending: Ending, done: int) -> None:
        self._source = source
        self._lane = lane
        self._ending = ending
        remainders = lane.state.lane_backlogs.get(lane.lane, RemainingWork()).pool_remainders
        # A state forgets its remainders once all are served, but the pool's seed still rests on their number.
        self.done = done
        self._unserved = list(remainders[done:])
        self._unread = list(remainders[done:])
        self._runner: StageRunner | None = None  # while a remainder is made again
        self._remade: list[Item] = []  # what the pool has not taken in yet of the first unread one
        self._closed = False
        self.tally: Tally | None = None  # of those that have been read

    @property
    def all_read(self) -> bool:
        return not self._unread

    @property
    def all_served(self) -> bool:
        return not self._unserved

    @property
    def slots(self) -> int:
        """How many of the pool's first slots are for remainders, read or not."""
        return sum(remainder.size for remainder in self._unserved)

    def drop_served(self, served_slots: int) -> int:
        """Count those as done that lie wholly within the pool's first so many slots. Returns the slots they had."""
        dropped = 0
        while self._unserved and dropped + self._unserved[0].size <= served_slots:
            dropped += self._unserved.pop(0).size
            self.done += 1
        return dropped

    def read(self, most: int) -> list[Item]:
        """From 1 to `most` items of the first unread remainder."""
        if not self._remade:
            self._remade = self._remake(self._unread[0])
        items = self._remade[:most]
        del self._remade[:most]
        if not self._remade:
            del self._unread[0]
        return items

    def close(self) -> None:
        """From any thread."""
        self._closed = True
        runner = self._runner
        if runner is not None:
            runner.close()

    def _open(self, remainder: PoolRemainder) -> StageRunner:
        """It is quiet, since the lane that first read these samples has reported their skips."""
        lane = self._lane._replace(state=replace(self._lane.state, cursors={}))
        return StageRunner(self._source, lane, self._ending, quiet=True, windows=iter(_windows_of(remainder)))

    def _remake(self, remainder: PoolRemainder) -> list[Item]:
        """An item for each slot. None is served before all are known to be the right ones."""
        runner = self._runner = self._open(remainder)
        items = self._items_of(runner, remainder.size)
        numbered: Iterator[tuple[int, Item]] = enumerate(items)
        origins = list(range(remainder.size))
        if remainder.origins:
            numbered = ((origin_of(item), item) for item in items)
            origins = unpack_origins(remainder.origins, remainder.size).tolist()
        waiting = unpack_bits(remainder.waiting, remainder.size).tolist()
        slots, fit = _in_slots(numbered, origins, waiting, _windows_of(remainder)[0])
        if remainder.row_length not in (0, self._source.pipeline.row_length):
            fit = _Fit.OTHER_ITEMS  # the rows of one long document have the same origins at any length

        runner.close()
        self._runner = None
        self.tally = runner.tally()._replace(skipped=0, rejected=0).plus(self.tally or Tally())

        may_lack_samples = any(work.table for work in remainder.ranges) and not self._source.pipeline.pools_rows
        if fit is _Fit.OTHER_ITEMS or (fit is _Fit.OTHER_SAMPLES and not may_lack_samples):
            note_other_items(self._source, self._lane)
            for item in slots:
                item.value = SERVED
        return slots

    def _items_of(self, runner: StageRunner, expected: int) -> Iterator[Item]:
        """`close` may have come before this runner was opened, or while it reads."""
        while True:
            items = []
            if not self._closed:
                items = runner.take_ahead(max(1, min(expected, _READ_AT_ONCE)))
            if self._closed:
                runner.close()
                raise CancelledError
            if not items:
                return
            expected -= len(items)
            yield from items


def _in_slots(
    items: Iterator[tuple[int, Item]], origins: list[int], waiting: list[bool], window: Window
) -> tuple[list[Item], _Fit]:
    """Each item comes with its origin, and takes a slot of that origin. A slot that gets none counts as served."""
    slots = []
    fit = _Fit.SAME
    last_filled = -1  # an origin
    next_origin = -1
    item = None
    for origin, waits in zip(origins, waiting, strict=True):
        while next_origin < origin or item is None:
            if item is not None:  # it has no slot
                fit = max(fit, _Fit.OTHER_ITEMS if next_origin == last_filled else _Fit.OTHER_SAMPLES)
            next_origin, item = next(items, (sys.maxsize, Item(SERVED, window, 0)))
        if next_origin > origin:
            fit = max(fit, _Fit.OTHER_ITEMS if origin == last_filled else _Fit.OTHER_SAMPLES)
            slots.append(Item(SERVED, window, 0))
            continue
        if not waits:
            item.value = SERVED
        slots.append(item)
        window = item.window
        last_filled = origin
        item = None
    return slots, fit


def _windows_of(remainder: PoolRemainder) -> list[Window]:
    """They are on no lane's schedule. Their places only tell them apart, and never reach a cursor."""
    return [Window(Place(work=number), work, served=0) for number, work in enumerate(remainder.ranges)]
