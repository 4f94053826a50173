"""Once the shards are listed: decide which sources are counted, and whether until="once" can give equal steps."""

from collections.abc import Mapping
from itertools import compress

from msgspec.structs import replace

from streammix.catalog.fair_counting import affordable, is_cheap_to_count, unevenness_of
from streammix.catalog.lengths import Lengths, can_count, lengths_of
from streammix.catalog.shardset import ShardSet
from streammix.errors import ConfigError, placed
from streammix.order.fairness import WORTH_COUNTING
from streammix.order.source_info import SourceInfo
from streammix.plan import MixPlan
from streammix.storage.store import concurrently

PROBES_AT_ONCE = 8


def decide_counting(plan: MixPlan, shards: Mapping[str, ShardSet]) -> tuple[MixPlan, Lengths]:
    """Nothing is scanned yet. If the shards cannot be counted, an until="once" plan loses its `pad`."""
    if plan.until == "once" and plan.pad and not can_count(shards):
        plan = replace(plan, pad=False, pads_until_all_end=not plan.default_pad)
    if plan.global_batches and not (plan.pad or plan.pads_until_all_end):
        raise ConfigError(
            'global_batch_size needs whole steps, but those of this until="once" pass are not known beforehand. Pass '
            "pad=True, which fills them up with repeats that `__pad__` marks."
        )
    if not plan.pad:
        _check_every_source_ends(plan)
    may_trust_stated_counts = plan.until != "once"
    return plan, lengths_of(shards, needs_length(plan), may_trust_stated_counts)


def counted_cheaply(plan: MixPlan, uncounted: Mapping[str, ShardSet]) -> set[str]:
    """The sources that are counted whether or not their passes would be fair without, since it costs so little."""
    if plan.until == "once":  # each lane serves its share to the end
        return set()

    def is_cheap(name: str) -> bool:
        with placed(name):
            return is_cheap_to_count(uncounted[name], name in plan.recut)

    return set(compress(uncounted, concurrently(is_cheap, uncounted, PROBES_AT_ONCE)))


def with_unevenness(plan: MixPlan, name: str, shards: ShardSet, info: SourceInfo) -> SourceInfo:
    if plan.until == "once":
        return info
    found = unevenness_of(shards, info, name in plan.recut)
    if found and shards.index_option is False:
        found = replace(found, is_accepted=True)
    return replace(info, unevenness=found)


def counted_for_fairness(plan: MixPlan, shards: Mapping[str, ShardSet], lanes: int) -> set[str]:
    """Of the plan's uncounted sources, those that no layout would serve fairly on so many lanes."""
    unseen = plan.unseen_shares(lanes)
    uncounted = {name: one for name, one in shards.items() if plan.sources[name].kind == "uncounted"}
    return affordable({name: one for name, one in uncounted.items() if unseen[name] > WORTH_COUNTING})


def needs_length(plan: MixPlan) -> bool:
    """Whether the epoch's length is derived from the number of samples."""
    return plan.pad and not plan.steps_per_epoch


def _check_every_source_ends(plan: MixPlan) -> None:
    weights = plan.weight_schedule
    for name, last_share in zip(weights.names, weights.shares[-1], strict=True):
        if weights.largest_share(name) and not last_share:
            raise ConfigError(
                f'until="once" cannot serve all of {name!r}: its count falls to 0 for good. Keep it above.'
            )
