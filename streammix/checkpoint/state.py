"""A run's position as plain data, and its stored form."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, pairwise
from typing import Any

import msgspec
from msgspec.structs import replace

from streammix.errors import StateError
from streammix.mixing.live_weights import LiveWeights
from streammix.mixing.quota import ONE
from streammix.order.assignment import Assignment, Cursor, LaneBacklog, WorkRange
from streammix.order.layout import Count, Layout, Positive

FORMAT = 3  # the newest that is read. A state that needs nothing new is still written as format 1.


class SourceState(msgspec.Struct, frozen=True, omit_defaults=True):
    fingerprint: str
    layout: Layout
    assignment: Assignment
    cursors: dict[int, Cursor]  # by lane, for the lanes that this state knows of
    shares: dict[int, LaneBacklog] = {}  # the same, worked out from `assignment.earlier`; they are not stored


class State(msgspec.Struct, frozen=True):
    seed: int
    step: Count
    batch: Count  # the number of rank 0's next batch
    world_size: Positive
    lanes: Positive
    sources: dict[str, SourceState]
    epoch_step: Count = 0  # steps taken in an unfinished epoch
    epoch_length: Count = 0
    live_weights: LiveWeights | msgspec.UnsetType = msgspec.UNSET
    spread: bool | msgspec.UnsetType = msgspec.UNSET  # its until="once" pass has short batches, and is not filled up
    named_epoch: Count | msgspec.UnsetType = msgspec.UNSET  # by set_epoch, for its until="once" pass

    @property
    def format(self) -> int:
        """The oldest whose readers go on with the same batches. They pass over what they do not know."""
        if self.spread or self.named_epoch is not msgspec.UNSET or (self.live_weights and self.live_weights.over_lanes):
            return 3
        deals = [max(source.layout.format, source.assignment.format) for source in self.sources.values()]
        cursors = [at.format for source in self.sources.values() for at in source.cursors.values()]
        return max([2 if self.live_weights else 1, *deals, *cursors])

    @property
    def is_steered(self) -> bool:
        """Batches have been made that the deals' spans do not tell."""
        return bool(self.live_weights and self.live_weights.since < self.step)

    @property
    def ends(self) -> bool:
        """Each rank ends when its data does, so the ranks' steps need not agree."""
        return any(source.assignment.rounds is not None for source in self.sources.values())

    def is_of_another_epoch(self, named: int | None) -> bool:
        """Whether set_epoch has moved on from this until="once" pass."""
        if named is None:
            return False
        if self.named_epoch is not msgspec.UNSET:
            return named != self.named_epoch
        others_may_be_midway = self.ends and self.world_size > 1
        return named > 0 and not others_may_be_midway

    def first_batch(self, lane: int) -> int:
        return self.batch + (lane - self.batch) % self.lanes

    def lanes_of(self, rank: int) -> range:
        return range((self.batch + rank) % self.world_size, self.lanes, self.world_size)

    def only(self, lanes: Sequence[int]) -> "State":
        """Without the cursors of other lanes."""
        sources = {
            name: replace(source, cursors=_of(lanes, source.cursors), shares=_of(lanes, source.shares))
            for name, source in self.sources.items()
        }
        return replace(self, sources=sources)

    def moved(self, cursors: Mapping[int, Mapping[str, Cursor]]) -> "State":
        """With the cursors that these lanes have reported."""
        sources = {
            name: replace(source, cursors=source.cursors | {lane: at[name] for lane, at in cursors.items()})
            for name, source in self.sources.items()
        }
        return replace(self, sources=sources)


def _of(lanes: Sequence[int], by_lane: dict[int, Any]) -> dict[int, Any]:
    return {lane: by_lane[lane] for lane in lanes if lane in by_lane}


def _checksum(body: Mapping[str, Any]) -> str:
    return hashlib.blake2b(json.dumps(body, sort_keys=True).encode(), digest_size=8).hexdigest()


def seal(body: Any, version: int | None = None) -> dict[str, Any]:
    """`body` as plain JSON data, with a format version and a checksum."""
    plain = {"format": version or body.format, **json.loads(json.dumps(msgspec.to_builtins(body, str_keys=True)))}
    return plain | {"checksum": _checksum(plain)}


def unseal(stored: object, kind: type[Any], version: int = FORMAT) -> Any:
    if not isinstance(stored, Mapping) or not isinstance(stored.get("format"), int):
        raise StateError(f"Expected what state_dict() returned, a dict with a format, but got {stored!r:.80}.")
    if not 1 <= stored["format"] <= version:
        raise StateError(
            f"The state has format {stored['format']}; this release reads up to {version}. Upgrade streammix."
        )
    body = {key: value for key, value in stored.items() if key != "checksum"}
    try:
        loaded = msgspec.convert(body, kind, str_keys=True)
        if stored.get("checksum") != _checksum(body):
            raise ValueError("its checksum does not match")
    except (msgspec.ValidationError, ValueError, TypeError, RecursionError) as error:
        raise StateError(f"The state is damaged: {error}. Resume from an earlier checkpoint.") from None
    return loaded


def load_state(stored: object) -> State:
    """One state from a stored one, or from a list of several ranks' states."""
    states: list[State] = [unseal(one, State) for one in (stored if isinstance(stored, list | tuple) else [stored])]
    if not states:
        raise StateError("The list of states is empty. Pass every rank's state.")
    for state in states:
        check_state(state)
    return merged(states)


def merged(states: list[State]) -> State:
    if states[0].ends:
        furthest = {field: max(getattr(state, field) for state in states) for field in ("step", "batch", "epoch_step")}
        states = [replace(state, **furthest) for state in states]
    first, common = states[0], states[0].only(())
    for state in states:
        if state.step == first.step and state.live_weights != first.live_weights:
            raise StateError(
                f"The ranks' weights differ at step {state.step}. Every rank must call set_weights at the same steps "
                "with the same amounts, so all-reduce what they are computed from. Resume from an earlier checkpoint."
            )
        if state.only(()) != common:
            raise StateError(
                f"The states are not from one step of one run (steps {first.step} and {state.step}). "
                "Pass the states that all ranks saved together."
            )
        for name, source in state.sources.items():
            first.sources[name].cursors.update(source.cursors)
    return first


def check_state(state: State) -> None:
    """Refuse numbers that contradict each other."""
    for name, source in state.sources.items():
        assignment, layout = source.assignment, source.layout
        sound = (
            assignment.lanes == state.lanes
            and state.lanes % state.world_size == 0
            and all(0 <= lane < assignment.lanes and is_sound_cursor(at, layout) for lane, at in source.cursors.items())
            and _is_sound_assignment(assignment, layout, state.batch)
            and all(
                _is_sound_assignment(one.assignment, layout, one.batch) and not one.assignment.earlier
                for one in assignment.earlier
            )
            and all(len(share.rounds) == len(assignment.sizes) for share in source.shares.values())
            and all(_is_sound_work(work, layout) for work in ranges_of(source))
            and all(work.budget for one in source.shares.values() for at in one.stretches for work in at.ranges)
            and (not state.live_weights or state.live_weights.is_sound(len(state.sources)))
        )
        if not sound:
            raise StateError(f"The state of {name!r} contradicts itself. Resume from an earlier checkpoint.")


def ranges_of(source: SourceState) -> Iterator[WorkRange]:
    """All the leftovers that it lists."""
    for assignment in (source.assignment, *(ended.assignment for ended in source.assignment.earlier)):
        yield from chain(*assignment.pool)
    for share in source.shares.values():
        yield from chain(*share.rounds, *(stretch.ranges for stretch in share.stretches))


def is_sound_cursor(cursor: Cursor, layout: Layout) -> bool:
    return cursor.place <= cursor.frontier.place and cursor.frontier.place.round * layout.units < 2**58


def _is_sound_assignment(assignment: Assignment, layout: Layout, batch: int) -> bool:
    return (
        all(
            0 <= spans[0].batch <= batch
            and spans[-1].batch < 2**60
            and all(earlier.batch < later.batch for earlier, later in pairwise(spans))
            and all(0 <= span.low < ONE and span.low <= span.high < 2**56 for span in spans)
            for spans in (assignment.spans, assignment.planned or assignment.spans)
        )
        and all(assignment.pool)
        and not (assignment.pool and (assignment.sizes or assignment.earlier))
        and sum(assignment.sizes) < 2**58
        and (layout.kind != "counted" or all(assignment.sizes))
    )


def _is_sound_work(work: WorkRange, layout: Layout) -> bool:
    return bool(
        work.start < work.stop <= layout.units
        and (work.budget or (work.first, work.last, work.step) == (0, None, 1))
        and (layout.kind != "counted" or (work.step == 1 and 0 < work.samples <= work.stop - work.start))
    )
