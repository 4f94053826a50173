"""Hold a source's items between the stages before a pool and those after it, and keep a cursor for what waits.

Items take *slots* in the order in which the stages make them. The cursor is the place before the first slot and a bit
for each, so a resume makes the items again and lets go of those that were served.
"""

import math
import warnings
from collections.abc import Sequence
from concurrent.futures import CancelledError
from time import perf_counter
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from streammix.checkpoint.packed import Bits, pack_bits, unpack_bits
from streammix.errors import SampleError, about, placed
from streammix.hashing import derive
from streammix.integers import Numbers
from streammix.order.cursor import Cursor, Place, PoolCursor
from streammix.order.permutations import noise
from streammix.order.work import RemainingWork, Window
from streammix.readers.reader import LaneContext
from streammix.stages.chain import Given, chain
from streammix.stages.feed import HOPELESS, Ending, Feed, Source
from streammix.stages.items import Gap, Item
from streammix.stages.ledger import Tally
from streammix.stages.measures import checked_key, checked_length, memory_of
from streammix.stages.stage import DEFAULT_POOL, Pooling

_WEIGHED = 16  # items, to tell how many fit
_REPLAYED_AT_ONCE = 64
_BARREN_PASSES, _BARREN_ITEMS = 10, 10_000

_SERVED = object()  # in place of a slot's value


class Pool:
    """Args:
    longest: the mix's `batch_length`, or 0.
    """

    def __init__(self, source: Source, lane_context: LaneContext, ending: Ending, longest: float) -> None:
        self._source, self._lane_context, self._ending, self._longest = (
            source,
            lane_context,
            ending,
            longest or math.inf,
        )
        self._main, place = Feed(source, lane_context, ending), source.pipeline.pool_place
        self.ledger, self.step, self._leaving = self._main.ledger, self._main.steps[place], Given([])
        self.pooling: Pooling = self.step.stage.settings
        later = self._main.steps[place + 1 :]
        self._later = chain(self._leaving, later, by_batch=True) if later else None
        self._draws_later = any(step.stage.randomness == "global" for step in later)
        self._stretches = lane_context.state.lane_backlogs.get(lane_context.lane, RemainingWork()).pool_remainders
        saved = self._main.cursor
        self._start, self._saved = replace(saved, deficit=0, pool=None), saved.pool
        remainders_done = saved.pool.remainders_done if saved.pool else 0
        self._first = self._reading = min(len(self._stretches), remainders_done)
        # A state forgets the remainders once they are served, but the pool's seed still rests on their number.
        self._forgotten = remainders_done - self._first
        self._stretch: tuple[Feed, list[bool]] | None = None  # that is being read, with its remaining bits, last first
        self._stretches_tally = Tally()
        self._slots: list[Item] = []
        self._waiting = bytearray()
        self._ahead: list[Item] = []  # read, but without a slot yet
        self.measures: list[Any] = []  # by slot: a length, a key or a document's tokens
        self.held = 0
        self._dry = self._closed = False
        self._barren = 0, 0  # items that later stages have rejected in a row, and the pass of the first

    def start(self) -> None:
        if self._reading == len(self._stretches):
            self._main.start()

    def close(self) -> None:
        self._closed = True
        self._main.close()
        if stretch := self._stretch:
            stretch[0].close()

    def tally(self) -> Tally:
        return self._main.tally().plus(self._stretches_tally) if self._stretches else self._main.tally()

    @property
    def ended(self) -> bool:
        return self._dry and not self.held

    @property
    def cursor(self) -> Cursor:
        if self._saved or not (self._slots or self._remainders_done):
            return replace(self._start, pool=self._saved) if self._saved else self._start
        in_stretches = sum(stretch.size for stretch in self._stretches[self._first :])
        end = self._main.cursor_after(self._slots[-1], resumable=False) if len(self._slots) > in_stretches else None
        waiting = pack_bits(np.frombuffer(bytes(self._waiting), bool))
        return replace(self._start, pool=PoolCursor(self._remainders_done, len(self._slots), waiting, end))

    @property
    def _remainders_done(self) -> int:
        return self._forgotten + self._first

    def restore(self) -> None:
        """Make the items again that waited when the cursor was saved. Call it before anything else is asked."""
        if not (saved := self._saved):
            return
        waiting, self._saved = unpack_bits(saved.waiting, saved.size), None
        with placed(self._lane_context.name):
            while (done := len(self._slots)) < saved.size and (items := self._read(saved.size - done, True)):
                for item, waits in zip(items, waiting[done : done + len(items)].tolist(), strict=True):
                    item.value = item.value if waits else _SERVED
                self._add_items(items)
        end = self.cursor.frontier
        if saved.end and (end.place, end.served, end.tokens) != (saved.end.place, saved.end.served, saved.end.tokens):
            self._warn_of_other_items()

    def next_pass(self) -> int | None:
        """That of the next item. None at the end."""
        with placed(self._lane_context.name):
            self._ahead = self._ahead or self._read(1)
        return self._ahead[0].window.work.pass_number if self._ahead else None

    @property
    def last_pass(self) -> int | None:
        return self._slots[-1].window.work.pass_number if self._slots else None

    def admit(self, most: int) -> Sequence[Any]:
        """Give slots to up to `most` items, all of the next one's pass. Returns the measures of those that wait."""
        number, before = self.next_pass(), len(self._slots)
        with placed(self._lane_context.name):
            while (lacking := most - len(self._slots) + before) and (ahead := self._ahead or self._read(lacking)):
                alike = len(ahead)
                if ahead[0].window is not ahead[-1].window or ahead[0].window.work.pass_number != number:
                    alike = next((at for at, one in enumerate(ahead) if one.window.work.pass_number != number), alike)
                self._ahead = ahead[min(alike, lacking) :]
                self._add_items(ahead[: min(alike, lacking)])
                if alike < len(ahead):
                    break
        return [measure for measure in self.measures[before:] if measure is not _SERVED]

    def trim(self) -> None:
        """Let go of the served slots at the front. It renumbers the others."""
        served = self._waiting.find(1) % (len(self._slots) + 1)
        cut = 0
        while self._first < len(self._stretches) and cut + self._stretches[self._first].size <= served:
            cut, self._first = cut + self._stretches[self._first].size, self._first + 1
        if self._first == len(self._stretches) and served > cut:
            cut, self._start = served, self._main.cursor_after(self._slots[served - 1])
        del self._slots[:cut], self._waiting[:cut], self.measures[:cut]

    def room(self, least: int) -> int:
        """For more slots. An item waits until twice the pool's size have come after it, at most."""
        size = self.pooling.size or (self.pooling.rule != "shuffle" and self._fitting())
        size = max(size, self.pooling.least, least)
        return min(size - self.held, 2 * size - (len(self._slots) - self._waiting.find(1) if self.held else 0))

    def _fitting(self) -> int:
        if not self.held:
            return 1
        weighed = self.waiting()[:: -(-self.held // _WEIGHED)].tolist()
        memory = sum(memory_of(self._slots[slot].value) for slot in weighed)
        return min(DEFAULT_POOL, self._lane_context.state.assignment.memory.pool_bytes * len(weighed) // memory)

    @property
    def pass_size(self) -> float:
        """About how many samples this lane gets in a pass."""
        return self._lane_context.state.layout.samples / self._lane_context.state.assignment.lanes

    def waiting(self) -> Numbers:
        return np.flatnonzero(np.frombuffer(bytes(self._waiting), bool))

    def places(self, slots: Numbers) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """From 0 to 1: how new these slots are, and a random number for each that a resume finds again."""
        lane_context, at = self._lane_context, self._start
        seed = derive(
            lane_context.seed,
            "pool",
            lane_context.lane,
            lane_context.state.assignment.first_batch,
            self._remainders_done,
            *at.place,
            at.served,
            at.tokens,
        )
        return slots / max(1, len(self._slots)), noise(len(self._slots), derive(seed, *at.outputs))[slots]

    def are_late(self, slots: Numbers) -> Bits:
        """Which of these slots are of a pass before that of the last one."""
        last = self.last_pass
        if last is None or self._slots[0].window.work.pass_number == last:
            return np.zeros(len(slots), bool)
        return np.array([self._slots[slot].window.work.pass_number < last for slot in slots.tolist()], bool)

    def release(self, slots: Sequence[int]) -> list[Item]:
        held, waiting = self._slots, self._waiting
        items = [replace(held[slot]) for slot in slots]
        for slot in slots:
            held[slot].value, waiting[slot] = _SERVED, 0
        self.held -= len(slots)
        return items

    def finish(self, items: list[Item]) -> list[Item]:
        """Those that the later stages keep, as they make them."""
        if self._later and items:
            for item in items if self._draws_later else ():
                item.draws = derive(item.seed(self._lane_context.seed), "pooled", item.tokens)
            self._leaving.items = items
            with placed(self._lane_context.name):
                self._later.take(len(items))
                self._leaving.items, items = [], [item for item in items if self._is_kept(item)]
        self.ledger.served += len(items)
        self.ledger.length += sum([item.length for item in items])
        return items

    def _is_kept(self, item: Item) -> bool:
        if type(item.value) is not Gap:
            self._barren = 0, 0
            return True
        self.ledger.seen -= 1  # it was counted on its way in
        self.ledger.note(item.value, item.url, item.key)
        number, (count, since) = item.window.work.pass_number, self._barren
        self._barren = count, since = count + 1, since if count else number
        if count > HOPELESS or (count > _BARREN_ITEMS and number - since > _BARREN_PASSES):
            text = f"its stages rejected {count:,} items in a row, up to sample {item.key!r}. Check them."
            raise about(SampleError(text), item.url, item.key)
        return False

    def _add_items(self, items: list[Item]) -> None:
        began, measures = (
            perf_counter(),
            [item.value if item.value is _SERVED else self._measure(item) for item in items],
        )
        self._slots += items
        self.measures += measures
        self._waiting += bytes([measure is not _SERVED for measure in measures])
        self.held = self._waiting.count(1)
        self.step.spent(began)

    def _measure(self, item: Item) -> Any:
        try:
            measure = self.step.stage.function(item.value)
            if self.pooling.rule == "sort_by":
                item.length = measure = checked_length(measure, self._longest)
            elif self.pooling.rule == "group_by":
                measure = checked_key(measure)
                item.value = item.value | {"__group__": measure} if isinstance(item.value, dict) else item.value
            return measure
        except Exception as error:
            item.value = self.step.failure(item, error)
        self._is_kept(item)
        item.value = _SERVED
        return _SERVED

    def _read(self, most: int, replaying: bool = False) -> list[Item]:
        most = min(most, _REPLAYED_AT_ONCE) if replaying or self._reading < len(self._stretches) else most
        if self._reading == len(self._stretches):
            items = [] if self._dry else self._main.pull(most)
            self._dry = not items
            return items
        stretch = self._stretches[self._reading]
        windows = [Window(Place(0, number, 0), work, 0) for number, work in enumerate(stretch.ranges)]
        if self._stretch is None:
            lane_context = self._lane_context._replace(state=replace(self._lane_context.state, cursors={}))
            feed = Feed(self._source, lane_context, self._ending, quiet=True, windows=iter(windows))
            self._stretch = feed, unpack_bits(stretch.waiting, stretch.size).tolist()[::-1]
        feed, bits = self._stretch
        items = [] if self._closed else feed.pull(min(most, len(bits)))
        if self._closed:
            feed.close()
            raise CancelledError
        if not items:
            self._warn_of_other_items()
            items = [Item(_SERVED, windows[-1], 0) for _ in bits[:most]]
        for item in items:
            item.value = item.value if bits.pop() else _SERVED
        if not bits:
            feed.close()
            self._stretches_tally = self._stretches_tally.plus(feed.tally()._replace(skipped=0, rejected=0))
            self._stretch, self._reading = None, self._reading + 1
        return items

    def _warn_of_other_items(self) -> None:
        warnings.warn(
            f"{self._lane_context.name}: the stages before {self.pooling.rule} give other items "
            "than when the state was saved, "
            "so some of those that were in the pool are repeated or missed. They must give the same results again.",
            stacklevel=2,
        )
