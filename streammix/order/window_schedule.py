"""The windows that each lane of a deal serves, in order."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, count

import numpy as np

from streammix.errors import StateError
from streammix.mixing.quota import Quota
from streammix.order.assignment import Assignment, Cursor, LaneBacklog, Place, Window, WorkRange
from streammix.order.layout import Layout
from streammix.order.permutations import Numbers
from streammix.order.rounds import CountedRound, UncountedRound, shares_ahead

MOST_OPEN_PASSES = 100_000
_MANY_LANES = 64


class WindowSchedule:
    """Where the deal does not list its leftovers, pass them as `left`, or as one lane's `share` of them."""

    def __init__(
        self,
        layout: Layout,
        assignment: Assignment,
        left: Sequence[Sequence[WorkRange]] = (),
        share: LaneBacklog | None = None,
    ) -> None:
        self._layout, self._assignment, self._left, self._own = layout, assignment, left or assignment.pool, share
        self._counted = layout.kind == "counted"
        self._quota = Quota(assignment.planned or assignment.spans, assignment.lanes)
        self._edges = list(accumulate(assignment.left_sizes, initial=0))  # of the rounds of leftovers
        self.first_fresh = len(self._edges) - 1
        self.first_known = 0 if self._left or share else self.first_fresh  # the rounds before it are served
        self._by_lane, self.round = lru_cache(4)(self._quota.by_lane), lru_cache(2)(self._round)

    def windows(self, lane: int, place: Place) -> Iterator[tuple[Place, WorkRange]]:
        for number, share in self._shares(lane, place.round, self._assignment.rounds):
            for index, work in enumerate(share):
                if (number, index) >= place[:2]:
                    first = place.window if (number, index) == place[:2] else 0
                    for window in range(first, self._window_count(work)):
                        yield Place(number, index, window), self._window(work, window)

    def windows_from(self, lane: int, at: Cursor) -> Iterator[Window]:
        for place, work in self.windows(lane, at.place):
            yield (
                Window(place, work.after(at.served, at.tokens, at.outputs), at.served)
                if place == at.place
                else Window(place, work, 0)
            )

    def seek(self, lane: int, drawn: int) -> Cursor:
        """Where a lane of a counted source stands after `drawn` samples."""
        if not drawn:
            return Cursor()
        first = max(self.first_known, self._round_of(self._quota.draw_of(lane, drawn - 1)))
        if (drawn := drawn - int(self._drawn_before(first)[lane])) <= 0:
            return Cursor(Place(first))
        for number, share in self._shares(lane, first, None):
            if drawn <= (size := sum(work.samples for work in share)):
                return self._cursor_in(number, share, drawn)
            drawn -= size
        raise AssertionError("a deal has no last round")

    def seek_all(self, drawn: Numbers) -> list[Cursor]:
        """Every lane's cursor. One that is through with the first open round's predecessors stands at its start."""
        last = self._round_of(min(int(drawn.sum()), self._quota.limit if self._quota.limit is not None else 2**62))
        known = range(self.first_known + 1, last + 1)
        first = self.first_known + bisect_left(known, True, key=lambda number: not self.are_past(number, drawn, 1))
        cursors, left = [Cursor(Place(first))] * len(drawn), drawn - self._drawn_before(first)
        for number in count(first):
            if left.max() <= 0:
                break
            refuse_if_far_apart(number - first)
            round = self.round(number)
            assert isinstance(round, CountedRound)
            for lane in np.flatnonzero((left > 0) & (left <= round.sizes)).tolist():
                cursors[lane] = self._cursor_in(number, round.share(lane), left.item(lane))
            left = left - round.sizes
        return cursors

    def are_past(self, number: int, drawn: Numbers, by: int = 0) -> bool:
        """Whether lanes that have drawn so much have served all rounds before this one, and `by` samples more."""
        beyond = drawn - self._drawn_before(number)
        return bool(beyond.min() >= 0 and beyond.sum() >= by)

    def rest(self, share: list[WorkRange], cursor: Cursor) -> list[WorkRange]:
        """What is left of the share that the cursor stands in."""
        _, index, number = cursor.place
        if index >= len(share) or number >= self._window_count(work := share[index]):
            return share[index + 1 :]
        window = self._window(work, number)
        if not (cursor.served or cursor.tokens or cursor.outputs):
            return [work if work.budget else WorkRange(work.pass_number, window.start, work.stop), *share[index + 1 :]]
        begun = window.after(cursor.served, cursor.tokens, cursor.outputs)
        return [begun, WorkRange(work.pass_number, window.stop, work.stop), *share[index + 1 :]]

    def _cursor_in(self, number: int, share: list[WorkRange], drawn: int) -> Cursor:
        index = 0
        while drawn > (size := (work := share[index]).samples):
            index, drawn = index + 1, drawn - size
        window = (drawn * self._window_count(work) - 1) // size
        return Cursor(Place(number, index, window), drawn - self._window(work, window).start + work.start)

    def _window_count(self, work: WorkRange) -> int:
        return 1 if work.budget else -(-(work.stop - work.start) // self._assignment.window)

    def _window(self, work: WorkRange, number: int) -> WorkRange:
        if work.budget:
            return work
        size, windows = work.stop - work.start, self._window_count(work)
        start, stop = work.start + size * number // windows, work.start + size * (number + 1) // windows
        return WorkRange(work.pass_number, start, stop, self._assignment.budget)

    def _shares(self, lane: int, number: int, rounds: int | None) -> Iterator[tuple[int, list[WorkRange]]]:
        assignment, number = self._assignment, max(number, self.first_known)
        looks_ahead = self._counted and rounds is None and self._quota.limit is None and assignment.lanes >= _MANY_LANES
        while rounds is None or number < rounds:
            if number < self.first_fresh:
                share = list(self._own.rounds[number]) if self._own else self.round(number).share(lane)
            elif looks_ahead and (
                ahead := shares_ahead(
                    self._quota, assignment.lanes, lane, self._draws_before(number), self._fresh(number)
                )
            ):
                yield from ((self.first_fresh + work.pass_number - assignment.next_pass, [work]) for work in ahead[0])
                number += ahead[1]
                continue
            else:
                share = self.round(number).share(lane)
            if share:
                yield number, share
            elif self._counted:
                # A tiny source goes through many passes between two batches of one lane.
                draw = self._quota.draw_of(lane, int(self._drawn_before(number)[lane]))
                number = max(number, self._round_of(draw) - 1)
            number += 1

    def _fresh(self, number: int) -> WorkRange:
        return WorkRange(self._assignment.next_pass + number - self.first_fresh, 0, self._layout.units)

    def _round(self, number: int) -> CountedRound | UncountedRound:
        assignment, ranges = (
            self._assignment,
            self._left[number] if number < self.first_fresh else (self._fresh(number),),
        )
        if self._counted:
            return CountedRound(ranges, -self._drawn_before(number) + self._drawn_before(number + 1))
        return UncountedRound(ranges, assignment.lanes, assignment.budget, self._layout.kind == "private")

    def _draws_before(self, number: int) -> int:
        left = min(number, self.first_fresh)
        return self._edges[left] + (number - left) * self._layout.units

    def _drawn_before(self, number: int) -> Numbers:
        return self._by_lane(self._draws_before(number))

    def _round_of(self, draw: int | None) -> int:
        """None stands for the draw after the last."""
        draw = self._quota.limit or 0 if draw is None else draw
        if draw >= self._edges[-1]:
            return self.first_fresh + (draw - self._edges[-1]) // self._layout.units
        return bisect_right(self._edges, draw) - 1


def refuse_if_far_apart(passes: int) -> None:
    if passes > MOST_OPEN_PASSES:
        raise StateError(
            f"The state's lanes are {passes:,} passes apart, and at most {MOST_OPEN_PASSES:,} can be dealt again. "
            "Resume as the run was, or from an earlier checkpoint."
        )
