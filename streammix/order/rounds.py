"""Cut one round among the lanes. They take turns at going first, so that none always gets the same or larger share."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, chain, islice

import numpy as np
from msgspec.structs import replace

from streammix.integers import Numbers
from streammix.mixing.quota import Quota
from streammix.order.work import WorkRange

_TURNS_AHEAD = 128
_ROUNDS_AHEAD = 1024


class Line:
    """Pieces laid end to end."""

    def __init__(self, ranges: Sequence[WorkRange]) -> None:
        self._ranges, self._edges = ranges, list(accumulate((work.samples for work in ranges), initial=0))
        self.size = self._edges[-1]

    def cut(self, low: int, high: int) -> list[WorkRange]:
        cut, edges = [], self._edges
        for number in range(bisect_right(edges, low) - 1, len(self._ranges)):
            work, start = self._ranges[number], edges[number]
            if (first := max(0, low - start)) >= (last := min(edges[number + 1], high) - start):
                break
            if work.budget:
                cut.append(replace(work.after(first), last=work.first + last))
            else:
                cut.append(WorkRange(work.pass_number, work.start + first, work.start + last))
        return cut


class CountedRound:
    """A lane's share is the number of the round's draws that fall in its batches: `drawn`."""

    def __init__(self, ranges: Sequence[WorkRange], drawn: Numbers) -> None:
        self._line, turn = Line(ranges), ranges[0].pass_number % len(drawn)
        # Where the counts end at 0, the rest is shared evenly: a lane that rejects samples still gets to it.
        each, extra = divmod(self._line.size - int(drawn.sum()), len(drawn))
        sizes = np.roll(drawn, -turn) + each + (np.arange(len(drawn)) < extra)
        self.sizes, self._stops = np.roll(sizes, turn), np.roll(np.cumsum(sizes), turn)

    def takers(self) -> Sequence[int]:
        return list(np.flatnonzero(self.sizes).tolist())

    def share(self, lane: int) -> list[WorkRange]:
        stop = self._stops.item(lane)
        return self._line.cut(stop - self.sizes.item(lane), stop)


class UncountedRound:
    """Args:
    private: every lane takes all of it.
    """

    def __init__(self, ranges: Sequence[WorkRange], lanes: int, budget: int, private: bool) -> None:
        self._ranges, self._lanes, self._private = ranges, lanes, private
        self._short = [work for work in ranges if work.last is not None]
        self._windows = [work for work in ranges if work.budget and work.last is None]
        unread = [work for work in ranges if not work.budget]
        self._unread = Line(unread)
        for work in unread if self._unread.size < lanes else ():
            self._windows += [WorkRange(work.pass_number, at, at + 1, budget) for at in range(work.start, work.stop)]

    def takers(self) -> Sequence[int]:
        return range(self._lanes)

    def share(self, lane: int) -> list[WorkRange]:
        if self._private:
            return list(self._ranges)
        lanes, units, windows = self._lanes, self._unread.size, self._windows
        turn = (lane - self._ranges[0].pass_number) % lanes
        short = self._short[turn::lanes]
        if units >= lanes:
            return short + windows[turn::lanes] + self._unread.cut(units * turn // lanes, units * (turn + 1) // lanes)
        if not 0 < len(windows) < lanes:
            return short + windows[turn::lanes]
        # More lanes than windows: several share one, by stride.
        phase, which = divmod(turn, len(windows))
        sharers, window = len(range(which, lanes, len(windows))), windows[which]
        return [*short, replace(window.after(phase), step=window.step * sharers)]


def shares_ahead(quota: Quota, lanes: int, lane: int, low: int, whole: WorkRange) -> tuple[list[WorkRange], int] | None:
    """One lane's shares of the counted passes from `whole` on, whose first draw is `low`, and the passes looked at.

    They are `CountedRound`'s, at a cost that does not grow with the lanes. None where that is the cheaper one.
    """
    size = whole.stop
    first = quota.batch_of(low) // lanes
    if 8 * (turns := quota.batch_of(low + size - 1) // lanes - first + 1) > lanes:
        return None
    batches = (first + np.arange(2 * turns + _TURNS_AHEAD)) * lanes
    edges, mine, after = quota.totals(batches + np.array([[0], [lane], [lane + 1]])) - low
    covered = int(edges[-1]) // size
    touched = np.clip([mine // size, (after - 1) // size + 1], 0, covered)[:, mine < after]
    found = list(islice(chain.from_iterable(map(range, *touched.tolist())), _ROUNDS_AHEAD))
    if not found:
        return [], covered
    passes = np.unique(found)
    lows = passes[:, None] * size
    begins, ends = edges.searchsorted(lows, "right") - 1, edges.searchsorted(lows + size)
    batches, turn = (first + begins + np.arange((ends - begins).max())) * lanes, (whole.pass_number + passes) % lanes
    totals = quota.totals(np.stack([batches + turn[:, None], batches + lane, batches + lane + 1])) - low
    before_turn, before, through = np.clip(totals, lows, lows + size).sum(2)
    starts = before - before_turn + size * (lane < turn)
    shares = map(
        WorkRange, (whole.pass_number + passes).tolist(), starts.tolist(), (starts + through - before).tolist()
    )
    return list(shares), found[-1] + 1 if len(found) == _ROUNDS_AHEAD else covered
