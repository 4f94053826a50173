"""The rule of `pack_tokens(whole=True)`: fit whole documents from a pool into rows.

A row begins with the document whose turn it is. The next in turn that fill it best complete it. With rows of 10 and
documents of 6, 5, 3 and 1 tokens, the first row is [6 + 3 + 1], and the second begins with 5.
"""

from collections.abc import Mapping, Sequence
from time import perf_counter

from streammix.batching.pool_rules import BatchRequest, PoolRule, Taken
from streammix.stages.packing import Packing
from streammix.stages.pool import Pool
from streammix.stages.stage import FEWEST_POOLED_ROWS, POOLED_ROWS

_REFILLED_AT = 8  # rows' worth of tokens


class WholeRows(PoolRule):
    """It has one pool, so an entry is a slot. Each measure is a `DocumentSize`."""

    def __init__(self, pools: Mapping[str, Pool], packing: Packing) -> None:
        super().__init__(pools)
        [self._name] = pools
        self._pool = pools[self._name]
        self._packing = packing

    def _take(self, request: BatchRequest, taken: Taken) -> None:
        pool = self._pool
        rows = taken[self._name]
        while len(rows) < request.size:
            self._top_up()
            if not self._entries:
                return
            began = perf_counter()
            documents = pool.release(self._pop_row())
            row = self._packing.row(documents, pool.step.context)
            pool.step.add_time_since(began)
            rows += pool.finish([row])

    def _pop_row(self) -> list[int]:
        """Take the next row's documents off the list. Those of a finished pass go in first, while they fit."""
        sizes = [size.tokens for size in self._measures]
        free_tokens = self._packing.length
        in_turn = 0
        while in_turn < max(1, self._late) and sizes[in_turn] <= free_tokens:
            free_tokens -= sizes[in_turn]
            in_turn += 1
        places = list(range(in_turn))
        places += [in_turn + place for place in best_fit(sizes[in_turn:], free_tokens)]

        self._late -= sum(place < self._late for place in places)
        slots = [self._entries[place] for place in places]
        for place in reversed(places):
            self._pop(place, place + 1)
        return slots

    def _top_up(self) -> None:
        """The next pass is opened only to complete this one's last row."""
        pool = self._pool
        row_length = self._packing.length
        tokens = sum([size.tokens for size in self._measures])
        if tokens >= _REFILLED_AT * row_length:
            return
        kept_bytes = sum([size.kept_bytes for size in self._measures])
        current_pass = pool.last_pass
        any_came = False
        while self._has_room(tokens, kept_bytes):
            next_pass = pool.next_pass()
            if next_pass is None:
                break
            if next_pass != current_pass and tokens >= row_length:
                break
            if not any_came:  # it renumbers the slots, so the list must be arranged anew afterwards
                pool.trim()
            for size in pool.admit(1 + pool.held // 16):
                tokens += size.tokens
                kept_bytes += size.kept_bytes
            current_pass = next_pass
            any_came = True
        if any_came:
            self._arrange()

    def _has_room(self, tokens: int, kept_bytes: int) -> bool:
        """Whether the pool takes more documents. Where the fields of `keep` fill its budget, it holds fewer rows."""
        rows = POOLED_ROWS
        if self._packing.keep and kept_bytes >= self._pool.budget:
            rows = FEWEST_POOLED_ROWS
        return tokens < max(rows, self._pool.pooling.least) * self._packing.length


def best_fit(sizes: Sequence[int], capacity: int) -> list[int]:
    """The places of sizes whose sum comes closest to `capacity` from below, as early in the list as can be.

    >>> best_fit([5, 4, 3, 6], 8), best_fit([5, 5], 7)
    ([0, 2], [0])
    """
    # Bit `n` of `reachable[place]` is set if some of the sizes before that place add up to `n`.
    reachable = [1]
    up_to_capacity = (2 << capacity) - 1
    for size in sizes:
        sums = reachable[-1]
        if sums >> capacity:  # an exact fit
            break
        reachable.append((sums | sums << size) & up_to_capacity)

    # Walk back from the largest sum. A size is needed if the sum cannot be reached with those before it.
    total = reachable[-1].bit_length() - 1
    places = []
    for place in reversed(range(len(reachable) - 1)):
        if not (reachable[place] >> total) & 1:
            places.append(place)
            total -= sizes[place]
    return places[::-1]
