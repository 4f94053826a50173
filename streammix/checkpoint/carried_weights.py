"""What a resume makes of live weights, and of what the lanes owe the sources."""

import warnings

from msgspec.structs import replace

from streammix.checkpoint.complete import known_cursors
from streammix.checkpoint.state import State
from streammix.mixing.live_weights import LiveWeights, WeightChange
from streammix.mixing.weights import WeightSchedule, apportioned
from streammix.order.cursor import Cursor
from streammix.plan import MixPlan


def carried_live_weights(plan: MixPlan, saved: State, state: State) -> LiveWeights | None:
    """`state` has the new ranks and lanes."""
    old = saved.live_weights
    new = plan.live_weights(state.clock.steps_begun(state.batch), state.clock.offset)
    if plan.runs_by_totals:  # it has no other way to make the rest of a step that was begun
        new = replace(new, since=state.clock.step_of(state.batch))
    if old is None:
        return new if plan.runs_by_totals else None
    same_lanes = saved.lanes == state.lanes

    if old.mix_digest == new.mix_digest:
        # An older state keeps its rounding for as long as it keeps its lanes.
        return replace(old, offset=new.offset, over_lanes=old.over_lanes or not same_lanes)
    if old.changes:
        changes = _changes_after_an_edit(plan, saved, old)
        if changes:
            return replace(new, since=old.since, changes=changes, history=old.history)
        warnings.warn(
            "The mix has other weights than when the state was saved, so they replace those that set_weights gave. "
            "Call it again to keep those.",
            stacklevel=2,
        )
    if plan.runs_by_totals or (saved.has_running_totals and same_lanes):
        return replace(new, since=min(old.since, new.since))
    return None


def _changes_after_an_edit(plan: MixPlan, saved: State, old: LiveWeights) -> tuple[WeightChange, ...]:
    """The live weights for the mix's present sources. Empty if the mix's weights of the old ones were changed."""
    weights = plan.weight_schedule
    if old.amounts:
        old_names = [name for name, _ in old.amounts]
        now = dict(zip(weights.names, weights.amounts, strict=True))
        is_unchanged = all(now.get(name, amount) == amount for name, amount in old.amounts)
    else:  # an older state has one digest for all sources, which tells only if the added ones have weight 0
        old_names = [name for name in weights.names if name in saved.sources]
        before = replace(plan, weight_schedule=_only(weights, old_names))
        is_unchanged = before.live_weights(0, 0).mix_digest == old.mix_digest
    if not is_unchanged:
        return ()

    changes = []
    for step, shares in old.changes:
        live = {name: share for name, share in zip(old_names, shares, strict=True) if name in weights.names}
        if not any(live.values()):
            return ()
        own = dict(zip(weights.names, weights.at(max(step, saved.clock.step_of(saved.batch))), strict=True))
        if not weights.has_counts:  # the old sources share what the added ones leave of a batch
            left_to_old = sum(own[name] for name in live)
            live = dict(zip(live, apportioned(list(live.values()), left_to_old), strict=True))
        changes.append(WeightChange(step, tuple((own | live).values())))
    return tuple(changes)


def _only(weights: WeightSchedule, names: list[str]) -> WeightSchedule:
    places = [weights.names.index(name) for name in names]
    shares = tuple(tuple(entry[place] for place in places) for entry in weights.shares)
    return WeightSchedule(tuple(names), weights.steps, shares, weights.ramp)


def with_deficits(plan: MixPlan, saved: State, state: State) -> State:
    """Where the lanes have changed, the new ones take over what the old ones owed together."""
    old = saved.live_weights
    if old is None:
        return state
    same_weights = state.live_weights is not None and state.live_weights.mix_digest == old.mix_digest
    # With one source a step, lanes of different ranks must have been through the same steps.
    is_regrouped = plan.batches == "source" and saved.world_size != state.world_size
    if same_weights and saved.lanes == state.lanes and not is_regrouped:
        return state

    sources = {}
    for name, source in state.sources.items():
        cursors = {lane: replace(cursor, deficit=0) for lane, cursor in source.cursors.items()}
        if same_weights and old.over_lanes:
            owed = sum(cursor.deficit for cursor in saved.sources[name].cursors.values())
            cursors |= _owing(plan, state, name, owed)
        sources[name] = replace(source, cursors=cursors)
    return replace(state, sources=sources)


def _owing(plan: MixPlan, state: State, name: str, owed: int) -> dict[int, Cursor]:
    """The cursors of the lanes that take the deficit over."""
    if not owed:
        return {}
    if plan.batches == "counts" and not plan.batch_length:
        # Many lanes would each let a small deficit stand, so it all goes to the next batch's lane.
        lanes = [state.batch % state.lanes]
    else:
        lanes = list(range(state.lanes))
    cursors = known_cursors(state, name, lanes)
    return {lane: replace(cursor, deficit=owed // len(lanes)) for lane, cursor in cursors.items()}
