"""Hold a source's items for `shuffle`, `sort_by`, `group_by` or whole-document packing to choose from.

Items take *slots* in the order in which the stages make them, and leave in any order:

    slot       0  1  2  3  4
    waiting    0  1  0  1  1

The cursor stands before slot 0, and its `pool`, which this module owns, holds those five bits. A resume makes the five
items again and lets go of those that were served. `trim` would here drop slot 0 and move the cursor past its item.

Which items come in and leave when is decided by a rule in `batching/`. A *remainder* is what waited in another lane's
pool when the number of lanes changed (`pool_remainders.py`).
"""

import math
from array import array
from collections.abc import Sequence
from time import perf_counter
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from streammix.checkpoint.packed import Bits, pack_bits, unpack_bits
from streammix.errors import placed
from streammix.hashing import derive
from streammix.integers import Numbers
from streammix.order.cursor import Cursor, PoolCursor
from streammix.order.permutations import noise
from streammix.readers.reader import LaneContext
from streammix.stages.after_pool import StagesAfterPool
from streammix.stages.ending import Ending
from streammix.stages.items import SERVED, Item
from streammix.stages.ledger import Tally
from streammix.stages.measures import Measurer
from streammix.stages.pool_budget import PoolBudget, items_that_fit_by_sample
from streammix.stages.pool_origins import note_other_items, origin_of, pack_origins, unpack_origins
from streammix.stages.pool_remainders import RemainderReader
from streammix.stages.runner import StageRunner
from streammix.stages.source import Source
from streammix.stages.stage import Pooling

_REREAD_AT_ONCE = 64  # items; many of them were served already, and are let go before more are made


class Pool:
    """One lane's pool for one source.

    Args:
        batch_length: the mix's, which no item may be longer than, or 0.
    """

    def __init__(self, source: Source, lane: LaneContext, ending: Ending, batch_length: float) -> None:
        self._source = source
        self._lane = lane
        self._longest = batch_length or math.inf
        self._ending = ending
        self._row_length = source.pipeline.row_length
        self._open_stages(lane)
        self.pooling: Pooling = self.step.stage.settings

        saved = self._runner.saved_cursor
        self._start = replace(saved, deficit=0, pool=None)  # before the first slot that is not a remainder's
        self._to_restore = saved.pool
        remainders_done = saved.pool.remainders_done if saved.pool else 0
        self._remainders = RemainderReader(source, lane, ending, remainders_done)

        self._slots: list[Item] = []
        self._waiting = bytearray()  # by slot: 1 until its item is served
        self.measures: list[Any] = []  # by slot: a length, a key or a document's size
        self._origins = array("q")  # by slot; see pool_origins.py
        self._packed_origins = b""  # kept until the slots change, which most batches do not do
        self._start_origin = 0  # of the sample that the cursor stands on
        self.held = 0  # how many items wait
        has_default_size = self.pooling.rule in ("sort_by", "group_by") and not self.pooling.size
        memory = lane.state.assignment.memory
        self._budget = PoolBudget(memory.pool_bytes, is_enforced=has_default_size and memory.weighs_all)
        self._ahead: list[Item] = []  # read, but without a slot yet
        self._source_ended = False

    def _open_stages(self, lane: LaneContext) -> None:
        self._runner = StageRunner(self._source, lane, self._ending)
        self.ledger = self._runner.ledger
        place = self._source.pipeline.pool_place
        self.step = self._runner.steps[place]  # its function measures an item
        self._later_stages = StagesAfterPool(self._runner.steps[place + 1 :], lane, self.ledger)
        self._measurer = Measurer(self.step, self._later_stages, self._longest)

    def start(self) -> None:
        if self._remainders.all_read:
            self._runner.start()

    def close(self) -> None:
        self._remainders.close()
        self._runner.close()

    def tally(self) -> Tally:
        tally = self._runner.tally()
        if self._remainders.tally is None:
            return tally
        return tally.plus(self._remainders.tally)

    @property
    def ended(self) -> bool:
        return self._source_ended and not self.held

    @property
    def pass_size(self) -> float:
        """About how many samples this lane gets in a pass."""
        return self._lane.state.layout.samples / self._lane.state.assignment.lanes

    @property
    def budget(self) -> int:
        """The bytes that its items may take."""
        return self._budget.most_bytes

    # Saving and restoring

    @property
    def cursor(self) -> Cursor:
        if self._to_restore is not None:
            return replace(self._start, pool=self._to_restore)
        if not self._slots and not self._remainders.done:
            return self._start
        end = None
        if len(self._slots) > self._remainders.slots:
            end = self._end()
            self._packed_origins = self._packed_origins or pack_origins(self._own_origins())
        waiting = pack_bits(self._waiting_bits())
        pool = PoolCursor(self._remainders.done, len(self._slots), waiting, end, self._packed_origins, self._row_length)
        return replace(self._start, pool=pool)

    def _end(self) -> Cursor:
        """After the last slot. Its records begin with the cursor's own, which a resumed reader need not have met."""
        end = self._runner.cursor_after(self._slots[-1], is_own=False)
        if not end.fills or end.fills == self._start.fills:
            return end
        by_fill = {(record.window, record.passed): record for record in self._start.fills + end.fills}
        return replace(end, fills=tuple(by_fill.values()))

    def restore(self) -> None:
        """Make the items again that waited when the cursor was saved. Call it before anything else is asked."""
        saved = self._to_restore
        if saved is None:
            return
        self._to_restore = None
        waiting = unpack_bits(saved.waiting, saved.size).tolist()
        with placed(self._lane.name):
            while len(self._slots) < saved.size:
                items = self._read(min(saved.size - len(self._slots), _REREAD_AT_ONCE))
                if not items:
                    break
                for slot, item in enumerate(items, start=len(self._slots)):
                    if not waiting[slot]:
                        item.value = SERVED
                self._add(items, self._budget.sizes_of(items))
            if saved.end is not None and not self._has_the_items_of(saved, saved.end):
                note_other_items(self._source, self._lane)
                self._go_on_from(saved.end)

    def _has_the_items_of(self, saved: PoolCursor, end: Cursor) -> bool:
        if saved.row_length not in (0, self._row_length):
            return False
        if len(self._slots) < saved.size or not _at_same_place(self.cursor.frontier, end):
            return False
        origins = self._own_origins()
        return not saved.origins or np.array_equal(origins, unpack_origins(saved.origins, len(origins)))

    def _own_origins(self) -> Numbers:
        """Of the slots that are no remainder's, from the cursor on."""
        return np.frombuffer(self._origins[self._remainders.slots :], np.int64) - self._start_origin

    def _go_on_from(self, end: Cursor) -> None:
        """Let go of all but the remainders' items."""
        self._forget(slice(self._remainders.slots, None))
        self.held = self._waiting.count(1)
        self._budget.recount(self._waiting)
        self._source_ended = False
        self._start = replace(end, fills=end.fills[-1:])
        self._runner.close()
        lane = self._lane
        self._open_stages(lane._replace(state=replace(lane.state, cursors={lane.lane: self._start})))

    def trim(self) -> None:
        """Let go of the served slots at the front, and move the cursor past them. It renumbers the other slots."""
        served = self._oldest_waiting()
        dropped = self._remainders.drop_served(served)  # a cursor cannot stand within a remainder
        if self._remainders.all_served and served > dropped:
            self._start = self._runner.cursor_after(self._slots[served - 1])
            stays_on_sample = bool(self._start.tokens or self._start.outputs)
            self._start_origin = self._origins[served - 1] + (not stays_on_sample)
            dropped = served
        self._forget(slice(dropped))

    def _forget(self, slots: slice) -> None:
        del self._slots[slots]
        del self._waiting[slots]
        del self.measures[slots]
        del self._origins[slots]
        self._packed_origins = b""
        self._budget.forget(slots)

    # Taking items in

    def free_slots(self, least_size: int) -> int:
        """How many more items it may take in. An item waits until twice the pool's size have come after it, at most."""
        size = max(self._own_size(), self.pooling.least, least_size)
        slots_since_oldest = len(self._slots) - self._oldest_waiting()
        return min(size - self.held, 2 * size - slots_since_oldest)

    def next_pass(self) -> int | None:
        """The pass of the item that would come in next. None at the source's end."""
        if not self._ahead:
            with placed(self._lane.name):
                self._ahead = self._read(1)
        if not self._ahead:
            return None
        return self._ahead[0].pass_number

    @property
    def last_pass(self) -> int | None:
        """The pass of the item in the last slot."""
        if not self._slots:
            return None
        return self._slots[-1].pass_number

    def admit(self, most: int) -> Sequence[Any]:
        """Give slots to up to `most` items, all of the next one's pass, and none after one that fills the budget.

        Returns the measures of those that wait.
        """
        pass_number = self.next_pass()
        first_slot = len(self._slots)
        lacking = most
        with placed(self._lane.name):
            while lacking:
                items = self._ahead or self._read(self._budget.items_to_read(lacking))
                if not items:
                    break
                of_this_pass = _leading_items_of_pass(items, pass_number)
                count = min(of_this_pass, lacking)
                sizes = self._budget.sizes_of(items[:count], until_full=True)
                if self._budget.is_enforced:
                    count = len(sizes)
                self._ahead = items[count:]
                self._add(items[:count], sizes)
                lacking -= count
                reached_next_pass = count == of_this_pass and of_this_pass < len(items)
                if self._budget.is_full or reached_next_pass:
                    break
        return [measure for measure in self.measures[first_slot:] if measure is not SERVED]

    def _own_size(self) -> int:
        if self.pooling.size:
            return self.pooling.size
        if self.pooling.rule == "shuffle":
            return 0  # its size is `least`
        if not self.held:
            return 1
        if self._budget.is_enforced:
            return self._budget.items_that_fit(self.held)
        return items_that_fit_by_sample(self.budget, self._slots, self.waiting())

    def _read(self, most: int) -> list[Item]:
        if not self._remainders.all_read:
            return self._remainders.read(min(most, _REREAD_AT_ONCE))
        if self._source_ended:
            return []
        items = self._runner.take_ahead(most)
        self._source_ended = not items
        return items

    def _add(self, items: list[Item], sizes: list[int]) -> None:
        began = perf_counter()
        measures = [self._measurer.measure(item) for item in items]
        self._slots += items
        self._origins.extend(map(origin_of, items))
        self._packed_origins = b""
        self.measures += measures
        waiting = bytes([measure is not SERVED for measure in measures])
        self._waiting += waiting
        self._budget.add(sizes, waiting)
        self.held = self._waiting.count(1)
        self.step.add_time_since(began)

    # What rules choose by

    def waiting(self) -> Numbers:
        """The slots whose items are yet to be served."""
        return np.flatnonzero(self._waiting_bits())

    def newness(self, slots: Numbers) -> NDArray[np.float64]:
        """From 0 for the first slot to nearly 1 for the last."""
        return slots / max(1, len(self._slots))

    def random_numbers(self, slots: Numbers) -> NDArray[np.float64]:
        """From 0 to 1. They follow from the cursor, so a resume finds them again."""
        lane = self._lane
        start = self._start
        position = (self._remainders.done, *start.place, start.served, start.tokens)
        seed = derive(lane.seed, "pool", lane.lane, lane.state.assignment.first_batch, *position)
        return noise(len(self._slots), derive(seed, *start.outputs))[slots]

    def are_late(self, slots: Numbers) -> Bits:
        """Which of these slots are of an earlier pass than the last slot."""
        last_pass = self.last_pass
        if last_pass is None or self._slots[0].pass_number == last_pass:
            return np.zeros(len(slots), bool)
        return np.array([self._slots[slot].window.work.pass_number < last_pass for slot in slots.tolist()], bool)

    def _waiting_bits(self) -> Bits:
        return np.frombuffer(bytes(self._waiting), bool)

    def _oldest_waiting(self) -> int:
        """Its slot, or the number of slots if nothing waits."""
        if not self.held:
            return len(self._slots)
        return self._waiting.find(1)

    # Letting items out

    def release(self, slots: Sequence[int]) -> list[Item]:
        """Take these items out. Their slots keep their places, for the cursor."""
        held = self._slots
        waiting = self._waiting
        items = [replace(held[slot]) for slot in slots]
        for slot in slots:
            held[slot].value = SERVED
            waiting[slot] = 0
        self.held -= len(slots)
        self._budget.release(slots)
        return items

    def finish(self, items: list[Item]) -> list[Item]:
        """Run the later stages on released items, and count those that they keep as served."""
        items = self._later_stages.run(items)
        self.ledger.served += len(items)
        self.ledger.length += sum([item.length for item in items])
        return items


def _at_same_place(one: Cursor, other: Cursor) -> bool:
    return (one.place, one.served, one.tokens) == (other.place, other.served, other.tokens)


def _leading_items_of_pass(items: list[Item], pass_number: int | None) -> int:
    """How many items at the front are of this pass."""
    in_one_window = items[0].window is items[-1].window
    if in_one_window and items[0].pass_number == pass_number:
        return len(items)
    for place, item in enumerate(items):
        if item.window.work.pass_number != pass_number:
            return place
    return len(items)
