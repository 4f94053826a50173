"""What each source owes to each batch of one lane."""

from bisect import bisect_right
from collections.abc import Mapping
from itertools import accumulate

from streammix.checkpoint.state import State
from streammix.hashing import derive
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
    """Until the run is steered, the deals' spans give the counts. From then on a lane keeps each source's *debt*.

    Lanes that went by their debts alone would all round alike: 128 of them, each owing 0.4 samples, would give none.
    So many lanes round by the batch's phase, as `Quota` does, and go by a debt only once it is large.
    """

    def __init__(self, plan: MixPlan, state: State) -> None:
        self._plan, self._state, self._live_weights = plan, state, state.live_weights
        self._names, lane = plan.weight_schedule.names, state.batch % state.lanes
        self._began = min(source.assignment.first_batch for source in state.sources.values())
        self._salt = derive(state.seed, "quantile")
        self.quotas = {name: Quota(state.sources[name].assignment.counts.spans, state.lanes) for name in self._names}
        self.deficits = {name: state.sources[name].cursors.get(lane, Cursor()).deficit for name in self._names}

    def change_weights(self, change: WeightChange, batch_offset: int) -> None:
        """No batch before the change's step may be still to come."""
        live_weights = self._live_weights or self._plan.live_weights(change.step, batch_offset)
        self._live_weights = live_weights.then(change, change.step)

    def shares(self, batch: int) -> dict[str, int] | None:
        """None while the spans hold."""
        if not self._live_weights or (step := self._step(batch)) < self._live_weights.since:
            return None
        return dict(
            zip(self._names, self._live_weights.shares_at(step) or self._plan.weight_schedule.at(step), strict=True)
        )

    def is_active(self, name: str, batch: int) -> bool:
        shares = self.shares(batch)
        return self.quotas[name].is_active(batch) if shares is None else bool(shares[name])

    def counts(self, batch: int) -> dict[str, int]:
        """Each is its share rounded down or up."""
        if (shares := self.shares(batch)) is None:
            return {name: quota.count(batch) for name, quota in self.quotas.items()}
        counts, deficits = {name: share // ONE for name, share in shares.items()}, self.deficits
        fractional = [name for name, share in shares.items() if share % ONE]
        for name in fractional:
            deficits[name] += shares[name] % ONE
        if self._rounds_apart:
            due = self._rounded_up_by_phase(batch, shares)
            large = {name: deficits[name] if abs(deficits[name]) > _TOLERATED_DEFICIT else 0 for name in fractional}
            fractional.sort(key=lambda name: (large[name], name in due, deficits[name]), reverse=True)
        else:
            fractional.sort(key=deficits.__getitem__, reverse=True)
        for name in fractional[: sum(shares.values()) // ONE - sum(counts.values())]:
            counts[name] += 1
            deficits[name] -= ONE
        return counts

    @property
    def _rounds_apart(self) -> bool:
        return bool(self._live_weights and self._live_weights.over_lanes) and self._state.lanes > _FEW_LANES

    def _rounded_up_by_phase(self, batch: int, shares: Mapping[str, int]) -> set[str]:
        due, position = set(), batch * phase_step(self._state.lanes) % ONE
        for name, share in shares.items():
            is_due, position = divmod(position + share % ONE, ONE)
            if is_due:
                due.add(name)
        return due

    @property
    def patience(self) -> float:
        """From 0 to 1, evenly over the lanes: the part of an item that a pool's source is owed before it gives one."""
        if not self._rounds_apart:
            return 0
        return (self._state.batch % self._state.lanes * GOLDEN + ONE // 2) % ONE / ONE

    def source(self, batch: int, shares: Mapping[str, int]) -> str:
        """The one source of this step. The ranks' lanes have been through the same steps, so they agree."""
        phase = self._step(batch) * phase_step(self._state.lanes // self._state.world_size) % ONE
        due = self._names[bisect_right(list(accumulate(shares.values()))[:-1], phase)]
        active = [name for name, share in shares.items() if share]
        chosen = max(active, key=lambda name: self.deficits[name] + shares[name] + _LEEWAY * ONE * (name == due))
        self.settle(shares, {chosen: 1})
        return chosen

    def settle(self, shares: Mapping[str, int], given: Mapping[str, float]) -> None:
        """After a batch to which the sources gave so many samples, steps or units of length."""
        scale = sum(given.values()) * ONE / sum(shares.values())
        for name, share in shares.items():
            deficit = self.deficits[name] + round(share * scale - given.get(name, 0) * ONE)
            self.deficits[name] = max(-_LARGEST_DEFICIT, min(_LARGEST_DEFICIT, deficit))

    def quantile(self, batch: int) -> float:
        """From 0 to 1: the same on all ranks at a step, and a golden step further at the lane's next batch."""
        lanes, world_size = self._state.lanes, self._state.world_size
        turn, place = divmod(batch - self._began, lanes)
        # Pinned lanes promise the same batches on any world size, so theirs cannot tell the steps of a turn apart.
        shift = 0 if self._plan.lanes else place // world_size * world_size * ONE // lanes
        return (turn * GOLDEN + shift + self._salt) % ONE / ONE

    def _step(self, batch: int) -> int:
        return (batch - (self._live_weights.offset if self._live_weights else 0)) // self._state.world_size
