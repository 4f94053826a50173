"""A run's position as plain data, and its stored form."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import msgspec
from msgspec.structs import replace

from streammix.errors import StateError
from streammix.plan.deal import Cursor, Deal
from streammix.plan.layout import Count, Layout, Positive
from streammix.plan.quota import ONE

FORMAT = 2  # the newest that is read. A state that needs nothing new is still written as format 1.


class SourceState(msgspec.Struct, frozen=True):
    fingerprint: str
    layout: Layout
    deal: Deal
    cursors: dict[int, Cursor]  # by lane, for the lanes that this state knows of


class State(msgspec.Struct, frozen=True):
    seed: int
    step: Count
    batch: Count  # the number of rank 0's next batch
    world_size: Positive
    lanes: Positive
    sources: dict[str, SourceState]
    epoch_step: Count = 0  # steps taken in an unfinished epoch
    epoch_length: Count = 0

    @property
    def format(self) -> int:
        """The oldest whose readers go on with the same batches. They pass over what they do not know."""
        deals = [2 if one.layout.thrifty or one.layout.group else one.deal.format for one in self.sources.values()]
        return max([1, *deals, *(at.format for source in self.sources.values() for at in source.cursors.values())])

    @property
    def ends(self) -> bool:
        """Each rank ends when its data does, so the ranks' steps need not agree."""
        return any(source.deal.rounds is not None for source in self.sources.values())

    def first_batch(self, lane: int) -> int:
        return self.batch + (lane - self.batch) % self.lanes

    def lanes_of(self, rank: int) -> range:
        return range((self.batch + rank) % self.world_size, self.lanes, self.world_size)

    def only(self, lanes: Sequence[int]) -> "State":
        """Without the cursors of other lanes."""
        sources = {
            name: replace(source, cursors={lane: source.cursors[lane] for lane in lanes if lane in source.cursors})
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
    if states[0].ends:
        furthest = {field: max(getattr(state, field) for state in states) for field in ("step", "batch", "epoch_step")}
        states = [replace(state, **furthest) for state in states]
    merged = states[0]
    for state in states:
        check_state(state)
        if state.only(()) != merged.only(()):
            raise StateError(
                f"The states are not from one step of one run (steps {merged.step} and {state.step}). "
                "Pass the states that all ranks saved together."
            )
        for name, source in state.sources.items():
            merged.sources[name].cursors.update(source.cursors)
    return merged


def check_state(state: State) -> None:
    """Refuse numbers that contradict each other."""
    for name, source in state.sources.items():
        deal, layout = source.deal, source.layout
        sound = (
            deal.lanes == state.lanes
            and state.lanes % state.world_size == 0
            and all(0 <= lane < deal.lanes for lane in source.cursors)
            and all(
                0 <= spans[0].batch <= state.batch
                and spans[-1].batch < 2**60
                and all(earlier.batch < later.batch for earlier, later in pairwise(spans))
                and all(0 <= span.low < ONE and span.low <= span.high < 2**56 for span in spans)
                for spans in (deal.spans, deal.planned or deal.spans)
            )
            and all(cursor.place.round * layout.units < 2**58 for cursor in source.cursors.values())
            and all(deal.pool)
            and all(
                piece.start < piece.stop <= layout.units
                and (piece.budget or (piece.first, piece.last, piece.step) == (0, None, 1))
                and (layout.kind != "counted" or (piece.step == 1 and 0 < piece.samples <= piece.stop - piece.start))
                for pool in deal.pool
                for piece in pool
            )
        )
        if not sound:
            raise StateError(f"The state of {name!r} contradicts itself. Resume from an earlier checkpoint.")
