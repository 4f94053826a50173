"""How many items each source serves in so many steps, and how many steps make an epoch."""

import math
from bisect import bisect_left
from collections.abc import Mapping
from typing import NamedTuple

from streammix.mixing.quota import ONE, Quota
from streammix.mixing.weights import WeightSchedule
from streammix.plan import MixPlan, Topology

_LAST_STEP = 2**50
_STEPS_TRIED = 64


class StageYield(NamedTuple):
    """What a source's stages make of its stored samples, on average."""

    items: float = 1  # for each stored sample; all else is for each item
    length: float = 0
    batch_fraction: float = 0  # the part of a batch that it takes under `batch_length`
    memory: float = 0


class Serving:
    """Exact for counts. Shares that hold as running totals are off by a few batches, or a pool, for each lane."""

    def __init__(self, plan: MixPlan, topology: Topology, yields: Mapping[str, StageYield]) -> None:
        weights = plan.weight_schedule
        lanes = plan.lane_count(topology)
        self._plan = plan
        self._step_batches = topology.world_size * plan.accumulation_steps(topology.world_size)  # over all ranks
        self._yields = {name: yields.get(name, StageYield()) for name in weights.names}
        self._items = {name: round(info.samples * self._yields[name].items) for name, info in plan.sources.items()}
        self._quotas = {name: Quota(weights.spans(name, 0, 0, self._step_batches), lanes) for name in weights.names}
        self.epoch_steps = plan.epoch_steps(topology) or self._steps_of_a_pass()

    def served(self, steps: int) -> dict[str, int]:
        sources_repeat = self._plan.pad and not self._plan.default_pad
        if sources_repeat:
            return self._demand(steps)
        epochs, rest = divmod(steps, self.epoch_steps)
        in_an_epoch = self._demand(_LAST_STEP)
        in_the_rest = self._demand(rest)
        return {
            name: epochs * min(items, in_an_epoch[name]) + min(items, in_the_rest[name])
            for name, items in self._items.items()
        }

    def _demand(self, steps: int) -> dict[str, int]:
        """The items that all ranks would take in the first `steps`, if no source ever ended."""
        plan = self._plan
        batches = steps * self._step_batches
        if not plan.runs_by_totals:
            return {name: quota.total(batches) for name, quota in self._quotas.items()}
        shares = _summed_shares(plan.weight_schedule, steps)
        amounts = {name: share * self._step_batches for name, share in shares.items()}
        if plan.batches == "source":  # the amounts are batches
            amounts = {name: amount / self._batch_fraction(name) for name, amount in amounts.items()}
        elif plan.batch_length and steps:  # they are in proportion to length
            amounts = {name: amount / (self._yields[name].length or 1) for name, amount in amounts.items()}
            scale = batches / sum(amount * self._batch_fraction(name) for name, amount in amounts.items())
            amounts = {name: amount * scale for name, amount in amounts.items()}
        return {name: round(amount) for name, amount in amounts.items()}

    def _batch_fraction(self, name: str) -> float:
        """The part of a batch that one item takes, where the others fill what a source leaves."""
        if self._yields[name].batch_fraction:
            return self._yields[name].batch_fraction
        weights = self._plan.weight_schedule
        if self._plan.sizes:
            return 1 / self._plan.sizes[weights.names.index(name)]
        return 1 / (sum(weights.shares[0]) / ONE)

    def _steps_of_a_pass(self) -> int:
        plan = self._plan
        to_serve = {name: items for name, items in self._items.items() if plan.weight_schedule.largest_share(name)}
        if plan.batches != "counts" or plan.batch_length:
            batches = sum(items * self._batch_fraction(name) for name, items in to_serve.items())
            return max(1, math.ceil(batches / self._step_batches))

        def items_left(steps: int) -> int:
            demand = self._demand(steps)
            return sum(max(0, items - demand[name]) for name, items in to_serve.items())

        # Once only rare sources are left, the steps that would be empty are passed over, so that each step serves at
        # least one item on each rank. The pass ends at the earliest step that this allows.
        last = bisect_left(range(_LAST_STEP), True, 1, key=lambda steps: not items_left(steps))
        tried = {last * part // _STEPS_TRIED for part in range(_STEPS_TRIED + 1)}
        return min(steps + math.ceil(items_left(steps) / self._step_batches) for steps in tried)


def _summed_shares(weights: WeightSchedule, steps: int) -> dict[str, float]:
    """Each source's shares, added up over the first `steps`."""
    sums = dict.fromkeys(weights.names, 0.0)
    for start, next_start in zip(weights.steps, (*weights.steps[1:], steps), strict=True):
        stop = min(next_start, steps)
        if start >= stop:
            continue
        # Between two entries a share is constant or moves linearly, so its mean is that of its ends.
        for name, first, last in zip(weights.names, weights.at(start), weights.at(stop - 1), strict=True):
            sums[name] += (stop - start) * (first + last) / 2 / ONE
    return sums
