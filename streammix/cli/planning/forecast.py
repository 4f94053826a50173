"""A run's repeats, memory and traffic, worked out from the very plan that the mix would follow."""

from typing import NamedTuple

from msgspec.structs import replace

from streammix.catalog.fetching import PAGE, PAGES_KEPT
from streammix.cli.common.output import Report, figure, size
from streammix.cli.planning.outline import Outline
from streammix.cli.planning.survey import Survey
from streammix.plan.blueprint import Topology
from streammix.plan.layout import BLOCK_STEP, LARGEST_SCAN, Facts, chunk_for
from streammix.plan.quota import ONE, Quota
from streammix.plan.state import SourceState

_HEAVY_PASSES = 4
_GZIP_READS = 512 << 10  # the least that its decompressor asks for
_BATCHES_IN_FLIGHT = 3  # for each worker: the DataLoader's two, and the one being made
_COSTS = ("lane_memory", "fetched_bytes", "requests", "bytes_per_second", "requests_per_second")


class _Traffic(NamedTuple):
    bytes: float
    requests: float


def forecast(outline: Outline, ranks: int, workers: int, steps: int | None, steps_per_second: float) -> Report:
    surveys, pad = outline.surveys, outline.blueprint.pad
    # A pass without padding takes about the steps of one with it.
    blueprint = replace(outline.blueprint, sources={name: one.facts for name, one in surveys.items()}, pad=True)
    topology = Topology(0, ranks, max(1, workers))
    state, epoch = blueprint.start(topology), blueprint.epoch_length(topology)
    steps = steps or epoch

    def served(name: str) -> int:
        quota, most = Quota(state.sources[name].deal.spans, state.lanes), surveys[name].facts.samples
        if pad:
            return quota.total(steps * ranks)
        return steps // epoch * min(most, quota.total(epoch * ranks)) + min(most, quota.total(steps % epoch * ranks))

    sources = {
        name: _source(one, state.sources[name], served(name), ranks * topology.workers, steps_per_second / steps)
        for name, one in surveys.items()
    }
    totals = {cost: sum(source[cost] for source in sources.values()) for cost in _COSTS}
    lane_memory = totals["lane_memory"]
    batch_bytes = sum(blueprint.recipe.largest_share(name) * one.facts.typical for name, one in surveys.items())
    return {
        "ranks": ranks,
        "workers": workers,
        "lanes": state.lanes,
        "batch_size": sum(blueprint.recipe.shares[0]) // ONE,
        "epoch_steps": epoch,
        "epoch_estimated": not pad
        or (not blueprint.steps_per_epoch and any(one.estimated for one in surveys.values())),
        "pad": pad,
        "steps": steps,
        "epochs": steps / epoch,
        "steps_per_second": steps_per_second,
        "rank_memory": lane_memory * state.lanes // ranks + round(batch_bytes * _BATCHES_IN_FLIGHT * topology.workers),
        **totals,
        "sources": sources,
        "warnings": _warnings(outline, sources, state.lanes),
    }


def _source(known: Survey, state: SourceState, served: int, workers: int, runs_per_second: float) -> Report:
    facts = known.facts
    return {
        "kind": facts.kind if facts.shards else "dataset" if facts.samples else "stream",
        "sequential": facts.whole,
        "estimated": known.estimated,
        "shards": facts.shards,
        "bytes": facts.size,
        "samples": facts.samples or None,
        "served": served,
        "passes": served / facts.samples if facts.samples else None,
        **(_costs(known, state, served, workers, runs_per_second) if facts.shards else dict.fromkeys(_COSTS, 0)),
    }


def _costs(known: Survey, state: SourceState, served: int, workers: int, runs_per_second: float) -> Report:
    facts, deal, lanes = known.facts, state.deal, state.deal.lanes
    extent = facts.samples * facts.typical if facts.whole else facts.size  # after decompression
    passes = served / facts.samples
    # A window ends with its lane's share of a pass. A lane stands, on average, half-way through one and holds the next.
    window = min(deal.budget / extent, max(1 / lanes, 1 / facts.samples))
    ahead = 1.5 * window * lanes * bool(served)
    a_pass = _pass_traffic(facts, state)
    fetched, steady, memory = passes + ahead, passes, 2 * window * extent
    if facts.kind == "counted" and extent <= deal.budget:
        # Each lane keeps what it has fetched of a source that fits its buffer.
        fetched, steady = min(fetched, lanes * (1 - (1 - 1 / lanes) ** fetched)), 0
        memory = max(memory, fetched / lanes * extent) if lanes > 1 else extent
    requests, steady_requests = fetched * a_pass.requests, steady * a_pass.requests
    if facts.kind == "counted" and known.remote_index and not facts.whole:
        # Each block needs a page of offsets, of which a lane keeps the most recent.
        pages = facts.samples // PAGE + facts.shards
        missed = max(0, 1 - PAGES_KEPT / pages)
        requests += min(requests, lanes * min(pages, PAGES_KEPT) + requests * missed)
        steady_requests *= 1 + missed
    if facts.kind == "uncounted" and not facts.whole:
        # A worker asks once of each shard that it meets whether it can be entered.
        requests += workers * facts.shards * (1 - (1 - 1 / facts.shards) ** (requests / workers))
    return {
        "lane_memory": round(memory),
        "fetched_bytes": round(fetched * a_pass.bytes),
        "requests": round(requests),
        "bytes_per_second": steady * a_pass.bytes * runs_per_second,
        "requests_per_second": steady_requests * runs_per_second,
    }


def _pass_traffic(facts: Facts, state: SourceState) -> _Traffic:
    """What all lanes together fetch in one pass."""
    layout, deal = state.layout, state.deal
    if facts.whole:
        # Counted lanes read a shard up to the end of their part; uncounted ones that share a shard read all of it.
        sharing = deal.lanes / facts.shards
        times = 1 + (deal.lanes - 1) / (2 * facts.shards) if facts.kind == "counted" else max(1, sharing)
        chunk = max(_GZIP_READS, chunk_for(deal.budget))
        return _Traffic(times * facts.size, times * (facts.size / chunk + facts.shards / 2))
    if facts.kind == "counted":
        return _Traffic(facts.size, facts.samples / layout.block + facts.shards - 1)
    times = max(1, deal.lanes / layout.units)
    beyond = 2 * facts.typical + 4 * BLOCK_STEP  # read past a block's end, to finish its last sample
    return _Traffic(times * (facts.size + layout.units * beyond), times * (layout.units + facts.shards - 1))


def _warnings(outline: Outline, sources: dict[str, Report], lanes: int) -> list[str]:
    warnings, surveys = [], outline.surveys
    for name, source in sources.items():
        if not source["shards"]:
            warnings.append(f"{name} is not a Shards, so its memory and traffic are not in these figures.")
        if name in outline.joined:
            warnings.append(f"The shards that are joined to {name} are not in these figures.")
        if name in outline.recounted:
            warnings.append(
                f"The figures take each stored sample of {name} for one that is served, but its stages filter, cut or "
                "pack. `streammix bench` tells what it really fetches."
            )
        elif (source["passes"] or 0) > _HEAVY_PASSES:
            warnings.append(
                f"Each sample of {name} is served about {figure(source['passes'])} times. If that is not meant, lower "
                "its share, add data or train for fewer steps."
            )
        if not source["served"]:
            warnings.append(f"{name} serves no sample in these steps.")
        if source["sequential"] and source["shards"] < lanes:
            warnings.append(
                f"{name} has {source['shards']:,} shard(s) that are read front to back, for {lanes:,} lanes, so their "
                "bytes are fetched several times. `streammix shard` writes them again as plain tars."
            )
    if outline.blueprint.pad and not outline.blueprint.steps_per_epoch:
        remedy = "pad = false" if outline.blueprint.until == "once" else "steps_per_epoch"
        unasked = sum(surveys[name].to_scan for name, index in outline.indexes.items() if not index)
        if never := [name for name, index in outline.indexes.items() if index is False]:
            warnings.append(f"The mix will refuse to start: {never[0]} has index = false. Set {remedy}.")
        elif unasked > LARGEST_SCAN:
            warnings.append(
                f"The mix will refuse to start: the epoch's length needs a scan of {size(unasked)}. Set "
                f"{remedy}, or run `streammix index`."
            )
            return warnings
    if to_scan := sum(one.to_scan for one in surveys.values() if one.facts.kind == "counted"):
        warnings.append(
            f"Before its first batch, each machine will scan {size(to_scan)} to count samples. `streammix index` does "
            "that once for all."
        )
    return warnings
