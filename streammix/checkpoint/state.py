"""A run's position, as plain data.

Rank `r` gets batch `batch + r` at the next step, and batch `m` is made by lane `m % lanes`. So with 2 ranks of 2
workers at step 5, `batch` is 10: rank 0 gets batch 10 from lane 2, and rank 1 gets batch 11 from lane 3.
"""

from collections.abc import Iterable, Mapping
from enum import IntEnum
from typing import NamedTuple, Self, TypeVar

import msgspec
from msgspec.structs import replace

from streammix.integers import Count, Positive
from streammix.mixing.clock import StepClock
from streammix.mixing.live_weights import LiveWeights
from streammix.order.assignment import Assignment
from streammix.order.cursor import Cursor, FillRecord
from streammix.order.layout import Layout
from streammix.order.source_info import SourceInfo
from streammix.order.work import RemainingWork
from streammix.plan import Topology

T = TypeVar("T")

LaneCursors = dict[int, dict[str, Cursor]]  # by lane, and then by source


class Tracking(IntEnum):
    """What tells where a source's lanes stand. It can only rise while an assignment lasts."""

    BY_STEP = 0  # arithmetic
    BY_STEP_UNLESS_DROPPED = 1  # arithmetic, unless a `map` has returned None, which only that lane can know
    BY_CURSOR = 2  # nothing but each lane's cursor

    @classmethod
    def of(cls, info: SourceInfo) -> "Tracking":
        if not info.computable:
            return cls.BY_CURSOR
        if info.may_drop:
            return cls.BY_STEP_UNLESS_DROPPED
        return cls.BY_STEP


class SourceState(msgspec.Struct, frozen=True, omit_defaults=True):
    fingerprint: str
    layout: Layout
    assignment: Assignment
    cursors: dict[int, Cursor]  # by lane, for the lanes that this state knows of
    tracking: Tracking | None = None  # formats 1 and 2 do not say, so `resume` takes the mix's word for them
    mark: str = ""  # as in its `SourceInfo`
    root: str = ""  # the way from the shards' common folder to the one that the run began with
    fills: tuple[FillRecord, ...] | None = ()  # of the backlog's begun windows; None if some are not known

    # `complete` works these out for a rank that is about to run. They are not saved.
    lane_backlogs: dict[int, RemainingWork] = {}  # where the backlog is not listed
    assumes_no_drops: bool = False  # a cursor was computed that would be wrong if a `map` had dropped a sample

    @property
    def has_frozen_work(self) -> bool:
        return self.assignment.backlog.has_frozen_work


class RankProgress(NamedTuple):
    step: Count
    epoch_step: Count


class State(msgspec.Struct, frozen=True, omit_defaults=True):
    seed: int
    step: Count
    batch: Count  # the number of rank 0's next batch
    world_size: Positive
    lanes: Positive
    sources: dict[str, SourceState]
    epoch_step: Count = 0  # steps taken in an unfinished epoch
    epoch_length: Count = 0
    live_weights: LiveWeights | None = None
    optimizer_clock: StepClock | None = None  # under global_batch_size; `step` still counts each rank's batches
    tables: dict[str, str] = {}  # of each source's shards, packed. See listing.py

    # Of an until="once" pass.
    spread: bool = False  # it ends in short batches, and is not filled up
    pads_until_all_end: bool = False  # as in `MixPlan`
    named_epoch: Count | None = None  # by set_epoch
    rank_progress: dict[int, RankProgress] = {}  # if several ranks' states of pad=False were merged

    @property
    def batch_offset(self) -> int:
        """Not 0 once the number of ranks has changed."""
        return self.batch - self.step * self.world_size

    @property
    def clock(self) -> StepClock:
        """The steps of a `Schedule` and of live weights."""
        return self.optimizer_clock or StepClock(self.world_size, self.batch_offset)

    @property
    def accumulation_steps(self) -> int:
        return self.clock.batches // self.world_size

    @property
    def has_running_totals(self) -> bool:
        """Batches have been made whose counts the assignments do not tell."""
        return self.live_weights is not None and self.clock.first_batch(self.live_weights.since) < self.batch

    @property
    def next_batch_is_by_totals(self) -> bool:
        return self.live_weights is not None and self.clock.first_batch(self.live_weights.since) <= self.batch

    @property
    def weights_history(self) -> str:
        """A digest of all calls of `set_weights`."""
        if self.live_weights is None:
            return ""
        return self.live_weights.history

    @property
    def is_open_ended(self) -> bool:
        """It is an until="once" pass whose steps are not known beforehand."""
        return any(source.assignment.passes.rounds is not None for source in self.sources.values())

    @property
    def ends(self) -> bool:
        """Each rank ends when its data does, as under pad=False, so the ranks' steps need not agree."""
        return self.is_open_ended and not self.pads_until_all_end

    def follows_step(self, name: str) -> bool:
        """Whether the source's cursors can be computed, for all that this state knows."""
        source = self.sources[name]
        if source.tracking == Tracking.BY_CURSOR or self.has_running_totals:
            return False
        return not any(cursor.dropped for cursor in source.cursors.values())

    def is_of_another_epoch(self, named: int | None) -> bool:
        """Whether set_epoch has moved on from this until="once" pass."""
        if named is None:
            return False
        if self.named_epoch is not None:
            return named != self.named_epoch
        others_may_be_midway = self.ends and self.world_size > 1
        return named > 0 and not others_may_be_midway

    def first_batch(self, lane: int) -> int:
        """The lane's next one."""
        return self.batch + (lane - self.batch) % self.lanes

    def lanes_of(self, rank: int) -> range:
        return range((self.batch + rank) % self.world_size, self.lanes, self.world_size)

    def rank_of(self, lane: int) -> int:
        return (lane - self.batch) % self.world_size

    def at_step(self, step: int, epoch_step: int) -> Self:
        batch = self.batch + (step - self.step) * self.world_size
        return replace(self, step=step, batch=batch, epoch_step=epoch_step)

    def cursors_by_lane(self) -> LaneCursors:
        by_lane: LaneCursors = {}
        for name, source in self.sources.items():
            for lane, cursor in source.cursors.items():
                by_lane.setdefault(lane, {})[name] = cursor
        return by_lane

    def only(self, lanes: Iterable[int]) -> Self:
        """Without what it knows of other lanes, and without what only a change of the shards needs."""
        lanes = list(lanes)
        sources = {
            name: replace(
                source, cursors=_of(lanes, source.cursors), lane_backlogs=_of(lanes, source.lane_backlogs), fills=()
            )
            for name, source in self.sources.items()
        }
        return replace(self, sources=sources, tables={})

    def with_cursors(self, reported: Mapping[int, Mapping[str, Cursor]]) -> Self:
        """With the cursors that these lanes have reported, in place of those that it had for them."""
        sources = {}
        for name, source in self.sources.items():
            newer = {lane: cursors[name] for lane, cursors in reported.items() if name in cursors}
            sources[name] = replace(source, cursors=source.cursors | newer)
        return replace(self, sources=sources)


class WorkerState(msgspec.Struct, frozen=True):
    """What torchdata's StatefulDataLoader saves of one worker."""

    topology: Topology
    next_step: Count  # of the epoch; it tells the worker too
    epoch: Count
    start: State  # at the epoch's start, but with this worker's present cursors


def _of(lanes: list[int], by_lane: dict[int, T]) -> dict[int, T]:
    return {lane: by_lane[lane] for lane in lanes if lane in by_lane}
