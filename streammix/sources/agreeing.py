"""Decide what a mix's batches are made by, and refuse the options and pools that cannot go together."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any, Literal

from msgspec.structs import replace

from streammix.errors import ConfigError
from streammix.pipeline.feed import Source
from streammix.plan.blueprint import Blueprint
from streammix.plan.quota import ONE
from streammix.plan.recipe import Recipe, Schedule, Terms
from streammix.readers.shards import ShardData
from streammix.settings import whole_number


def terms_and_recipe(
    names: list[str], counts: Any, weights: Any, batch_size: int | None, batch_length: Any, one_source: Any
) -> tuple[Terms, Recipe, tuple[int, ...]]:
    """From the public arguments. The last are the blueprint's `sizes`."""
    if not isinstance(one_source, bool):
        raise ConfigError(f"one_source must be True or False, but is {one_source!r}.")
    if batch_length is None and not one_source:
        recipe = Recipe.of(names, counts, weights, batch_size)
        return Terms("weight" if counts is None else "count", batch_size), recipe, ()
    option, of = ("one_source=True", "the steps") if one_source else ("batch_length", "the length")
    is_number = isinstance(batch_length, Real) and not isinstance(batch_length, bool)
    if batch_length is not None and not (is_number and 0 < batch_length < 2**31):
        raise ConfigError(f"batch_length must be a number above 0 and below 2**31, but is {batch_length!r}.")
    if weights is None and len(names) > 1:
        raise ConfigError(f"{option} needs weights=, each source's share of {of}.")
    if counts is not None and (not one_source or batch_size is not None or isinstance(counts, Schedule)):
        raise ConfigError(
            "With one_source=True, give batch_size or each source's batch size in counts, and no Schedule of them."
            if one_source
            else "With batch_length the lengths decide the counts. Leave counts out; batch_size= caps them."
        )
    if counts is None and batch_size is None and batch_length is None:
        raise ConfigError("one_source=True needs batch_size=, or each source's own batch size in counts=.")
    sizes: tuple[int, ...] = ()
    if counts is not None or batch_size is not None:
        each = [whole_number("batch_size", batch_size, 1)] * len(names) if counts is None else counts
        sizes = tuple(share // ONE for share in Recipe.of(names, each).shares[0])
        if not all(sizes):
            raise ConfigError(
                "With one_source=True, counts are batch sizes, so none may be 0. Give it weight 0 instead."
            )
    return Terms("weight", 1), Recipe.of(names, None, [1] if weights is None else weights, 1), sizes


def with_stages(blueprint: Blueprint, sources: Mapping[str, Source]) -> Blueprint:
    """With what planning must know of the sources' stages."""
    recut = tuple(name for name, one in sources.items() if one.pipeline.recuts and isinstance(one.data, ShardData))
    pooled = {name: one.pipeline.most_pooled for name, one in sources.items() if one.pipeline.pool}
    return replace(blueprint, recut=recut, pooled=pooled)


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
