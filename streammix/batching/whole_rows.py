"""Fit whole documents from a pool into rows."""

from collections.abc import Mapping, Sequence
from time import perf_counter

from streammix.batching.pool_rules import Arrangement, Order, Taken
from streammix.stages.packing import Packing
from streammix.stages.pool import Pool
from streammix.stages.stage import POOLED_ROWS

_REFILLED_AT = 8  # rows' worth of tokens


class WholeRows(Arrangement):
    """A row begins with the document whose turn it is, and the next in turn that fill it best complete it."""

    def __init__(self, pools: Mapping[str, Pool], packing: Packing) -> None:
        super().__init__(pools)
        [(self._name, self._pool)], self._packing = pools.items(), packing

    def _take(self, order: Order, taken: Taken) -> None:
        pool, rows = self._pool, taken[self._name]
        while len(rows) < order.size:
            self._top_up()
            if not self._entries:
                return
            began, room, first = perf_counter(), self._packing.length, 0
            while first < max(1, self._late) and self._measures[first] <= room:
                room, first = room - self._measures[first], first + 1
            places = [*range(first), *(first + place for place in best_fit(self._measures[first:], room))]
            self._late -= sum(place < self._late for place in places)
            slots = [self._pop(place, place + 1)[0] for place in reversed(places)][::-1]
            row = self._packing.row(pool.release(slots), pool.step.context)
            pool.step.spent(began)
            rows += pool.finish([row])

    def _top_up(self) -> None:
        """The next pass is opened only to complete this one's last row."""
        pool, length, tokens = self._pool, self._packing.length, sum(self._measures)
        if tokens >= _REFILLED_AT * length:
            return
        number, filled = pool.last_pass, False
        while tokens < max(POOLED_ROWS, pool.pooling.least) * length and (coming := pool.next_pass()) is not None:
            if coming != number and tokens >= length:
                break
            if not filled:
                pool.trim()
            number, filled, tokens = coming, True, tokens + sum(pool.admit(1 + pool.held // 16))
        if filled:
            self._arrange()


def best_fit(sizes: Sequence[int], room: int) -> list[int]:
    """The places of sizes whose sum comes closest to `room` from below, as early in the list as can be.

    >>> best_fit([5, 4, 3, 6], 8), best_fit([5, 5], 7)
    ([0, 2], [0])
    """
    sums, mask = [1], (2 << room) - 1  # bit `n` of an entry: the sizes before it can add up to `n`
    for size in sizes:
        if sums[-1] >> room:
            break
        sums.append((sums[-1] | sums[-1] << size) & mask)
    places, total = [], sums[-1].bit_length() - 1
    for place in reversed(range(len(sums) - 1)):
        if not sums[place] >> total & 1:
            places.append(place)
            total -= sizes[place]
    return places[::-1]
