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

from streammix.errors import ConfigError, StateError
from streammix.plan.blueprint import Blueprint, Topology
from streammix.plan.deal import Cursor
from streammix.plan.layout import BLOCK_STEP, Layout, layout_for, window_for
from streammix.plan.packed import unpack_bits
from streammix.plan.portions import Portions
from streammix.plan.quota import ONE, Quota, spans_from
from streammix.plan.recipe import Recipe
from streammix.plan.resuming import can_replay
from streammix.plan.state import SourceState, State, check_state, pieces_of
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
    def __init__(self, blueprint: Blueprint, mix_id: str, max_lanes: int) -> None:
        for name, facts in blueprint.sources.items():
            if facts.kind in ("stream", "private"):
                raise ConfigError(
                    f"{name!r} is a Stream, which cannot be served: going on from a cursor would mean replaying it "
                    "without bound, or handing it a client's data. Write it as shards with `streammix shard`."
                )
        self._blueprint = blueprint
        self._mix_id = mix_id
        self._max_lanes = max_lanes
        recipe = blueprint.recipe
        self._largest_share = max(map(sum, recipe.shares))
        self._largest_batch = max([self._largest_share // ONE, *blueprint.sizes])
        entries = [Recipe(recipe.names, (0,), (shares,)) for shares in set(recipe.shares)]
        self._entries = {tuple(one.spans(name, 0, 0, 1)[0][1:] for name in recipe.names) for one in entries}

    def admit(self, query: Mapping[str, str], cursor: bytes | None) -> Admitted:
        numbers = _numbers(query)
        start = self._fresh(numbers) if cursor is None else self._resumed(read_cursor(cursor), numbers)
        has_earlier_format = start.mix_id is None
        start = start._replace(mix_id=self._mix_id)
        memory = sum(self._memory(name, start.state) for name in start.state.sources)
        return Admitted(start, numbers.get("batches"), _STREAM_BYTES + memory, has_earlier_format)

    def _fresh(self, numbers: dict[str, int]) -> Start:
        world_size = numbers.get("world_size", 1)
        lane, lanes = numbers.get("lane", 0), numbers.get("lanes", self._blueprint.lanes or world_size)
        self._check_lanes(lanes)
        if lane >= lanes:
            raise ConfigError(f"lane must be below lanes, but they are {lane} and {lanes}.")
        if not world_size or lanes % world_size:
            raise ConfigError(f"lanes must be a multiple of world_size, but they are {lanes} and {world_size}.")
        state = self._blueprint.start(Topology(lane % world_size, world_size, lanes // world_size))
        return Start(self._mix_id, replace(state.only([lane]), batch=lane))

    def _check_lanes(self, lanes: int) -> None:
        if not 1 <= lanes <= self._max_lanes:
            raise ConfigError(
                f"lanes must be from 1 to {self._max_lanes:,}, but is {lanes:,}. Use fewer ranks or workers, or serve "
                "with a larger --max-lanes."
            )
        if self._blueprint.lanes not in (None, lanes):
            raise ConfigError(f"This mix pins lanes={self._blueprint.lanes}, but {lanes} were asked for.")

    def _resumed(self, start: Start, numbers: dict[str, int]) -> Start:
        state, names = start.state, self._blueprint.recipe.names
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
        blueprint = self._blueprint.as_saved(state)
        blueprint.check_fit(state)
        for name, source in state.sources.items():
            if flaw := self._flaw(name, source, state.batch, blueprint.pad):
                raise StateError(f"The cursor of {name!r} {flaw}.")
            if start.lane not in source.cursors:
                self._check_replay(name, source, start)
        self._check_counts(state)
        return start

    def _flaw(self, name: str, source: SourceState, batch: int, pad: bool) -> str | None:
        facts, layout, deal = self._blueprint.sources[name], source.layout, source.deal
        windows = [piece for piece in pieces_of(source) if piece.budget]
        least, most = max(1, 2 * facts.typical), max(1, 2 * facts.typical, self._blueprint.buffer // 2)
        coarsest, budgets = layout_for(facts, most, 1), {deal.budget, *(piece.budget for piece in windows)}
        if (
            max(budgets) > most
            or deal.room > 2 * most
            or (layout.block > coarsest.block and not layout.slicing)
            or (layout.group or 0) > (coarsest.group or 0)
        ):
            return (
                f"was made for a larger buffer than this server's {self._blueprint.buffer:,} bytes. Serve the mix "
                "with the buffer that the run began with"
            )
        inherited = sum(stretch.size for share in source.shares.values() for stretch in share.stretches)
        if inherited > max(_MOST_INHERITED, _SLOTS_OF_AN_ITEM * self._blueprint.pooled.get(name, 0)):
            return f"takes over {inherited:,} items from the pools of earlier lanes. Resume on more ranks or workers"
        counted, histories = layout.kind == "counted", (deal.spans, deal.planned or deal.spans)
        sound = (
            min(budgets) >= least
            and self._is_sound_layout(name, layout, least)
            and not deal.earlier
            and self._is_sound_pool(name, source)
            and deal.window == window_for(facts, layout, deal.budget)
            and all(piece.stop - piece.start <= window_for(facts, layout, piece.budget) for piece in windows)
            and not (counted and any(piece.first + piece.samples > piece.stop - piece.start for piece in windows))
            and batch <= _LAST_BATCH
            and (deal.rounds is None) == pad
            and (deal.rounds or 0) <= max(1, len(deal.left_sizes))
            and all(sum(place.outputs) <= _MOST_OUTPUTS for place in windows)
            and all(len(spans) <= len(self._blueprint.recipe.steps) + _PAST_CHANGES for spans in histories)
            and all(spans[-1].batch <= _LAST_BATCH for spans in histories)
            and all(_is_plain(at, layout) and _is_plain(at.frontier, layout) for at in source.cursors.values())
        )
        return None if sound else "holds numbers that this mix cannot have given. Send it unchanged"

    def _is_sound_layout(self, name: str, layout: Layout, least: int) -> bool:
        """No finer than the smallest budget on the most lanes would cut it."""
        facts, slicing = self._blueprint.sources[name], layout.slicing
        finest = layout_for(facts, least, self._max_lanes)
        if (layout.typical, bool(layout.group)) != (facts.typical, bool(finest.group)):
            return False
        if not slicing:
            return layout.block >= finest.block and (layout.kind == "counted" or layout.block % BLOCK_STEP == 0)
        stored = finest.block * (facts.size // facts.samples if slicing.counted else 1)
        return name in self._blueprint.recut and layout.block == BLOCK_STEP and slicing.together >= stored // BLOCK_STEP

    def _is_sound_pool(self, name: str, source: SourceState) -> bool:
        """Going on makes a pool's items again, and holds those that wait."""
        most = self._blueprint.pooled.get(name, 0) and self._blueprint.pooled[name] + self._largest_batch
        stretches = [stretch for share in source.shares.values() for stretch in share.stretches]
        pools = [cursor.pooled for cursor in source.cursors.values() if cursor.pooled]
        return (
            len(stretches) <= _STRETCHES_OF_A_LANE * self._max_lanes
            and max([0] + [one.size for one in stretches] + [one.size for one in pools]) <= _SLOTS_OF_AN_ITEM * most
            and all(unpack_bits(one.waiting, one.size).sum() <= 2 * most for one in pools)
            and all(one.pieces and unpack_bits(one.waiting, one.size)[-1:].any() for one in stretches)
            and not any(pool.end and pool.end.pooled for pool in pools)
        )

    def _check_counts(self, state: State) -> None:
        """Past counts may be those of another recipe, but every batch to come must be one of this recipe's."""
        if state.spread:
            self._check_short_batches(state)
            return
        if steering := state.steering:
            if any(sum(change.shares) > self._largest_share for change in steering.changes):
                raise StateError("The cursor asks for larger batches than this mix has. Send it unchanged.")
            if Portions(self._blueprint, state).shares(state.batch):
                return
        if self._blueprint.runs_by_totals:
            raise StateError("The cursor is not one of a mix that is made by running totals. Send it unchanged.")
        coming = [spans_from(state.sources[name].deal.spans, state.batch) for name in self._blueprint.recipe.names]
        changes = sorted({span.batch for spans in coming for span in spans})
        if len(changes) > len(self._blueprint.recipe.steps) or not self._entries.issuperset(
            tuple(spans[bisect_left(spans, (batch + 1,)) - 1][1:] for spans in coming) for batch in changes
        ):
            raise StateError("The cursor asks for other counts than this mix has. Send it unchanged.")

    def _check_short_batches(self, state: State) -> None:
        """The counts of an until="once" pass without repeats follow from the mix and the lanes alone."""
        blueprint = self._blueprint
        is_sound = blueprint.computable and not state.steering
        for name, source in state.sources.items():
            coming = spans_from(source.deal.spans, state.batch)
            is_sound = is_sound and coming == blueprint.spans(name, state, state.world_size)
        if not is_sound:
            raise StateError("The cursor asks for other counts than this mix has. Send it unchanged.")

    def _check_replay(self, name: str, source: SourceState, start: Start) -> None:
        spans, (batch, lanes) = source.deal.spans, (start.state.batch, start.state.lanes)
        if (
            not can_replay(start.state, name)
            or start.state.steering
            or (batch - spans[0].batch) // lanes > _LONGEST_REPLAY
            or Quota(spans, lanes).lane_total(start.lane, batch) > _LONGEST_REPLAY
            or any((span.high - span.low) / ONE > self._blueprint.recipe.largest_share(name) for span in spans)
        ):
            raise StateError(
                f"The state lacks lane {start.lane}'s cursor for {name!r}, and the service replays at most "
                f"{_LONGEST_REPLAY:,} samples, at no higher count than its own. Load each rank's own state, or save "
                "with Loader(gather_state=True)."
            )

    def _memory(self, name: str, state: State) -> int:
        """Two windows, two batches, the pool, the twins of two groups, and the tables of the deal."""
        source, changes = state.sources[name], state.steering.changes if state.steering else ()
        facts, layout, deal = self._blueprint.sources[name], source.layout, source.deal
        pieces = list(pieces_of(source))
        window = max([deal.budget, *(piece.budget for piece in pieces)])
        window = min(window, facts.samples * facts.typical) if facts.kind == "counted" else max(window, layout.block)
        share = self._largest_share / ONE if changes else self._blueprint.recipe.largest_share(name)
        own = 2 * (window + max([math.ceil(share), *self._blueprint.sizes]) * facts.typical)
        twins = own * facts.added // facts.typical + 2 * (layout.group or 0) * (facts.twin or 0) if facts.added else 0
        tables = _PIECE_BYTES * len(pieces) + 8 * deal.lanes * (len(deal.spans) + len(deal.planned or ()))
        return own + deal.room + twins + tables


def _is_plain(at: Cursor, layout: Layout) -> bool:
    return at.saved is None and sum(at.outputs) <= _MOST_OUTPUTS and at.place.round * layout.units <= _LAST_DRAW


def _numbers(query: Mapping[str, str]) -> dict[str, int]:
    for name, text in query.items():
        if name not in (*_NUMBERS, "cursor"):
            raise ConfigError(f"There is no parameter {name[:40]!a}. Use {', '.join(_NUMBERS)} or cursor.")
        if name != "cursor" and not re.fullmatch(r"[0-9]{1,18}", text):
            raise ConfigError(f"{name} must be a whole number, 0 or more, but is {text[:40]!a}.")
    return {name: int(query[name]) for name in _NUMBERS if name in query}
