"""What a forecast starts from, whether the mix is written in a file or built in Python."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec.structs import replace

from streammix.cli.plan.serving import Yield
from streammix.cli.plan.survey import Survey, survey
from streammix.cli.python_mix import shard_sources
from streammix.errors import ConfigError
from streammix.order.sizing import DEFAULT_BUFFER
from streammix.plan import MixPlan
from streammix.settings import byte_size
from streammix.spec.mixfile import MixFile
from streammix.stages.stage import Pipeline

if TYPE_CHECKING:
    from streammix.mix import Mix
    from streammix.stages.source import Source


class Outline(NamedTuple):
    plan: MixPlan  # its sources are not used
    surveys: dict[str, Survey]
    indexes: dict[str, object]  # each Shards' `index=`
    pipelines: dict[str, Pipeline]
    yields: dict[str, Yield]  # of the sources whose stages were tried, and kept anything


def outline_of_file(mix_file: MixFile) -> Outline:
    options, (weight_schedule, sizes) = mix_file.options, mix_file.weight_schedule()
    plan = MixPlan(
        sources={},
        weight_schedule=weight_schedule,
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
    if not (mix_file.stages or mix_file.joins or sizes or plan.runs_by_totals):  # then torch is not needed
        if plan.default_pad and any(one.get("on_error") == "skip" for one in mix_file.sources.values()):
            plan = replace(plan, pad=False)
        plan, surveys = survey(plan, mix_file.sources)
        return Outline(plan, surveys, indexes, dict.fromkeys(indexes, Pipeline()), {})

    from streammix.sources.agreeing import with_pools
    from streammix.sources.shards import Shards
    from streammix.sources.staged import source_of

    sources = {name: source_of(mix_file.opened(name, Shards, index=False)) for name in indexes}  # which scans nothing
    plan = with_pools(plan, sources, options.get("one_source", False), options.get("by_source", False))
    shards = {name: one | {"index": indexes[name]} for name, one in shard_sources(sources).items()}
    return _outline(plan, sources, shards)


def outline_of(mix: "Mix") -> Outline:
    from streammix.mix import lane_factory_of

    return _outline(lane_factory_of(mix).plan, sources := lane_factory_of(mix).sources, shard_sources(sources))


def _outline(plan: MixPlan, sources: Mapping[str, "Source"], shards: dict[str, dict[str, Any]]) -> Outline:
    from streammix.cli.plan.trial import yield_of

    plan, surveyed = survey(plan, shards)
    surveys = {name: surveyed.get(name) or Survey(plan.sources[name]) for name in sources}
    if not plan.pad and (unknown := [name for name, one in surveys.items() if not one.info.samples]):
        raise ConfigError(f"A pass over {unknown[0]!r} cannot be planned: a Stream does not tell its length.")
    largest = dict(zip(sources, plan.sizes, strict=False))
    yields = {
        name: found
        for name, source in sources.items()
        if plan.batch_length or (name in shards and source.pipeline.has("filter", "many", "packed", "pooled"))
        if (found := yield_of(name, source, plan.batch_length, largest.get(name, math.inf)))
    }
    indexes = {name: one["index"] for name, one in shards.items()}
    return Outline(plan, surveys, indexes, {name: source.pipeline for name, source in sources.items()}, yields)
