"""From a `State` to what `state_dict()` returns, and back."""

import zlib
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from streammix.checkpoint.envelope import attachments, decode, encode
from streammix.checkpoint.long_schedules import without_long_schedule
from streammix.checkpoint.merge import merge, report_of
from streammix.checkpoint.migrate import migrate
from streammix.checkpoint.remaining import drawn_by_lane
from streammix.checkpoint.state import SourceState, State, Tracking
from streammix.checkpoint.validate import check_state
from streammix.errors import StateError
from streammix.mixing.quota import Quota
from streammix.order.window_schedule import WindowSchedule


def save(state: State) -> dict[str, Any]:
    """The tables are packed already, so they are attached as they are. Their checksums take their place."""
    checksums = {name: _checksum(text) for name, text in state.tables.items()}
    return encode(replace(compact(state), tables=checksums), state.step, state.tables.values())


def load(stored: object) -> State:
    """From a stored state of any format, or from a list of several ranks' states."""
    listed: Sequence[Any] = stored if isinstance(stored, list | tuple) else [stored]
    if not listed:
        raise StateError("The list of states is empty. Pass every rank's state.")
    states = [_with_tables(decode(one, State, migrate), attachments(one)) for one in listed]
    for state in states:
        check_state(state)
    if len(states) == 1:
        return states[0]
    return merge(states[0], [report_of(state) for state in states])


def _with_tables(state: State, attached: list[str]) -> State:
    if list(state.tables.values()) != list(map(_checksum, attached)):
        raise StateError("The state is damaged: its tables of shards are not whole. Resume from an earlier checkpoint.")
    return replace(state, tables=dict(zip(state.tables, attached, strict=True)))


def _checksum(text: str) -> str:
    return f"{zlib.crc32(text.encode(errors='replace')):x}"


def compact(state: State) -> State:
    """Without what is over, or can be worked out again. Equal positions give equal results."""
    return replace(state, sources={name: _compact_source(state, name) for name in state.sources})


def _compact_source(state: State, name: str) -> SourceState:
    source = state.sources[name]
    assignment = source.assignment
    follows_step = source.tracking == Tracking.BY_STEP and state.follows_step(name)

    if not assignment.backlog.is_forgotten and _backlog_is_served(source, state.batch, follows_step):
        assignment = assignment.with_backlog_served()
    assignment = without_long_schedule(assignment, state.batch)

    cursors = dict(sorted(source.cursors.items()))
    if follows_step:
        cursors = {lane: cursor for lane, cursor in cursors.items() if cursor.deficit}
    fills = () if assignment.backlog.is_forgotten else source.fills
    return replace(
        source, assignment=assignment, cursors=cursors, fills=fills, lane_backlogs={}, assumes_no_drops=False
    )


def _backlog_is_served(source: SourceState, batch: int, follows_step: bool) -> bool:
    assignment = source.assignment
    rounds = len(assignment.backlog.sizes)
    counts_end = Quota(assignment.counts.of_shares, assignment.lanes).limit is not None
    if source.layout.is_counted and counts_end:
        return False  # the draws may then never reach the backlog's end
    if follows_step:
        return WindowSchedule(source.layout, assignment).are_past(rounds, drawn_by_lane(assignment, batch))
    if len(source.cursors) < assignment.lanes:
        return False
    return all(cursor.served and cursor.place.round >= rounds for cursor in source.cursors.values())
