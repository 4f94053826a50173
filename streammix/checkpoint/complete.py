"""Give a rank the cursors of its lanes, where the state lacks some.

A state that was saved in a job with a process group lacks only those that follow from the step. One rank's own state
lacks the other ranks'. A missing cursor is found by the first of these ways that applies:

1. The lane has drawn nothing yet, so it stands at the start.
2. Arithmetic, for a counted source that keeps the number of its samples.
3. Replay: the lane makes its batches again, and throws them away.
"""

import warnings
from collections.abc import Sequence

from msgspec.structs import replace

from streammix.checkpoint.remaining import backlog_of, drawn_by_lane, lane_backlogs
from streammix.checkpoint.state import State, Tracking
from streammix.errors import StateError
from streammix.integers import Numbers
from streammix.mixing.quota import even_spans
from streammix.order.cursor import Cursor
from streammix.order.window_schedule import WindowSchedule
from streammix.plan import MixPlan

WHOLE_STATE_REMEDY = "Pass a list of every rank's state, or one that was saved with a process group and all ranks alive"


def complete(plan: MixPlan, state: State, rank: int) -> State:
    """The state from which this rank runs: its own lanes, with all that they need."""
    lanes = state.lanes_of(rank)
    sources = {}
    for name, source in state.sources.items():
        cursors = known_cursors(state, name, lanes)
        sources[name] = replace(
            source,
            cursors=cursors,
            tracking=max(source.tracking or Tracking.BY_STEP, Tracking.of(plan.sources[name])),
            lane_backlogs=lane_backlogs(source, lanes),
            assumes_no_drops=source.assumes_no_drops or assumes_no_drops(state, name, lanes),
        )
    state = replace(state, sources=sources)

    to_replay = [name for name, source in sources.items() if len(source.cursors) < len(lanes)]
    if to_replay:
        _check_replay(state, to_replay, rank)
    return state


def known_cursors(state: State, name: str, lanes: Sequence[int]) -> dict[int, Cursor]:
    """The cursors of these lanes that need no replay."""
    source = state.sources[name]
    cursors = {lane: source.cursors[lane] for lane in lanes if lane in source.cursors}
    missing = [lane for lane in lanes if lane not in cursors]
    if not missing:
        return cursors

    drawn = most_drawn_by_lane(state, name)
    cursors |= {lane: Cursor() for lane in missing if not drawn[lane]}
    if len(cursors) < len(lanes) and state.follows_step(name):
        backlog = backlog_of(source.layout, source.assignment)
        schedule = WindowSchedule(source.layout, source.assignment, backlog.rounds)
        cursors |= {lane: schedule.seek(lane, drawn.item(lane)) for lane in missing if drawn[lane]}
    return cursors


def most_drawn_by_lane(state: State, name: str) -> Numbers:
    """Under running totals the counts are not known, so each batch is taken to have drawn a sample."""
    assignment = state.sources[name].assignment
    if state.has_running_totals:
        assignment = replace(assignment, counts=replace(assignment.counts, spans=even_spans(assignment.first_batch)))
    return drawn_by_lane(assignment, state.batch)


def assumes_no_drops(state: State, name: str, lanes: Sequence[int]) -> bool:
    """Whether one of these lanes is placed by arithmetic, though its `map` may have dropped samples."""
    source = state.sources[name]
    if source.tracking != Tracking.BY_STEP_UNLESS_DROPPED or not state.follows_step(name):
        return False
    missing = [lane for lane in lanes if lane not in source.cursors]
    return bool(missing) and bool(most_drawn_by_lane(state, name)[missing].any())


def can_replay(state: State, name: str) -> bool:
    """Whether the state tells each count that the source has had."""
    has_forgotten_counts = bool(state.sources[name].assignment.counts.drawn_before)
    return not (state.ends or state.has_running_totals or has_forgotten_counts)


def _check_replay(state: State, names: list[str], rank: int) -> None:
    if not all(can_replay(state, name) for name in names):
        if state.ends:
            why = "with pad=False the step does not tell how far that rank was"
            remedy = "Load each rank's own state or a list of every rank's, or save with Loader(gather_state=True)"
        else:
            why = "since the counts were not fixed beforehand the step does not tell how far that rank was"
            remedy = WHOLE_STATE_REMEDY
        raise StateError(f"The state lacks rank {rank}'s cursors for {names}, and {why}. {remedy}.")
    warnings.warn(
        f"The state lacks rank {rank}'s cursors for {names}, so it replays them from their start, which can "
        f"take long. {WHOLE_STATE_REMEDY}.",
        stacklevel=2,
    )
