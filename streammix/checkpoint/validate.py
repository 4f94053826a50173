"""Refuse a state whose numbers contradict each other, or that is not of this mix."""

from collections.abc import Iterator
from itertools import pairwise

from streammix.checkpoint.state import SourceState, State
from streammix.errors import StateError
from streammix.mixing.quota import ONE, CountSpan
from streammix.order.assignment import Assignment
from streammix.order.cursor import Cursor
from streammix.order.layout import Layout
from streammix.order.source_info import SourceInfo
from streammix.order.work import WorkRange, round_sizes
from streammix.plan import MixPlan

# Sums of these must fit NumPy's 64 bits.
_MOST_DRAWS = 2**58
_MOST_BATCHES = 2**60
_LARGEST_SHARE = 2**56


def check_fit(plan: MixPlan, saved: State) -> None:
    check_options(plan, saved)
    for name, source in saved.sources.items():
        if name in plan.sources and not is_same_data(source, plan.sources[name]):
            remedy = (
                "Restore the data, or give the source a new name to start it afresh. Only a Loader of a local "
                'Mix(on_change="continue") goes on with other data'
            )
            raise other_data(name, source, plan.sources[name], remedy)


def check_options(plan: MixPlan, saved: State) -> None:
    if saved.seed != plan.seed:
        raise StateError(f"The state was saved with seed={saved.seed}, but this mix has seed={plan.seed}.")
    ends_alike = saved.is_open_ended != plan.pad and saved.pads_until_all_end == plan.pads_until_all_end
    if not ends_alike or (saved.spread and plan.until != "once"):
        was = "pad=False" if saved.ends else "equal steps on all ranks"
        raise StateError(f"The state was saved with {was}. Give this mix the until= and pad= that it had then.")
    kept = [name for name in saved.sources if name in plan.sources]
    if not kept:
        raise StateError(
            f"The state has the sources {list(saved.sources)}, but this mix has {list(plan.sources)}. "
            "Keep the names of the sources that should go on."
        )
    for name in kept:
        if saved.sources[name].assignment.memory.pool_bytes and name not in plan.pooled:
            raise StateError(
                f"{name!r} was saved with samples waiting in a pool. Keep its shuffle, sort_by, group_by or "
                "whole=True, or give the source a new name to start it afresh."
            )


def is_same_data(source: SourceState, info: SourceInfo) -> bool:
    layout = source.layout
    if source.mark not in ("", info.mark):
        return False
    return (source.fingerprint, layout.data_kind, layout.units) == (info.fingerprint, info.kind, units_of(layout, info))


def units_of(layout: Layout, info: SourceInfo) -> int:
    """How many units this data has, if it is cut as the layout says."""
    if layout.kind != "uncounted":
        return max(1, info.samples)
    if layout.block:
        return -(-info.size // layout.block)
    return info.shards


def other_data(name: str, source: SourceState, info: SourceInfo, remedy: str) -> StateError:
    what = f"it was {source.fingerprint}, and is {info.fingerprint}"
    if source.fingerprint == info.fingerprint and source.mark != info.mark:
        what = f"it is still {info.fingerprint}, but has other items, or the same in another order"
    return StateError(f"{name!r} is not the data that the state was saved on: {what}. {remedy}.")


def check_state(state: State) -> None:
    """A checksum tells of damage. This also holds for a cursor of the service, which any client can make up."""
    for name, source in state.sources.items():
        if not (_is_sound_run(state) and _is_sound_source(source, state)):
            raise StateError(f"The state of {name!r} contradicts itself. Resume from an earlier checkpoint.")


def _is_sound_run(state: State) -> bool:
    if state.lanes % state.world_size or state.clock.batches % state.world_size:
        return False
    if state.clock.offset > state.batch:
        return False
    if any(progress.step > state.step for progress in state.rank_progress.values()):
        return False
    return state.live_weights is None or state.live_weights.is_sound(len(state.sources))


def _is_sound_source(source: SourceState, state: State) -> bool:
    assignment = source.assignment
    layout = source.layout
    if assignment.lanes != state.lanes or not _is_sound_assignment(assignment, layout, state.batch):
        return False
    for lane, cursor in source.cursors.items():
        if not (0 <= lane < state.lanes and is_sound_cursor(cursor, layout)):
            return False
    for past in assignment.backlog.history:
        if past.assignment.backlog.history or not _is_sound_assignment(past.assignment, layout, past.batch):
            return False
    for backlog in source.lane_backlogs.values():
        if len(backlog.rounds) != len(assignment.backlog.sizes):
            return False
        if not all(work.is_window for remainder in backlog.pool_remainders for work in remainder.ranges):
            return False
    return all(_is_sound_range(work, layout) for work in listed_ranges(source))


def listed_ranges(source: SourceState) -> Iterator[WorkRange]:
    """All the ranges of work that the source's state spells out."""
    backlog = source.assignment.backlog
    yield from backlog.listed_work.ranges()
    for past in backlog.history:
        yield from past.assignment.backlog.listed_work.ranges()
    for lane_backlog in source.lane_backlogs.values():
        yield from lane_backlog.ranges()


def is_sound_cursor(cursor: Cursor, layout: Layout) -> bool:
    frontier = cursor.frontier.place
    return cursor.place <= frontier and frontier.round * layout.units < _MOST_DRAWS


def _is_sound_assignment(assignment: Assignment, layout: Layout, batch: int) -> bool:
    counts = assignment.counts
    backlog = assignment.backlog
    if not (_are_sound_spans(counts.spans, batch) and _are_sound_spans(counts.of_shares, batch)):
        return False
    if backlog.listed:
        has_sound_list = all(backlog.listed) and backlog.sizes == round_sizes(layout, backlog.listed)
        if backlog.history or not has_sound_list:
            return False
    if layout.is_counted and not all(backlog.sizes):
        return False
    return sum(backlog.sizes) < _MOST_DRAWS


def _are_sound_spans(spans: tuple[CountSpan, ...], batch: int) -> bool:
    return (
        0 <= spans[0].batch <= batch
        and spans[-1].batch < _MOST_BATCHES
        and all(earlier.batch < later.batch for earlier, later in pairwise(spans))
        and all(0 <= span.low < ONE and span.low <= span.high < _LARGEST_SHARE for span in spans)
    )


def _is_sound_range(work: WorkRange, layout: Layout) -> bool:
    if work.start >= work.stop or (work.stop > layout.units and not work.table):
        return False
    if not work.is_window and (work.first, work.last, work.step) != (0, None, 1):
        return False
    if layout.is_counted:
        return work.step == 1 and 0 < work.samples <= work.units
    return True
