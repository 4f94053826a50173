"""How many items each source serves in so many steps, and how many steps make an epoch."""

import math
from bisect import bisect_left
from collections.abc import Mapping
from typing import NamedTuple

from streammix.errors import ConfigError
from streammix.plan.blueprint import Blueprint, Topology
from streammix.plan.quota import ONE, Quota
from streammix.plan.recipe import Recipe

_LAST_STEP = 2**50


class Yield(NamedTuple):
    """What a source's stages make of its stored samples, on average."""

    items: float = 1  # for each stored sample; all else is for each item
    length: float = 0
    batches: float = 0  # the part of a batch that it takes under `batch_length`
    memory: float = 0


class Draws:
    """Exact for counts. Shares that hold as running totals are off by a few batches, or a pool, for each lane."""

    def __init__(self, blueprint: Blueprint, topology: Topology, yields: Mapping[str, Yield]) -> None:
        self._blueprint, self._ranks, recipe = blueprint, topology.world_size, blueprint.recipe
        self._yields = {name: yields.get(name, Yield()) for name in recipe.names}
        self._items = {name: round(one.samples * self._yields[name].items) for name, one in blueprint.sources.items()}
        lanes = blueprint.lane_count(topology)
        self._quotas = {name: Quota(recipe.spans(name, 0, 0, self._ranks), lanes) for name in recipe.names}
        self.epoch = blueprint.epoch_length(topology) or self._steps_of_a_pass()

    def served(self, steps: int) -> dict[str, int]:
        if self._blueprint.pad and not self._blueprint.default_pad:
            return self._drawn(steps)
        (epochs, rest), items = divmod(steps, self.epoch), self._items
        whole, part = self._drawn(_LAST_STEP), self._drawn(rest)
        return {name: epochs * min(items[name], whole[name]) + min(items[name], part[name]) for name in items}

    def _drawn(self, steps: int) -> dict[str, int]:
        """By sources that never end."""
        blueprint, yields = self._blueprint, self._yields
        if not blueprint.runs_by_totals:
            return {name: quota.total(steps * self._ranks) for name, quota in self._quotas.items()}
        amounts = {name: share * self._ranks for name, share in _summed(blueprint.recipe, steps).items()}
        if blueprint.batches == "source":  # the amounts are batches
            amounts = {name: amount / self._batches(name) for name, amount in amounts.items()}
        elif blueprint.batch_length and steps:  # they are in proportion to length
            amounts = {name: amount / (yields[name].length or 1) for name, amount in amounts.items()}
            scale = steps * self._ranks / sum(amount * self._batches(name) for name, amount in amounts.items())
            amounts = {name: amount * scale for name, amount in amounts.items()}
        return {name: round(amount) for name, amount in amounts.items()}

    def _batches(self, name: str) -> float:
        """The part of a batch that one item takes, where the others fill what a source leaves."""
        recipe, sizes = self._blueprint.recipe, self._blueprint.sizes
        size = sizes[recipe.names.index(name)] if sizes else sum(recipe.shares[0]) / ONE
        return self._yields[name].batches or 1 / size

    def _steps_of_a_pass(self) -> int:
        blueprint = self._blueprint
        used = {name: items for name, items in self._items.items() if blueprint.recipe.largest_share(name)}
        for name, share in zip(blueprint.recipe.names, blueprint.recipe.shares[-1], strict=True):
            if name in used and not share:
                raise ConfigError(f'until="once" cannot serve all of {name!r}: its count falls to 0 for good.')
        if blueprint.batches != "counts" or blueprint.batch_length:
            return max(1, math.ceil(sum(items * self._batches(name) for name, items in used.items()) / self._ranks))

        def left(steps: int) -> int:
            drawn = self._drawn(steps)
            return sum(max(0, items - drawn[name]) for name, items in used.items())

        # Once only rare sources are left, the steps that would be empty are passed over.
        last = bisect_left(range(_LAST_STEP), True, 1, key=lambda steps: not left(steps))
        return min(steps + math.ceil(left(steps) / self._ranks) for steps in {last * at // 64 for at in range(65)})


def _summed(recipe: Recipe, steps: int) -> dict[str, float]:
    """Each source's shares, added up over the first `steps`."""
    sums = [0.0] * len(recipe.names)
    for start, stop in zip(recipe.steps, (*recipe.steps[1:], steps), strict=True):
        if start < (stop := min(stop, steps)):
            ends = zip(sums, recipe.at(start), recipe.at(stop - 1), strict=True)
            sums = [before + (stop - start) * (first + last) / 2 / ONE for before, first, last in ends]
    return dict(zip(recipe.names, sums, strict=True))
