"""Work out where a request's stream begins, and how much memory the server must reserve for it."""

import math
import re
from collections.abc import Mapping
from typing import NamedTuple

from msgspec.structs import replace

from streammix.checkpoint.start import first_state
from streammix.checkpoint.state import SourceState, State
from streammix.checkpoint.validate import listed_ranges
from streammix.errors import ConfigError, StateError
from streammix.mixing.quota import ONE
from streammix.order.source_info import SourceInfo
from streammix.plan import MixPlan, Topology
from streammix.service.cursor_bounds import CursorBounds, largest_batch_share, window_budgets_of
from streammix.service.protocol import Start, read_cursor

_NUMBER_PARAMETERS = ("lane", "lanes", "world_size", "batches")
_RANGE_BYTES = 256  # of one range of work, as Python objects
_STREAM_BYTES = 4 << 20  # the cursor, and the bytes that wait in the socket


class OtherMixError(StateError):
    """The cursor comes from a server with another mix."""


class Admitted(NamedTuple):
    start: Start
    batches: int | None  # None for no end
    memory: int  # bytes
    has_earlier_format: bool  # the cursor was of format 1 or 2


class Admission:
    def __init__(self, plan: MixPlan, mix_id: str, max_lanes: int) -> None:
        if plan.on_change != "raise":
            raise ConfigError(
                'A mix with on_change="continue" cannot be served: a cursor holds no table of the shards, so a server '
                "could not tell which have changed. Leave on_change out, or use a local Mix."
            )
        for name, info in plan.sources.items():
            if info.kind in ("stream", "private"):
                raise ConfigError(
                    f"{name!r} is a Stream, which cannot be served: going on from a cursor would mean replaying it "
                    "without bound, or handing it a client's data. Write it as shards with `streammix shard`."
                )
        if plan.pads_until_all_end:
            raise ConfigError(
                'The steps of this until="once" pass are not known beforehand, and a server cannot tell when all '
                "ranks have ended. Serve it with pad=False, or use a local Mix."
            )
        self._plan = plan
        self._mix_id = mix_id
        self._max_lanes = max_lanes
        self._bounds = CursorBounds(plan, max_lanes)

    def admit(self, query: Mapping[str, str], cursor: bytes | None) -> Admitted:
        numbers = _parse_numbers(query)
        if cursor is None:
            start = self._fresh_start(numbers)
        else:
            start = read_cursor(cursor)
            self._check_cursor(start, numbers)

        state = start.state
        memory = _STREAM_BYTES + sum(_source_memory(self._plan, state, name) for name in state.sources)
        has_earlier_format = start.mix_id is None
        return Admitted(Start(self._mix_id, state), numbers.get("batches"), memory, has_earlier_format)

    def _fresh_start(self, numbers: dict[str, int]) -> Start:
        world_size = numbers.get("world_size", 1)
        lane = numbers.get("lane", 0)
        lanes = numbers.get("lanes", self._plan.lanes or world_size)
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

    def _check_cursor(self, start: Start, numbers: dict[str, int]) -> None:
        # A cursor without an id is still checked by its seed, its counts and its sources' fingerprints.
        if start.mix_id not in (None, self._mix_id):
            raise OtherMixError(
                f"This server has another mix ({self._mix_id}) than the one that the stream began on "
                f"({start.mix_id!a:.18}). Give every replica the same counts, stages, shards and --tag."
            )
        in_cursor = {"lane": start.lane, "lanes": start.state.lanes, "world_size": start.state.world_size}
        for name, value in in_cursor.items():
            if numbers.get(name, value) != value:
                raise ConfigError(f"The cursor has {name}={value}, but the request has {numbers[name]}. Leave it out.")
        self._check_lanes(start.state.lanes)
        self._bounds.check(start)


def _parse_numbers(query: Mapping[str, str]) -> dict[str, int]:
    numbers = {}
    for name, text in query.items():
        if name == "cursor":
            continue
        if name not in _NUMBER_PARAMETERS:
            raise ConfigError(f"There is no parameter {name[:40]!a}. Use {', '.join(_NUMBER_PARAMETERS)} or cursor.")
        if not re.fullmatch(r"[0-9]{1,18}", text):
            raise ConfigError(f"{name} must be a whole number, 0 or more, but is {text[:40]!a}.")
        numbers[name] = int(text)
    return numbers


def _source_memory(plan: MixPlan, state: State, name: str) -> int:
    """The bytes of two windows, two batches, the pool, the sidecars of two groups, and the assignment's tables."""
    info = plan.sources[name]
    source = state.sources[name]
    assignment = source.assignment

    window = _largest_window(info, source)
    samples = 2 * (window + _most_samples_in_batch(plan, state, name) * info.typical)

    sidecars = 0
    if info.added:
        joined_rows = samples * info.added // info.typical
        sidecars = joined_rows + 2 * source.layout.group * info.sidecar

    ranges = len(list(listed_ranges(source)))
    spans = len(assignment.counts.spans) + len(assignment.counts.planned or ())
    tables = _RANGE_BYTES * ranges + 8 * assignment.lanes * spans
    return samples + assignment.memory.pool_bytes + sidecars + tables


def _largest_window(info: SourceInfo, source: SourceState) -> int:
    """In bytes. It holds no more than all of a counted source, and no less than a block of an uncounted one."""
    budget = max(window_budgets_of(source))
    if info.kind == "counted":
        return min(budget, info.samples * info.typical)
    return max(budget, source.layout.block)


def _most_samples_in_batch(plan: MixPlan, state: State, name: str) -> int:
    if state.live_weights and state.live_weights.changes:
        share = largest_batch_share(plan) / ONE  # set_weights may have given it the whole batch
    else:
        share = plan.weight_schedule.largest_share(name)
    return max([math.ceil(share), *plan.sizes])
