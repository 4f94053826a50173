"""Read what earlier releases stored. Only this file knows how formats 1 and 2 are laid out. Nothing writes them.

Both are nested JSON with a checksum. Format 2 only added fields to format 1, so one set of structs reads both. Cursors,
ranges of work and spans are arrays, which have not changed since.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from streammix.checkpoint.state import SourceState, State, WorkerState
from streammix.integers import Count, Positive, Signed
from streammix.mixing.live_weights import LiveWeights, WeightChange
from streammix.order.assignment import Assignment, Backlog, Counts, Lanes, Memory, Passes, PastAssignment, Spans
from streammix.order.cursor import Cursor
from streammix.order.layout import Layout, Slicing
from streammix.order.source_info import Kind
from streammix.order.work import OpenPasses, RemainingWork, round_sizes
from streammix.plan import Topology

T = TypeVar("T")


class _Layout(msgspec.Struct):
    kind: Kind
    units: Positive
    block: Count = 1
    typical: Count = 0
    thrifty: bool = False
    group: Count = 0
    slicing: Slicing | None = None

    def migrated(self) -> Layout:
        return Layout(self.kind, self.units, self.block, self.typical, self.thrifty, self.group, self.slicing)


class _Assignment(msgspec.Struct):
    lanes: Lanes
    budget: Positive
    window: Positive
    spans: Spans
    planned: Spans | None = None
    next_pass: Count = 0
    pool: OpenPasses = ()
    rounds: Count | None = None
    repeats: bool = False
    passes_left_out: Count = 0
    room: Count = 0
    earlier: "tuple[_PastAssignment, ...]" = ()
    sizes: tuple[Count, ...] = ()
    drawn: bytes = b""
    past: str = ""

    def migrated(self, layout: Layout) -> Assignment:
        history = tuple(PastAssignment(past.deal.migrated(layout), past.batch, past.cursors) for past in self.earlier)
        return Assignment(
            self.lanes,
            Memory(self.budget, self.window, self.room),
            Counts(self.spans, self.planned, self.drawn, self.past),
            Passes(self.next_pass, self.rounds, self.repeats, self.passes_left_out),
            Backlog(self.sizes or round_sizes(layout, self.pool), self.pool, history),
        )


class _PastAssignment(msgspec.Struct, array_like=True):
    deal: _Assignment
    batch: Count
    cursors: bytes = b""


class _SourceState(msgspec.Struct):
    fingerprint: str
    layout: _Layout
    deal: _Assignment
    cursors: dict[int, Cursor]
    shares: dict[int, RemainingWork] = {}  # only in the service's cursors

    def migrated(self) -> SourceState:
        layout = self.layout.migrated()
        cursors = self.cursors
        if not (self.deal.earlier or self.shares):
            cursors = {lane: _without_remainders(cursor) for lane, cursor in cursors.items()}
        assignment = self.deal.migrated(layout)
        return SourceState(self.fingerprint, layout, assignment, cursors, fills=None, lane_backlogs=self.shares)


def _without_remainders(cursor: Cursor) -> Cursor:
    """Format 2 went on as if a pool had had no remainders once they were forgotten, and the pool's seed shows that."""
    if cursor.pool is None:
        return cursor
    return replace(cursor, pool=replace(cursor.pool, remainders_done=0))


class _LiveWeights(msgspec.Struct):
    since: Count
    offset: Signed
    recipe: str
    changes: tuple[WeightChange, ...] = ()
    history: str = ""

    def migrated(self) -> LiveWeights:
        return LiveWeights(self.since, self.offset, self.recipe, self.changes, self.history)


class OldState(msgspec.Struct):
    seed: int
    step: Count
    batch: Count
    world_size: Positive
    lanes: Positive
    sources: dict[str, _SourceState]
    epoch_step: Count = 0
    epoch_length: Count = 0
    steering: _LiveWeights | None = None

    def migrated_lane(self, lane: int, cursors: Mapping[str, Cursor]) -> State:
        """A cursor of the service holds its lane's cursors apart from the state."""
        sources = {
            name: replace(source, cursors={lane: cursors[name]} if name in cursors else {})
            for name, source in self.sources.items()
        }
        return replace(self, sources=sources).migrated()

    def migrated(self) -> State:
        return State(
            seed=self.seed,
            step=self.step,
            batch=self.batch,
            world_size=self.world_size,
            lanes=self.lanes,
            sources={name: source.migrated() for name, source in self.sources.items()},
            epoch_step=self.epoch_step,
            epoch_length=self.epoch_length,
            live_weights=self.steering.migrated() if self.steering else None,
        )


class _WorkerState(msgspec.Struct):
    topology: Topology
    next_step: Count
    epoch: Count
    start: OldState


def migrate(stored: Mapping[str, Any]) -> State:
    """A `Loader`'s state."""
    old = _convert(stored, OldState)
    if not any(map(_has_sound_checksum, _as_each_rank_saved_it(stored, old))):
        raise ValueError("its checksum does not match")
    return old.migrated()


def migrate_worker_state(stored: Mapping[str, Any]) -> WorkerState:
    old = read_old(stored, _WorkerState)
    return WorkerState(old.topology, old.next_step, old.epoch, old.start.migrated())


def read_old(stored: Mapping[str, Any], kind: type[T]) -> T:
    """Enough for a sampler's state, whose fields have not changed."""
    body = _convert(stored, kind)
    if not _has_sound_checksum(stored):
        raise ValueError("its checksum does not match")
    return body


def _convert(stored: Mapping[str, Any], kind: type[T]) -> T:
    return msgspec.convert(dict(stored), kind, str_keys=True)


def _has_sound_checksum(stored: Mapping[str, Any]) -> bool:
    body = {key: value for key, value in stored.items() if key != "checksum"}
    checksum = hashlib.blake2b(json.dumps(body, sort_keys=True).encode(), digest_size=8).hexdigest()
    return stored.get("checksum") == checksum


def _as_each_rank_saved_it(stored: Mapping[str, Any], old: OldState) -> Iterator[Mapping[str, Any]]:
    """torch.distributed.checkpoint has put all ranks' cursors into one dict, with the checksum of just one rank."""
    yield stored
    lanes = {lane for source in old.sources.values() for lane in source.cursors}
    for remainder in sorted({lane % old.world_size for lane in lanes}):
        sources = {}
        for name, source in stored["sources"].items():
            cursors = {lane: at for lane, at in source["cursors"].items() if int(lane) % old.world_size == remainder}
            sources[name] = {**source, "cursors": cursors}
        yield {**stored, "sources": sources}
