"""Raise an error for a *barren* source, whose stages reject everything. It would otherwise be read for ever."""

from collections.abc import Callable

from msgspec.structs import replace

from streammix.errors import SampleError, about
from streammix.order.work import Window
from streammix.readers.reader import LaneContext
from streammix.stages.items import Item

MOST_REJECTED = 1_000_000  # in a row, of things that need not have an end: a stream's items, or one sample's outputs
_BARREN_PASSES = 10  # in a row, that are taken as a sign
_BARREN_ITEMS = 10_000  # that must be rejected in those passes, after a pool


class BarrenWatch:
    """Watches the stages before a pool, or all of them where there is none.

    One lane's share may be barren by chance. So once a lane has rejected a pass's worth, a *scout* looks through all
    that the lane could ever be assigned. If the scout finds a sample, the lane waits twice as long for the next one.

    Args:
        ends: the lane's windows come to an end, so no scout is needed.
        scout: reads the given lane up to its first usable sample, and raises an error if it has none.
    """

    def __init__(self, lane: LaneContext, ends: bool, scout: Callable[[LaneContext], None]) -> None:
        self._lane = lane
        self._ends = ends
        self._scout = scout
        self._is_stream = lane.state.layout.kind in ("stream", "private")
        self._rejected_in_a_row = 0
        self._window_gave_a_sample = False
        self._barren_units = 0  # of the last windows in a row that gave nothing
        self._units_before_scouting = _units_before_scouting(lane)

    def note_kept(self) -> None:
        self._window_gave_a_sample = True
        self._rejected_in_a_row = 0

    def note_rejected(self, item: Item) -> None:
        self._rejected_in_a_row += 1
        if self._rejected_in_a_row <= MOST_REJECTED:
            return
        may_be_endless = self._is_stream or any(output >= MOST_REJECTED for output in item.path)
        if may_be_endless:
            text = f"its stages rejected {MOST_REJECTED:,} items in a row, up to sample {item.key!r}. Check the filter."
            raise about(SampleError(text), item.url, item.key)

    def note_window_end(self, window: Window) -> None:
        if self._ends:
            return
        if self._window_gave_a_sample:
            self._barren_units = 0
        else:
            self._barren_units += window.work.units
        self._window_gave_a_sample = False
        if self._barren_units >= self._units_before_scouting:
            self._scout(one_whole_pass(self._lane))
            self._units_before_scouting *= 2


def _units_before_scouting(lane: LaneContext) -> int:
    layout = lane.state.layout
    assignment = lane.state.assignment
    if layout.kind == "private":  # a stream that splits itself, where a unit is a lane's whole pass
        return _BARREN_PASSES
    share_of_a_pass = -(-layout.units // assignment.lanes)
    # A scout loads whole windows, so none is sent before as much has been rejected.
    one_window = min(layout.units, assignment.memory.window_units)
    return max(share_of_a_pass, one_window)


def one_whole_pass(lane: LaneContext) -> LaneContext:
    """A lane that reads, once, all that this one could be assigned."""
    state = lane.state
    if state.layout.kind == "private":  # such a lane never gets another's items
        assignment = state.assignment.single_pass(state.assignment.lanes)
    else:
        assignment = state.assignment.single_pass(1)
        lane = lane._replace(lane=0)
    state = replace(state, assignment=assignment, cursors={}, lane_backlogs={}, assumes_no_drops=False)
    return lane._replace(state=state)


class BarrenWatchAfterPool:
    """Watches the stages after a pool. No scout can run those, so it goes by their rejections alone."""

    def __init__(self) -> None:
        self.rejected_in_a_row = 0  # set it to 0 when an item is kept
        self._first_pass = 0  # of those items

    def note_rejected(self, item: Item) -> None:
        if not self.rejected_in_a_row:
            self._first_pass = item.pass_number
        self.rejected_in_a_row += 1
        rejected = self.rejected_in_a_row
        for_many_passes = rejected > _BARREN_ITEMS and item.pass_number - self._first_pass > _BARREN_PASSES
        if rejected > MOST_REJECTED or for_many_passes:
            text = f"its stages rejected {rejected:,} items in a row, up to sample {item.key!r}. Check them."
            raise about(SampleError(text), item.url, item.key)
