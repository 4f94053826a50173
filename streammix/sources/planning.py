"""Plan a mix of real sources: tell spec/ what it must know of them, then probe or count each one."""

from collections.abc import Mapping

from msgspec.structs import replace

from streammix.catalog.fair_counting import has_index_beside
from streammix.errors import ConfigError
from streammix.order.fairness import USUAL_LANES
from streammix.order.source_info import SourceInfo
from streammix.plan import MixPlan
from streammix.readers.shards import ShardData
from streammix.readers.stream import StreamData
from streammix.runtime.source_infos import shard_sets, source_info, with_counted
from streammix.spec.counting import (
    PROBES_AT_ONCE,
    counted_cheaply,
    counted_for_fairness,
    decide_counting,
    needs_length,
)
from streammix.spec.planning import SourceTraits
from streammix.stages.prefilter import prefilter_stages
from streammix.stages.source import Source
from streammix.storage.store import concurrently


def traits_of(sources: Mapping[str, Source]) -> dict[str, SourceTraits]:
    return {name: _traits(source) for name, source in sources.items()}


def _traits(source: Source) -> SourceTraits:
    pipeline = source.pipeline
    keeps_count = pipeline.keeps_count and not isinstance(source.data, StreamData)
    recuts_shards = pipeline.recuts and isinstance(source.data, ShardData)
    has_count = not (pipeline.recuts or isinstance(source.data, StreamData))
    pool = pipeline.pool
    if pool is None:
        return SourceTraits(keeps_count, recuts_shards, has_count, fraction=pipeline.fraction)
    return SourceTraits(
        keeps_count, recuts_shards, has_count, pool.rule, pool.size, pipeline.most_pooled, pipeline.fraction
    )


def with_source_infos(plan: MixPlan, sources: Mapping[str, Source]) -> MixPlan:
    """Fill in the plan's `sources`. This reads from the storage, and may scan shards to count their samples."""
    plan, (counted, stated_counts, refused_bytes) = decide_counting(plan, shard_sets(sources))
    plan = replace(plan, targets=_targets_of(sources), may_end_early=_may_end_early(plan, sources))
    if needs_length(plan):
        _check_length_can_be_derived(sources, refused_bytes)
    if plan.pads_until_all_end:
        _check_marks_can_come_last(sources)
    shards = shard_sets(sources)
    counted |= {name for name in shards if name not in counted and reads_less_by_index(sources[name])}
    counted |= counted_cheaply(plan, {name: one for name, one in shards.items() if name not in counted})

    def info_of(name: str) -> SourceInfo:
        info = source_info(plan, name, sources[name], name in counted)
        if name in counted:
            return info
        return replace(info, samples=stated_counts.get(name, info.samples))

    # A source keeps its probe, so the second call for it is free.
    concurrently(info_of, [name for name in sources if name not in counted], PROBES_AT_ONCE)
    plan = replace(plan, sources={name: info_of(name) for name in sources})
    return with_counted(plan, sources, counted_for_fairness(plan, shards, plan.lanes or USUAL_LANES))


def reads_less_by_index(source: Source) -> bool:
    """Whether an index beside its shards would spare it samples that it rejects, or hops over lazy files."""
    if not isinstance(source.data, ShardData):
        return False
    shards = source.data.shards
    reads_parts = bool(shards.format.lazy or prefilter_stages(source))
    return reads_parts and shards.index_option is None and shards.format.has_table and has_index_beside(shards)


def _targets_of(sources: Mapping[str, Source]) -> dict[str, str]:
    targets = {name: source.data.targets for name, source in sources.items()}
    for name, source in sources.items():
        for stage in source.pipeline.stages:
            if stage.kind == "packed":
                targets[name] = stage.settings.targets
    return {name: field for name, field in targets.items() if field is not None}


def _may_end_early(plan: MixPlan, sources: Mapping[str, Source]) -> bool:
    if plan.until != "once" or plan.default_pad or not plan.pad:
        return False
    weights = plan.weight_schedule
    last_shares = zip(weights.names, weights.shares[-1], strict=True)
    # A source that the schedule leaves out in the end might never be seen to end.
    is_asked_to_its_end = all(share or not weights.largest_share(name) for name, share in last_shares)
    pipelines = [source.pipeline for source in sources.values()]
    has_filter = any(pipeline.has("filter") for pipeline in pipelines)
    return has_filter and is_asked_to_its_end and not any(pipeline.names_pad for pipeline in pipelines)


def _check_marks_can_come_last(sources: Mapping[str, Source]) -> None:
    for name, source in sources.items():
        if source.pipeline.names_pad:
            raise ConfigError(
                f"The to_tuple of {name!r} names __pad__, but in a pass whose steps are not known beforehand the "
                "samples are marked after all their stages. Leave it out: the mark becomes each tuple's last item."
            )


def _check_length_can_be_derived(sources: Mapping[str, Source], refused_bytes: int) -> None:
    for name, source in sources.items():
        if not _can_be_counted(source):
            raise ConfigError(
                f"The epoch's length cannot be derived from {name!r}, since streams, flat_map, packed rows and "
                "index=False have no count. Pass steps_per_epoch=."
            )
    if refused_bytes:
        raise ConfigError(
            f"The epoch's length needs the number of samples, and counting them would scan {refused_bytes / 1e9:,.0f}"
            " GB. Pass steps_per_epoch=, or index=True to scan anyway, or run `streammix index` once."
        )


def _can_be_counted(source: Source) -> bool:
    if source.pipeline.recuts or isinstance(source.data, StreamData):
        return False
    if isinstance(source.data, ShardData):
        return source.data.shards.index_option is not False
    return True
