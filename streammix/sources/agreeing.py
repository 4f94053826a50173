"""Decide what a mix's batches are made by, and refuse the options and pools that cannot go together."""

import math
from collections.abc import Mapping
from typing import Literal

from msgspec.structs import replace

from streammix.errors import ConfigError
from streammix.plan import MixPlan
from streammix.readers.shards import ShardData
from streammix.readers.stream import StreamData
from streammix.stages.source import Source


def with_stages(plan: MixPlan, sources: Mapping[str, Source]) -> MixPlan:
    """With what planning must know of the sources' stages."""
    recut = tuple(name for name, one in sources.items() if one.pipeline.recuts and isinstance(one.data, ShardData))
    pooled = {name: one.pipeline.most_pooled for name, one in sources.items() if one.pipeline.pool}
    return replace(plan, recut=recut, pooled=pooled)


def _keeps_its_count(source: Source) -> bool:
    return source.pipeline.keeps_count and not isinstance(source.data, StreamData)


def with_pools(plan: MixPlan, sources: Mapping[str, Source], one_source: bool, by_source: bool) -> MixPlan:
    pools = {name: pool for name, source in sources.items() if (pool := source.pipeline.pool)}
    rules = {name: pools[name].rule if name in pools else "" for name in sources}
    rules = {name: rule if rule in ("sort_by", "group_by") else "" for name, rule in rules.items()}
    if plan.batch_length and (unsorted := [name for name, rule in rules.items() if rule != "sort_by"]):
        raise ConfigError(f"batch_length needs every sample's length, but {unsorted[0]!r} has no sort_by. Add one.")
    if len(set(rules.values())) > 1 and not (by_source or one_source):
        one, other = max(rules, key=rules.__getitem__), min(rules, key=rules.__getitem__)
        raise ConfigError(
            f"{one!r} has {rules[one]}, but {other!r} has {rules[other] or 'none'}, which would undo it in a batch of "
            "both. Give them the same stage, or pass by_source=True or one_source=True."
        )
    batches: Literal["counts", "source", "key"] = "source" if one_source else "counts"
    if set(rules.values()) == {"group_by"} and len(sources) > 1 and not (by_source or one_source):
        batches = "key"
    plan = replace(with_stages(plan, sources), batches=batches)
    if plan.default_pad and (plan.runs_by_totals or not all(map(_keeps_its_count, sources.values()))):
        plan = replace(plan, pad=False)
    if plan.until == "once" and plan.pad and (pools or plan.runs_by_totals):
        what = next(iter(pools.values())).rule if pools else "one_source=True" if one_source else "ramp=True"
        raise ConfigError(f'Under {what}, the steps that until="once" takes are not known beforehand. Pass pad=False.')
    if plan.batch_length and plan.pad and not plan.steps_per_epoch:
        raise ConfigError("Under batch_length, an epoch's steps depend on the lengths. Pass steps_per_epoch=.")
    for place, name in enumerate(sources):
        count = plan.sizes[place] if plan.sizes else math.ceil(plan.weight_schedule.largest_share(name))
        if rules[name] and not plan.batch_length and (size := pools[name].size) and size < count:
            raise ConfigError(
                f"{name!r} has pool={size}, but gives {count} samples to a batch. Make it many times that."
            )
    return plan
