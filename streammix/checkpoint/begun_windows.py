"""Keep the `FillRecord`s of the windows that lanes had begun when their assignment ended.

They tell which samples of such a window were served, even when one of its shards is gone.
"""

from collections import defaultdict
from collections.abc import Iterable
from itertools import chain, pairwise

from streammix.checkpoint.state import SourceState
from streammix.order.cursor import Cursor, FillRecord, WindowKey
from streammix.order.work import RemainingWork, WorkRange


def fills_to_keep(source: SourceState, cursors: Iterable[Cursor], left: RemainingWork) -> tuple[FillRecord, ...] | None:
    """Of the source's records and its cursors', those that the work which is left rests on. None if some lack."""
    if source.layout.data_kind == "counted":  # its index tells as much
        return ()
    if source.fills is None:
        return None
    records = set(source.fills)
    for cursor in cursors:
        if any(end.has_begun_window and not end.fills for end in (cursor, cursor.frontier)):
            return None
        records.update(cursor.fills, cursor.frontier.fills)

    unserved = first_unserved(left)
    needed = [record for record in records if record.window in unserved]
    if source.layout.kind == "uncounted":
        needed = [record for record in needed if record.end >= unserved[record.window]]
    # Two records of one fill give the same order. Of a stream's, the longer tells more.
    by_fill = {(record.window, record.passed): record for record in sorted(needed, key=_by_place)}
    return tuple(by_fill.values())


def first_unserved(left: RemainingWork) -> dict[WindowKey, int]:
    """By window, the position of its first sample that is yet to be read."""
    firsts: dict[WindowKey, int] = {}
    for work in left.ranges():
        if work.is_window:
            firsts[work.key] = min(work.first, firsts.get(work.key, work.first))
    return firsts


def unbroken_records(fills: Iterable[FillRecord], left: RemainingWork) -> dict[WindowKey, list[FillRecord] | None]:
    """For each begun window, the records from its first unserved sample to its last served one.

    None where a fill in between has none, as when lanes that share the window stand far apart in it.
    """
    by_window = defaultdict(list)
    for record in sorted(fills, key=_by_place):
        by_window[record.window].append(record)

    unread = defaultdict(list)
    for work in chain(*left.rounds):
        unread[work.key].append(work)

    result: dict[WindowKey, list[FillRecord] | None] = {}
    for window, first in first_unserved(left).items():
        if window in by_window:
            records = by_window[window]
            has_gap = any(before.end != after.passed for before, after in pairwise(records))
            is_covered = records[0].passed <= first and _is_any_order_exact_after(records[-1], unread[window])
            result[window] = records if is_covered and not has_gap else None
    return result


def _is_any_order_exact_after(record: FillRecord, unread: list[WorkRange]) -> bool:
    """Whether all or none of the window's later samples are left. A lane may have finished its stride of them."""
    if record.ends_window or not unread:
        return True
    furthest = max(record.end, *(max(work.first, work.last or 0) for work in unread))
    later = furthest + max(work.step for work in unread) - record.end
    positions = {position for work in unread for position in range(later)[work.within(record.end, later)]}
    return len(positions) in (0, later)


def _by_place(record: FillRecord) -> tuple[WindowKey, int, int, bytes]:
    return record.window, record.passed, record.size, record.contents
