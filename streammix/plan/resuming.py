"""Put a state into its stored form, and carry a stored one over to this rank, these lanes and this recipe."""

import warnings

from msgspec.structs import replace

from streammix.errors import StateError
from streammix.plan.blueprint import MOST_SPANS, Blueprint, Topology
from streammix.plan.carrying import carried_steering, with_debts
from streammix.plan.deal import Deal
from streammix.plan.itinerary import Itinerary
from streammix.plan.leftovers import dealt_again, drawn_by_lane, known_cursors, shares_of
from streammix.plan.packed import digest, pack
from streammix.plan.quota import Quota, Span, even_spans, spans_from
from streammix.plan.state import SourceState, State


def stored(blueprint: Blueprint, state: State) -> State:
    """Without what can be worked out again, or is over."""
    sources = {}
    for name, source in state.sources.items():
        deal = source.deal
        if deal.earlier and _leftovers_are_served(source, state, blueprint.sources[name].computable):
            deal = replace(deal, earlier=())
        if len(deal.spans) > MOST_SPANS and deal.planned == even_spans(deal.began):
            drawn, now = pack(drawn_by_lane(deal, state.batch).tolist()), spans_from(deal.spans, state.batch)
            deal = replace(deal, spans=now[:1], drawn=drawn, past=digest(_before(deal.spans, state.batch)))
        sources[name] = replace(source, deal=deal, shares={})
    return replace(state, sources=sources)


def _leftovers_are_served(source: SourceState, state: State, computable: bool) -> bool:
    """All ranks must decide alike, or their states would not merge."""
    deal = source.deal
    if source.layout.kind == "counted" and Quota(deal.planned or deal.spans, deal.lanes).limit is not None:
        return False
    if computable and not state.is_steered:
        return Itinerary(source.layout, deal).are_past(len(deal.sizes), drawn_by_lane(deal, state.batch))
    cursors = source.cursors.values()
    return len(cursors) == deal.lanes and all(at.served and at.place.round >= len(deal.sizes) for at in cursors)


def needs_all_ranks(blueprint: Blueprint, state: State) -> list[str]:
    """The sources whose place on another rank cannot be computed from the step."""
    return [
        name for name, one in state.sources.items() if state.steering or not _computable(blueprint, name, one, state)
    ]


def _computable(blueprint: Blueprint, name: str, source: SourceState, state: State) -> bool:
    dropped = any(cursor.dropped for cursor in source.cursors.values())
    return blueprint.sources[name].computable and not (dropped or state.is_steered)


def resume(blueprint: Blueprint, saved: State, topology: Topology) -> State:
    """This rank's state, going on from `saved` on this topology and with this recipe."""
    blueprint.check_fit(saved)
    blueprint.check_ranks(topology.world_size)
    if blueprint.until == "once" and blueprint.pad:
        return _resumed_pass(blueprint, saved, topology)
    return _resumed(blueprint, saved, topology)


def _resumed_pass(blueprint: Blueprint, saved: State, topology: Topology) -> State:
    """An until="once" pass in equal steps. Before its first step and after its last, it goes to any ranks."""
    same = (saved.world_size, saved.lanes) == (topology.world_size, blueprint.lane_count(topology))
    if saved.spread:
        same = same and not _counts_changed(blueprint, saved, saved.world_size)
    else:
        same = same and saved.epoch_length == blueprint.epoch_length(topology)
    if same:  # at the pass's end, formats 1 and 2 have an epoch_step of 0
        return replace(_resumed(blueprint, saved, topology), epoch_step=min(saved.step, saved.epoch_length))
    if 0 < saved.step < saved.epoch_length:
        raise StateError('An until="once" pass resumes only on the same ranks, workers and counts. Start it anew.')
    state = blueprint.again(saved, topology)
    steps = state.epoch_length if saved.step else 0
    return replace(state, step=steps, batch=steps * state.world_size, epoch_step=steps, named_epoch=saved.named_epoch)


def _counts_changed(blueprint: Blueprint, saved: State, world_size: int) -> bool:
    return saved.sources.keys() != blueprint.sources.keys() or any(
        spans_from(source.deal.spans, saved.batch) != blueprint.spans(name, saved, world_size)
        for name, source in saved.sources.items()
    )


def _resumed(blueprint: Blueprint, saved: State, topology: Topology) -> State:
    saved = replace(saved, sources={name: _restored(blueprint, name, saved) for name in saved.sources})
    state = replace(saved, world_size=topology.world_size, lanes=blueprint.lane_count(topology), sources={})
    state = replace(state, steering=carried_steering(blueprint, saved, state))
    # Pinned lanes promise the same batches on any world size, though it moves the schedule's batch numbers.
    changed = _counts_changed(blueprint, saved, saved.world_size if blueprint.lanes else topology.world_size)
    lanes, lost = state.lanes_of(topology.rank), []
    for name, budget in blueprint.budgets().items():
        if name in saved.sources:
            source = _carried_over(blueprint, name, budget, saved, state, changed)
        else:
            source = blueprint.fresh(name, budget, state)
        cursors = known_cursors(source, lanes, state, _computable(blueprint, name, source, state))
        cursors = with_debts(blueprint, name, saved, state, cursors)
        deal = replace(source.deal, room=source.deal.room or blueprint.room(name, budget))
        state.sources[name] = replace(source, deal=deal, cursors=cursors, shares=shares_of(source, lanes))
        lost += [name] * (len(cursors) < len(lanes))
    if lost:
        _note_replay(state, lost, topology.rank)
    return _within_epoch(blueprint, saved, state, blueprint.epoch_length(topology)) if blueprint.pad else state


def _before(spans: tuple[Span, ...], batch: int) -> tuple[Span, ...]:
    return tuple(span for span in spans if span.batch < batch)


def _restored(blueprint: Blueprint, name: str, saved: State) -> SourceState:
    """A long schedule comes from the recipe. If its past has changed, the lanes' totals stand in for that."""
    source, recipe = replace(saved.sources[name], shares={}), blueprint.recipe
    if not (deal := source.deal).past or name not in recipe.names:
        return source
    step = max(0, saved.step - (saved.batch - deal.began) // saved.world_size)
    spans = recipe.spans(name, step, deal.began, saved.world_size)
    if digest(_before(spans, saved.batch)) == deal.past:
        return replace(source, deal=replace(deal, spans=spans, drawn=b"", past=""))
    spans = recipe.spans(name, saved.step, saved.batch, saved.world_size)
    return replace(source, deal=replace(deal, spans=spans, past=""))


def _carried_over(
    blueprint: Blueprint, name: str, budget: int, saved: State, state: State, changed: bool
) -> SourceState:
    old, facts, same_lanes = saved.sources[name], blueprint.sources[name], saved.lanes == state.lanes
    if facts.kind == "private" and (saved.world_size, saved.lanes) != (state.world_size, state.lanes):
        raise StateError(
            f"{name!r} splits itself, so it cannot move from {saved.lanes} lane(s) on {saved.world_size} rank(s) "
            f"to {state.lanes} on {state.world_size}. Resume on as many ranks and workers as before, or give it a "
            "new name to start it afresh."
        )
    if same_lanes and state.steering and state.steering.since <= state.step:
        return old
    if not same_lanes or (changed and facts.kind in ("counted", "uncounted")):
        new = blueprint.deal(name, old.layout, budget, state, 0)
        if _computable(blueprint, name, old, saved):
            return replace(old, deal=dealt_again(old, saved.batch, None, new), cursors={})
        cursors = known_cursors(old, range(saved.lanes), saved, False)
        # That the other lanes have drawn nothing may complete this rank's cursors, but it does not complete theirs.
        known_to_all = len(old.cursors) == saved.lanes or not drawn_by_lane(old.deal, saved.batch).any()
        if len(cursors) == saved.lanes and (known_to_all or facts.computable or not same_lanes):
            return replace(old, deal=dealt_again(old, saved.batch, cursors, new), cursors={})
        # Ranks whose `map` has dropped nothing deal again, so this one may not quietly keep the old deal.
        if not same_lanes or facts.computable:
            raise StateError(
                f"To go on with other ranks, workers or counts, {name!r} needs the cursors of all {saved.lanes} "
                f"lanes, but the state has {len(cursors)}. Pass a list of every rank's state, or save with "
                "Loader(gather_state=True), or resume as the run was."
            )
    return replace(old, deal=_recounted(old.deal, blueprint.spans(name, state, state.world_size)))


def _recounted(deal: Deal, spans: tuple[Span, ...]) -> Deal:
    """The lanes keep their shares."""
    if spans == spans_from(deal.spans, spans[0].batch):
        return deal
    return replace(deal, spans=_before(deal.spans, spans[0].batch) + spans, planned=deal.planned or deal.spans)


def can_replay(state: State, name: str) -> bool:
    """Whether the state tells each count that the source has had."""
    return not (state.ends or state.is_steered or state.sources[name].deal.drawn)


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


def _within_epoch(blueprint: Blueprint, saved: State, state: State, length: int) -> State:
    done = saved.epoch_step
    if blueprint.until == "once":
        return state
    if done and not blueprint.steps_per_epoch and length != saved.epoch_length:
        done = max(0, length - (saved.epoch_length - done) * saved.world_size // state.world_size)
    return replace(state, epoch_step=done if done < length else 0, epoch_length=length)
