"""Turn the cursors of an assignment that ends into the ranges of work that its lanes have not served.

Two lanes share pass 0 of 100 samples, in windows of 25. Lane 0 has served 30 and lane 1 has served 10. What remains is:

    window 25..50, from its 6th sample on     (lane 0 had begun it)
    window 50..75, from its 11th sample on    (lane 1 had begun it)
    units 75..100                             (unread)
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import islice, takewhile
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from streammix.checkpoint.packed import Bits, damaged, pack_bits, unpack, unpack_bits
from streammix.checkpoint.state import SourceState
from streammix.checkpoint.validate import is_sound_cursor
from streammix.integers import Count, Numbers
from streammix.mixing.quota import Quota
from streammix.order.assignment import Assignment, PastAssignment
from streammix.order.cursor import Cursor, PoolCursor
from streammix.order.layout import Layout
from streammix.order.window_schedule import WindowSchedule, refuse_if_far_apart
from streammix.order.work import PoolRemainder, RemainingWork, WorkRange, round_sizes

History = tuple[PastAssignment, ...]

_MOST_WINDOWS_OF_A_POOL = 100_000

# A long schedule's totals by lane take a while, and each save needs them.
_cached_quota = lru_cache(256)(Quota)


class Remaining(NamedTuple):
    work: RemainingWork
    next_pass: int  # the first that no lane has opened


# One resume asks for the same history several times, and the next one for that history and one more assignment.
_latest: dict[tuple[Layout, History], Remaining] = {}


def remaining(layout: Layout, history: History) -> Remaining:
    """What the last of these assignments left. Each began with what the one before it left."""
    if (layout, history) in _latest:
        return _latest[layout, history]
    if (layout, history[:-1]) in _latest:
        result, to_follow = _latest[layout, history[:-1]], history[-1:]
    else:
        result, to_follow = Remaining(history[0].assignment.backlog.listed_work, 0), history

    for past in to_follow:
        backlog = result.work
        if backlog.rounds and round_sizes(layout, backlog.rounds) != past.assignment.backlog.sizes:
            raise damaged()
        result = _left_by(layout, past, backlog)
    _latest.clear()
    _latest[layout, history] = result
    return result


def backlog_of(layout: Layout, assignment: Assignment) -> RemainingWork:
    """Empty if it is served and forgotten."""
    backlog = assignment.backlog
    if not backlog.history:
        return backlog.listed_work
    work = remaining(layout, backlog.history).work
    if round_sizes(layout, work.rounds) != backlog.sizes:
        raise damaged()
    return work


def lane_backlogs(source: SourceState, lanes: Sequence[int]) -> dict[int, RemainingWork]:
    """These lanes' shares of a backlog that is not listed, so that no worker has to work it out again."""
    assignment = source.assignment
    if not (assignment.backlog.history or assignment.backlog.pool_remainders):
        return {}
    backlog = backlog_of(source.layout, assignment)
    schedule = WindowSchedule(source.layout, assignment, backlog.rounds)
    shares: dict[int, list[tuple[WorkRange, ...]]] = {lane: [] for lane in lanes}
    for number in range(len(backlog.rounds)):
        for lane in lanes:
            shares[lane].append(tuple(schedule.round(number).share(lane)))
    return {
        lane: RemainingWork(tuple(shares[lane]), backlog.pool_remainders[lane :: assignment.lanes]) for lane in lanes
    }


def drawn_by_lane(assignment: Assignment, batch: int) -> Numbers:
    """The samples that each lane has been asked for, before `batch`."""
    counts = assignment.counts
    make_quota = _cached_quota if len(counts.spans) > 1 else Quota
    drawn = make_quota(counts.spans, assignment.lanes).lane_total(np.arange(assignment.lanes), batch)
    if counts.drawn_before:
        drawn = drawn + unpack(counts.drawn_before, list[Count], assignment.lanes)
    return np.asarray(drawn)


def final_cursors(layout: Layout, past: PastAssignment, backlog: RemainingWork) -> list[Cursor]:
    """By lane. `backlog` is what that assignment began with."""
    if past.cursors:
        cursors = unpack(past.cursors, list[Cursor], past.assignment.lanes)
        if not all(is_sound_cursor(cursor, layout) for cursor in cursors):
            raise damaged()
        return cursors
    if not layout.is_counted:
        raise damaged()
    schedule = WindowSchedule(layout, past.assignment, backlog.rounds)
    return schedule.seek_all(drawn_by_lane(past.assignment, past.batch))


def _left_by(layout: Layout, past: PastAssignment, backlog: RemainingWork) -> Remaining:
    assignment = past.assignment
    cursors = final_cursors(layout, past, backlog)
    schedule = WindowSchedule(layout, assignment, backlog.rounds)

    frontiers = [cursor.frontier for cursor in cursors]
    rounds_reached = [frontier.place.round for frontier in frontiers]
    first = max(schedule.first_known, min(rounds_reached))
    stop = assignment.passes.rounds
    if stop is None:
        stop = max(schedule.first_fresh, 1 + max(rounds_reached))
    refuse_if_far_apart(stop - first)
    rounds = [_tidy(_rest_of_round(schedule, number, frontiers), layout) for number in range(first, stop)]

    pool_remainders: list[PoolRemainder] = []
    if assignment.memory.pool_bytes:
        for lane, cursor in enumerate(cursors):
            inherited = backlog.pool_remainders[lane :: assignment.lanes]
            pool_remainders += _rest_of_pool(schedule, layout, lane, cursor, inherited)

    work = RemainingWork(tuple(filter(None, rounds)), tuple(pool_remainders))
    return Remaining(work, assignment.passes.first + stop - schedule.first_fresh)


def _rest_of_round(schedule: WindowSchedule, number: int, frontiers: Sequence[Cursor]) -> list[WorkRange]:
    round = schedule.round(number)
    ranges: list[WorkRange] = []
    for lane in round.takers():
        reached = frontiers[lane].place.round
        if reached < number:
            ranges += round.share(lane)
        elif reached == number:
            ranges += schedule.rest(round.share(lane), frontiers[lane])
    return ranges


def _rest_of_pool(
    schedule: WindowSchedule, layout: Layout, lane: int, cursor: Cursor, inherited: Sequence[PoolRemainder]
) -> Iterator[PoolRemainder]:
    """What waits in a lane's pool, and the inherited items that it has not got to."""
    if cursor.pool is None:
        yield from inherited
        return
    waiting = unpack_bits(cursor.pool.waiting, cursor.pool.size)
    for remainder in inherited[cursor.pool.remainders_done :]:
        taken_in, waiting = waiting[: remainder.size], waiting[remainder.size :]
        not_taken_in = unpack_bits(remainder.waiting, remainder.size)[len(taken_in) :]
        yield from _remainder(remainder.ranges, np.append(taken_in, not_taken_in), remainder)
    if waiting.any():
        windows = takewhile(lambda window: window.place <= cursor.frontier.place, schedule.windows_from(lane, cursor))
        ranges = [window.work for window in islice(windows, _MOST_WINDOWS_OF_A_POOL)]
        yield from _remainder(tuple(work for work in ranges if not _is_empty(work, layout)), waiting, cursor.pool)


def _remainder(ranges: tuple[WorkRange, ...], waiting: Bits, of: PoolCursor | PoolRemainder) -> Iterator[PoolRemainder]:
    """One, unless nothing waits."""
    waiting = np.trim_zeros(waiting, "b")
    if len(waiting):
        yield PoolRemainder(ranges, len(waiting), pack_bits(waiting), of.origins, of.row_length)


def _is_empty(work: WorkRange, layout: Layout) -> bool:
    has_known_size = layout.is_counted or work.last is not None
    return not work.units or (has_known_size and work.samples <= 0)


def _tidy(ranges: list[WorkRange], layout: Layout) -> tuple[WorkRange, ...]:
    """Drop empty ranges and join what belongs together, so that repeated resumes do not splinter a pass."""

    def windows_first(work: WorkRange) -> tuple[bool, int, int, bool, int]:
        return not work.is_window, work.table, work.start, work.last is None, work.first

    kept: list[WorkRange] = []
    for work in sorted(_with_strides_joined(ranges), key=windows_first):
        if _is_empty(work, layout):
            continue
        adjoins_unread = bool(kept) and not kept[-1].is_window and kept[-1].stop == work.start
        if adjoins_unread and not work.is_window and kept[-1].table == work.table:
            work = replace(work, start=kept.pop().start)
        kept.append(work)
    return tuple(kept)


def _with_strides_joined(ranges: list[WorkRange]) -> list[WorkRange]:
    """Lanes that shared a window by stride leave `[4::2]` and `[7::2]`. That is `[4:7:2]` and then all of `[7:]`."""
    ranges = ranges.copy()
    by_window = defaultdict(list)
    for index, work in enumerate(ranges):
        if work.last is None and work.step > 1:
            by_window[work.key, work.budget, work.step].append(index)

    for (*_, step), indices in by_window.items():
        if len(indices) != step:
            continue
        strides = [ranges[index] for index in indices]
        first_untouched = max(work.first + bool(work.tokens or work.outputs) for work in strides)
        for index in indices:
            ranges[index] = replace(ranges[index], last=first_untouched)
        ranges.append(replace(strides[0], first=first_untouched, step=1, tokens=0, outputs=()))
    return ranges
