"""Go on with a source whose shards have changed. listing.py has an example.

What is left of the open passes is listed as the backlog of a new assignment on the same lanes, each range with the
number of its frozen table. A resume then treats that state like any other.
"""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from streammix.checkpoint.assign import memory_for
from streammix.checkpoint.begun_windows import first_unserved, unbroken_records
from streammix.checkpoint.difference import Difference
from streammix.checkpoint.listing import FrozenTable, Listing, Shard, Tables, entries_of
from streammix.checkpoint.remaining import backlog_of
from streammix.checkpoint.resume import reassigned_on_same_lanes
from streammix.checkpoint.state import SourceState, State, Tracking
from streammix.checkpoint.validate import units_of
from streammix.order.assignment import Backlog
from streammix.order.cursor import FillRecord
from streammix.order.layout import BLOCK_STEP, Layout
from streammix.order.source_info import SourceInfo
from streammix.order.work import OpenPasses, RemainingWork, WorkRange, round_sizes
from streammix.plan import MixPlan


class WindowAtRisk(NamedTuple):
    """A window that cannot go on exactly if one of the new holes lies in it. Only a reader can tell that."""

    work: WorkRange
    why: str


class Changed(NamedTuple):
    source: SourceState
    tables: Tables
    new_holes: dict[int, dict[int, Shard]]  # by table, and by their number in that
    at_risk: list[WindowAtRisk]


def with_changed_shards(
    plan: MixPlan, saved: State, name: str, old: Tables, listing: Listing, change: Difference, pools_rows: bool
) -> Changed:
    """`pools_rows` says that packed rows wait in the source's pool."""
    info = plan.sources[name]
    source = reassigned_on_same_lanes(plan, saved, name)
    old_number = max(old.frozen, default=0) + 1
    left = _in_table(backlog_of(source.layout, source.assignment), old_number)
    fills = source.fills and tuple(_record_in_table(record, old_number) for record in source.fills)

    old_listing = FrozenTable((0,) * len(old.listing.shards), source.layout, old.listing.sizing)
    before = old.frozen | {old_number: old_listing}
    frozen = {}
    new_holes = {}
    for number in sorted({work.table for work in left.ranges()}):
        table = _in_new_listing(before[number], old.listing, change)
        new_holes[number] = table.holes
        for earlier_hole in before[number].holes:
            del new_holes[number][earlier_hole]
        if new_holes[number]:
            table = replace(table, fills=_fills_to_rebuild(table, number, fills or (), left))
        frozen[number] = table
    at_risk = list(_windows_at_risk(source.layout, fills, left, new_holes, pools_rows))

    layout = replace(source.layout, units=units_of(source.layout, info), typical=info.typical)
    passes = source.assignment.passes
    newest_pass = passes.first - 1
    gone = list(old.removed) if old.removed_in_pass == newest_pass else []
    gone += [shard for shard, place in zip(old.listing.shards, change.new_places, strict=True) if place is None]
    removed = tuple(replace(shard, name=change.new_name(shard.name), bounds=b"") for shard in gone)
    added = _added_table(info, layout, listing, change, removed)

    rounds = left.rounds
    ends = passes.rounds is not None
    if added and (rounds or ends):  # else the next pass begins now, and has them
        frozen[old_number + 1] = added
        rounds = _with_range(rounds, WorkRange(newest_pass, 0, added.layout.units, table=old_number + 1))
    if ends:
        passes = replace(passes, rounds=len(rounds))

    backlog = Backlog(round_sizes(layout, rounds), listed=rounds, pool_remainders=left.pool_remainders)
    assignment = replace(source.assignment, memory=memory_for(plan, name, layout), passes=passes, backlog=backlog)
    source = replace(source, fingerprint=info.fingerprint, layout=layout, assignment=assignment, fills=fills)
    if any(table.holes for table in frozen.values()):
        source = replace(source, tracking=Tracking.BY_CURSOR)  # a lane that passes a hole is further than its step
    return Changed(source, Tables(listing, frozen, newest_pass, removed), new_holes, at_risk)


def _in_table(left: RemainingWork, number: int) -> RemainingWork:
    """What was of the listing is now of this frozen table."""

    def moved(ranges: tuple[WorkRange, ...]) -> tuple[WorkRange, ...]:
        return tuple(replace(work, table=work.table or number) for work in ranges)

    remainders = tuple(replace(remainder, ranges=moved(remainder.ranges)) for remainder in left.pool_remainders)
    return RemainingWork(tuple(map(moved, left.rounds)), remainders)


def _record_in_table(record: FillRecord, number: int) -> FillRecord:
    return replace(record, window=record.window._replace(table=record.window.table or number))


def _in_new_listing(table: FrozenTable, old: Listing, change: Difference) -> FrozenTable:
    places: list[int | Shard] = []
    for place in table.places():
        if isinstance(place, int):
            new_place = change.new_places[place]
            place = old.shards[place] if new_place is None else new_place
        places.append(place)
    return replace(table, entries=entries_of(places))


def _fills_to_rebuild(
    table: FrozenTable, number: int, fills: tuple[FillRecord, ...], left: RemainingWork
) -> tuple[FillRecord, ...]:
    """A window that has no usable records of its own keeps those that an earlier change gave it."""
    newer = {window: records for window, records in unbroken_records(fills, left).items() if records}
    still_open = first_unserved(left)
    kept = [record for record in table.fills if record.window in still_open and record.window not in newer]
    return (*kept, *(record for window, records in newer.items() if window.table == number for record in records))


def _windows_at_risk(
    layout: Layout,
    fills: tuple[FillRecord, ...] | None,
    left: RemainingWork,
    new_holes: dict[int, dict[int, Shard]],
    pools_rows: bool,
) -> Iterator[WindowAtRisk]:
    for remainder in left.pool_remainders:
        for work in remainder.ranges:
            if pools_rows:
                yield WindowAtRisk(work, "rows that were packed from them wait in its pool")
            elif not remainder.origins:
                yield WindowAtRisk(work, "the state does not tell which of its pool's items came from them")

    records = unbroken_records(fills or (), left)
    for work in left.ranges():
        holes = new_holes[work.table]
        if not (holes and work.is_window):
            continue
        if layout.slicing and any(shard.sections for shard in holes.values()):
            yield WindowAtRisk(work, "lanes had shared their rows out by the sizes of those, which no index keeps")
        if fills is None or records.get(work.key, ()) is None:
            yield WindowAtRisk(
                work, "the state does not tell which of the samples that were shuffled with theirs are served"
            )


def _added_table(
    info: SourceInfo, layout: Layout, listing: Listing, change: Difference, removed: tuple[Shard, ...]
) -> FrozenTable | None:
    """The shards that are new to this pass, the new versions of replaced ones too."""
    kept = set(change.new_places)
    had_their_turn = {(shard.name, shard.version) for shard in removed}
    places = [
        place
        for place, shard in enumerate(listing.shards)
        if place not in kept and (shard.name, shard.version) not in had_their_turn
    ]
    shards = [listing.shards[place] for place in places]
    samples = sum(shard.samples for shard in shards)
    if not shards or (layout.data_kind == "counted" and not samples):
        return None
    size = sum(max(1, -(-shard.size // BLOCK_STEP)) for shard in shards) * BLOCK_STEP
    units = units_of(layout, replace(info, samples=samples, shards=len(shards), size=size))
    return FrozenTable(entries_of(places), replace(layout, units=units), listing.sizing)


def _with_range(rounds: OpenPasses, work: WorkRange) -> OpenPasses:
    if rounds and rounds[-1][0].pass_number == work.pass_number:
        return (*rounds[:-1], (*rounds[-1], work))
    return (*rounds, (work,))
