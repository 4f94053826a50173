"""Keep a pool that was given no size within the mix's `buffer`."""

import math
from collections.abc import Sequence
from itertools import compress

from streammix.integers import Numbers
from streammix.stages.item_memory import memory_of
from streammix.stages.items import Item
from streammix.stages.stage import DEFAULT_POOL

_MOST_READ_AT_ONCE = 32  # items
_ITEMS_SAMPLED = 16


class PoolBudget:
    """The memory of each slot's item, and the sum over those that wait.

    Args:
        most_bytes: what the waiting items may take.
        is_enforced: if False, it measures nothing and is never full.
    """

    def __init__(self, most_bytes: int, is_enforced: bool) -> None:
        self.most_bytes = most_bytes
        self.is_enforced = is_enforced
        self._sizes: list[int] = []  # bytes, by slot
        self._held_bytes = 0

    @property
    def is_full(self) -> bool:
        return self.is_enforced and self._held_bytes >= self.most_bytes

    def items_that_fit(self, held: int) -> int:
        """If they are like the `held` ones that wait now."""
        return min(DEFAULT_POOL, self.most_bytes * held // self._held_bytes)

    def items_to_read(self, lacking: int) -> int:
        """An item's size shows only once it is made, so few are made at a time."""
        if not self._sizes:
            return lacking
        like_the_last = (self.most_bytes - self._held_bytes) // self._sizes[-1]
        return max(1, min(lacking, like_the_last, _MOST_READ_AT_ONCE))

    def sizes_of(self, items: list[Item], until_full: bool = False) -> list[int]:
        """In bytes. With `until_full`, the list ends with the item that fills the budget."""
        sizes: list[int] = []
        if not self.is_enforced:
            return sizes
        room = self.most_bytes - self._held_bytes
        for item in items:
            sizes.append(memory_of(item.value))
            room -= sizes[-1]
            if until_full and room <= 0:
                break
        return sizes

    def add(self, sizes: list[int], waiting: bytes) -> None:
        self._sizes += sizes
        self._held_bytes += sum(compress(sizes, waiting))

    def release(self, slots: Sequence[int]) -> None:
        if self.is_enforced:
            self._held_bytes -= sum([self._sizes[slot] for slot in slots])

    def forget(self, slots: slice) -> None:
        """If the items of some still wait, call `recount` next."""
        del self._sizes[slots]

    def recount(self, waiting: bytearray) -> None:
        self._held_bytes = sum(compress(self._sizes, waiting))


def items_that_fit_by_sample(most_bytes: int, slots: list[Item], waiting: Numbers) -> int:
    """Judged by a few of those that wait. An earlier release's state needs this to go on with the same batches."""
    stride = math.ceil(len(waiting) / _ITEMS_SAMPLED)
    sampled = waiting[::stride].tolist()
    memory = sum(memory_of(slots[slot].value, opens_objects=False) for slot in sampled)
    return min(DEFAULT_POOL, most_bytes * len(sampled) // memory)
