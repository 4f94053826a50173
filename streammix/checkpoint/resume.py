"""Carry a saved state over to the present ranks, workers and counts.

A load takes these steps:

1. `migrate` upgrades a state of an earlier format (stored.py calls it).
2. Where the lanes or the counts have changed, `remaining` turns the cursors into ranges of work,
3. and `assign` shares those among the new lanes. This file decides, for each source, whether they run.
4. `complete` gives each rank the cursors of its own lanes.

All ranks come to the same state here, without talking to each other.
"""

from enum import Enum, auto

from msgspec.structs import replace

from streammix.checkpoint.assign import assign, coming_spans, new_source
from streammix.checkpoint.carried_steps import with_plans_clock, within_epoch
from streammix.checkpoint.carried_weights import carried_live_weights, with_deficits
from streammix.checkpoint.complete import WHOLE_STATE_REMEDY, assumes_no_drops, known_cursors
from streammix.checkpoint.long_schedules import with_long_schedule
from streammix.checkpoint.remaining import drawn_by_lane
from streammix.checkpoint.start import start_of_next_pass
from streammix.checkpoint.state import SourceState, State, Tracking
from streammix.checkpoint.validate import check_fit
from streammix.errors import StateError
from streammix.mixing.quota import spans_before, spans_from
from streammix.order.assignment import Assignment
from streammix.order.cursor import Cursor
from streammix.plan import MixPlan, Topology


class Strategy(Enum):
    """How a source goes on."""

    KEEP_SHARES = auto()  # each lane goes on from its cursor, at whatever counts now hold
    REASSIGN_BY_STEP = auto()  # what is left follows from the step
    REASSIGN_BY_CURSORS = auto()  # what is left follows from the cursors of all lanes


def resume(plan: MixPlan, saved: State, topology: Topology) -> State:
    check_fit(plan, saved)
    plan.check_ranks(topology.world_size)
    saved = replace(saved, sources={name: _restored(plan, saved, name) for name in saved.sources})
    if plan.until != "once" or plan.pads_until_all_end:
        state = _carried_over(plan, saved, topology)
        return within_epoch(plan, saved, state, plan.epoch_length(topology))
    if plan.pad:
        return _resume_equal_steps(plan, saved, topology)
    return _carried_over(plan, _at_own_step(plan, saved, topology), topology)


def reassigned_on_same_lanes(plan: MixPlan, saved: State, name: str) -> SourceState:
    """The source with all that is left of its open passes as its backlog. Each lane keeps its deficit."""
    old = _restored(plan, saved, name)
    saved = replace(saved, sources=saved.sources | {name: old})
    strategy = Strategy.REASSIGN_BY_STEP if saved.follows_step(name) else Strategy.REASSIGN_BY_CURSORS
    source = _apply(strategy, plan, name, plan.window_budgets()[name], saved, saved)
    return replace(source, cursors={lane: Cursor(deficit=at.deficit) for lane, at in old.cursors.items() if at.deficit})


def plan_as_saved(plan: MixPlan, saved: State) -> MixPlan:
    """A source that was saved uncounted stays so, and a pass that had full batches and a length keeps both."""
    saved_uncounted = {name for name, source in saved.sources.items() if source.layout.data_kind == "uncounted"}
    adopted = {name: info for name, info in plan.uncounted.items() if name in saved_uncounted}
    plan = replace(plan, sources=plan.sources | adopted)
    may_be_counted = plan.default_pad or (plan.pads_until_all_end and plan.could_be_counted)
    if may_be_counted and not (saved.spread or saved.is_open_ended):
        return replace(plan, pad=True, default_pad=False, pads_until_all_end=False)
    return plan


def _restored(plan: MixPlan, saved: State, name: str) -> SourceState:
    """With what the stored state leaves to the mix."""
    source = replace(with_long_schedule(plan, saved, name), lane_backlogs={})
    if name not in plan.sources:
        return source
    info = plan.sources[name]
    if source.tracking is None:
        source = replace(source, tracking=Tracking.of(info))
    return replace(source, mark=info.mark)


def _carried_over(plan: MixPlan, saved: State, topology: Topology) -> State:
    saved = with_plans_clock(plan, saved, topology.world_size)
    state = replace(saved, world_size=topology.world_size, lanes=plan.lane_count(topology), sources={})
    state = replace(state, live_weights=carried_live_weights(plan, saved, state))

    # Pinned lanes promise the same batches on any world size, though it moves the schedule's batch numbers.
    world_size = saved.world_size if plan.lanes else topology.world_size
    counts_changed = _counts_changed(plan, saved, world_size)

    sources = {}
    for name, budget in plan.window_budgets().items():
        if name in saved.sources:
            strategy = _choose_strategy(saved, state, name, counts_changed)
            source = _apply(strategy, plan, name, budget, saved, state)
        else:
            source = new_source(plan, name, budget, state)
        sources[name] = source
    return with_deficits(plan, saved, replace(state, sources=sources))


def _choose_strategy(saved: State, state: State, name: str, counts_changed: bool) -> Strategy:
    source = saved.sources[name]
    lanes_changed = saved.lanes != state.lanes
    if source.layout.kind == "private" and (lanes_changed or saved.world_size != state.world_size):
        raise StateError(
            f"{name!r} splits itself, so it cannot move from {saved.lanes} lane(s) on {saved.world_size} rank(s) "
            f"to {state.lanes} on {state.world_size}. Resume on as many ranks and workers as before, or give it a "
            "new name to start it afresh."
        )

    # New counts call for new shares, so that all lanes still finish a pass together. Running totals need none.
    is_stream = source.layout.kind in ("stream", "private")
    shares_are_outdated = counts_changed and not (is_stream or state.next_batch_is_by_totals)
    if not (lanes_changed or shares_are_outdated):
        return Strategy.KEEP_SHARES
    if saved.follows_step(name):
        return Strategy.REASSIGN_BY_STEP

    # Without all cursors, other counts can still do with the old shares, as long as every rank keeps them.
    # A rank whose `map` has dropped nothing would not: it reassigns by the step.
    may_keep_shares = not lanes_changed and source.tracking == Tracking.BY_CURSOR
    # That the other lanes have drawn nothing may complete this rank's own state, but it does not complete theirs.
    every_rank_knows_all = len(source.cursors) == saved.lanes or not drawn_by_lane(source.assignment, saved.batch).any()
    if may_keep_shares and not every_rank_knows_all:
        return Strategy.KEEP_SHARES
    return Strategy.REASSIGN_BY_CURSORS


def _apply(strategy: Strategy, plan: MixPlan, name: str, budget: int, saved: State, state: State) -> SourceState:
    source = saved.sources[name]
    all_lanes = range(saved.lanes)
    if strategy is Strategy.KEEP_SHARES:
        return replace(source, assignment=_kept(source.assignment, plan, name, budget, state))
    if strategy is Strategy.REASSIGN_BY_STEP:
        reassigned = assign(plan, name, budget, source, None, state)
        return replace(reassigned, assumes_no_drops=source.assumes_no_drops or assumes_no_drops(saved, name, all_lanes))

    cursors = known_cursors(saved, name, all_lanes)
    if len(cursors) < saved.lanes:
        raise StateError(
            f"To go on with other ranks, workers, counts or shards, {name!r} needs the cursors of all {saved.lanes} "
            f"lanes, but the state has {len(cursors)}. {WHOLE_STATE_REMEDY}, or resume as the run was."
        )
    return assign(plan, name, budget, source, cursors, state)


def _kept(assignment: Assignment, plan: MixPlan, name: str, budget: int, state: State) -> Assignment:
    """The same shares, with the plan's counts from here on, and with memory for a pool that was added."""
    if not assignment.memory.pool_bytes:
        pool_bytes = plan.pool_bytes(name, budget)
        memory = replace(assignment.memory, pool_bytes=pool_bytes, weighs_all=bool(pool_bytes))
        assignment = replace(assignment, memory=memory)
    if state.next_batch_is_by_totals:
        return assignment
    counts = assignment.counts
    coming = coming_spans(plan, name, state, state.world_size)
    if coming == spans_from(counts.spans, state.batch):
        return assignment
    spans = spans_before(counts.spans, state.batch) + coming
    return replace(assignment, counts=replace(counts, spans=spans, planned=counts.of_shares))


def _counts_changed(plan: MixPlan, saved: State, world_size: int) -> bool:
    if saved.sources.keys() != plan.sources.keys():
        return True
    return any(
        spans_from(source.assignment.counts.spans, saved.batch) != coming_spans(plan, name, saved, world_size)
        for name, source in saved.sources.items()
    )


def _has_same_lanes(plan: MixPlan, saved: State, topology: Topology) -> bool:
    return (saved.world_size, saved.lanes) == (topology.world_size, plan.lane_count(topology))


def _resume_equal_steps(plan: MixPlan, saved: State, topology: Topology) -> State:
    """An until="once" pass in equal steps. Only before its first step and after its last can it go to other ranks."""
    has_same_steps = saved.accumulation_steps == plan.accumulation_steps(topology.world_size)
    if not (has_same_steps and _has_same_lanes(plan, saved, topology)):
        is_unchanged = False
    elif saved.spread:
        is_unchanged = not _counts_changed(plan, saved, saved.world_size)
    else:
        is_unchanged = saved.epoch_length == plan.epoch_length(topology)

    if is_unchanged:
        # At the pass's end, formats 1 and 2 have an epoch_step of 0.
        return replace(_carried_over(plan, saved, topology), epoch_step=min(saved.step, saved.epoch_length))
    if 0 < saved.step < saved.epoch_length:
        raise StateError('An until="once" pass resumes only on the same ranks, workers and counts. Start it anew.')
    state = start_of_next_pass(plan, topology, saved, saved.named_epoch)
    if saved.step:
        return state.at_step(state.epoch_length, state.epoch_length)
    return state


def _at_own_step(plan: MixPlan, saved: State, topology: Topology) -> State:
    """Under pad=False the ranks' steps differ, and a rank's step tells which of its lanes comes next."""
    progress = saved.rank_progress.get(topology.rank)
    saved = replace(saved, rank_progress={})
    if progress and _has_same_lanes(plan, saved, topology) and not _counts_changed(plan, saved, saved.world_size):
        return saved.at_step(*progress)
    return saved
