"""Probe or count a plan's sources: when the mix is made, and again where a run or a service needs them otherwise."""

from collections.abc import Mapping

from msgspec.structs import replace

from streammix.catalog.shardset import ShardSet
from streammix.errors import SampleError, placed
from streammix.order.fairness import USUAL_LANES
from streammix.order.source_info import SourceInfo
from streammix.plan import MixPlan
from streammix.readers.shards import ShardData
from streammix.spec.counting import counted_for_fairness, decide_counting, with_unevenness
from streammix.stages.source import Source


def fair_on(lanes: int, plan: MixPlan, sources: Mapping[str, Source]) -> MixPlan:
    """For a run that begins on more lanes than the mix was planned for. The epoch keeps its length."""
    if lanes <= (plan.lanes or USUAL_LANES):
        return plan
    without_count = {name: one for name, one in shard_sets(sources).items() if not plan.sources[name].samples}
    return with_counted(plan, sources, counted_for_fairness(plan, without_count, lanes))


def with_uncounted_infos(plan: MixPlan, sources: Mapping[str, Source]) -> MixPlan:
    """Fill in the plan's `uncounted`, for those who have only the plan when they meet a state."""
    shards = shard_sets(sources)
    _, (counted_anyway, stated_counts, _) = decide_counting(plan, shards)
    names = [name for name in shards if plan.sources[name].kind == "counted" and name not in counted_anyway]
    infos = {name: replace(sources[name].info(counted=False), samples=stated_counts.get(name, 0)) for name in names}
    return replace(plan, uncounted=infos)


def with_counted(plan: MixPlan, sources: Mapping[str, Source], names: set[str]) -> MixPlan:
    counted = {name: source_info(plan, name, sources[name], counted=True) for name in sources if name in names}
    return replace(plan, sources=plan.sources | counted)


def source_info(plan: MixPlan, name: str, source: Source, counted: bool) -> SourceInfo:
    with placed(name):
        info = source.info(counted)
        if isinstance(source.data, ShardData):
            info = with_unevenness(plan, name, source.data.shards, info)
    if counted and not info.samples:
        raise SampleError(
            f"{name}: there is no sound sample in {source.data}. `streammix check` tells what the shards hold."
        )
    if not plan.pad:  # the step does not tell where the source ended
        info = replace(info, computable=False)
    return info


def shard_sets(sources: Mapping[str, Source]) -> dict[str, ShardSet]:
    return {name: source.data.shards for name, source in sources.items() if isinstance(source.data, ShardData)}
