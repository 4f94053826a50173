"""Shares that hold as each lane's running totals, and their changes while a run goes on."""

from itertools import pairwise
from typing import Annotated, NamedTuple

import msgspec
from msgspec.structs import replace

from streammix.checkpoint.packed import digest
from streammix.mixing.quota import ONE
from streammix.order.layout import Count


class WeightChange(NamedTuple):
    step: Count
    shares: tuple[Count, ...]


class LiveWeights(msgspec.Struct, frozen=True, omit_defaults=True):
    since: Count  # the step from which the lanes' totals decide the counts, and the deals' spans no longer do
    offset: Annotated[int, msgspec.Meta(ge=-(2**62), le=2**62)]  # a step begins with batch `step * world_size + offset`
    weight_schedule: str  # a digest
    changes: tuple[WeightChange, ...] = ()  # the one in force and those to come; before the first, the recipe holds
    history: str = ""  # a digest of all changes, by which ranks that were steered apart are found out
    over_lanes: bool = False  # the totals hold over all lanes too: many lanes round apart, and new ones inherit debts
    amounts: tuple[tuple[str, str], ...] = ()  # each source's name, and its entry of the recipe's `amounts`

    def then(self, change: WeightChange, now: int) -> "LiveWeights":
        """With a change that replaces any for its step or later, and without those that are over at step `now`."""
        kept = [*(earlier for earlier in self.changes if earlier.step < change.step), change]
        over = max(0, sum(one.step <= now for one in kept) - 1)
        since, history = min(self.since, change.step), digest(self.history, change)
        return replace(self, since=since, changes=tuple(kept[over:]), history=history)

    def shares_at(self, step: int) -> tuple[int, ...] | None:
        for change in reversed(self.changes):
            if change.step <= step:
                return change.shares
        return None

    def is_sound(self, sources: int) -> bool:
        if len(self.amounts) not in (0, sources):
            return False
        return all(one.step < other.step for one, other in pairwise(self.changes)) and all(
            len(shares) == sources and 0 < sum(shares) < 2**56 and not sum(shares) % ONE for _, shares in self.changes
        )
