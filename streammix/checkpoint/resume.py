"""Put a state into its stored form, and carry a stored one over to this rank, these lanes and this recipe."""

import warnings

from msgspec.structs import replace

from streammix.checkpoint.carried_weights import carried_live_weights, with_deficits
from streammix.checkpoint.packed import digest, pack
from streammix.checkpoint.remaining import dealt_again, drawn_by_lane, known_cursors, shares_of
from streammix.checkpoint.state import SourceState, State
from streammix.errors import StateError
from streammix.mixing.quota import CountSpan, Quota, even_spans, spans_from
from streammix.order.assignment import Assignment
from streammix.order.window_schedule import WindowSchedule
from streammix.plan import MOST_SPANS, MixPlan, Topology


def stored(plan: MixPlan, state: State) -> State:
    """Without what can be worked out again, or is over."""
    sources = {}
    for name, source in state.sources.items():
        assignment = source.assignment
        if assignment.earlier and _leftovers_are_served(source, state, plan.sources[name].computable):
            assignment = replace(assignment, earlier=())
        if len(assignment.spans) > MOST_SPANS and assignment.planned == even_spans(assignment.began):
            drawn, now = (
                pack(drawn_by_lane(assignment, state.batch).tolist()),
                spans_from(assignment.spans, state.batch),
            )
            assignment = replace(
                assignment, spans=now[:1], drawn=drawn, past=digest(_before(assignment.spans, state.batch))
            )
        sources[name] = replace(source, assignment=assignment, shares={})
    return replace(state, sources=sources)


def _leftovers_are_served(source: SourceState, state: State, computable: bool) -> bool:
    """All ranks must decide alike, or their states would not merge."""
    assignment = source.assignment
    if (
        source.layout.kind == "counted"
        and Quota(assignment.planned or assignment.spans, assignment.lanes).limit is not None
    ):
        return False
    if computable and not state.is_steered:
        return WindowSchedule(source.layout, assignment).are_past(
            len(assignment.sizes), drawn_by_lane(assignment, state.batch)
        )
    cursors = source.cursors.values()
    return len(cursors) == assignment.lanes and all(
        at.served and at.place.round >= len(assignment.sizes) for at in cursors
    )


def needs_all_ranks(plan: MixPlan, state: State) -> list[str]:
    """The sources whose place on another rank cannot be computed from the step."""
    return [
        name for name, one in state.sources.items() if state.live_weights or not _computable(plan, name, one, state)
    ]


def _computable(plan: MixPlan, name: str, source: SourceState, state: State) -> bool:
    dropped = any(cursor.dropped for cursor in source.cursors.values())
    return plan.sources[name].computable and not (dropped or state.is_steered)


def resume(plan: MixPlan, saved: State, topology: Topology) -> State:
    """This rank's state, going on from `saved` on this topology and with this recipe."""
    plan.check_fit(saved)
    plan.check_ranks(topology.world_size)
    if plan.until == "once" and plan.pad:
        return _resumed_pass(plan, saved, topology)
    return _resumed(plan, saved, topology)


def _resumed_pass(plan: MixPlan, saved: State, topology: Topology) -> State:
    """An until="once" pass in equal steps. Before its first step and after its last, it goes to any ranks."""
    same = (saved.world_size, saved.lanes) == (topology.world_size, plan.lane_count(topology))
    if saved.spread:
        same = same and not _counts_changed(plan, saved, saved.world_size)
    else:
        same = same and saved.epoch_length == plan.epoch_length(topology)
    if same:  # at the pass's end, formats 1 and 2 have an epoch_step of 0
        return replace(_resumed(plan, saved, topology), epoch_step=min(saved.step, saved.epoch_length))
    if 0 < saved.step < saved.epoch_length:
        raise StateError('An until="once" pass resumes only on the same ranks, workers and counts. Start it anew.')
    state = plan.again(saved, topology)
    steps = state.epoch_length if saved.step else 0
    return replace(state, step=steps, batch=steps * state.world_size, epoch_step=steps, named_epoch=saved.named_epoch)


def _counts_changed(plan: MixPlan, saved: State, world_size: int) -> bool:
    return saved.sources.keys() != plan.sources.keys() or any(
        spans_from(source.assignment.spans, saved.batch) != plan.spans(name, saved, world_size)
        for name, source in saved.sources.items()
    )


def _resumed(plan: MixPlan, saved: State, topology: Topology) -> State:
    saved = replace(saved, sources={name: _restored(plan, name, saved) for name in saved.sources})
    state = replace(saved, world_size=topology.world_size, lanes=plan.lane_count(topology), sources={})
    state = replace(state, live_weights=carried_live_weights(plan, saved, state))
    # Pinned lanes promise the same batches on any world size, though it moves the schedule's batch numbers.
    changed = _counts_changed(plan, saved, saved.world_size if plan.lanes else topology.world_size)
    lanes, lost = state.lanes_of(topology.rank), []
    for name, budget in plan.budgets().items():
        if name in saved.sources:
            source = _carried_over(plan, name, budget, saved, state, changed)
        else:
            source = plan.fresh(name, budget, state)
        cursors = known_cursors(source, lanes, state, _computable(plan, name, source, state))
        cursors = with_deficits(plan, name, saved, state, cursors)
        assignment = replace(source.assignment, room=source.assignment.room or plan.room(name, budget))
        state.sources[name] = replace(source, assignment=assignment, cursors=cursors, shares=shares_of(source, lanes))
        lost += [name] * (len(cursors) < len(lanes))
    if lost:
        _note_replay(state, lost, topology.rank)
    return _within_epoch(plan, saved, state, plan.epoch_length(topology)) if plan.pad else state


def _before(spans: tuple[CountSpan, ...], batch: int) -> tuple[CountSpan, ...]:
    return tuple(span for span in spans if span.batch < batch)


def _restored(plan: MixPlan, name: str, saved: State) -> SourceState:
    """A long schedule comes from the recipe. If its past has changed, the lanes' totals stand in for that."""
    source, weight_schedule = replace(saved.sources[name], shares={}), plan.weight_schedule
    if not (assignment := source.assignment).past or name not in weight_schedule.names:
        return source
    step = max(0, saved.step - (saved.batch - assignment.began) // saved.world_size)
    spans = weight_schedule.spans(name, step, assignment.began, saved.world_size)
    if digest(_before(spans, saved.batch)) == assignment.past:
        return replace(source, assignment=replace(assignment, spans=spans, drawn=b"", past=""))
    spans = weight_schedule.spans(name, saved.step, saved.batch, saved.world_size)
    return replace(source, assignment=replace(assignment, spans=spans, past=""))


def _carried_over(plan: MixPlan, name: str, budget: int, saved: State, state: State, changed: bool) -> SourceState:
    old, info, same_lanes = saved.sources[name], plan.sources[name], saved.lanes == state.lanes
    if info.kind == "private" and (saved.world_size, saved.lanes) != (state.world_size, state.lanes):
        raise StateError(
            f"{name!r} splits itself, so it cannot move from {saved.lanes} lane(s) on {saved.world_size} rank(s) "
            f"to {state.lanes} on {state.world_size}. Resume on as many ranks and workers as before, or give it a "
            "new name to start it afresh."
        )
    if same_lanes and state.live_weights and state.live_weights.since <= state.step:
        return old
    if not same_lanes or (changed and info.kind in ("counted", "uncounted")):
        new = plan.assignment(name, old.layout, budget, state, 0)
        if _computable(plan, name, old, saved):
            return replace(old, assignment=dealt_again(old, saved.batch, None, new), cursors={})
        cursors = known_cursors(old, range(saved.lanes), saved, False)
        # That the other lanes have drawn nothing may complete this rank's cursors, but it does not complete theirs.
        known_to_all = len(old.cursors) == saved.lanes or not drawn_by_lane(old.assignment, saved.batch).any()
        if len(cursors) == saved.lanes and (known_to_all or info.computable or not same_lanes):
            return replace(old, assignment=dealt_again(old, saved.batch, cursors, new), cursors={})
        # Ranks whose `map` has dropped nothing deal again, so this one may not quietly keep the old deal.
        if not same_lanes or info.computable:
            raise StateError(
                f"To go on with other ranks, workers or counts, {name!r} needs the cursors of all {saved.lanes} "
                f"lanes, but the state has {len(cursors)}. Pass a list of every rank's state, or save with "
                "Loader(gather_state=True), or resume as the run was."
            )
    return replace(old, assignment=_recounted(old.assignment, plan.spans(name, state, state.world_size)))


def _recounted(assignment: Assignment, spans: tuple[CountSpan, ...]) -> Assignment:
    """The lanes keep their shares."""
    if spans == spans_from(assignment.spans, spans[0].batch):
        return assignment
    return replace(
        assignment,
        spans=_before(assignment.spans, spans[0].batch) + spans,
        planned=assignment.planned or assignment.spans,
    )


def can_replay(state: State, name: str) -> bool:
    """Whether the state tells each count that the source has had."""
    return not (state.ends or state.is_steered or state.sources[name].assignment.drawn)


def _note_replay(state: State, lost: list[str], rank: int) -> None:
    if not all(can_replay(state, name) for name in lost):
        why = "with pad=False" if state.ends else "since the counts were not fixed beforehand"
        raise StateError(
            f"The state lacks rank {rank}'s cursors for {lost}, and {why} the step does not tell how far that rank "
            "was. Load each rank's own state or a list of every rank's, or save with Loader(gather_state=True)."
        )
    warnings.warn(
        f"The state lacks rank {rank}'s cursors for {lost}, so it replays them from their start, which can "
        "take long. Save with Loader(gather_state=True), or load each rank's own state.",
        stacklevel=2,
    )


def _within_epoch(plan: MixPlan, saved: State, state: State, length: int) -> State:
    done = saved.epoch_step
    if plan.until == "once":
        return state
    if done and not plan.steps_per_epoch and length != saved.epoch_length:
        done = max(0, length - (saved.epoch_length - done) * saved.world_size // state.world_size)
    return replace(state, epoch_step=done if done < length else 0, epoch_length=length)
