"""The rules of `sort_by`: each batch is a *run* of neighbours in the list, which is sorted by length.

Lengths 1 2 2 3 5 6 8 9 make four runs for batches of 2. Which one a batch gets follows from its quantile, which is
equal on all ranks at a step, so no rank waits for another's longer items. If this batch's quantile is 0.5 and the next
three are 0.12, 0.74 and 0.35, two batches will want shorter items. So this one takes the third run, 5 6.
"""

from bisect import bisect_right
from collections.abc import Mapping
from typing import Any

import numpy as np

from streammix.batching.pool_rules import BatchRequest, PoolRule, Taken
from streammix.checkpoint.packed import Bits
from streammix.integers import Numbers
from streammix.mixing.phases import GOLDEN, ONE
from streammix.stages.pool import Pool


class Sorted(PoolRule):
    """Runs of a fixed number of items. A filling's last run may be short, and is completed from the next filling."""

    def _sort_keys(self, pool: Pool, slots: Numbers, measures: list[Any], late: Bits) -> tuple[Any, ...]:
        return pool.random_numbers(slots), measures

    def _take(self, request: BatchRequest, taken: Taken) -> None:
        lacking = request.size
        longest = None  # in the batch so far
        while lacking and self._fill_if_empty(request, taken, request.size):
            if not self._entries:  # all that came was skipped, or served before a resume
                continue
            if longest is None:
                start = self._start_of_run(request.quantile, lacking)
            else:  # complete the batch with items that are just as long, or a little shorter
                start = max(0, bisect_right(self._measures, longest) - lacking)
            stop = min(start + lacking, len(self._entries))
            longest = max(longest or 0, self._measures[stop - 1])
            lacking -= self._serve(self._pop(start, stop), taken)

    def _start_of_run(self, quantile: float, size: int) -> int:
        """It leaves a run for each later batch that wants shorter items."""
        runs = -(-len(self._entries) // size)
        want_shorter = _want_shorter_items(quantile, runs)
        start = int(want_shorter.sum()) * size
        if want_shorter[-1]:  # the filling's last batch gets the short run
            start -= runs * size - len(self._entries)
        return start


class ByLength(Sorted):
    """Runs that are as large as `batch_length` allows, cut from the longest item down, over all sources together.

    With batch_length=12, lengths 1 2 3 3 4 5 6 make the runs [5 6] and [3 3 4]. The rest, [1 2], makes no full run.
    """

    by_length = True

    def __init__(self, pools: Mapping[str, Pool], batch_length: float) -> None:
        super().__init__(pools)
        self._batch_length = batch_length
        self._run_sizes: list[int] | None = None  # of the full runs, from the shortest items up; None until cut

    def _arrange(self) -> None:
        super()._arrange()
        self._run_sizes = None

    def _amount_of_one_item(self, amounts: Mapping[str, float]) -> float:
        held = sum(self._pools[name].held for name in amounts)
        if not held:
            return self._batch_length
        return min(self._batch_length, sum(amounts.values()) / held)

    def _take(self, request: BatchRequest, taken: Taken) -> None:
        # It goes round again only if the later stages reject a whole run.
        while not any(taken.values()) and self._fill_if_empty(request, taken):
            if self._run_sizes is None:
                self._run_sizes = self._cut_runs(request.size)
            if self._run_sizes:
                self._take_run(self._run_sizes, request.quantile, taken)
            elif self._entries:
                self._take_rest(request, taken)

    def _batch_size(self, longest: float, most: int) -> int:
        """How many items a batch holds if this is the length of its longest."""
        if longest * most <= self._batch_length:
            return most
        return int(self._batch_length // longest)

    def _cut_runs(self, most: int) -> list[int]:
        sizes = []
        uncut = len(self._entries)
        while uncut:
            size = self._batch_size(self._measures[uncut - 1], most)
            if size > uncut:
                break
            sizes.append(size)
            uncut -= size
        return sizes[::-1]

    def _take_run(self, run_sizes: list[int], quantile: float, taken: Taken) -> None:
        number = int(_want_shorter_items(quantile, len(run_sizes)).sum())
        start = len(self._entries) - sum(run_sizes[number:])
        size = run_sizes.pop(number)
        self._serve(self._pop(start, start + size), taken)

    def _take_rest(self, request: BatchRequest, taken: Taken) -> None:
        """The shortest items make no full run, so they are completed with the shortest of the next filling."""
        count = 0
        longest = self._measures[-1]
        while True:
            more = 0
            for length in self._measures:
                if count + more >= self._batch_size(max(longest, length), request.size):
                    break
                more += 1
                longest = max(longest, length)
            count += self._serve(self._pop(0, more), taken)
            self._run_sizes = None

            is_full = bool(self._entries) or count >= self._batch_size(longest, request.size)
            if is_full or not self._fill(request, taken):
                return


def _want_shorter_items(quantile: float, batches: int) -> Bits:
    """For this batch and the lane's next ones: whether its quantile is lower. Each is a golden step past the last."""
    quantiles = (quantile + np.arange(batches) * (GOLDEN / ONE)) % 1
    return quantiles < quantile
