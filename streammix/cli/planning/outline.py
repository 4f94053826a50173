"""What a forecast starts from, whether the mix is written in a file or built in Python."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec.structs import replace

from streammix.cli.common.python_mix import shard_sources
from streammix.cli.planning.draws import Yield
from streammix.cli.planning.survey import Survey, survey
from streammix.errors import ConfigError
from streammix.mixfile import MixFile
from streammix.pipeline.stage import Pipeline
from streammix.plan.blueprint import Blueprint
from streammix.plan.layout import DEFAULT_BUFFER
from streammix.settings import byte_size

if TYPE_CHECKING:
    from streammix.mix import Mix
    from streammix.pipeline.feed import Source


class Outline(NamedTuple):
    blueprint: Blueprint  # its sources are not used
    surveys: dict[str, Survey]
    indexes: dict[str, object]  # each Shards' `index=`
    pipelines: dict[str, Pipeline]
    yields: dict[str, Yield]  # of the sources whose stages were tried, and kept anything


def outline_of_file(mix_file: MixFile) -> Outline:
    options, (recipe, sizes) = mix_file.options, mix_file.recipe()
    blueprint = Blueprint(
        sources={},
        recipe=recipe,
        seed=options.get("seed", 0),
        buffer=byte_size("buffer", options.get("buffer", DEFAULT_BUFFER)),
        lanes=options.get("lanes"),
        steps_per_epoch=options.get("steps_per_epoch"),
        until=options.get("until", "longest"),
        pad=options.get("pad", True),
        batch_length=options.get("batch_length", 0),
        sizes=sizes,
        default_pad=options.get("until") == "once" and "pad" not in options,
    )
    indexes = {name: one.get("index") for name, one in mix_file.sources.items()}
    if not (mix_file.stages or mix_file.joins or sizes or blueprint.runs_by_totals):  # then torch is not needed
        if blueprint.default_pad and any(one.get("on_error") == "skip" for one in mix_file.sources.values()):
            blueprint = replace(blueprint, pad=False)
        blueprint, surveys = survey(blueprint, mix_file.sources)
        return Outline(blueprint, surveys, indexes, dict.fromkeys(indexes, Pipeline()), {})

    from streammix.sources.agreeing import with_pools
    from streammix.sources.shards import Shards
    from streammix.sources.staged import source_of

    sources = {name: source_of(mix_file.opened(name, Shards, index=False)) for name in indexes}  # which scans nothing
    blueprint = with_pools(blueprint, sources, options.get("one_source", False), options.get("by_source", False))
    shards = {name: one | {"index": indexes[name]} for name, one in shard_sources(sources).items()}
    return _outline(blueprint, sources, shards)


def outline_of(mix: "Mix") -> Outline:
    from streammix.mix import supply_of

    return _outline(supply_of(mix).blueprint, sources := supply_of(mix).sources, shard_sources(sources))


def _outline(blueprint: Blueprint, sources: Mapping[str, "Source"], shards: dict[str, dict[str, Any]]) -> Outline:
    from streammix.cli.planning.trial import yield_of

    blueprint, surveyed = survey(blueprint, shards)
    surveys = {name: surveyed.get(name) or Survey(blueprint.sources[name]) for name in sources}
    if not blueprint.pad and (unknown := [name for name, one in surveys.items() if not one.facts.samples]):
        raise ConfigError(f"A pass over {unknown[0]!r} cannot be planned: a Stream does not tell its length.")
    largest = dict(zip(sources, blueprint.sizes, strict=False))
    yields = {
        name: found
        for name, source in sources.items()
        if blueprint.batch_length or (name in shards and source.pipeline.has("filter", "many", "packed", "pooled"))
        if (found := yield_of(name, source, blueprint.batch_length, largest.get(name, math.inf)))
    }
    indexes = {name: one["index"] for name, one in shards.items()}
    return Outline(blueprint, surveys, indexes, {name: source.pipeline for name, source in sources.items()}, yields)
