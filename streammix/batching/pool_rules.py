"""The rules by which pools are filled and made into batches.

Each choice rests only on what waits in the pools and on the `Order`, so a resume makes the same ones.
"""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from streammix.mixing.phases import GOLDEN, ONE
from streammix.stages.items import Item
from streammix.stages.pool import Pool

Taken = dict[str, list[Item]]

_SHORT_PASS = 512  # samples of a lane; such a source may come round again within a filling that it shares


class Order(NamedTuple):
    """What one batch should be."""

    size: int  # in samples; under `batch_length`, the most
    shares: Mapping[str, int]  # of the sources that take part
    deficits: Mapping[str, int]
    quantile: float  # of the lengths; that of the lane's next batch is a golden step further
    patience: float = 0  # the part of an item that a source is owed before it gives one


class Arrangement(ABC):
    """An *entry* is `slot * pools + pool`. `_entries` holds those of the active pools, in the rule's order."""

    by_length = False  # whether the sources' shares are of length

    def __init__(self, pools: Mapping[str, Pool]) -> None:
        self._pools, self._names = pools, list(pools)
        self._active: list[str] = []
        self._strict: list[str] = []  # those whose next pass only fills up the last batches of this one
        self._entries: list[int] = []
        self._measures: list[Any] = []
        self._behind = self._names[0]  # at the last filling
        self._late = 0  # how many of the entries, at the front, are of a pass that has been read through

    def take(self, order: Order) -> Taken:
        active = [name for name in self._names if order.shares.get(name)]
        longest = max(active, key=lambda name: self._pools[name].pass_size / order.shares[name])
        strict = [name for name in active if name == longest or self._pools[name].pass_size >= _SHORT_PASS]
        if (active, strict) != (self._active, self._strict):
            self._active, self._strict = active, strict
            for name in active:
                self._pools[name].restore()
            self._arrange()
        taken: Taken = {name: [] for name in active}
        self._take(order, taken)
        for name in active:
            if not self._pools[name].held:
                self._pools[name].trim()
        return taken

    @abstractmethod
    def _take(self, order: Order, taken: Taken) -> None: ...

    def _keys(self, pool: Pool, slots: Any, measures: list[Any], late: Any) -> tuple[Any, ...]:
        """To sort by, the last first. By default: the late, then the older, with some chance."""
        newness, chance = pool.places(slots)
        return newness + chance / (1 if pool.pooling.least else 2), ~late

    def _arrange(self) -> None:
        entries, measures, keys, self._late = [], list[Any](), [], 0
        for name in self._active:
            pool = self._pools[name]
            slots = pool.waiting()
            mine = pool.measures if len(slots) == len(pool.measures) else [pool.measures[at] for at in slots.tolist()]
            late = pool.are_late(slots) & (name in self._strict)
            entries.append(slots * len(self._names) + self._names.index(name))
            keys.append(np.array(self._keys(pool, slots, mine, late), np.float64))
            measures, self._late = measures + mine, self._late + int(late.sum())
        ordered = np.lexsort(np.concatenate(keys, axis=1))
        self._entries, self._measures = (
            np.concatenate(entries)[ordered].tolist(),
            [measures[at] for at in ordered.tolist()],
        )

    def _fill(self, order: Order, taken: Taken, least: int = 1) -> bool:
        """From the source that is behind, until that one has no room or its pass ends. Returns whether any came."""
        pools, passes, filled = self._pools, dict[str, int](), False
        amounts = {name: self._amount(name, taken[name]) for name in self._active}
        for name in self._active:
            pools[name].trim()
        while amounts:
            self._behind = name = self._furthest_behind(amounts, order)
            if (room := (pool := pools[name]).room(least)) <= 0:
                break
            if (number := pool.next_pass()) is None:
                del amounts[name]
                continue
            if passes.setdefault(name, number) != number and name in self._strict:
                break
            # The items' size shows only as they come, and sources that share a filling must keep in step.
            came = pool.admit(min(room, 1 + (pool.held // 16 if len(amounts) > 1 else pool.held)))
            amounts[name] += sum(came) if self.by_length else len(came)
            filled = True
        self._arrange()
        return filled

    def _furthest_behind(self, amounts: Mapping[str, float], order: Order) -> str:
        margin = order.patience and order.patience * self._typical_amount(amounts)
        return min(
            amounts, key=lambda name: ((amounts[name] + margin) * ONE - order.deficits[name]) / order.shares[name]
        )

    def _typical_amount(self, amounts: Mapping[str, float]) -> float:
        """Of one item."""
        return 1

    def _amount(self, name: str, taken: list[Item]) -> float:
        pool = self._pools[name]
        if not self.by_length:
            return pool.held + len(taken)
        return float(sum(pool.measures[slot] for slot in pool.waiting().tolist()) + sum(item.length for item in taken))

    def _serve(self, entries: Iterable[int], taken: Taken) -> int:
        """Returns how many the later stages kept."""
        slots, kept = defaultdict[int, list[int]](list), 0
        if len(self._names) == 1:
            slots[0] = list(entries)
        for entry in entries if len(self._names) > 1 else ():
            slots[entry % len(self._names)].append(entry // len(self._names))
        for place in sorted(slots):
            pool = self._pools[name := self._names[place]]
            taken[name] += (items := pool.finish(pool.release(slots[place])))
            kept += len(items)
        return kept

    def _pop(self, start: int, stop: int) -> list[int]:
        entries = self._entries[start:stop]
        del self._entries[start:stop], self._measures[start:stop]
        return entries


class Shuffled(Arrangement):
    def _keys(self, pool: Pool, slots: Any, measures: list[Any], late: Any) -> tuple[Any, ...]:
        return (pool.places(slots)[1],)

    def _take(self, order: Order, taken: Taken) -> None:
        lacking = order.size
        while lacking and (self._entries or self._fill(order, taken)):
            lacking -= self._serve(self._pop(0, lacking), taken)


class Sorted(Arrangement):
    """Runs of like length, at the count. A filling's last run is filled up from the next filling."""

    def _keys(self, pool: Pool, slots: Any, measures: list[Any], late: Any) -> tuple[Any, ...]:
        return pool.places(slots)[1], measures

    def _take(self, order: Order, taken: Taken) -> None:
        lacking, longest = order.size, None
        while lacking and (self._entries or self._fill(order, taken, order.size)):
            if not self._entries:
                continue
            if longest is None:
                runs, short = -(-len(self._entries) // lacking), -len(self._entries) % lacking
                earlier = _are_lower(order.quantile, runs)
                start = int(earlier.sum()) * lacking - short * int(earlier[-1])
            else:
                start = max(0, bisect_right(self._measures, longest) - lacking)
            longest = max(longest or 0, self._measures[start : start + lacking][-1])
            lacking -= self._serve(self._pop(start, start + lacking), taken)


class ByLength(Sorted):
    """All sources' items are cut together, from the longest down, into the runs that `batch_length` allows."""

    by_length = True

    def __init__(self, pools: Mapping[str, Pool], batch_length: float) -> None:
        super().__init__(pools)
        self._batch_length = batch_length
        self._runs: list[int] | None = None  # the sizes of the full ones, from the shortest items up

    def _arrange(self) -> None:
        super()._arrange()
        self._runs = None

    def _typical_amount(self, amounts: Mapping[str, float]) -> float:
        held = sum(self._pools[name].held for name in amounts)
        return min(self._batch_length, sum(amounts.values()) / held) if held else self._batch_length

    def _fitting(self, length: float, most: int) -> int:
        return most if length * most <= self._batch_length else int(self._batch_length // length)

    def _take(self, order: Order, taken: Taken) -> None:
        while not any(taken.values()) and (self._entries or self._fill(order, taken)):
            if self._runs is None:
                self._runs, stop = [], len(self._entries)
                while stop and (size := self._fitting(self._measures[stop - 1], order.size)) <= stop:
                    self._runs.append(size)
                    stop -= size
                self._runs.reverse()
            if self._runs:
                number = int(_are_lower(order.quantile, len(self._runs)).sum())
                start = len(self._entries) - sum(self._runs[number:])
                self._serve(self._pop(start, start + self._runs.pop(number)), taken)
            elif self._entries:
                self._take_last(order, taken)

    def _take_last(self, order: Order, taken: Taken) -> None:
        """The shortest items make no full run, so they get the shortest of the next filling."""
        count, longest = 0, self._measures[-1]
        while self._entries or (count < self._fitting(longest, order.size) and self._fill(order, taken)):
            more = 0
            for length in self._measures:
                if count + more >= self._fitting(max(longest, length), order.size):
                    break
                more, longest = more + 1, max(longest, length)
            count += self._serve(self._pop(0, more), taken)
            self._runs = None
            if self._entries:
                return


def _are_lower(quantile: float, batches: int) -> Any:
    """Which of the lane's next batches will ask for shorter items than this one, and so should be left those."""
    return (quantile + np.arange(batches) * (GOLDEN / ONE)) % 1 < quantile


class Grouped(Arrangement):
    """One key a batch. A key that cannot fill one is served short when its oldest item may wait no longer."""

    def _arrange(self) -> None:
        super()._arrange()
        self._groups = defaultdict[Hashable, list[int]](list)  # by key, places in `_entries`, which stays as it is
        for place, key in enumerate(self._measures):
            self._groups[key].append(place)

    def _take(self, order: Order, taken: Taken) -> None:
        lacking = order.size
        while lacking == order.size and (chosen := self._choose(order, taken)):
            key, is_full = chosen
            while lacking and (key in self._groups or (is_full and self._fill(order, taken, order.size))):
                is_full = is_full and key in self._groups  # one more filling, to replace what later stages rejected
                places, rest = self._groups[key][:lacking], self._groups.pop(key)[lacking:]
                self._groups |= {key: rest} if rest else {}
                lacking -= self._serve([self._entries[place] for place in places], taken)

    def _choose(self, order: Order, taken: Taken) -> tuple[Hashable, bool] | None:
        while True:
            groups = sorted(self._groups.values())
            late = [group for group in groups if group[0] < self._late]
            if full := [group for group in late or groups if len(group) >= order.size]:
                return self._measures[full[0][0]], True
            if late and max(map(len, groups)) >= 2 * order.size:  # they are holding up another key
                return self._measures[late[0][0]], False
            if not self._fill(order, taken, order.size):
                return self._overdue()

    def _overdue(self) -> tuple[Hashable, bool] | None:
        pool = self._pools[self._behind]
        keys = [pool.measures[slot] for slot in pool.waiting()[:1].tolist()] or self._measures
        return (keys[0], False) if keys else None
