"""Choose each batch's samples from a lane's feeds and pools."""

import sys
from collections.abc import Mapping

from streammix.batching.counts import BatchCounts
from streammix.batching.group_rule import Grouped
from streammix.batching.length_rules import ByLength, Sorted
from streammix.batching.pool_rules import BatchRequest, PoolRule, Shuffled
from streammix.batching.whole_rows import WholeRows
from streammix.errors import placed
from streammix.mixing.quota import ONE
from streammix.plan import MixPlan
from streammix.stages.feed import Feed
from streammix.stages.items import Picked
from streammix.stages.pool import Pool
from streammix.stages.source import Source

_RULES: dict[str, type[Shuffled | Sorted | Grouped]] = {"shuffle": Shuffled, "sort_by": Sorted, "group_by": Grouped}
_NO_LIMIT = sys.maxsize  # on a batch's samples, where only `batch_length` bounds it


class Batcher:
    """A batch is made in one of three ways: of a count from each source, of one source, or by a rule over all pools.

    Args:
        names: the sources' names in errors.
    """

    def __init__(
        self,
        plan: MixPlan,
        sources: Mapping[str, Source],
        feeds: Mapping[str, Feed | Pool],
        counts: BatchCounts,
        names: Mapping[str, str | None],
    ) -> None:
        self.wanted: dict[str, int] = {}  # by source, the samples that would make the last batch a full one
        self._feeds = feeds
        self._counts = counts
        self._names = names
        self._by_length = bool(plan.batch_length)
        self._one_source_a_batch = plan.batches == "source"
        self._batch_sizes = dict(zip(plan.weight_schedule.names, plan.sizes, strict=False))
        pools = {name: feed for name, feed in feeds.items() if isinstance(feed, Pool)}
        self._joint_rule = _rule_for_all_pools(plan, pools)
        self._own_rules = {name: _rule_for_one_pool(plan, name, pool, sources[name]) for name, pool in pools.items()}

    def take(self, batch: int) -> dict[str, Picked]:
        """It has an entry, perhaps empty, for each source that was asked."""
        shares = None
        if self._joint_rule or self._one_source_a_batch:
            shares = self._counts.shares(batch)
        if not shares:
            self.wanted = self._counts.counts(batch)
            return {name: self.take_from(name, count, batch) for name, count in self.wanted.items() if count}
        if self._joint_rule:
            return self._take_jointly(self._joint_rule, shares, batch)
        name = self._counts.choose_source(batch, shares)
        self.wanted = {name: 1 if self._by_length else self._batch_sizes[name]}
        return {name: self.take_from(name, self._batch_sizes.get(name, _NO_LIMIT), batch)}

    def take_from(self, name: str, count: int, batch: int) -> Picked:
        """One source's samples for this batch."""
        feed = self._feeds[name]
        if isinstance(feed, Pool):
            request = BatchRequest(count, {name: ONE}, {name: 0}, self._counts.quantile(batch))
            taken = self._own_rules[name].take(request)
            return Picked.of(taken[name])
        with placed(self._names[name]):
            return feed.take(count, batch)

    def _take_jointly(self, rule: PoolRule, shares: Mapping[str, int], batch: int) -> dict[str, Picked]:
        """The rule decides how much each source gives, and the deficits keep that to the shares over time."""
        counts = self._counts
        size = sum(shares.values()) // ONE
        if rule.by_length:  # the shares are of length, so they say nothing of the size
            size = max(self._batch_sizes.values(), default=_NO_LIMIT)
        taken = rule.take(BatchRequest(size, shares, counts.deficits, counts.quantile(batch), counts.rounding))

        given: dict[str, float]
        if rule.by_length:
            given = {name: sum(item.length for item in items) for name, items in taken.items()}
        else:
            given = {name: len(items) for name, items in taken.items()}
        counts.update_deficits(shares, given)

        self.wanted = {name: len(taken.get(name, ())) for name in shares}
        fullest = max(shares, key=lambda name: (self.wanted[name], shares[name]))
        least = 1 if rule.by_length else size
        self.wanted[fullest] += max(0, least - sum(self.wanted.values()))
        return {name: Picked.of(items) for name, items in taken.items()}


def _rule_for_all_pools(plan: MixPlan, pools: Mapping[str, Pool]) -> PoolRule | None:
    if plan.batches == "key":
        return Grouped(pools)
    if plan.batch_length and plan.batches == "counts":
        return ByLength(pools, plan.batch_length)
    return None


def _rule_for_one_pool(plan: MixPlan, name: str, pool: Pool, source: Source) -> PoolRule:
    if pool.pooling.rule == "whole=True":
        [packing] = [stage.settings for stage in source.pipeline.stages if stage.kind == "packed"]
        return WholeRows({name: pool}, packing)
    if plan.batch_length:
        return ByLength({name: pool}, plan.batch_length)
    return _RULES[pool.pooling.rule]({name: pool})
