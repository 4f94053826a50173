"""What all rules for pools have in common, and the simplest of them, `shuffle`.

A rule works in rounds. It *fills* its pools, *arranges* all that waits in them into one list, and serves batches from
that list until it needs to fill again. One rule can have the pools of several sources, if a batch is chosen from all.

Each choice rests only on what waits in the pools and on the `BatchRequest`, so a resume makes the same ones.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from streammix.checkpoint.packed import Bits
from streammix.integers import Numbers
from streammix.mixing.phases import ONE
from streammix.stages.items import Item
from streammix.stages.pool import Pool

Taken = dict[str, list[Item]]  # the batch so far, by source

_SHORT_PASS = 512  # samples of a lane; such a source may come round again within a filling that it shares


class BatchRequest(NamedTuple):
    """What one batch should be."""

    size: int  # in samples; under `batch_length`, the most
    shares: Mapping[str, int]  # of the sources that take part
    deficits: Mapping[str, int]
    quantile: float  # from 0 to 1: how long its items should be, among those that wait
    rounding: float = 0  # the fraction of an item that a source must be owed before it gives one


class PoolRule(ABC):
    """A subclass says how to sort what waits (`_sort_keys`), and how to take a batch from that list (`_take`).

    An *entry* of the list names a waiting item by one number, `slot * number of pools + pool`. With two pools, entry 7
    is slot 3 of the second.
    """

    by_length = False  # whether the sources' shares are of length, and not of samples

    def __init__(self, pools: Mapping[str, Pool]) -> None:
        self._pools = pools
        self._names = list(pools)
        self._active: list[str] = []  # the sources that have a share
        # Those that serve one pass before the next. At the end of a pass, 5 samples may be left for a batch of 8.
        # Only the other 3 come from the next pass.
        self._pass_by_pass: list[str] = []
        self._entries: list[int] = []  # of the active sources, in the rule's order
        self._measures: list[Any] = []  # of those entries
        self._late = 0  # how many entries are of a pass that has been read through; by default they are at the front
        self._last_behind = self._names[0]  # the source that was furthest behind when the last filling ended

    def take(self, request: BatchRequest) -> Taken:
        """One batch's items, for each source that has a share."""
        self._activate(request.shares)
        taken: Taken = {name: [] for name in self._active}
        self._take(request, taken)
        for name in self._active:
            pool = self._pools[name]
            if not pool.held:  # else its entries would be renumbered
                pool.trim()
        return taken

    @abstractmethod
    def _take(self, request: BatchRequest, taken: Taken) -> None:
        """Add the batch's items to `taken`."""

    def _sort_keys(self, pool: Pool, slots: Numbers, measures: list[Any], late: Bits) -> tuple[Any, ...]:
        """As for `np.lexsort`, the last counts most. By default: late items first, then older, with some chance."""
        chance = pool.random_numbers(slots)
        is_also_shuffled = pool.pooling.least > 0
        if not is_also_shuffled:
            chance = chance / 2
        return pool.newness(slots) + chance, ~late

    def _activate(self, shares: Mapping[str, int]) -> None:
        pools = self._pools
        active = [name for name in self._names if shares.get(name)]
        lasts_longest = max(active, key=lambda name: pools[name].pass_size / shares[name])
        pass_by_pass = [name for name in active if name == lasts_longest or pools[name].pass_size >= _SHORT_PASS]
        if active == self._active and pass_by_pass == self._pass_by_pass:
            return
        self._active = active
        self._pass_by_pass = pass_by_pass
        for name in active:
            pools[name].restore()
        self._arrange()

    def _arrange(self) -> None:
        """Make the list anew, of all that waits."""
        entries = []
        keys = []
        measures: list[Any] = []
        self._late = 0
        for name in self._active:
            pool = self._pools[name]
            slots = pool.waiting()
            own_measures = pool.measures
            if len(slots) < len(own_measures):
                own_measures = [pool.measures[slot] for slot in slots.tolist()]
            late = pool.are_late(slots) & (name in self._pass_by_pass)
            entries.append(slots * len(self._names) + self._names.index(name))
            keys.append(np.array(self._sort_keys(pool, slots, own_measures, late), np.float64))
            measures += own_measures
            self._late += int(late.sum())
        order = np.lexsort(np.concatenate(keys, axis=1))
        self._entries = np.concatenate(entries)[order].tolist()
        self._measures = [measures[place] for place in order.tolist()]

    def _fill_if_empty(self, request: BatchRequest, taken: Taken, least_size: int = 1) -> bool:
        """Returns False if the list is empty and no more came."""
        return bool(self._entries) or self._fill(request, taken, least_size)

    def _fill(self, request: BatchRequest, taken: Taken, least_size: int = 1) -> bool:
        """Admit items of whichever source is furthest behind its share, until its pool is full or its pass ends.

        Returns whether any came.
        """
        amounts = {name: self._amount(name, taken[name]) for name in self._active}
        for name in self._active:
            self._pools[name].trim()
        first_passes: dict[str, int] = {}  # of this filling
        any_came = False
        while amounts:
            name = self._furthest_behind(amounts, request)
            self._last_behind = name
            pool = self._pools[name]
            free_slots = pool.free_slots(least_size)
            if free_slots <= 0:
                break
            next_pass = pool.next_pass()
            if next_pass is None:  # the source has ended, and the others go on
                del amounts[name]
                continue
            first_pass = first_passes.setdefault(name, next_pass)
            if next_pass != first_pass and name in self._pass_by_pass:
                break

            # The pool grows in steps, since the items' size shows only as they come. Sources that share a filling
            # take smaller ones, to keep level with one another.
            step = pool.held
            if len(amounts) > 1:
                step //= 16
            measures = pool.admit(min(free_slots, 1 + step))
            amounts[name] += sum(measures) if self.by_length else len(measures)
            any_came = True
        self._arrange()
        return any_came

    def _amount(self, name: str, taken: list[Item]) -> float:
        """How much a source has in its pool and in the batch so far, in the unit of the shares."""
        pool = self._pools[name]
        if not self.by_length:
            return pool.held + len(taken)
        waiting = sum(pool.measures[slot] for slot in pool.waiting().tolist())
        return float(waiting + sum(item.length for item in taken))

    def _furthest_behind(self, amounts: Mapping[str, float], request: BatchRequest) -> str:
        margin: float = 0
        if request.rounding:
            margin = request.rounding * self._amount_of_one_item(amounts)

        def progress(name: str) -> float:
            return ((amounts[name] + margin) * ONE - request.deficits[name]) / request.shares[name]

        return min(amounts, key=progress)

    def _amount_of_one_item(self, amounts: Mapping[str, float]) -> float:
        return 1

    def _pop(self, start: int, stop: int) -> list[int]:
        """Take these entries off the list."""
        entries = self._entries[start:stop]
        del self._entries[start:stop]
        del self._measures[start:stop]
        return entries

    def _serve(self, entries: list[int], taken: Taken) -> int:
        """Move these items from their pools into the batch. Returns how many the later stages kept."""
        kept = 0
        for number, slots in sorted(self._slots_by_pool(entries).items()):
            name = self._names[number]
            pool = self._pools[name]
            items = pool.finish(pool.release(slots))
            taken[name] += items
            kept += len(items)
        return kept

    def _slots_by_pool(self, entries: list[int]) -> dict[int, list[int]]:
        pools = len(self._names)
        if pools == 1:
            return {0: entries}
        slots = defaultdict(list)
        for entry in entries:
            slots[entry % pools].append(entry // pools)
        return slots


class Shuffled(PoolRule):
    """Serves each filling in a random order."""

    def _sort_keys(self, pool: Pool, slots: Numbers, measures: list[Any], late: Bits) -> tuple[Any, ...]:
        return (pool.random_numbers(slots),)

    def _take(self, request: BatchRequest, taken: Taken) -> None:
        lacking = request.size
        while lacking and self._fill_if_empty(request, taken):
            lacking -= self._serve(self._pop(0, lacking), taken)
