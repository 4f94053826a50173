"""Once the shards are listed: decide which sources are counted, and whether until="once" can give equal steps."""

from collections.abc import Mapping

from msgspec.structs import replace

from streammix.catalog.lengths import Lengths, can_count, lengths_of
from streammix.catalog.shardset import ShardSet
from streammix.errors import ConfigError
from streammix.plan import MixPlan


def decide_counting(plan: MixPlan, shards: Mapping[str, ShardSet]) -> tuple[MixPlan, Lengths]:
    """Nothing is scanned yet. If `pad` was left out and the shards cannot be counted, the plan loses its `pad`."""
    if plan.default_pad and plan.pad and not can_count(shards):
        plan = replace(plan, pad=False)
    if not plan.pad:
        _check_every_source_ends(plan)
    may_trust_stated_counts = plan.until != "once"
    return plan, lengths_of(shards, needs_length(plan), may_trust_stated_counts)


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
