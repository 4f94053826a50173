"""How many items each source serves in so many steps, and how many steps make an epoch."""

import math
from bisect import bisect_left
from collections.abc import Mapping
from typing import NamedTuple

from streammix.errors import ConfigError
from streammix.mixing.quota import ONE, Quota
from streammix.mixing.weights import WeightSchedule
from streammix.plan import MixPlan, Topology

_LAST_STEP = 2**50


class Yield(NamedTuple):
    """What a source's stages make of its stored samples, on average."""

    items: float = 1  # for each stored sample; all else is for each item
    length: float = 0
    batches: float = 0  # the part of a batch that it takes under `batch_length`
    memory: float = 0


class Draws:
    """Exact for counts. Shares that hold as running totals are off by a few batches, or a pool, for each lane."""

    def __init__(self, plan: MixPlan, topology: Topology, yields: Mapping[str, Yield]) -> None:
        self._plan, self._ranks, weight_schedule = plan, topology.world_size, plan.weight_schedule
        self._yields = {name: yields.get(name, Yield()) for name in weight_schedule.names}
        self._items = {name: round(one.samples * self._yields[name].items) for name, one in plan.sources.items()}
        lanes = plan.lane_count(topology)
        self._quotas = {
            name: Quota(weight_schedule.spans(name, 0, 0, self._ranks), lanes) for name in weight_schedule.names
        }
        self.epoch = plan.epoch_length(topology) or self._steps_of_a_pass()

    def served(self, steps: int) -> dict[str, int]:
        if self._plan.pad and not self._plan.default_pad:
            return self._drawn(steps)
        (epochs, rest), items = divmod(steps, self.epoch), self._items
        whole, part = self._drawn(_LAST_STEP), self._drawn(rest)
        return {name: epochs * min(items[name], whole[name]) + min(items[name], part[name]) for name in items}

    def _drawn(self, steps: int) -> dict[str, int]:
        """By sources that never end."""
        plan, yields = self._plan, self._yields
        if not plan.runs_by_totals:
            return {name: quota.total(steps * self._ranks) for name, quota in self._quotas.items()}
        amounts = {name: share * self._ranks for name, share in _summed(plan.weight_schedule, steps).items()}
        if plan.batches == "source":  # the amounts are batches
            amounts = {name: amount / self._batches(name) for name, amount in amounts.items()}
        elif plan.batch_length and steps:  # they are in proportion to length
            amounts = {name: amount / (yields[name].length or 1) for name, amount in amounts.items()}
            scale = steps * self._ranks / sum(amount * self._batches(name) for name, amount in amounts.items())
            amounts = {name: amount * scale for name, amount in amounts.items()}
        return {name: round(amount) for name, amount in amounts.items()}

    def _batches(self, name: str) -> float:
        """The part of a batch that one item takes, where the others fill what a source leaves."""
        weight_schedule, sizes = self._plan.weight_schedule, self._plan.sizes
        size = sizes[weight_schedule.names.index(name)] if sizes else sum(weight_schedule.shares[0]) / ONE
        return self._yields[name].batches or 1 / size

    def _steps_of_a_pass(self) -> int:
        plan = self._plan
        used = {name: items for name, items in self._items.items() if plan.weight_schedule.largest_share(name)}
        for name, share in zip(plan.weight_schedule.names, plan.weight_schedule.shares[-1], strict=True):
            if name in used and not share:
                raise ConfigError(f'until="once" cannot serve all of {name!r}: its count falls to 0 for good.')
        if plan.batches != "counts" or plan.batch_length:
            return max(1, math.ceil(sum(items * self._batches(name) for name, items in used.items()) / self._ranks))

        def left(steps: int) -> int:
            drawn = self._drawn(steps)
            return sum(max(0, items - drawn[name]) for name, items in used.items())

        # Once only rare sources are left, the steps that would be empty are passed over.
        last = bisect_left(range(_LAST_STEP), True, 1, key=lambda steps: not left(steps))
        return min(steps + math.ceil(left(steps) / self._ranks) for steps in {last * at // 64 for at in range(65)})


def _summed(weight_schedule: WeightSchedule, steps: int) -> dict[str, float]:
    """Each source's shares, added up over the first `steps`."""
    sums = [0.0] * len(weight_schedule.names)
    for start, stop in zip(weight_schedule.steps, (*weight_schedule.steps[1:], steps), strict=True):
        if start < (stop := min(stop, steps)):
            ends = zip(sums, weight_schedule.at(start), weight_schedule.at(stop - 1), strict=True)
            sums = [before + (stop - start) * (first + last) / 2 / ONE for before, first, last in ends]
    return dict(zip(weight_schedule.names, sums, strict=True))
