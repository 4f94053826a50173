"""Keep a made-up cursor from taking the server's memory or time.

Every number in a cursor comes from the client. `checkpoint/validate.py` refuses numbers that contradict each other or
the data. But numbers can agree and still ask for too much: a window of 100 GB, batches of a million samples, or a
replay of a billion. Each check here bounds one such cost.

They do not ask whether this release would have chosen the same sizes, since a stored cursor outlives a release.
"""

from bisect import bisect_left
from collections.abc import Sequence

from streammix.batching.counts import BatchCounts
from streammix.checkpoint.assign import coming_spans
from streammix.checkpoint.complete import WHOLE_STATE_REMEDY, can_replay
from streammix.checkpoint.packed import unpack_bits
from streammix.checkpoint.resume import plan_as_saved
from streammix.checkpoint.state import SourceState, State
from streammix.checkpoint.validate import check_fit, check_state, listed_ranges
from streammix.errors import StateError
from streammix.mixing.quota import ONE, CountSpan, Quota, spans_from
from streammix.mixing.weights import WeightSchedule
from streammix.order.layout import BLOCK_STEP, Layout, Unit
from streammix.order.sizing import kept_together, layout_for, window_for
from streammix.order.source_info import SourceInfo
from streammix.order.work import PoolRemainder, WorkRange
from streammix.plan import MixPlan
from streammix.service.protocol import Start

_LONGEST_REPLAY = 100_000  # samples, and batches
_MOST_OUTPUTS = 100_000_000  # of one sample, which a resume makes again
_MOST_COUNT_CHANGES = 1000  # of a source, beyond those of the schedule
_MOST_INHERITED_ITEMS = 1 << 20  # that one lane takes over from the pools of earlier lanes
_LONGEST_ROOT = 255  # characters, on which the length of every row's key rests
_REMAINDERS_FOR_EACH_LANE = 4
_POOL_TURNOVERS = 16  # the items that a resume makes again, as a multiple of those that the pool holds

# These two keep the arithmetic of shares within 64 bits.
_LAST_BATCH = 2**36
_LAST_DRAW = 2**50

# Stored cursors have windows of these sizes, whatever their memory. They may rise, but never fall.
_INDICES_IN_A_WINDOW = 4096  # of a map-style dataset
_SECTIONS_IN_A_WINDOW = 16  # shards or row groups that are read front to back

_OTHER_COUNTS = "The cursor asks for other counts than this mix has. Send it unchanged."


class CursorBounds:
    def __init__(self, plan: MixPlan, max_lanes: int) -> None:
        self._plan = plan
        self._max_lanes = max_lanes
        self._largest_share = largest_batch_share(plan)
        self._largest_batch = max([self._largest_share // ONE, *plan.sizes])
        self._scheduled_counts = _scheduled_counts(plan.weight_schedule)

    def check(self, start: Start) -> None:
        state = start.state
        names = self._plan.weight_schedule.names
        if state.sources.keys() != set(names):
            raise StateError(f"The cursor must have the sources {list(names)}. Send it unchanged.")
        check_state(state)
        plan = plan_as_saved(self._plan, state)
        check_fit(plan, state)

        for name, source in state.sources.items():
            self._check_buffer(name, plan.sources[name], source)
            self._check_inherited_items(name, source)
            is_bounded = (
                self._has_few_enough_reads(name, plan.sources[name], source)
                and _windows_fit_their_memory(plan.sources[name], source)
                and self._pool_fits_its_size(name, source)
                and _has_short_history(plan, source)
                and len(source.root) <= _LONGEST_ROOT
                and _has_reachable_position(source, state.batch)
            )
            if not is_bounded:
                raise StateError(
                    f"The cursor of {name!r} holds numbers that this mix cannot have given. Send it unchanged."
                )
            if start.lane not in source.cursors:
                self._check_replay(name, start)
        self._check_batch_sizes(state)

    def _check_buffer(self, name: str, info: SourceInfo, source: SourceState) -> None:
        """Bounds the memory of a window, a block, a pool and a group's sidecars by the mix's `buffer`."""
        layout = source.layout
        largest_budget = max(_smallest_budget(info), self._plan.buffer // 2)
        coarsest = layout_for(info, largest_budget, 1)
        fits = (
            max(window_budgets_of(source)) <= largest_budget
            and source.assignment.memory.pool_bytes <= 2 * largest_budget
            and (layout.unit in (Unit.SLICE, Unit.SHARD_SHARE) or layout.block <= coarsest.block)
            and layout.group <= coarsest.group
        )
        if not fits:
            raise StateError(
                f"The cursor of {name!r} was made for a larger buffer than this server's {self._plan.buffer:,} bytes. "
                "Serve the mix with the buffer that the run began with."
            )

    def _check_inherited_items(self, name: str, source: SourceState) -> None:
        """Bounds the time to make again what waited in the pools of earlier lanes."""
        inherited = sum(remainder.size for remainder in _pool_remainders(source))
        if inherited > max(_MOST_INHERITED_ITEMS, _POOL_TURNOVERS * self._plan.pooled.get(name, 0)):
            raise StateError(
                f"The cursor of {name!r} takes over {inherited:,} items from the pools of earlier lanes. "
                "Resume on more ranks or workers."
            )

    def _has_few_enough_reads(self, name: str, info: SourceInfo, source: SourceState) -> bool:
        """Bounds the reads in a window: no block is finer than the smallest budget on the most lanes would cut it."""
        layout = source.layout
        finest = layout_for(info, _smallest_budget(info), self._max_lanes)
        if min(window_budgets_of(source)) < _smallest_budget(info):
            return False
        if layout.typical != info.typical or bool(layout.group) != bool(finest.group):
            return False
        if layout.shares_shards:
            return info.whole and info.kind == "uncounted" and layout.block == BLOCK_STEP and not layout.slicing
        if not layout.slicing:
            is_aligned = layout.is_counted or layout.block % BLOCK_STEP == 0
            return is_aligned and layout.block >= finest.block

        if name not in self._plan.recut or layout.block != BLOCK_STEP:
            return False
        finest_bytes = finest.block
        if layout.slicing.counted:
            finest_bytes *= info.size // info.samples
        return layout.slicing.together >= finest_bytes // BLOCK_STEP

    def _pool_fits_its_size(self, name: str, source: SourceState) -> bool:
        """Bounds the items that a resume makes again for a pool, and those of them that it holds."""
        capacity = 0
        if name in self._plan.pooled:
            capacity = self._plan.pooled[name] + self._largest_batch

        remainders = _pool_remainders(source)
        if len(remainders) > _REMAINDERS_FOR_EACH_LANE * self._max_lanes:
            return False
        for remainder in remainders:
            if remainder.size > _POOL_TURNOVERS * capacity or not remainder.ranges:
                return False
            last_item_waits = unpack_bits(remainder.waiting, remainder.size)[-1:].any()
            if not last_item_waits:
                return False

        for pool in [cursor.pool for cursor in source.cursors.values() if cursor.pool]:
            is_nested = bool(pool.end and pool.end.pool)
            if is_nested or pool.size > _POOL_TURNOVERS * capacity:
                return False
            if unpack_bits(pool.waiting, pool.size).sum() > 2 * capacity:
                return False
        return True

    def _check_replay(self, name: str, start: Start) -> None:
        """Bounds the time to find a lane's place by making its batches again."""
        state = start.state
        spans = state.sources[name].assignment.counts.spans
        largest_count = self._plan.weight_schedule.largest_share(name)
        is_short = (
            can_replay(state, name)
            and not state.live_weights
            and (state.batch - spans[0].batch) // state.lanes <= _LONGEST_REPLAY
            and Quota(spans, state.lanes).lane_total(start.lane, state.batch) <= _LONGEST_REPLAY
            and all((span.high - span.low) / ONE <= largest_count for span in spans)
        )
        if not is_short:
            raise StateError(
                f"The state lacks lane {start.lane}'s cursor for {name!r}, and the service replays at most "
                f"{_LONGEST_REPLAY:,} samples, at no higher count than its own. {WHOLE_STATE_REMEDY}."
            )

    def _check_batch_sizes(self, state: State) -> None:
        """Bounds the memory of a batch. Past counts may be another mix's, but those to come must be this one's."""
        if state.clock.batches != (self._plan.global_batches or state.world_size):
            raise StateError("The cursor has another global_batch_size than this mix. Send it unchanged.")
        if state.spread:
            if not self._has_counts_of_short_batches(state):
                raise StateError(_OTHER_COUNTS)
            return
        if state.live_weights:
            if any(sum(change.shares) > self._largest_share for change in state.live_weights.changes):
                raise StateError("The cursor asks for larger batches than this mix has. Send it unchanged.")
            goes_by_running_totals = bool(BatchCounts(self._plan, state).shares(state.batch))
            if goes_by_running_totals:
                return
        if self._plan.runs_by_totals:
            raise StateError("The cursor is not one of a mix that is made by running totals. Send it unchanged.")
        if not self._has_scheduled_counts(state):
            raise StateError(_OTHER_COUNTS)

    def _has_scheduled_counts(self, state: State) -> bool:
        schedule = self._plan.weight_schedule
        coming = [spans_from(state.sources[name].assignment.counts.spans, state.batch) for name in schedule.names]
        changes = {span.batch for spans in coming for span in spans}
        if len(changes) > len(schedule.steps):
            return False
        return all(_counts_at(coming, batch) in self._scheduled_counts for batch in changes)

    def _has_counts_of_short_batches(self, state: State) -> bool:
        """The counts of an until="once" pass without repeats follow from the mix and the lanes alone."""
        if not self._plan.computable or state.live_weights:
            return False
        for name, source in state.sources.items():
            coming = spans_from(source.assignment.counts.spans, state.batch)
            if coming != coming_spans(self._plan, name, state, state.world_size):
                return False
        return True


def _windows_fit_their_memory(info: SourceInfo, source: SourceState) -> bool:
    """Bounds the samples that a window holds by the bytes that are reserved for it. A smaller window is fine."""
    layout = source.layout
    memory = source.assignment.memory
    if memory.window_units > _most_units(info, layout, memory.window_bytes):
        return False
    for window in _begun_windows(source):
        if window.units > _most_units(info, layout, window.budget):
            return False
        if layout.is_counted and window.first + window.samples > window.units:
            return False
    return True


def _most_units(info: SourceInfo, layout: Layout, budget: int) -> int:
    """That a window of `budget` bytes may have. It does not fall if `window_for` is tuned to give fewer."""
    in_this_release = window_for(info, layout, budget)
    if not layout.typical:
        return max(in_this_release, _INDICES_IN_A_WINDOW)

    if layout.data_kind == "counted":
        fitting = budget * layout.units // (info.samples * info.typical)
    else:
        fitting = info.stored_bytes(budget) * layout.units // info.size

    # What is read front to back passes through the window's memory, and is not held all at once.
    if layout.unit in (Unit.SAMPLE_OF_SECTION, Unit.SHARD, Unit.SHARD_SHARE):
        streamed = _SECTIONS_IN_A_WINDOW * layout.units // (info.sections or info.shards)
    else:
        streamed = kept_together(layout, info.section)
    return max(in_this_release, fitting, streamed)


def _has_short_history(plan: MixPlan, source: SourceState) -> bool:
    """Bounds the work on earlier counts and passes. A client sends its lane's backlog, and no earlier assignments."""
    assignment = source.assignment
    counts = assignment.counts
    if assignment.backlog.history or any(work.table for work in listed_ranges(source)):
        return False
    if max(len(counts.spans), len(counts.of_shares)) > len(plan.weight_schedule.steps) + _MOST_COUNT_CHANGES:
        return False
    rounds = assignment.passes.rounds
    if rounds is None:
        return plan.pad
    return rounds <= max(1, len(assignment.backlog.sizes))


def _has_reachable_position(source: SourceState, batch: int) -> bool:
    """Bounds the outputs that a `flat_map` makes again, and keeps batches and draws within 64 bits."""
    counts = source.assignment.counts
    if max(batch, counts.spans[-1].batch, counts.of_shares[-1].batch) > _LAST_BATCH:
        return False
    if any(sum(window.outputs) > _MOST_OUTPUTS for window in _begun_windows(source)):
        return False
    cursors = list(source.cursors.values())
    frontiers = [cursor.frontier for cursor in cursors]
    return all(
        cursor.stream_state is None
        and sum(cursor.outputs) <= _MOST_OUTPUTS
        and cursor.place.round * source.layout.units <= _LAST_DRAW
        for cursor in cursors + frontiers
    )


def window_budgets_of(source: SourceState) -> list[int]:
    """The bytes of a new window, and of each that was begun under an earlier assignment."""
    return [source.assignment.memory.window_bytes, *(window.budget for window in _begun_windows(source))]


def largest_batch_share(plan: MixPlan) -> int:
    """Of all sources together, in 1 / ONE."""
    return max(map(sum, plan.weight_schedule.shares))


def _begun_windows(source: SourceState) -> list[WorkRange]:
    return [work for work in listed_ranges(source) if work.is_window]


def _pool_remainders(source: SourceState) -> list[PoolRemainder]:
    return [remainder for backlog in source.lane_backlogs.values() for remainder in backlog.pool_remainders]


def _smallest_budget(info: SourceInfo) -> int:
    return max(1, 2 * info.typical)


def _scheduled_counts(schedule: WeightSchedule) -> set[tuple[tuple[int, int], ...]]:
    """What `_counts_at` gives for each entry of the schedule."""
    entries = set()
    for shares in set(schedule.shares):
        entry = WeightSchedule(schedule.names, (0,), (shares,))
        entries.add(_counts_at([entry.spans(name, 0, 0, 1) for name in schedule.names], 0))
    return entries


def _counts_at(spans_by_source: Sequence[Sequence[CountSpan]], batch: int) -> tuple[tuple[int, int], ...]:
    current = [spans[bisect_left(spans, (batch + 1,)) - 1] for spans in spans_by_source]
    return tuple((span.low, span.high) for span in current)
