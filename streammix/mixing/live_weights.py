"""Weights that hold as each lane's running totals, and their changes while a run goes on."""

from itertools import pairwise
from typing import NamedTuple, Self

import msgspec
from msgspec.structs import replace

from streammix.hashing import digest
from streammix.integers import Count, Signed
from streammix.mixing.quota import ONE

_LARGEST_BATCH_SHARE = 2**56


class WeightChange(NamedTuple):
    step: Count  # from which it holds
    shares: tuple[Count, ...]  # by source


class LiveWeights(msgspec.Struct, frozen=True, omit_defaults=True):
    since: Count  # the step from which the lanes' totals decide the counts, and the assignments' spans no longer do
    offset: Signed  # of the `StepClock` that these steps go by
    mix_digest: str  # of the weights that the mix was built with
    changes: tuple[WeightChange, ...] = ()  # the one in force and those to come; before the first, the mix's own hold
    history: str = ""  # a digest of all changes, by which ranks that were given different ones are found out
    over_lanes: bool = False  # the totals hold over all lanes too: lanes round apart, and new ones inherit deficits
    amounts: tuple[tuple[str, str], ...] = ()  # each source's name, and its entry of `WeightSchedule.amounts`

    def then(self, change: WeightChange, now: int) -> Self:
        """With a change that replaces any for its step or later, and without those that are over at step `now`."""
        changes = [earlier for earlier in self.changes if earlier.step < change.step]
        changes.append(change)
        begun = sum(one.step <= now for one in changes)
        in_force = max(0, begun - 1)
        return replace(
            self,
            since=min(self.since, change.step),
            changes=tuple(changes[in_force:]),
            history=digest(self.history, change),
        )

    def shifted(self, steps: int) -> Self:
        """For a run whose steps are numbered anew."""
        shares_by_step = {max(0, step + steps): shares for step, shares in self.changes}
        changes = tuple(WeightChange(step, shares) for step, shares in shares_by_step.items())
        return replace(self, since=max(0, self.since + steps), changes=changes)

    def shares_at(self, step: int) -> tuple[int, ...] | None:
        """None while the mix's own weights hold."""
        for change in reversed(self.changes):
            if change.step <= step:
                return change.shares
        return None

    def is_sound(self, sources: int) -> bool:
        if len(self.amounts) not in (0, sources):
            return False
        for change in self.changes:
            total = sum(change.shares)
            if len(change.shares) != sources or total % ONE or not 0 < total < _LARGEST_BATCH_SHARE:
                return False
        return all(earlier.step < later.step for earlier, later in pairwise(self.changes))
