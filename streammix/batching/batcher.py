"""Choose each batch's items from a lane's feeds and pools."""

import sys
from collections.abc import Mapping

from streammix.batching.counts import BatchCounts
from streammix.batching.pool_rules import Arrangement, ByLength, Grouped, Order, Shuffled, Sorted
from streammix.batching.whole_rows import WholeRows
from streammix.errors import placed
from streammix.mixing.quota import ONE
from streammix.plan import MixPlan
from streammix.stages.feed import Feed, Source
from streammix.stages.items import Picked
from streammix.stages.pool import Pool

_RULES: dict[str, type[Shuffled | Sorted | Grouped]] = {"shuffle": Shuffled, "sort_by": Sorted, "group_by": Grouped}


class Batcher:
    """Args:
    names: the sources' names in errors.
    """

    def __init__(
        self,
        plan: MixPlan,
        sources: Mapping[str, Source],
        feeds: Mapping[str, Feed | Pool],
        batch_counts: BatchCounts,
        names: Mapping[str, str | None],
    ) -> None:
        self._plan, self._feeds, self._batch_counts, self._names = plan, feeds, batch_counts, names
        self._sizes = dict(zip(plan.weight_schedule.names, plan.sizes, strict=False))
        pools = {name: feed for name, feed in feeds.items() if isinstance(feed, Pool)}
        self._joint: Arrangement | None = None
        if plan.batches == "key":
            self._joint = Grouped(pools)
        elif plan.batch_length and plan.batches == "counts":
            self._joint = ByLength(pools, plan.batch_length)
        self._own = {name: self._arrangement(name, pool, sources[name]) for name, pool in pools.items()}

    def _arrangement(self, name: str, pool: Pool, source: Source) -> Arrangement:
        if pool.pooling.rule == "whole=True":
            [packing] = [stage.settings for stage in source.pipeline.stages if stage.kind == "packed"]
            return WholeRows({name: pool}, packing)
        if self._plan.batch_length:
            return ByLength({name: pool}, self._plan.batch_length)
        return _RULES[pool.pooling.rule]({name: pool})

    def take(self, batch: int) -> dict[str, Picked]:
        """It has an entry, perhaps empty, for each source that was asked."""
        batch_counts = self._batch_counts
        if not (self._joint or self._plan.batches == "source") or not (shares := batch_counts.shares(batch)):
            return {name: self.part(name, count, batch) for name, count in batch_counts.counts(batch).items() if count}
        if not self._joint:
            name = batch_counts.source(batch, shares)
            return {name: self.part(name, self._sizes.get(name, sys.maxsize), batch)}
        by_length = self._joint.by_length
        count = max(self._sizes.values(), default=sys.maxsize) if by_length else sum(shares.values()) // ONE
        taken = self._joint.take(
            Order(count, shares, batch_counts.deficits, batch_counts.quantile(batch), batch_counts.patience)
        )
        given = {name: sum(item.length for item in items) if by_length else len(items) for name, items in taken.items()}
        batch_counts.settle(shares, given)
        return {name: Picked.of(items) for name, items in taken.items()}

    def part(self, name: str, count: int, batch: int) -> Picked:
        if isinstance(feed := self._feeds[name], Pool):
            order = Order(count, {name: ONE}, {name: 0}, self._batch_counts.quantile(batch))
            return Picked.of(self._own[name].take(order)[name])
        with placed(self._names[name]):
            return feed.take(count, batch)
