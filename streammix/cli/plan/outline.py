"""What a forecast starts from, whether the mix is written in a file or built in Python."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from streammix.cli.plan.serving import StageYield
from streammix.cli.plan.survey import Survey, survey
from streammix.cli.shard_sources import ShardSource, TokenSource, shard_sources_among, token_sources_among
from streammix.errors import ConfigError, placed
from streammix.plan import MixPlan
from streammix.spec.mixfile import MixFile
from streammix.spec.planning import SourceTraits, build_plan
from streammix.stages.stage import Pipeline

if TYPE_CHECKING:
    from streammix.mix import Mix
    from streammix.stages.source import Source


class Outline(NamedTuple):
    plan: MixPlan  # the surveys stand in for its `sources`
    surveys: dict[str, Survey]
    index_options: dict[str, object]  # each Shards' `index=`
    pipelines: dict[str, Pipeline]
    yields: dict[str, StageYield]  # of the sources whose stages were tried, and kept anything


def outline_of_file(mix_file: MixFile) -> Outline:
    """Unlike `Mix.from_file`, it never scans a large source."""
    if mix_file.stages or mix_file.joins:
        return _outline_of_file_with_stages(mix_file)

    # Without stages there is nothing to try, so torch need not load.
    traits = {
        name: SourceTraits(keeps_count=arguments.get("on_error") != "skip")
        for name, arguments in mix_file.sources.items()
    }
    plan = build_plan(mix_file.spec(), traits)
    shard_sources = {}
    token_sources = {}
    for name, arguments in mix_file.sources.items():
        with placed(name):
            if name in mix_file.token_sources:
                token_sources[name] = TokenSource.from_arguments(arguments)
            else:
                shard_sources[name] = ShardSource.from_arguments(arguments)
    plan, surveyed = survey(plan, shard_sources)
    surveyed |= _token_surveys(token_sources)
    surveys = {name: surveyed[name] for name in mix_file.sources}
    return Outline(plan, surveys, _index_options(shard_sources), dict.fromkeys(surveys, Pipeline()), {})


def _outline_of_file_with_stages(mix_file: MixFile) -> Outline:
    from streammix.sources.from_file import open_source
    from streammix.sources.planning import traits_of
    from streammix.sources.staged import source_of

    # Shards(index=True) would scan at once, so each source gets its index= back only for the survey.
    sources = {name: source_of(open_source(mix_file, name, index=False)) for name in mix_file.sources}
    shard_sources = {
        name: source.with_index(mix_file.sources[name].get("index"))
        for name, source in shard_sources_among(sources).items()
    }
    return _outline(build_plan(mix_file.spec(), traits_of(sources)), sources, shard_sources)


def outline_of_mix(mix: "Mix") -> Outline:
    from streammix.mix import lane_factory_of

    lane_factory = lane_factory_of(mix)
    return _outline(lane_factory.plan, lane_factory.sources, shard_sources_among(lane_factory.sources))


def _outline(plan: MixPlan, sources: Mapping[str, "Source"], shard_sources: Mapping[str, ShardSource]) -> Outline:
    from streammix.cli.plan.trial import try_stages

    plan, surveyed = survey(plan, shard_sources)
    surveyed |= _token_surveys(token_sources_among(sources))
    surveys = {name: surveyed.get(name) or Survey(plan.sources[name]) for name in sources}
    for name, found in surveys.items():
        if not plan.pad and not found.info.samples:
            raise ConfigError(f"A pass over {name!r} cannot be planned: a Stream does not tell its length.")

    largest_batches = dict(zip(sources, plan.sizes, strict=False))
    yields = {}
    for name, source in sources.items():
        stages_matter = name in surveyed and source.pipeline.has("filter", "many", "packed", "pooled")
        if stages_matter or plan.batch_length:
            stage_yield = try_stages(name, source, plan.batch_length, largest_batches.get(name, math.inf))
            if stage_yield is not None:
                yields[name] = stage_yield
    pipelines = {name: source.pipeline for name, source in sources.items()}
    return Outline(plan, surveys, _index_options(shard_sources), pipelines, yields)


def _token_surveys(token_sources: Mapping[str, TokenSource]) -> dict[str, Survey]:
    return {name: Survey(source.files.info(shuffle=True)) for name, source in token_sources.items()}


def _index_options(shard_sources: Mapping[str, ShardSource]) -> dict[str, object]:
    return {name: source.shards.index_option for name, source in shard_sources.items()}
