"""What a resume makes of live weights, and of what the lanes owe the sources."""

import warnings

from msgspec import UNSET, UnsetType
from msgspec.structs import replace

from streammix.checkpoint.state import State
from streammix.mixing.live_weights import LiveWeights, WeightChange
from streammix.mixing.weights import WeightSchedule, apportioned
from streammix.order.assignment import Cursor
from streammix.plan import MixPlan


def carried_live_weights(plan: MixPlan, saved: State, state: State) -> LiveWeights | UnsetType:
    """`state` has the new ranks and lanes."""
    old, new = saved.live_weights, plan.live_weights(state.step, state)
    if old and old.weight_schedule == new.weight_schedule:
        # An older state keeps its rounding for as long as it keeps its lanes.
        over_lanes = old.over_lanes or saved.lanes != state.lanes
        return replace(old, offset=new.offset, over_lanes=over_lanes)
    if old and old.changes:
        if changes := _changes_after_an_edit(plan, saved, old):
            return replace(new, since=old.since, changes=changes, history=old.history)
        warnings.warn(
            "The mix has other weights than when the state was saved, so they replace those that set_weights gave. "
            "Call it again to keep those.",
            stacklevel=2,
        )
    if plan.runs_by_totals or (saved.is_steered and saved.lanes == state.lanes):
        return replace(new, since=min(old.since, new.since) if old else new.since)
    return UNSET


def _changes_after_an_edit(plan: MixPlan, saved: State, old: LiveWeights) -> tuple[WeightChange, ...]:
    """The live weights for the mix's present sources. Empty if the mix's weights of the old ones were changed."""
    weight_schedule = plan.weight_schedule
    if old.amounts:
        names, now = (
            [name for name, _ in old.amounts],
            dict(zip(weight_schedule.names, weight_schedule.amounts, strict=True)),
        )
        is_unchanged = all(now.get(name, amount) == amount for name, amount in old.amounts)
    else:  # an older state has one digest for all sources, which tells only if the added ones have weight 0
        names = [name for name in weight_schedule.names if name in saved.sources]
        before = replace(plan, weight_schedule=_only(weight_schedule, names))
        is_unchanged = before.live_weights(saved.step, saved).weight_schedule == old.weight_schedule
    if not is_unchanged:
        return ()
    changes = []
    for step, shares in old.changes:
        live = {name: share for name, share in zip(names, shares, strict=True) if name in weight_schedule.names}
        if not any(live.values()):
            return ()
        own = dict(zip(weight_schedule.names, weight_schedule.at(max(step, saved.step)), strict=True))
        if not weight_schedule.has_counts:  # the old sources share what the added ones leave of a batch
            live = dict(zip(live, apportioned(list(live.values()), sum(own[name] for name in live)), strict=True))
        changes.append(WeightChange(step, tuple((own | live).values())))
    return tuple(changes)


def _only(weight_schedule: WeightSchedule, names: list[str]) -> WeightSchedule:
    places = [weight_schedule.names.index(name) for name in names]
    shares = tuple(tuple(entry[place] for place in places) for entry in weight_schedule.shares)
    return WeightSchedule(tuple(names), weight_schedule.steps, shares, weight_schedule.ramp)


def with_deficits(
    plan: MixPlan, name: str, saved: State, state: State, cursors: dict[int, Cursor]
) -> dict[int, Cursor]:
    """A source's new cursors. Where the lanes have changed, they take over what the old ones owed together."""
    old, new = saved.live_weights, state.live_weights
    same_terms = (old and old.weight_schedule) == (new and new.weight_schedule)
    # With one source a step, lanes of different ranks must have been through the same steps.
    regrouped = plan.batches == "source" and saved.world_size != state.world_size
    if same_terms and saved.lanes == state.lanes and not regrouped:
        return cursors
    deficits = dict.fromkeys(cursors, 0)
    if same_terms and old and old.over_lanes:
        owed = sum(cursor.deficit for cursor in saved.sources[name].cursors.values())
        if plan.batches == "counts" and not plan.batch_length:
            # Many lanes would each let a small debt stand, so it all goes to the next batch's lane.
            deficits[state.batch % state.lanes] = owed
        else:
            deficits = dict.fromkeys(cursors, owed // state.lanes)
    return {lane: replace(cursor, deficit=deficits[lane]) for lane, cursor in cursors.items()}
