"""What a resume makes of live weights, and of what the lanes owe the sources."""

import warnings

from msgspec import UNSET, UnsetType
from msgspec.structs import replace

from streammix.plan.blueprint import Blueprint
from streammix.plan.deal import Cursor
from streammix.plan.recipe import Recipe, apportioned
from streammix.plan.state import State
from streammix.plan.steering import Change, Steering


def carried_steering(blueprint: Blueprint, saved: State, state: State) -> Steering | UnsetType:
    """`state` has the new ranks and lanes."""
    old, new = saved.steering, blueprint.steering(state.step, state)
    if old and old.recipe == new.recipe:
        # An older state keeps its rounding for as long as it keeps its lanes.
        over_lanes = old.over_lanes or saved.lanes != state.lanes
        return replace(old, offset=new.offset, over_lanes=over_lanes)
    if old and old.changes:
        if changes := _changes_after_an_edit(blueprint, saved, old):
            return replace(new, since=old.since, changes=changes, history=old.history)
        warnings.warn(
            "The mix has other weights than when the state was saved, so they replace those that set_weights gave. "
            "Call it again to keep those.",
            stacklevel=2,
        )
    if blueprint.runs_by_totals or (saved.is_steered and saved.lanes == state.lanes):
        return replace(new, since=min(old.since, new.since) if old else new.since)
    return UNSET


def _changes_after_an_edit(blueprint: Blueprint, saved: State, old: Steering) -> tuple[Change, ...]:
    """The live weights for the mix's present sources. Empty if the mix's weights of the old ones were changed."""
    recipe = blueprint.recipe
    if old.amounts:
        names, now = [name for name, _ in old.amounts], dict(zip(recipe.names, recipe.amounts, strict=True))
        is_unchanged = all(now.get(name, amount) == amount for name, amount in old.amounts)
    else:  # an older state has one digest for all sources, which tells only if the added ones have weight 0
        names = [name for name in recipe.names if name in saved.sources]
        before = replace(blueprint, recipe=_only(recipe, names))
        is_unchanged = before.steering(saved.step, saved).recipe == old.recipe
    if not is_unchanged:
        return ()
    changes = []
    for step, shares in old.changes:
        live = {name: share for name, share in zip(names, shares, strict=True) if name in recipe.names}
        if not any(live.values()):
            return ()
        own = dict(zip(recipe.names, recipe.at(max(step, saved.step)), strict=True))
        if not recipe.has_counts:  # the old sources share what the added ones leave of a batch
            live = dict(zip(live, apportioned(list(live.values()), sum(own[name] for name in live)), strict=True))
        changes.append(Change(step, tuple((own | live).values())))
    return tuple(changes)


def _only(recipe: Recipe, names: list[str]) -> Recipe:
    places = [recipe.names.index(name) for name in names]
    shares = tuple(tuple(entry[place] for place in places) for entry in recipe.shares)
    return Recipe(tuple(names), recipe.steps, shares, recipe.ramp)


def with_debts(
    blueprint: Blueprint, name: str, saved: State, state: State, cursors: dict[int, Cursor]
) -> dict[int, Cursor]:
    """A source's new cursors. Where the lanes have changed, they take over what the old ones owed together."""
    old, new = saved.steering, state.steering
    same_terms = (old and old.recipe) == (new and new.recipe)
    # With one source a step, lanes of different ranks must have been through the same steps.
    regrouped = blueprint.batches == "source" and saved.world_size != state.world_size
    if same_terms and saved.lanes == state.lanes and not regrouped:
        return cursors
    debts = dict.fromkeys(cursors, 0)
    if same_terms and old and old.over_lanes:
        owed = sum(cursor.debt for cursor in saved.sources[name].cursors.values())
        if blueprint.batches == "counts" and not blueprint.batch_length:
            # Many lanes would each let a small debt stand, so it all goes to the next batch's lane.
            debts[state.batch % state.lanes] = owed
        else:
            debts = dict.fromkeys(cursors, owed // state.lanes)
    return {lane: replace(cursor, debt=debts[lane]) for lane, cursor in cursors.items()}
