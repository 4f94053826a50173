"""What the lanes of a deal have not served. A new deal may store the deal that it came from, in place of that list."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import islice, takewhile
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from streammix.checkpoint.packed import Bits, damaged, pack, pack_bits, unpack, unpack_bits
from streammix.checkpoint.state import SourceState, State, is_sound_cursor
from streammix.mixing.quota import Quota, even_spans
from streammix.order.assignment import Assignment, Cursor, LaneBacklog, PastAssignment, Place, PoolRemainder, WorkRange
from streammix.order.layout import Count, Layout
from streammix.order.permutations import Numbers
from streammix.order.window_schedule import WindowSchedule, refuse_if_far_apart

_LISTED_FREELY = 400  # bytes of leftovers, which keep a small job's state in format 1
_LONGEST_STRETCH = 100_000  # windows

# A long schedule's totals by lane take a while, and each save needs them.
_quota = lru_cache(256)(Quota)


class Left(NamedTuple):
    rounds: tuple[tuple[WorkRange, ...], ...] = ()
    stretches: tuple[PoolRemainder, ...] = ()


def drawn_by_lane(assignment: Assignment, batch: int) -> Numbers:
    quota = (
        _quota(assignment.spans, assignment.lanes)
        if len(assignment.spans) > 1
        else Quota(assignment.spans, assignment.lanes)
    )
    before = unpack(assignment.drawn, list[Count], assignment.lanes) if assignment.drawn else 0
    return np.asarray(quota.lane_total(np.arange(assignment.lanes), batch) + before)


def known_cursors(source: SourceState, lanes: Sequence[int], state: State, computable: bool) -> dict[int, Cursor]:
    """The cursors of these lanes that are stored, or that follow from the step."""
    cursors, assignment = {lane: source.cursors[lane] for lane in lanes if lane in source.cursors}, source.assignment
    if len(cursors) < len(lanes):
        drawn = drawn_by_lane(
            replace(assignment, spans=even_spans(assignment.began)) if state.is_steered else assignment, state.batch
        )
        window_schedule = WindowSchedule(
            source.layout, assignment, left_to(source.layout, assignment).rounds if computable else ()
        )
        for lane in lanes:
            if lane not in cursors and (computable or not drawn[lane]):
                cursors[lane] = window_schedule.seek(lane, drawn.item(lane))
    return cursors


def shares_of(source: SourceState, lanes: Sequence[int]) -> dict[int, LaneBacklog]:
    if not (assignment := source.assignment).earlier:
        return {}
    left = left_to(source.layout, assignment)
    window_schedule = WindowSchedule(source.layout, assignment, left.rounds)
    rounds = [
        [tuple(window_schedule.round(number).share(lane)) for lane in lanes] for number in range(len(left.rounds))
    ]
    return {
        lane: LaneBacklog(tuple(shares[place] for shares in rounds), left.stretches[lane :: assignment.lanes])
        for place, lane in enumerate(lanes)
    }


def listed(source: SourceState) -> SourceState:
    """With its leftovers listed as format 1 has them, unless some waited in pools."""
    layout, assignment, cursors = source.layout, replace(source.assignment, drawn=b""), source.cursors
    if assignment.room or not assignment.sizes:
        return replace(source, assignment=assignment)
    if not (pool := left_to(layout, assignment).rounds):  # they are served, so only their sizes matter
        pool = tuple((WorkRange(0, 0, size or 1),) for size in assignment.sizes)
        cursors = {
            lane: at if at.place.round >= len(pool) else Cursor(Place(len(pool))) for lane, at in cursors.items()
        }
    return SourceState(source.fingerprint, layout, replace(assignment, pool=pool, earlier=(), sizes=()), cursors)


def left_to(layout: Layout, assignment: Assignment) -> Left:
    """What earlier deals left to this one, unless that is served and forgotten."""
    left = _followed(layout, assignment.earlier)[0] if assignment.earlier else Left(assignment.pool)
    if assignment.earlier and _sizes(layout, left) != assignment.sizes:
        raise damaged()
    return left


def dealt_again(source: SourceState, batch: int, cursors: dict[int, Cursor] | None, new: Assignment) -> Assignment:
    """`new`, with what is left at `batch`. Without `cursors`, they follow from the batch."""
    layout, old = source.layout, source.assignment
    ended = PastAssignment(replace(old, earlier=()), batch)
    if cursors is not None or old.drawn or len(old.planned or old.spans) < len(old.spans):
        each = _cursors_of(layout, ended, left_to(layout, old)) if cursors is None else _by_lane(cursors)
        spans = (old.planned or old.spans) if layout.kind == "counted" else even_spans(0)
        ended = PastAssignment(replace(ended.assignment, spans=spans, planned=None, drawn=b""), batch, pack(each))
    left, next_pass = _followed(layout, earlier := (*old.earlier, ended))
    rounds = None if old.rounds is None else len(left.rounds)
    new = replace(new, next_pass=next_pass, rounds=rounds, repeats=old.repeats, passes_left_out=old.passes_left_out)
    if left.stretches or len(msgspec.json.encode(left.rounds)) > max(_LISTED_FREELY, len(msgspec.json.encode(earlier))):
        return replace(new, earlier=earlier, sizes=_sizes(layout, left))
    return replace(new, pool=left.rounds)


def _by_lane(cursors: dict[int, Cursor]) -> list[Cursor]:
    return [replace(cursors[lane], dropped=False, saved=None, deficit=0) for lane in sorted(cursors)]


def _sizes(layout: Layout, left: Left) -> tuple[int, ...]:
    return tuple(sum(work.samples for work in ranges) * (layout.kind == "counted") for ranges in left.rounds)


_latest: dict[tuple[Layout, tuple[PastAssignment, ...]], tuple[Left, int]] = {}


def _followed(layout: Layout, earlier: tuple[PastAssignment, ...]) -> tuple[Left, int]:
    """What the last of these deals left, and the first pass that none opened. A resume asks for it several times."""
    if result := _latest.get((layout, earlier)):
        return result
    known = _latest.get((layout, earlier[:-1]))
    result = known or (Left(earlier[0].assignment.pool), 0)
    for ended in earlier[-1:] if known else earlier:
        if result[0].rounds and not ended.assignment.pool and _sizes(layout, result[0]) != ended.assignment.sizes:
            raise damaged()
        result = _left_by(layout, ended, result[0])
    _latest.clear()
    _latest[layout, earlier] = result
    return result


def _cursors_of(layout: Layout, ended: PastAssignment, given: Left) -> list[Cursor]:
    if ended.cursors:
        cursors = unpack(ended.cursors, list[Cursor], ended.assignment.lanes)
        if all(is_sound_cursor(cursor, layout) for cursor in cursors):
            return cursors
    elif layout.kind == "counted":
        return WindowSchedule(layout, ended.assignment, given.rounds).seek_all(
            drawn_by_lane(ended.assignment, ended.batch)
        )
    raise damaged()


def _left_by(layout: Layout, ended: PastAssignment, given: Left) -> tuple[Left, int]:
    assignment, cursors = ended.assignment, _cursors_of(layout, ended, given)
    window_schedule, frontiers = (
        WindowSchedule(layout, assignment, given.rounds),
        [cursor.frontier for cursor in cursors],
    )
    reached = [frontier.place.round for frontier in frontiers]
    stop = max(window_schedule.first_fresh, 1 + max(reached)) if assignment.rounds is None else assignment.rounds
    refuse_if_far_apart(stop - (first := max(window_schedule.first_known, min(reached))))
    rounds = []
    for number in range(first, stop):
        round, ranges = window_schedule.round(number), list[WorkRange]()
        for lane in round.takers():
            if reached[lane] <= number:
                share = round.share(lane)
                ranges += share if reached[lane] < number else window_schedule.rest(share, frontiers[lane])
        rounds.append(_tidy(ranges, layout.kind == "counted"))
    stretches: list[PoolRemainder] = []
    for lane, cursor in enumerate(cursors) if assignment.room else ():
        stretches += _stretches(
            window_schedule, lane, cursor, given.stretches[lane :: assignment.lanes], layout.kind == "counted"
        )
    return Left(
        tuple(filter(None, rounds)), tuple(stretches)
    ), assignment.next_pass + stop - window_schedule.first_fresh


def _stretches(
    window_schedule: WindowSchedule, lane: int, cursor: Cursor, given: Sequence[PoolRemainder], counted: bool
) -> Iterator[PoolRemainder]:
    """What waits in a lane's pool, and the stretches that it has not got to."""
    if not (pooled := cursor.pooled):
        yield from given
        return
    waiting = unpack_bits(pooled.waiting, pooled.size)
    for stretch in given[pooled.stretch :]:
        taken, waiting = waiting[: stretch.size], waiting[stretch.size :]
        yield from _stretch(stretch.ranges, np.append(taken, unpack_bits(stretch.waiting, stretch.size)[len(taken) :]))
    if waiting.any():
        windows = takewhile(
            lambda window: window.place <= cursor.frontier.place, window_schedule.windows_from(lane, cursor)
        )
        ranges = [window.work for window in islice(windows, _LONGEST_STRETCH)]
        yield from _stretch(tuple(work for work in ranges if not _is_empty(work, counted)), waiting)


def _stretch(ranges: tuple[WorkRange, ...], waiting: Bits) -> list[PoolRemainder]:
    waiting = np.trim_zeros(waiting, "b")
    return [PoolRemainder(ranges, len(waiting), pack_bits(waiting))] if len(waiting) else []


def _is_empty(work: WorkRange, counted: bool) -> bool:
    return work.start == work.stop or ((counted or work.last is not None) and work.samples <= 0)


def _tidy(ranges: list[WorkRange], counted: bool) -> tuple[WorkRange, ...]:
    """Drop empty pieces and join what belongs together, so that repeated deals do not splinter a pass."""
    strided = defaultdict(list)
    for place, work in enumerate(ranges):
        if work.last is None and work.step > 1:
            strided[work.start, work.stop, work.budget, work.step].append(place)
    for (*_, step), places in strided.items():
        if len(places) == step:  # from the furthest on, the phases together are the whole window again
            phases = [ranges[place] for place in places]
            top = max(work.first + bool(work.tokens or work.outputs) for work in phases)
            for place in places:
                ranges[place] = replace(ranges[place], last=top)
            ranges.append(replace(phases[0], first=top, step=1, tokens=0, outputs=()))
    kept: list[WorkRange] = []
    for work in sorted(ranges, key=lambda work: (not work.budget, work.start, work.last is None, work.first)):
        if _is_empty(work, counted):
            continue
        if kept and not work.budget and not kept[-1].budget and kept[-1].stop == work.start:
            work = replace(work, start=kept.pop().start)
        kept.append(work)
    return tuple(kept)
