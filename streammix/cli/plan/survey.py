"""Learn what planning needs of each source: exactly where that is cheap, and from a few places where it is not."""

from collections.abc import Mapping
from typing import NamedTuple

from msgspec.structs import replace

from streammix.catalog.lengths import COUNTED_FREELY, cost_of_scan
from streammix.catalog.shardset import ShardSet
from streammix.catalog.unevenness import mean_density
from streammix.cli.shard_sources import ShardSource
from streammix.errors import SampleError, placed
from streammix.order.fairness import USUAL_LANES
from streammix.order.source_info import SourceInfo
from streammix.plan import MixPlan
from streammix.spec.counting import counted_cheaply, counted_for_fairness, decide_counting, with_unevenness
from streammix.storage.files import is_local
from streammix.storage.store import Store


class Traffic(NamedTuple):
    bytes: float = 0
    requests: float = 0


class Survey(NamedTuple):
    info: SourceInfo  # as the mix will see it, but always with `samples`
    shards: ShardSet | None = None
    estimated: bool = False
    to_scan: int = 0  # the bytes that counting would read
    remote_index: bool = False
    row_groups: int = 0  # of Parquet, with small ones taken together
    column_share: float = 1  # of the bytes, that the asked columns take
    sidecars: Traffic = Traffic()  # to read each of them once
    if_counted: "Survey | None" = None  # of an uncounted source that a run may count, to make its passes fair


def survey(plan: MixPlan, sources: Mapping[str, ShardSource]) -> tuple[MixPlan, dict[str, Survey]]:
    """The plan comes back as `decide_counting` leaves it."""
    shard_sets = {name: one.shards for name, one in sources.items()}
    plan, (counted, stated_counts, _) = decide_counting(plan, shard_sets)
    counted |= counted_cheaply(plan, {name: one for name, one in shard_sets.items() if name not in counted})
    surveys = {}
    scan_budget = COUNTED_FREELY  # the smallest sources get it
    for name in sorted(sources, key=lambda name: sources[name].shards.size):
        shards = sources[name].shards
        with placed(name), Store(shards.access) as store:
            index_builder = shards.index_builder(store)
            to_scan = index_builder.bytes_to_scan
            exact = to_scan <= scan_budget
            if exact:
                scan_budget -= to_scan
            remote_index = index_builder.is_published and not is_local(index_builder.published.url)
            found = _survey_shards(plan, name, sources[name], store, exact, counted=name in counted)
            if name not in counted and shards.index_option is None:
                other = _survey_shards(plan, name, sources[name], store, exact, counted=True)
                found = found._replace(if_counted=_with_index(other, to_scan, remote_index))
            if name in stated_counts and name not in counted:
                found = found._replace(info=replace(found.info, samples=stated_counts[name]))
                to_scan = 0
            surveys[name] = _with_index(found, to_scan, remote_index)
    return plan, {name: surveys[name] for name in sources}


def surveys_on(lanes: int, plan: MixPlan, surveys: Mapping[str, Survey]) -> dict[str, Survey]:
    """With the sources counted that would otherwise be unfair in a run on so many lanes."""
    plan = replace(plan, sources={name: found.info for name, found in surveys.items()})
    shards = {name: found.shards for name, found in surveys.items() if found.shards and found.if_counted}
    counted = counted_for_fairness(plan, shards, plan.lanes or max(lanes, USUAL_LANES))
    replaced = {name: found.if_counted for name, found in surveys.items() if name in counted and found.if_counted}
    return dict(surveys) | replaced


def _with_index(found: Survey, to_scan: int, remote_index: bool) -> Survey:
    if found.estimated and found.shards:
        found = found._replace(to_scan=cost_of_scan(found.shards, to_scan))
    return found._replace(remote_index=remote_index)


def _with_sidecars(found: Survey, source: ShardSource) -> Survey:
    info = found.info
    traffic = Traffic()
    for join in source.joins:
        sidecars = join.sidecars.shards
        with Store(sidecars.access) as store:
            size = sidecars.size * sidecars.format.asked_share(store, sidecars.files[0])
        info = join.sidecars.added_to(info)
        traffic = Traffic(traffic.bytes + size, traffic.requests + len(sidecars.files))
    return found._replace(info=info, sidecars=traffic)


def _survey_shards(plan: MixPlan, name: str, source: ShardSource, store: Store, exact: bool, counted: bool) -> Survey:
    """`exact` has the samples counted now. `counted` tells whether the mix itself will count them."""
    shards = source.shards
    if exact:
        samples = shards.index(publish=False).samples
    else:
        samples = round(shards.size * mean_density(shards.places))
    info = shards.info(exact and counted, skips=source.skips, shuffle=True)
    if not samples:
        raise SampleError(f"no sound sample was found in {shards}. `streammix check` tells what the shards hold.")
    if exact or not counted:
        info = with_unevenness(plan, name, shards, info)

    if counted and info.lazy:  # only without an index is it read front to back
        info = replace(info, whole=False)
    is_plain_tar = not (info.whole or info.lazy or shards.format.has_rows)
    if counted and not exact and is_plain_tar:  # the mix will know the mean size, not only a probe's
        info = replace(info, typical=-(-shards.size // samples))
    info = replace(info, kind="counted" if counted else "uncounted", samples=samples)
    row_groups = _row_groups(shards, info)
    if row_groups and counted:
        info = replace(info, whole=True, sections=row_groups)
    column_share = shards.format.asked_share(store, shards.files[0])
    return _with_sidecars(Survey(info, shards, not exact, row_groups=row_groups, column_share=column_share), source)


def _row_groups(shards: ShardSet, info: SourceInfo) -> int:
    if shards.format.has_table:  # its samples are found by their offsets
        return 0
    return info.sections or round(shards.size / (info.section or shards.size))
