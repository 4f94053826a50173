"""How many samples each source gives to each batch of one lane.

As long as the weights are those that were planned, a `Quota` computes the counts from the batch's number. With live
weights, or where a pool's rule decides, the lane keeps each source's *deficit*: its shares so far, less what it gave.
With shares of 2.4 and 5.6 in batches of 8:

    counts    deficits
    2, 6      +0.4, -0.4
    3, 5      -0.2, +0.2

Shares and deficits are integers, in units of 1 / ONE. This module owns the cursor's `deficit`.
"""

from bisect import bisect_right
from collections.abc import Mapping
from itertools import accumulate

from streammix.checkpoint.state import State
from streammix.hashing import derive
from streammix.mixing.clock import StepClock
from streammix.mixing.live_weights import WeightChange
from streammix.mixing.phases import GOLDEN, phase_step
from streammix.mixing.quota import ONE, Quota
from streammix.order.cursor import Cursor
from streammix.plan import MixPlan

_LEEWAY = 2  # steps that a source may fall behind another before it takes that one's turn
_LARGEST_DEFICIT = 2**62
_FEW_LANES = 8  # may all round alike, which puts their sum only about as many samples off
_TOLERATED_DEFICIT = 11 * ONE  # where there are more. Going by the phase seldom leaves a lane with half as much


class BatchCounts:
    """The counts of one lane, whose next batch is `state.batch`.

    Lanes that went by their deficits alone would all round alike: 128 of them, each owed 0.4 samples, would give none.
    So many lanes round by the batch's phase, as `Quota` does, and go by a deficit only once it is large.
    """

    def __init__(self, plan: MixPlan, state: State) -> None:
        self._plan = plan
        self._names = plan.weight_schedule.names
        self._live_weights = state.live_weights
        self._lanes = state.lanes
        self._lane = state.batch % state.lanes
        self._world_size = state.world_size
        self._step_batches = state.clock.batches
        self._first_batch = min(source.assignment.first_batch for source in state.sources.values())
        self._first_quantile = derive(state.seed, "quantile")
        self.quotas: dict[str, Quota] = {}
        self.deficits: dict[str, int] = {}
        for name in self._names:
            source = state.sources[name]
            self.quotas[name] = Quota(source.assignment.counts.spans, state.lanes)
            self.deficits[name] = source.cursors.get(self._lane, Cursor()).deficit

    def change_weights(self, change: WeightChange, batch_offset: int) -> None:
        """No batch before the change's step may be still to come."""
        live_weights = self._live_weights or self._plan.live_weights(change.step, batch_offset)
        self._live_weights = live_weights.then(change, change.step)

    def shares(self, batch: int) -> dict[str, int] | None:
        """None while the quotas give the counts."""
        if not self._live_weights:
            return None
        step = StepClock(self._step_batches, self._live_weights.offset).step_of(batch)
        if step < self._live_weights.since:
            return None
        shares = self._live_weights.shares_at(step) or self._plan.weight_schedule.at(step)
        return dict(zip(self._names, shares, strict=True))

    def is_active(self, name: str, batch: int) -> bool:
        """Whether the source has a share at this batch."""
        shares = self.shares(batch)
        if shares is None:
            return self.quotas[name].is_active(batch)
        return bool(shares[name])

    def counts(self, batch: int) -> dict[str, int]:
        """Each is its source's share, rounded down or up. It updates the deficits, so ask once for each batch."""
        shares = self.shares(batch)
        if shares is None:
            return {name: quota.count(batch) for name, quota in self.quotas.items()}
        counts = {name: share // ONE for name, share in shares.items()}
        for name, share in shares.items():
            self.deficits[name] += share % ONE
        lacking = sum(shares.values()) // ONE - sum(counts.values())
        for name in self._first_to_round_up(batch, shares)[:lacking]:
            counts[name] += 1
            self.deficits[name] -= ONE
        return counts

    def choose_source(self, batch: int, shares: Mapping[str, int]) -> str:
        """The one source of this step. The ranks' lanes have been through the same steps, so they agree."""
        lanes_per_rank = self._lanes // self._world_size
        phase = self._step_of_ranks(batch) * phase_step(lanes_per_rank) % ONE
        boundaries = list(accumulate(shares.values()))[:-1]
        due = self._names[bisect_right(boundaries, phase)]

        claims = {name: self.deficits[name] + share for name, share in shares.items() if share}
        if due in claims:
            claims[due] += _LEEWAY * ONE
        chosen = max(claims, key=claims.__getitem__)
        self.update_deficits(shares, {chosen: 1})
        return chosen

    def update_deficits(self, shares: Mapping[str, int], given: Mapping[str, float]) -> None:
        """After a batch to which the sources gave so many samples, steps or units of length."""
        scale = sum(given.values()) * ONE / sum(shares.values())
        for name, share in shares.items():
            deficit = self.deficits[name] + round(share * scale - given.get(name, 0) * ONE)
            self.deficits[name] = max(-_LARGEST_DEFICIT, min(_LARGEST_DEFICIT, deficit))

    @property
    def rounding(self) -> float:
        """The fraction of an item that a pooled source must be owed before it gives one. Lanes spread over 0 to 1."""
        if not self._rounds_by_phase:
            return 0
        return (self._lane * GOLDEN + ONE // 2) % ONE / ONE

    def quantile(self, batch: int) -> float:
        """From 0 to 1: how long this batch's items should be, where they are sorted by length.

        It is the same on all ranks at a step. A lane's next batch is a golden step further, which spreads them evenly.
        """
        turn, place = divmod(batch - self._first_batch, self._lanes)
        shift = 0
        # Pinned lanes promise the same batches on any world size, so theirs cannot tell the steps of a turn apart.
        if not self._plan.lanes:
            first_place_of_step = place - place % self._world_size
            shift = first_place_of_step * ONE // self._lanes
        return (self._first_quantile + turn * GOLDEN + shift) % ONE / ONE

    @property
    def _rounds_by_phase(self) -> bool:
        if not self._live_weights:
            return False
        return bool(self._live_weights.over_lanes) and self._lanes > _FEW_LANES

    def _first_to_round_up(self, batch: int, shares: Mapping[str, int]) -> list[str]:
        """The sources whose share is no whole number, from the one with the best claim to a further sample."""
        names = [name for name, share in shares.items() if share % ONE]
        if not self._rounds_by_phase:
            return sorted(names, key=self.deficits.__getitem__, reverse=True)
        due = self._rounded_up_by_phase(batch, shares)

        def claim(name: str) -> tuple[int, bool, int]:
            deficit = self.deficits[name]
            large_deficit = deficit if abs(deficit) > _TOLERATED_DEFICIT else 0
            return large_deficit, name in due, deficit

        return sorted(names, key=claim, reverse=True)

    def _rounded_up_by_phase(self, batch: int, shares: Mapping[str, int]) -> set[str]:
        """The shares' fractions are added to the phase in turn. A source is due if its own passes a whole number."""
        due = set()
        position = batch * phase_step(self._lanes) % ONE
        for name, share in shares.items():
            position += share % ONE
            if position >= ONE:
                position -= ONE
                due.add(name)
        return due

    def _step_of_ranks(self, batch: int) -> int:
        """It counts each rank's batches, also where several of those make an optimizer step."""
        if self._live_weights:
            batch -= self._live_weights.offset
        return batch // self._world_size
