"""The windows that each lane of an assignment serves, in order, and a counted source's cursors by arithmetic.

Number a counted source's draws in batch order. With 100 samples, pass 0 is then draws 0 to 99 and pass 1 is draws 100
to 199. If 48 of the first 100 draws fall in lane 0's batches, its share of pass 0 is 48 samples. With windows of at
most 20, it serves those as three windows of 16. After 40 draws it therefore stands at `Cursor(Place(0, 0, 2), 8)`.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate, count

import numpy as np

from streammix.errors import StateError
from streammix.integers import Numbers
from streammix.mixing.quota import Quota
from streammix.order.assignment import Assignment
from streammix.order.cursor import Cursor, Place
from streammix.order.layout import Layout
from streammix.order.rounds import CountedRound, UncountedRound, shares_ahead
from streammix.order.work import OpenPasses, RemainingWork, Window, WorkRange

MOST_OPEN_PASSES = 100_000
_MANY_LANES = 64


class WindowSchedule:
    """Where the assignment does not list its backlog, pass one of these.

    Args:
        backlog: all of it.
        lane_backlog: one lane's share of it. The schedule then answers only for that lane.
    """

    def __init__(
        self,
        layout: Layout,
        assignment: Assignment,
        backlog: OpenPasses = (),
        lane_backlog: RemainingWork | None = None,
    ) -> None:
        self._layout = layout
        self._assignment = assignment
        self._backlog = backlog or assignment.backlog.listed
        self._lane_backlog = lane_backlog
        self._quota = Quota(assignment.counts.of_shares, assignment.lanes)
        self._backlog_edges = list(accumulate(assignment.backlog.sizes, initial=0))  # in draws

        self.first_fresh = len(assignment.backlog.sizes)  # the first round that is a whole pass
        self.first_known = 0  # the rounds before it are served and forgotten
        if not self._backlog and lane_backlog is None:
            self.first_known = self.first_fresh

        self._by_lane = lru_cache(4)(self._quota.by_lane)
        self.round = lru_cache(2)(self._round)

    def windows_from(self, lane: int, cursor: Cursor) -> Iterator[Window]:
        for place, window in self._windows(lane, cursor.place):
            if place == cursor.place:
                yield Window(place, window.after(cursor.served, cursor.tokens, cursor.outputs), cursor.served)
            else:
                yield Window(place, window, 0)

    def rest(self, share: list[WorkRange], cursor: Cursor) -> list[WorkRange]:
        """What is left of the share that the cursor stands in."""
        _, index, window_number = cursor.place
        later = share[index + 1 :]
        if index >= len(share) or window_number >= self._window_count(share[index]):
            return later
        work = share[index]
        window = self._window(work, window_number)
        if cursor.has_begun_window:
            begun = window.after(cursor.served, cursor.tokens, cursor.outputs)
            return [begun, work.part(window.stop, work.stop), *later]
        if work.is_window:
            return [work, *later]
        return [work.part(window.start, work.stop), *later]

    def seek(self, lane: int, drawn: int) -> Cursor:
        """Where a lane of a counted source stands after `drawn` samples."""
        if not drawn:
            return Cursor()
        last_draw = self._quota.draw_of(lane, drawn - 1)
        first = max(self.first_known, self._round_of(last_draw))
        drawn -= int(self._drawn_before(first)[lane])
        if drawn <= 0:
            return Cursor(Place(first))
        for number, share in self._shares(lane, first, None):
            size = sum(work.samples for work in share)
            if drawn <= size:
                return self._cursor_in(number, share, drawn)
            drawn -= size
        raise AssertionError("an endless assignment has no last round")

    def seek_all(self, drawn: Numbers) -> list[Cursor]:
        """Every lane's cursor. A lane that has nothing of the first open round yet stands at its start."""
        first = self._first_open_round(drawn)
        cursors = [Cursor(Place(first))] * len(drawn)
        left = drawn - self._drawn_before(first)
        for number in count(first):
            if left.max() <= 0:
                break
            refuse_if_far_apart(number - first)
            round = self.round(number)
            assert isinstance(round, CountedRound)
            stands_in_round = (left > 0) & (left <= round.sizes)
            for lane in np.flatnonzero(stands_in_round).tolist():
                cursors[lane] = self._cursor_in(number, round.share(lane), left.item(lane))
            left = left - round.sizes
        return cursors

    def are_past(self, number: int, drawn: Numbers, by: int = 0) -> bool:
        """Whether lanes that have drawn so much have served all rounds before this one, and `by` samples more."""
        beyond = drawn - self._drawn_before(number)
        return bool(beyond.min() >= 0 and beyond.sum() >= by)

    def _first_open_round(self, drawn: Numbers) -> int:
        total = int(drawn.sum())
        if self._quota.limit is not None:
            total = min(total, self._quota.limit)
        later_rounds = range(self.first_known + 1, self._round_of(total) + 1)
        begun = bisect_left(later_rounds, True, key=lambda number: not self.are_past(number, drawn, by=1))
        return self.first_known + begun

    def _cursor_in(self, number: int, share: list[WorkRange], drawn: int) -> Cursor:
        """After `drawn` samples of a lane's share of a round."""
        index = 0
        while drawn > share[index].samples:
            drawn -= share[index].samples
            index += 1
        work = share[index]
        window_number = (drawn * self._window_count(work) - 1) // work.samples
        before_window = self._window(work, window_number).start - work.start
        return Cursor(Place(number, index, window_number), drawn - before_window)

    def _windows(self, lane: int, start: Place) -> Iterator[tuple[Place, WorkRange]]:
        for number, share in self._shares(lane, start.round, self._assignment.passes.rounds):
            for index, work in enumerate(share):
                if (number, index) < start[:2]:
                    continue
                first = start.window if (number, index) == start[:2] else 0
                for window_number in range(first, self._window_count(work)):
                    yield Place(number, index, window_number), self._window(work, window_number)

    def _window_count(self, work: WorkRange) -> int:
        if work.is_window:
            return 1
        return -(-work.units // self._assignment.memory.window_units)

    def _window(self, work: WorkRange, number: int) -> WorkRange:
        """A range is cut into windows of equal size."""
        if work.is_window:
            return work
        windows = self._window_count(work)
        start = work.start + work.units * number // windows
        stop = work.start + work.units * (number + 1) // windows
        return work.part(start, stop, self._assignment.memory.window_bytes)

    def _shares(self, lane: int, first: int, stop: int | None) -> Iterator[tuple[int, list[WorkRange]]]:
        """The lane's shares that are not empty, each with its round."""
        is_endless = stop is None and self._quota.limit is None
        looks_ahead = self._layout.is_counted and is_endless and self._assignment.lanes >= _MANY_LANES
        number = max(first, self.first_known)
        while stop is None or number < stop:
            ahead = None
            if looks_ahead and number >= self.first_fresh:
                lanes = self._assignment.lanes
                ahead = shares_ahead(self._quota, lanes, lane, self._draws_before(number), self._whole_pass(number))
            if ahead:
                ranges, passes_covered = ahead
                for work in ranges:
                    yield self.first_fresh + work.pass_number - self._assignment.passes.first, [work]
                number += passes_covered
                continue

            share = self._share(lane, number)
            if share:
                yield number, share
            elif self._layout.is_counted:
                # A tiny source goes through many passes between two batches of one lane.
                next_draw = self._quota.draw_of(lane, int(self._drawn_before(number)[lane]))
                number = max(number, self._round_of(next_draw) - 1)
            number += 1

    def _share(self, lane: int, number: int) -> list[WorkRange]:
        if number < self.first_fresh and self._lane_backlog is not None:
            return list(self._lane_backlog.rounds[number])
        return self.round(number).share(lane)

    def _whole_pass(self, number: int) -> WorkRange:
        return WorkRange(self._assignment.passes.first + number - self.first_fresh, 0, self._layout.units)

    def _round(self, number: int) -> CountedRound | UncountedRound:
        ranges = self._backlog[number] if number < self.first_fresh else (self._whole_pass(number),)
        if self._layout.is_counted:
            before = self._drawn_before(number)
            return CountedRound(ranges, self._drawn_before(number + 1) - before)
        assignment = self._assignment
        budget = assignment.memory.window_bytes
        is_private = self._layout.kind == "private"
        return UncountedRound(ranges, assignment.lanes, budget, is_private)

    def _draws_before(self, number: int) -> int:
        """Over all lanes, before a round."""
        backlog_rounds = min(number, self.first_fresh)
        return self._backlog_edges[backlog_rounds] + (number - backlog_rounds) * self._layout.units

    def _drawn_before(self, number: int) -> Numbers:
        """By lane, before a round."""
        return self._by_lane(self._draws_before(number))

    def _round_of(self, draw: int | None) -> int:
        """None stands for the draw after the last."""
        if draw is None:
            draw = self._quota.limit or 0
        backlog_size = self._backlog_edges[-1]
        if draw >= backlog_size:
            return self.first_fresh + (draw - backlog_size) // self._layout.units
        return bisect_right(self._backlog_edges, draw) - 1


def refuse_if_far_apart(passes: int) -> None:
    if passes > MOST_OPEN_PASSES:
        raise StateError(
            f"The state's lanes are {passes:,} passes apart, and at most {MOST_OPEN_PASSES:,} can be shared anew. "
            "Resume as the run was, or from an earlier checkpoint."
        )
