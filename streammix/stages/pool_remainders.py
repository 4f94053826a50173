"""Read again what waited in pools when the number of lanes changed.

A `PoolRemainder` says, for example: "run the stages on these two ranges of work; of the first 6 items, the 2nd and the
5th are yet to be served". A lane's pool takes in its remainders first, all 6 items of this one, with `SERVED` in place
of the other four. Only then does it go on to the lane's own windows.

It owns the cursor's `pool.remainders_done`.
"""

import warnings
from concurrent.futures import CancelledError

from msgspec.structs import replace

from streammix.checkpoint.packed import unpack_bits
from streammix.order.cursor import Place
from streammix.order.work import PoolRemainder, RemainingWork, Window
from streammix.readers.reader import LaneContext
from streammix.stages.ending import Ending
from streammix.stages.items import SERVED, Item
from streammix.stages.ledger import Tally
from streammix.stages.runner import StageRunner
from streammix.stages.source import Source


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
        self._runner: StageRunner | None = None  # of the first unread one, once that is begun
        self._waits: list[bool] = []  # for each item of it that is still to come, the last first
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
        remainder = self._unread[0]
        if self._runner is None:
            self._runner = self._open(remainder)
            self._waits = unpack_bits(remainder.waiting, remainder.size).tolist()[::-1]
        runner = self._runner
        count = min(most, len(self._waits))

        items = self._take(runner, count)
        if not items:  # the remainder's slots must be filled all the same, or later cursors would be misread
            warn_of_other_items(self._source, self._lane)
            last_window = _windows_of(remainder)[-1]
            items = [Item(SERVED, last_window, 0) for _ in range(count)]
        for item in items:
            if not self._waits.pop():
                item.value = SERVED
        if not self._waits:
            self._finish(runner)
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

    def _take(self, runner: StageRunner, most: int) -> list[Item]:
        """`close` may have come before this runner was opened, or while it reads."""
        items = []
        if not self._closed:
            items = runner.take_ahead(most)
        if self._closed:
            runner.close()
            raise CancelledError
        return items

    def _finish(self, runner: StageRunner) -> None:
        runner.close()
        tally = runner.tally()._replace(skipped=0, rejected=0)
        self.tally = tally.plus(self.tally or Tally())
        self._runner = None
        del self._unread[0]


def _windows_of(remainder: PoolRemainder) -> list[Window]:
    """They are on no lane's schedule. Their places only tell them apart, and never reach a cursor."""
    return [Window(Place(work=number), work, served=0) for number, work in enumerate(remainder.ranges)]


def warn_of_other_items(source: Source, lane: LaneContext) -> None:
    pooling = source.pipeline.pool
    assert pooling
    warnings.warn(
        f"{lane.name}: the stages before {pooling.rule} give other items than when the state was saved, "
        "so some of those that were in the pool are repeated or missed. They must give the same results again.",
        stacklevel=2,
    )
