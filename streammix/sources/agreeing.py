"""Decide what a mix's batches are made by, and refuse the options and pools that cannot go together."""

import math
from collections.abc import Mapping
from typing import Literal

from msgspec.structs import replace

from streammix.errors import ConfigError
from streammix.pipeline.feed import Source
from streammix.plan.blueprint import Blueprint
from streammix.readers.shards import ShardData
from streammix.readers.stream import StreamData


def with_stages(blueprint: Blueprint, sources: Mapping[str, Source]) -> Blueprint:
    """With what planning must know of the sources' stages."""
    recut = tuple(name for name, one in sources.items() if one.pipeline.recuts and isinstance(one.data, ShardData))
    pooled = {name: one.pipeline.most_pooled for name, one in sources.items() if one.pipeline.pool}
    return replace(blueprint, recut=recut, pooled=pooled)


def _keeps_its_count(source: Source) -> bool:
    return source.pipeline.keeps_count and not isinstance(source.data, StreamData)


def with_pools(blueprint: Blueprint, sources: Mapping[str, Source], one_source: bool, by_source: bool) -> Blueprint:
    pools = {name: pool for name, source in sources.items() if (pool := source.pipeline.pool)}
    rules = {name: pools[name].rule if name in pools else "" for name in sources}
    rules = {name: rule if rule in ("sort_by", "group_by") else "" for name, rule in rules.items()}
    if blueprint.batch_length and (unsorted := [name for name, rule in rules.items() if rule != "sort_by"]):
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
    blueprint = replace(with_stages(blueprint, sources), batches=batches)
    if blueprint.default_pad and (blueprint.runs_by_totals or not all(map(_keeps_its_count, sources.values()))):
        blueprint = replace(blueprint, pad=False)
    if blueprint.until == "once" and blueprint.pad and (pools or blueprint.runs_by_totals):
        what = next(iter(pools.values())).rule if pools else "one_source=True" if one_source else "ramp=True"
        raise ConfigError(f'Under {what}, the steps that until="once" takes are not known beforehand. Pass pad=False.')
    if blueprint.batch_length and blueprint.pad and not blueprint.steps_per_epoch:
        raise ConfigError("Under batch_length, an epoch's steps depend on the lengths. Pass steps_per_epoch=.")
    for place, name in enumerate(sources):
        count = blueprint.sizes[place] if blueprint.sizes else math.ceil(blueprint.recipe.largest_share(name))
        if rules[name] and not blueprint.batch_length and (size := pools[name].size) and size < count:
            raise ConfigError(
                f"{name!r} has pool={size}, but gives {count} samples to a batch. Make it many times that."
            )
    return blueprint
