"""Cut one round among the lanes.

The round's ranges are laid end to end, and each lane gets one part of that line. The lanes take turns at going first,
by the pass's number, so that none always gets the same or the larger part. With 10 units on 3 lanes:

    pass 0:  lane 0 gets 0..3,  lane 1 gets 3..6,  lane 2 gets 6..10
    pass 1:  lane 1 gets 0..3,  lane 2 gets 3..6,  lane 0 gets 6..10
"""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, chain, groupby, islice

import numpy as np
from msgspec.structs import replace

from streammix.integers import Numbers
from streammix.mixing.quota import Quota
from streammix.order.work import WorkRange

_CYCLES_AHEAD = 128
_ROUNDS_AHEAD = 1024


class _Line:
    """Ranges of work laid end to end."""

    def __init__(self, ranges: Sequence[WorkRange]) -> None:
        self._ranges = ranges
        self._edges = list(accumulate((work.samples for work in ranges), initial=0))
        self.size = self._edges[-1]

    def cut(self, low: int, high: int) -> list[WorkRange]:
        parts = []
        for number in range(bisect_right(self._edges, low) - 1, len(self._ranges)):
            work = self._ranges[number]
            start = self._edges[number]
            first = max(0, low - start)
            last = min(self._edges[number + 1], high) - start
            if first >= last:
                break
            if work.is_window:
                parts.append(replace(work.after(first), last=work.first + last))
            else:
                parts.append(work.part(work.start + first, work.start + last))
        return parts


class CountedRound:
    """A lane's share is as large as its entry of `drawn`: the number of the round's draws that fall in its batches."""

    def __init__(self, ranges: Sequence[WorkRange], drawn: Numbers) -> None:
        lanes = len(drawn)
        first_lane = ranges[0].pass_number % lanes
        self._line = _Line(ranges)
        # Where the counts end at 0, the rest is shared evenly: a lane that rejects samples still gets to it.
        each, extra = divmod(self._line.size - int(drawn.sum()), lanes)
        sizes_in_turn = np.roll(drawn, -first_lane) + each + (np.arange(lanes) < extra)
        self.sizes = np.roll(sizes_in_turn, first_lane)
        self._stops = np.roll(np.cumsum(sizes_in_turn), first_lane)

    def takers(self) -> Sequence[int]:
        """The lanes that may have a share."""
        return list(np.flatnonzero(self.sizes).tolist())

    def share(self, lane: int) -> list[WorkRange]:
        stop = self._stops.item(lane)
        return self._line.cut(stop - self.sizes.item(lane), stop)


class UncountedRound:
    """The lanes get equal shares of the unread units, and take the windows that were begun in turn.

    Args:
        private: every lane takes all of it, since the source splits itself.
    """

    def __init__(self, ranges: Sequence[WorkRange], lanes: int, budget: int, private: bool) -> None:
        self._ranges = ranges
        self._lanes = lanes
        self._private = private
        self._window_parts = [work for work in ranges if work.last is not None]
        self._windows = [work for work in ranges if work.is_window and work.last is None]
        unread = [work for work in ranges if not work.is_window]
        self._unread_units = sum(work.units for work in unread)
        by_table = [_Line(list(ranges)) for _, ranges in groupby(unread, lambda work: work.table)]
        self._unread_by_table = by_table or [_Line([])]  # each lane gets a part of each
        if self._unread_units < lanes:  # too few to go round, so each unit becomes a window
            for work in unread:
                units = range(work.start, work.stop)
                self._windows += [work.part(unit, unit + 1, budget) for unit in units]

    def takers(self) -> Sequence[int]:
        return range(self._lanes)

    def share(self, lane: int) -> list[WorkRange]:
        if self._private:
            return list(self._ranges)
        lanes = self._lanes
        turn = (lane - self._ranges[0].pass_number) % lanes
        share = self._window_parts[turn::lanes]

        if self._unread_units >= lanes:
            return share + self._windows[turn::lanes] + self._unread_share(turn)
        if 0 < len(self._windows) < lanes:
            return [*share, self._stride_of_a_window(turn)]
        return share + self._windows[turn::lanes]

    def _unread_share(self, turn: int) -> list[WorkRange]:
        """An equal part of each table, since shards that were added may hold samples of quite another size.

        Each lane serves its added parts at another point of its share, so that the job meets them at a steady rate.
        """
        lanes = self._lanes
        oldest, *added = self._unread_by_table
        if not added:
            return oldest.cut(oldest.size * turn // lanes, oldest.size * (turn + 1) // lanes)

        added_parts = []
        dealt = oldest.size
        for line in added:
            added_parts += line.cut(*_dealt_part(line.size, (turn - dealt) % lanes, lanes))
            dealt += line.size
        low, high = _dealt_part(oldest.size, turn, lanes)
        middle = low + (high - low) * (turn + 1) // lanes
        return oldest.cut(low, middle) + added_parts + oldest.cut(middle, high)

    def _stride_of_a_window(self, turn: int) -> WorkRange:
        """With more lanes than windows, several share one: each takes every nth of its samples."""
        offset, number = divmod(turn, len(self._windows))
        sharers = len(range(number, self._lanes, len(self._windows)))
        window = self._windows[number]
        return replace(window.after(offset), step=window.step * sharers)


def _dealt_part(units: int, turn: int, lanes: int) -> tuple[int, int]:
    """The first turns get one unit more. The next table begins after those, so the lanes' totals stay equal."""
    each, extra = divmod(units, lanes)
    return each * turn + min(turn, extra), each * (turn + 1) + min(turn + 1, extra)


def shares_ahead(quota: Quota, lanes: int, lane: int, low: int, whole: WorkRange) -> tuple[list[WorkRange], int] | None:
    """One lane's shares of the counted passes from `whole` on, whose first draw is `low`, and the passes looked at.

    They are `CountedRound`'s, at a cost that does not grow with the lanes. None where that is the cheaper way.
    A *cycle* here is one batch of each lane.
    """
    size = whole.stop
    first_cycle = quota.batch_of(low) // lanes
    cycles_of_a_pass = quota.batch_of(low + size - 1) // lanes - first_cycle + 1
    if 8 * cycles_of_a_pass > lanes:
        return None

    # The draws before each cycle, before the lane's batch in it, and after that batch.
    cycle_starts = (first_cycle + np.arange(2 * cycles_of_a_pass + _CYCLES_AHEAD)) * lanes
    edges, own_first, own_stop = quota.totals(cycle_starts + np.array([[0], [lane], [lane + 1]])) - low
    covered = int(edges[-1]) // size
    touched = np.clip([own_first // size, (own_stop - 1) // size + 1], 0, covered)[:, own_first < own_stop]
    found = list(islice(chain.from_iterable(map(range, *touched.tolist())), _ROUNDS_AHEAD))
    if not found:
        return [], covered
    if len(found) == _ROUNDS_AHEAD:
        covered = found[-1] + 1

    # For each of those passes, sum over its cycles the draws before the lane that goes first, and around this one.
    passes = np.unique(found)
    lows = passes[:, None] * size
    begins = edges.searchsorted(lows, "right") - 1
    ends = edges.searchsorted(lows + size)
    batches = (first_cycle + begins + np.arange((ends - begins).max())) * lanes
    pass_numbers = whole.pass_number + passes
    first_lanes = pass_numbers % lanes
    totals = quota.totals(np.stack([batches + first_lanes[:, None], batches + lane, batches + lane + 1])) - low
    before_first_lane, before, through = np.clip(totals, lows, lows + size).sum(2)

    starts = before - before_first_lane + size * (lane < first_lanes)
    stops = starts + through - before
    return list(map(WorkRange, pass_numbers.tolist(), starts.tolist(), stops.tolist())), covered
