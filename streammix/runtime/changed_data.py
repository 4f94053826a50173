"""Hold a saved state against the data that is there now. As `on_change` says, name what differs, or go on."""

import logging
from collections.abc import Mapping

from msgspec.structs import replace

from streammix.checkpoint.assign import new_source
from streammix.checkpoint.changed_shards import Changed, with_changed_shards
from streammix.checkpoint.difference import Difference, difference, named
from streammix.checkpoint.listing import Listing, Tables, pack_tables, unpack_tables
from streammix.checkpoint.start import fresh_pass_at
from streammix.checkpoint.state import SourceState, State
from streammix.checkpoint.validate import check_options, is_same_data, other_data
from streammix.errors import StateError, placed
from streammix.hashing import derive
from streammix.order.layout import Unit
from streammix.plan import MixPlan
from streammix.readers.reader import Data
from streammix.stages.source import Source
from streammix.storage.files import printable, relative_to, resolved

log = logging.getLogger("streammix")

_AFRESH = "give the source a new name to start it afresh"


def on_present_data(plan: MixPlan, sources: Mapping[str, Source], saved: State) -> State:
    """The state as if it had been saved on the data as it is now."""
    check_options(plan, saved)
    for name in [name for name in saved.sources if name in sources]:
        if not is_same_data(saved.sources[name], plan.sources[name]):
            saved = _after_change(plan, sources[name], saved, name)
        if saved.sources[name].has_frozen_work:
            with placed(name):  # what cannot be read is refused now, and not in a worker
                for table in unpack_tables(saved.tables.get(name, "")).frozen.values():
                    sources[name].data.frozen(table)
    return saved


def with_tables(sources: Mapping[str, Source], state: State) -> State:
    """With a table for each source that has shards. One that it has already stays."""
    tables = {}
    for name, source in sources.items():
        if state.tables.get(name):
            tables[name] = state.tables[name]
            continue
        with placed(name):
            listing = source.data.listing(state.sources[name].layout)
        if listing is not None:
            tables[name] = pack_tables(Tables(listing))
    return replace(state, tables=tables)


def _after_change(plan: MixPlan, source: Source, saved: State, name: str) -> State:
    old = saved.sources[name]
    info = plan.sources[name]
    if old.layout.data_kind != info.kind:
        raise other_data(name, old, info, f"Restore the data, or {_AFRESH}")
    with placed(name):
        listing = source.data.listing(old.layout)
    if listing is None:
        return _with_fresh_pass(plan, saved, name)
    if name not in saved.tables:
        remedy = (
            "The state has no table of the shards, since an earlier release saved it. Load and save it once "
            f'with a Mix of the unchanged shards, after which on_change="continue" can go on. Or {_AFRESH}'
        )
        raise other_data(name, old, info, remedy)

    tables = unpack_tables(saved.tables[name])
    if tables.listing.sample != listing.sample:
        return _with_fresh_pass(plan, saved, name)
    if tables.listing.options != listing.options:
        raise StateError(
            f"{name!r} was saved with {tables.listing.options}, but has {listing.options}. Give it the options that it "
            f"had, or {_AFRESH}."
        )
    return _with_other_shards(plan, source, saved, name, tables, listing)


def _with_fresh_pass(plan: MixPlan, saved: State, name: str) -> State:
    old = saved.sources[name]
    info = plan.sources[name]
    if plan.on_change == "raise":
        raise other_data(name, old, info, 'Restore the data, or pass Mix(on_change="continue") to begin a fresh pass')
    _refuse_within_equal_steps(plan, saved, name)
    log.warning("%s is not the data that the state was saved on, so it begins a fresh pass.", name)
    return _afresh(plan, saved, name)


def _afresh(plan: MixPlan, saved: State, name: str) -> State:
    first_pass = fresh_pass_at(saved.step)
    if plan.until == "once":
        first_pass = saved.named_epoch or 0
    return _with_source(saved, name, new_source(plan, name, plan.window_budgets()[name], saved, first_pass), "")


def _with_other_shards(plan: MixPlan, source: Source, saved: State, name: str, old: Tables, listing: Listing) -> State:
    folder = printable(source.data.folder)
    with placed(name):
        change = difference(old.listing, listing, folder)
    what = _described(change, old.listing, listing)
    if not what:
        remedy = (
            "Its shards have the same names and sizes, so nothing tells which were rewritten. Give those new names "
            f'and pass Mix(on_change="continue"), or {_AFRESH}'
        )
        raise other_data(name, saved.sources[name], plan.sources[name], remedy)
    if plan.on_change == "raise":
        raise StateError(
            f"{name!r} is not the data that the state was saved on: {what}. Restore the shards, or pass "
            f'Mix(on_change="continue") to go on with those that are there now, or {_AFRESH}.'
        )
    _refuse_within_equal_steps(plan, saved, name)
    if _must_begin_anew(plan):
        return _afresh(plan, saved, name)

    _refuse_compressed_among_plain(plan, saved, name)
    changed = with_changed_shards(plan, saved, name, old, listing, change, source.pipeline.pools_rows)
    root = relative_to(resolved(change.old_folder, changed.source.root), folder)
    state = _with_source(saved, name, replace(changed.source, root=root), pack_tables(changed.tables))
    with placed(name):
        _refuse_inexact(source.data, changed, derive(state.seed, name))
    log.warning("%s has changed since the state was saved, and goes on: %s.", name, what)
    return state


def _described(change: Difference, old: Listing, new: Listing) -> str:
    """Empty if the difference cannot be put down to any file."""
    if change.has_other_files:
        return f"of its shards, {change}"
    if change.has_other_order:
        return "its shards are listed in another order"
    if old.contents == new.contents and old.sidecars != new.sidecars:
        return "the files that are joined to it differ"
    return ""


def _must_begin_anew(plan: MixPlan) -> bool:
    """A pass in equal steps is at its start or its end here, so nothing is left of it to carry over."""
    return plan.until == "once" and plan.pad


def _refuse_within_equal_steps(plan: MixPlan, saved: State, name: str) -> None:
    if _must_begin_anew(plan) and 0 < saved.step < saved.epoch_length:
        raise StateError(
            f'{name!r} has changed, and an until="once" pass in equal steps resumes only on the same data. Start it '
            "anew. With pad=False, a pass can go on."
        )


def _refuse_compressed_among_plain(plan: MixPlan, saved: State, name: str) -> None:
    if saved.sources[name].layout.unit is Unit.SAMPLE and plan.sources[name].whole:
        raise StateError(
            f"{name!r} is read in blocks, but now has shards that can only be read from their start. Add them "
            f"uncompressed or as a source of their own, or {_AFRESH}."
        )


def _refuse_inexact(data: Data, changed: Changed, seed: int) -> None:
    for number, holes in changed.new_holes.items():
        at_risk = [window for window in changed.at_risk if window.work.table == number]
        if not (holes and at_risk):
            continue
        table = changed.tables.frozen[number]
        shards_by_window = data.frozen(table).shards_in([window.work for window in at_risk], table.layout, seed)
        for window, shards in zip(at_risk, shards_by_window, strict=True):
            met = [holes[shard] for shard in sorted(holes.keys() & shards)]
            if met:
                raise StateError(
                    f"it cannot go on exactly without the shard(s) {named(met)} as they were, since {window.why}. "
                    f"Restore them and make the change at another checkpoint, or {_AFRESH}."
                )


def _with_source(saved: State, name: str, source: SourceState, tables: str) -> State:
    """Its assignment begins at the state's batch, so no rank may go back to a step of its own before that."""
    sources = saved.sources | {name: source}
    return replace(saved, sources=sources, tables=saved.tables | {name: tables}, rank_progress={})
