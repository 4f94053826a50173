"""Choose each batch's items from a lane's feeds and pools."""

import sys
from collections.abc import Mapping

from streammix.errors import placed
from streammix.pipeline.arranging import Arrangement, ByLength, Grouped, Order, Shuffled, Sorted
from streammix.pipeline.feed import Feed, Source
from streammix.pipeline.fitting import WholeRows
from streammix.pipeline.items import Picked
from streammix.pipeline.pool import Pool
from streammix.plan.blueprint import Blueprint
from streammix.plan.portions import Portions
from streammix.plan.quota import ONE

_RULES: dict[str, type[Shuffled | Sorted | Grouped]] = {"shuffle": Shuffled, "sort_by": Sorted, "group_by": Grouped}


class Batcher:
    """Args:
    names: the sources' names in errors.
    """

    def __init__(
        self,
        blueprint: Blueprint,
        sources: Mapping[str, Source],
        feeds: Mapping[str, Feed | Pool],
        portions: Portions,
        names: Mapping[str, str | None],
    ) -> None:
        self._blueprint, self._feeds, self._portions, self._names = blueprint, feeds, portions, names
        self._sizes = dict(zip(blueprint.recipe.names, blueprint.sizes, strict=False))
        pools = {name: feed for name, feed in feeds.items() if isinstance(feed, Pool)}
        self._joint: Arrangement | None = None
        if blueprint.batches == "key":
            self._joint = Grouped(pools)
        elif blueprint.batch_length and blueprint.batches == "counts":
            self._joint = ByLength(pools, blueprint.batch_length)
        self._own = {name: self._arrangement(name, pool, sources[name]) for name, pool in pools.items()}

    def _arrangement(self, name: str, pool: Pool, source: Source) -> Arrangement:
        if pool.pooling.rule == "whole=True":
            [packing] = [stage.settings for stage in source.pipeline.stages if stage.kind == "packed"]
            return WholeRows({name: pool}, packing)
        if self._blueprint.batch_length:
            return ByLength({name: pool}, self._blueprint.batch_length)
        return _RULES[pool.pooling.rule]({name: pool})

    def take(self, batch: int) -> dict[str, Picked]:
        """It has an entry, perhaps empty, for each source that was asked."""
        portions = self._portions
        if not (self._joint or self._blueprint.batches == "source") or not (shares := portions.shares(batch)):
            return {name: self.part(name, count, batch) for name, count in portions.counts(batch).items() if count}
        if not self._joint:
            name = portions.source(batch, shares)
            return {name: self.part(name, self._sizes.get(name, sys.maxsize), batch)}
        by_length = self._joint.by_length
        count = max(self._sizes.values(), default=sys.maxsize) if by_length else sum(shares.values()) // ONE
        taken = self._joint.take(Order(count, shares, portions.debts, portions.quantile(batch), portions.patience))
        given = {name: sum(item.length for item in items) if by_length else len(items) for name, items in taken.items()}
        portions.settle(shares, given)
        return {name: Picked.of(items) for name, items in taken.items()}

    def part(self, name: str, count: int, batch: int) -> Picked:
        if isinstance(feed := self._feeds[name], Pool):
            order = Order(count, {name: ONE}, {name: 0}, self._portions.quantile(batch))
            return Picked.of(self._own[name].take(order)[name])
        with placed(self._names[name]):
            return feed.take(count, batch)
