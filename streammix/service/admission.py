"""Check where a client wants a stream to begin, and tell what memory that stream takes.

Every number in a cursor comes from the client. Each must be one that this mix's own planning could have given, or else
lie within a fixed bound.
"""

import math
import re
from bisect import bisect_left
from collections.abc import Mapping
from typing import NamedTuple

from msgspec.structs import replace

from streammix.batching.counts import BatchCounts
from streammix.checkpoint.assign import coming_spans
from streammix.checkpoint.complete import can_replay
from streammix.checkpoint.packed import unpack_bits
from streammix.checkpoint.resume import plan_as_saved
from streammix.checkpoint.start import first_state
from streammix.checkpoint.state import SourceState, State
from streammix.checkpoint.validate import check_fit, check_state, listed_ranges
from streammix.errors import ConfigError, StateError
from streammix.mixing.quota import ONE, Quota, spans_from
from streammix.mixing.weights import WeightSchedule
from streammix.order.cursor import Cursor
from streammix.order.layout import BLOCK_STEP, Layout
from streammix.order.sizing import layout_for, window_for
from streammix.plan import MixPlan, Topology
from streammix.service.protocol import Start, read_cursor

_NUMBERS = ("lane", "lanes", "world_size", "batches")
_LONGEST_REPLAY = 100_000  # samples, and batches
_MOST_OUTPUTS = 100_000_000  # of one sample, which a resume makes again
_PAST_CHANGES = 1000  # of a source's counts, beyond those of the schedule
# These two keep the arithmetic of shares within 64 bits.
_LAST_BATCH = 2**36
_LAST_DRAW = 2**50
_STRETCHES_OF_A_LANE, _SLOTS_OF_AN_ITEM = 4, 16
_MOST_INHERITED = 1 << 20  # slots that one lane takes over from the pools of earlier lanes
_PIECE_BYTES = 256
_STREAM_BYTES = 4 << 20  # the cursor, and the bytes that wait in the socket


class OtherMixError(StateError):
    """The cursor comes from a server with another mix."""


class Admitted(NamedTuple):
    start: Start
    batches: int | None  # None for no end
    memory: int
    has_earlier_format: bool  # its cursor


class Admission:
    def __init__(self, plan: MixPlan, mix_id: str, max_lanes: int) -> None:
        for name, info in plan.sources.items():
            if info.kind in ("stream", "private"):
                raise ConfigError(
                    f"{name!r} is a Stream, which cannot be served: going on from a cursor would mean replaying it "
                    "without bound, or handing it a client's data. Write it as shards with `streammix shard`."
                )
        self._plan = plan
        self._mix_id = mix_id
        self._max_lanes = max_lanes
        weight_schedule = plan.weight_schedule
        self._largest_share = max(map(sum, weight_schedule.shares))
        self._largest_batch = max([self._largest_share // ONE, *plan.sizes])
        entries = [WeightSchedule(weight_schedule.names, (0,), (shares,)) for shares in set(weight_schedule.shares)]
        self._entries = {tuple(one.spans(name, 0, 0, 1)[0][1:] for name in weight_schedule.names) for one in entries}

    def admit(self, query: Mapping[str, str], cursor: bytes | None) -> Admitted:
        numbers = _numbers(query)
        start = self._fresh(numbers) if cursor is None else self._resumed(read_cursor(cursor), numbers)
        has_earlier_format = start.mix_id is None
        start = start._replace(mix_id=self._mix_id)
        memory = sum(self._memory(name, start.state) for name in start.state.sources)
        return Admitted(start, numbers.get("batches"), _STREAM_BYTES + memory, has_earlier_format)

    def _fresh(self, numbers: dict[str, int]) -> Start:
        world_size = numbers.get("world_size", 1)
        lane, lanes = numbers.get("lane", 0), numbers.get("lanes", self._plan.lanes or world_size)
        self._check_lanes(lanes)
        if lane >= lanes:
            raise ConfigError(f"lane must be below lanes, but they are {lane} and {lanes}.")
        if not world_size or lanes % world_size:
            raise ConfigError(f"lanes must be a multiple of world_size, but they are {lanes} and {world_size}.")
        state = first_state(self._plan, Topology(lane % world_size, world_size, lanes // world_size))
        return Start(self._mix_id, replace(state.only([lane]), batch=lane))

    def _check_lanes(self, lanes: int) -> None:
        if not 1 <= lanes <= self._max_lanes:
            raise ConfigError(
                f"lanes must be from 1 to {self._max_lanes:,}, but is {lanes:,}. Use fewer ranks or workers, or serve "
                "with a larger --max-lanes."
            )
        if self._plan.lanes not in (None, lanes):
            raise ConfigError(f"This mix pins lanes={self._plan.lanes}, but {lanes} were asked for.")

    def _resumed(self, start: Start, numbers: dict[str, int]) -> Start:
        state, names = start.state, self._plan.weight_schedule.names
        # A cursor without an id is still checked by its seed, its counts and its sources' fingerprints.
        if start.mix_id not in (None, self._mix_id):
            raise OtherMixError(
                f"This server has another mix ({self._mix_id}) than the one that the stream began on "
                f"({start.mix_id!a:.18}). Give every replica the same recipe, stages, shards and --tag."
            )
        for name, value in (("lane", start.lane), ("lanes", state.lanes), ("world_size", state.world_size)):
            if numbers.get(name, value) != value:
                raise ConfigError(f"The cursor has {name}={value}, but the request has {numbers[name]}. Leave it out.")
        self._check_lanes(state.lanes)
        if state.sources.keys() != set(names):
            raise StateError(f"The cursor must have the sources {list(names)}. Send it unchanged.")
        check_state(state)
        plan = plan_as_saved(self._plan, state)
        check_fit(plan, state)
        for name, source in state.sources.items():
            if flaw := self._flaw(name, source, state.batch, plan.pad):
                raise StateError(f"The cursor of {name!r} {flaw}.")
            if start.lane not in source.cursors:
                self._check_replay(name, source, start)
        self._check_counts(state)
        return start

    def _flaw(self, name: str, source: SourceState, batch: int, pad: bool) -> str | None:
        info, layout, assignment = self._plan.sources[name], source.layout, source.assignment
        windows = [work for work in listed_ranges(source) if work.budget]
        least, most = max(1, 2 * info.typical), max(1, 2 * info.typical, self._plan.buffer // 2)
        coarsest, budgets = (
            layout_for(info, most, 1),
            {assignment.memory.window_bytes, *(work.budget for work in windows)},
        )
        if (
            max(budgets) > most
            or assignment.memory.pool_bytes > 2 * most
            or (layout.block > coarsest.block and not layout.slicing)
            or (layout.group or 0) > (coarsest.group or 0)
        ):
            return (
                f"was made for a larger buffer than this server's {self._plan.buffer:,} bytes. Serve the mix "
                "with the buffer that the run began with"
            )
        inherited = sum(stretch.size for share in source.lane_backlogs.values() for stretch in share.pool_remainders)
        if inherited > max(_MOST_INHERITED, _SLOTS_OF_AN_ITEM * self._plan.pooled.get(name, 0)):
            return f"takes over {inherited:,} items from the pools of earlier lanes. Resume on more ranks or workers"
        counted, histories = (
            layout.kind == "counted",
            (assignment.counts.spans, assignment.counts.planned or assignment.counts.spans),
        )
        sound = (
            min(budgets) >= least
            and self._is_sound_layout(name, layout, least)
            and not assignment.backlog.history
            and self._is_sound_pool(name, source)
            and assignment.memory.window_units == window_for(info, layout, assignment.memory.window_bytes)
            and all(work.stop - work.start <= window_for(info, layout, work.budget) for work in windows)
            and not (counted and any(work.first + work.samples > work.stop - work.start for work in windows))
            and batch <= _LAST_BATCH
            and (assignment.passes.rounds is None) == pad
            and (assignment.passes.rounds or 0) <= max(1, len(assignment.backlog.sizes))
            and all(sum(place.outputs) <= _MOST_OUTPUTS for place in windows)
            and all(len(spans) <= len(self._plan.weight_schedule.steps) + _PAST_CHANGES for spans in histories)
            and all(spans[-1].batch <= _LAST_BATCH for spans in histories)
            and all(_is_plain(at, layout) and _is_plain(at.frontier, layout) for at in source.cursors.values())
        )
        return None if sound else "holds numbers that this mix cannot have given. Send it unchanged"

    def _is_sound_layout(self, name: str, layout: Layout, least: int) -> bool:
        """No finer than the smallest budget on the most lanes would cut it."""
        info, slicing = self._plan.sources[name], layout.slicing
        finest = layout_for(info, least, self._max_lanes)
        if (layout.typical, bool(layout.group)) != (info.typical, bool(finest.group)):
            return False
        if not slicing:
            return layout.block >= finest.block and (layout.kind == "counted" or layout.block % BLOCK_STEP == 0)
        stored = finest.block * (info.size // info.samples if slicing.counted else 1)
        return name in self._plan.recut and layout.block == BLOCK_STEP and slicing.together >= stored // BLOCK_STEP

    def _is_sound_pool(self, name: str, source: SourceState) -> bool:
        """Going on makes a pool's items again, and holds those that wait."""
        most = self._plan.pooled.get(name, 0) and self._plan.pooled[name] + self._largest_batch
        stretches = [stretch for share in source.lane_backlogs.values() for stretch in share.pool_remainders]
        pools = [cursor.pool for cursor in source.cursors.values() if cursor.pool]
        return (
            len(stretches) <= _STRETCHES_OF_A_LANE * self._max_lanes
            and max([0] + [one.size for one in stretches] + [one.size for one in pools]) <= _SLOTS_OF_AN_ITEM * most
            and all(unpack_bits(one.waiting, one.size).sum() <= 2 * most for one in pools)
            and all(one.ranges and unpack_bits(one.waiting, one.size)[-1:].any() for one in stretches)
            and not any(pool.end and pool.end.pool for pool in pools)
        )

    def _check_counts(self, state: State) -> None:
        """Past counts may be those of another recipe, but every batch to come must be one of this recipe's."""
        if state.spread:
            self._check_short_batches(state)
            return
        if live_weights := state.live_weights:
            if any(sum(change.shares) > self._largest_share for change in live_weights.changes):
                raise StateError("The cursor asks for larger batches than this mix has. Send it unchanged.")
            if BatchCounts(self._plan, state).shares(state.batch):
                return
        if self._plan.runs_by_totals:
            raise StateError("The cursor is not one of a mix that is made by running totals. Send it unchanged.")
        coming = [
            spans_from(state.sources[name].assignment.counts.spans, state.batch)
            for name in self._plan.weight_schedule.names
        ]
        changes = sorted({span.batch for spans in coming for span in spans})
        if len(changes) > len(self._plan.weight_schedule.steps) or not self._entries.issuperset(
            tuple(spans[bisect_left(spans, (batch + 1,)) - 1][1:] for spans in coming) for batch in changes
        ):
            raise StateError("The cursor asks for other counts than this mix has. Send it unchanged.")

    def _check_short_batches(self, state: State) -> None:
        """The counts of an until="once" pass without repeats follow from the mix and the lanes alone."""
        plan = self._plan
        is_sound = plan.computable and not state.live_weights
        for name, source in state.sources.items():
            coming = spans_from(source.assignment.counts.spans, state.batch)
            is_sound = is_sound and coming == coming_spans(plan, name, state, state.world_size)
        if not is_sound:
            raise StateError("The cursor asks for other counts than this mix has. Send it unchanged.")

    def _check_replay(self, name: str, source: SourceState, start: Start) -> None:
        spans, (batch, lanes) = source.assignment.counts.spans, (start.state.batch, start.state.lanes)
        if (
            not can_replay(start.state, name)
            or start.state.live_weights
            or (batch - spans[0].batch) // lanes > _LONGEST_REPLAY
            or Quota(spans, lanes).lane_total(start.lane, batch) > _LONGEST_REPLAY
            or any((span.high - span.low) / ONE > self._plan.weight_schedule.largest_share(name) for span in spans)
        ):
            raise StateError(
                f"The state lacks lane {start.lane}'s cursor for {name!r}, and the service replays at most "
                f"{_LONGEST_REPLAY:,} samples, at no higher count than its own. Load each rank's own state, or save "
                "with Loader(gather_state=True)."
            )

    def _memory(self, name: str, state: State) -> int:
        """Two windows, two batches, the pool, the sidecars of two groups, and the tables of the deal."""
        source, changes = state.sources[name], state.live_weights.changes if state.live_weights else ()
        info, layout, assignment = self._plan.sources[name], source.layout, source.assignment
        ranges = list(listed_ranges(source))
        window = max([assignment.memory.window_bytes, *(work.budget for work in ranges)])
        window = min(window, info.samples * info.typical) if info.kind == "counted" else max(window, layout.block)
        share = self._largest_share / ONE if changes else self._plan.weight_schedule.largest_share(name)
        own = 2 * (window + max([math.ceil(share), *self._plan.sizes]) * info.typical)
        sidecars = own * info.added // info.typical + 2 * (layout.group or 0) * (info.sidecar or 0) if info.added else 0
        tables = _PIECE_BYTES * len(ranges) + 8 * assignment.lanes * (
            len(assignment.counts.spans) + len(assignment.counts.planned or ())
        )
        return own + assignment.memory.pool_bytes + sidecars + tables


def _is_plain(at: Cursor, layout: Layout) -> bool:
    return at.stream_state is None and sum(at.outputs) <= _MOST_OUTPUTS and at.place.round * layout.units <= _LAST_DRAW


def _numbers(query: Mapping[str, str]) -> dict[str, int]:
    for name, text in query.items():
        if name not in (*_NUMBERS, "cursor"):
            raise ConfigError(f"There is no parameter {name[:40]!a}. Use {', '.join(_NUMBERS)} or cursor.")
        if name != "cursor" and not re.fullmatch(r"[0-9]{1,18}", text):
            raise ConfigError(f"{name} must be a whole number, 0 or more, but is {text[:40]!a}.")
    return {name: int(query[name]) for name in _NUMBERS if name in query}
