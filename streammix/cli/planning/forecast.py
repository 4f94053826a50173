"""A run's repeats, memory and traffic, worked out from the very plan that the mix would follow."""

from msgspec.structs import replace

from streammix.catalog.fetching import PAGE, PAGES_KEPT
from streammix.cli.common.output import Report
from streammix.cli.planning.cautions import cautions
from streammix.cli.planning.draws import Draws, Yield
from streammix.cli.planning.outline import Outline
from streammix.cli.planning.survey import Survey, Traffic
from streammix.pipeline.stage import POOLED_ROWS, Pipeline
from streammix.plan.blueprint import Topology
from streammix.plan.layout import BLOCK_STEP, chunk_for
from streammix.plan.quota import ONE
from streammix.plan.state import SourceState

_GZIP_READS = 512 << 10  # the least that its decompressor asks for
_BATCHES_IN_FLIGHT = 3  # for each worker: the DataLoader's two, and the one being made
_COSTS = ("lane_memory", "fetched_bytes", "requests", "bytes_per_second", "requests_per_second")


def forecast(outline: Outline, ranks: int, workers: int, steps: int | None, steps_per_second: float) -> Report:
    surveys, topology = outline.surveys, Topology(0, ranks, max(1, workers))
    blueprint = replace(outline.blueprint, sources={name: one.facts for name, one in surveys.items()})
    state, draws = blueprint.start(topology), Draws(blueprint, topology, outline.yields)
    steps = steps or draws.epoch
    sources = {
        name: _source(outline, name, state.sources[name], served, ranks * topology.workers, steps_per_second / steps)
        for name, served in draws.served(steps).items()
    }
    totals = {cost: sum(source[cost] for source in sources.values()) for cost in _COSTS}
    varies = bool(blueprint.sizes or blueprint.batch_length)
    means = {name: source["served"] / steps / ranks for name, source in sources.items()}
    batch_bytes = sum(
        (means[name] if varies else blueprint.recipe.largest_share(name))
        * (outline.yields[name].memory if name in outline.yields else one.facts.typical)
        for name, one in surveys.items()
    )
    in_flight = round(batch_bytes * _BATCHES_IN_FLIGHT * topology.workers)
    return {
        "ranks": ranks,
        "workers": workers,
        "lanes": state.lanes,
        "batch_size": round(sum(means.values())) if varies else sum(blueprint.recipe.shares[0]) // ONE,
        "batch_size_varies": varies,
        "epoch_steps": draws.epoch,
        "epoch_estimated": not blueprint.pad
        or (not blueprint.steps_per_epoch and any(one.estimated for one in surveys.values())),
        "pad": blueprint.pad,
        "steps": steps,
        "epochs": steps / draws.epoch,
        "steps_per_second": steps_per_second,
        "rank_memory": totals["lane_memory"] * state.lanes // ranks + in_flight,
        **totals,
        "sources": sources,
        "warnings": cautions(outline, sources, state),
    }


def _source(outline: Outline, name: str, state: SourceState, served: int, workers: int, rate: float) -> Report:
    """`rate` is the share of the run that passes in a second."""
    known, pipeline, made = outline.surveys[name], outline.pipelines[name], outline.yields.get(name, Yield())
    facts, read = known.facts, served / made.items
    costs = _costs(known, state, read, workers, rate) if facts.shards else dict.fromkeys(_COSTS, 0)
    items = facts.samples * made.items / state.deal.lanes
    costs["lane_memory"] += round(_pool_memory(pipeline, state, made, items)) if facts.shards and served else 0
    return {
        "kind": facts.kind if facts.shards else "dataset" if facts.samples else "stream",
        "sequential": facts.whole and not known.row_groups,
        "estimated": known.estimated,
        "shards": facts.shards,
        "bytes": facts.size,
        "samples": facts.samples or None,
        "served": served,
        "items_per_sample": made.items,
        "item_length": made.length or None,
        "passes": read / facts.samples if facts.samples else None,
        **costs,
    }


def _pool_memory(pipeline: Pipeline, state: SourceState, made: Yield, items: float) -> float:
    """A filling ends with the lane's `items` of a pass."""
    if not (pool := pipeline.pool):
        return 0
    most = max(POOLED_ROWS, pool.least) if pool.rule == "whole=True" else pool.size or pool.least
    if pool.rule in ("sort_by", "group_by") and not pool.size:
        most = max(most, min(pipeline.most_pooled, int(state.deal.room / (made.memory or 1))))
    return min(most, items) * made.memory


def _costs(known: Survey, state: SourceState, served: float, workers: int, runs_per_second: float) -> Report:
    """`served` counts stored samples."""
    facts, deal, lanes = known.facts, state.deal, state.deal.lanes
    extent = facts.samples * facts.typical if facts.whole or facts.density else facts.size  # in memory
    passes = served / facts.samples
    # A window ends with its lane's share of a pass. A lane stands, on average, half-way through one and holds the next.
    window = min(deal.budget / extent, max(1 / lanes, 1 / facts.samples))
    ahead = 1.5 * window * lanes * bool(served)
    a_pass = _pass_traffic(known, state)
    fetched, steady, memory = passes + ahead, passes, 2 * window * extent
    if state.layout.kind == "counted" and extent <= deal.budget:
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
    if facts.kind == "uncounted" and not (facts.whole or known.row_groups):
        # A worker asks once of each shard that it meets whether it can be entered.
        requests += workers * facts.shards * (1 - (1 - 1 / facts.shards) ** (requests / workers))
    amount, steady_amount = fetched * a_pass.bytes, steady * a_pass.bytes
    if (group := state.layout.group) and facts.twin:
        # Each lane that comes to a group of shards fetches their twins, and keeps those of two groups.
        times = min(lanes, 1 + (lanes - 1) * group / facts.shards)
        keeps = 2 * group >= facts.shards
        total = min(lanes, times * (passes + ahead)) if keeps else times * (passes + ahead)
        total, running = max(total, lanes * group / facts.shards * bool(served)), times * steady * (not keeps)
        amount, steady_amount = amount + total * known.twins.bytes, steady_amount + running * known.twins.bytes
        requests += total * known.twins.requests
        steady_requests += running * known.twins.requests
        memory += min(2 * group, facts.shards) * facts.twin + memory * (facts.added or 0) / facts.typical
    return {
        "lane_memory": round(memory),
        "fetched_bytes": round(amount),
        "requests": round(requests),
        "bytes_per_second": steady_amount * runs_per_second,
        "requests_per_second": steady_requests * runs_per_second,
    }


def _pass_traffic(known: Survey, state: SourceState) -> Traffic:
    """What all lanes together fetch in one pass."""
    facts, layout, deal = known.facts, state.layout, state.deal
    if groups := known.row_groups:
        # Lanes that share a row group each read it up to the end of their part.
        shared = facts.kind == "counted" or layout.block < (facts.section or 0)
        times = 1 + shared * (deal.lanes - 1) / (2 * groups)
        return Traffic(times * facts.size * known.share, times * groups + facts.shards)
    if facts.whole:
        # Counted lanes read a shard up to the end of their part; uncounted ones that share a shard read all of it.
        sharing = deal.lanes / facts.shards
        times = 1 + (deal.lanes - 1) / (2 * facts.shards) if facts.kind == "counted" else max(1, sharing)
        chunk = max(_GZIP_READS, chunk_for(deal.budget))
        return Traffic(times * facts.size, times * (facts.size / chunk + facts.shards / 2))
    if layout.kind == "counted":
        return Traffic(facts.size, facts.samples / layout.block + facts.shards - 1)
    blocks = max(deal.lanes, layout.units / layout.slicing.together) if layout.slicing else layout.units
    times = max(1, deal.lanes / blocks)
    beyond = 2 * facts.typical + 4 * BLOCK_STEP  # read past a block's end, to finish its last sample
    beyond = facts.typical if facts.kind == "counted" else beyond
    return Traffic(times * (facts.size + blocks * beyond), times * (blocks + facts.shards - 1))
