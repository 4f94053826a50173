"""A run's repeats, memory and traffic, worked out from the very plan that the mix would follow."""

from msgspec.structs import replace

from streammix.catalog.fetching import PAGE, PAGES_KEPT
from streammix.checkpoint.start import first_state
from streammix.checkpoint.state import SourceState
from streammix.cli.output import Report
from streammix.cli.plan.outline import Outline
from streammix.cli.plan.serving import Draws, Yield
from streammix.cli.plan.survey import Survey, Traffic
from streammix.cli.plan.warnings import cautions
from streammix.mixing.quota import ONE
from streammix.order.layout import BLOCK_STEP
from streammix.order.sizing import chunk_for
from streammix.plan import Topology
from streammix.stages.stage import POOLED_ROWS, Pipeline

_GZIP_READS = 512 << 10  # the least that its decompressor asks for
_BATCHES_IN_FLIGHT = 3  # for each worker: the DataLoader's two, and the one being made
_COSTS = ("lane_memory", "fetched_bytes", "requests", "bytes_per_second", "requests_per_second")


def forecast(outline: Outline, ranks: int, workers: int, steps: int | None, steps_per_second: float) -> Report:
    surveys, topology = outline.surveys, Topology(0, ranks, max(1, workers))
    plan = replace(outline.plan, sources={name: one.info for name, one in surveys.items()})
    state, draws = first_state(plan, topology), Draws(plan, topology, outline.yields)
    steps = steps or draws.epoch
    sources = {
        name: _source(outline, name, state.sources[name], served, ranks * topology.workers, steps_per_second / steps)
        for name, served in draws.served(steps).items()
    }
    totals = {cost: sum(source[cost] for source in sources.values()) for cost in _COSTS}
    varies = bool(plan.sizes or plan.batch_length)
    means = {name: source["served"] / steps / ranks for name, source in sources.items()}
    batch_bytes = sum(
        (means[name] if varies else plan.weight_schedule.largest_share(name))
        * (outline.yields[name].memory if name in outline.yields else one.info.typical)
        for name, one in surveys.items()
    )
    in_flight = round(batch_bytes * _BATCHES_IN_FLIGHT * topology.workers)
    return {
        "ranks": ranks,
        "workers": workers,
        "lanes": state.lanes,
        "batch_size": round(sum(means.values())) if varies else sum(plan.weight_schedule.shares[0]) // ONE,
        "batch_size_varies": varies,
        "epoch_steps": draws.epoch,
        "epoch_estimated": not plan.pad
        or (not plan.steps_per_epoch and any(one.estimated for one in surveys.values())),
        "pad": plan.pad,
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
    info, read = known.info, served / made.items
    costs = _costs(known, state, read, workers, rate) if info.shards else dict.fromkeys(_COSTS, 0)
    items = info.samples * made.items / state.assignment.lanes
    costs["lane_memory"] += round(_pool_memory(pipeline, state, made, items)) if info.shards and served else 0
    return {
        "kind": info.kind if info.shards else "dataset" if info.samples else "stream",
        "sequential": info.whole and not known.row_groups,
        "estimated": known.estimated,
        "shards": info.shards,
        "bytes": info.size,
        "samples": info.samples or None,
        "served": served,
        "items_per_sample": made.items,
        "item_length": made.length or None,
        "passes": read / info.samples if info.samples else None,
        **costs,
    }


def _pool_memory(pipeline: Pipeline, state: SourceState, made: Yield, items: float) -> float:
    """A filling ends with the lane's `items` of a pass."""
    if not (pool := pipeline.pool):
        return 0
    most = max(POOLED_ROWS, pool.least) if pool.rule == "whole=True" else pool.size or pool.least
    if pool.rule in ("sort_by", "group_by") and not pool.size:
        most = max(most, min(pipeline.most_pooled, int(state.assignment.memory.pool_bytes / (made.memory or 1))))
    return min(most, items) * made.memory


def _costs(known: Survey, state: SourceState, served: float, workers: int, runs_per_second: float) -> Report:
    """`served` counts stored samples."""
    info, assignment, lanes = known.info, state.assignment, state.assignment.lanes
    extent = info.samples * info.typical if info.whole or info.density else info.size  # in memory
    passes = served / info.samples
    # A window ends with its lane's share of a pass. A lane stands, on average, half-way through one and holds the next.
    window = min(assignment.memory.window_bytes / extent, max(1 / lanes, 1 / info.samples))
    ahead = 1.5 * window * lanes * bool(served)
    a_pass = _pass_traffic(known, state)
    fetched, steady, memory = passes + ahead, passes, 2 * window * extent
    if state.layout.kind == "counted" and extent <= assignment.memory.window_bytes:
        # Each lane keeps what it has fetched of a source that fits its buffer.
        fetched, steady = min(fetched, lanes * (1 - (1 - 1 / lanes) ** fetched)), 0
        memory = max(memory, fetched / lanes * extent) if lanes > 1 else extent
    requests, steady_requests = fetched * a_pass.requests, steady * a_pass.requests
    if info.kind == "counted" and known.remote_index and not info.whole:
        # Each block needs a page of offsets, of which a lane keeps the most recent.
        pages = info.samples // PAGE + info.shards
        missed = max(0, 1 - PAGES_KEPT / pages)
        requests += min(requests, lanes * min(pages, PAGES_KEPT) + requests * missed)
        steady_requests *= 1 + missed
    if info.kind == "uncounted" and not (info.whole or known.row_groups):
        # A worker asks once of each shard that it meets whether it can be entered.
        requests += workers * info.shards * (1 - (1 - 1 / info.shards) ** (requests / workers))
    amount, steady_amount = fetched * a_pass.bytes, steady * a_pass.bytes
    if (group := state.layout.group) and info.sidecar:
        # Each lane that comes to a group of shards fetches their sidecars, and keeps those of two groups.
        times = min(lanes, 1 + (lanes - 1) * group / info.shards)
        keeps = 2 * group >= info.shards
        total = min(lanes, times * (passes + ahead)) if keeps else times * (passes + ahead)
        total, running = max(total, lanes * group / info.shards * bool(served)), times * steady * (not keeps)
        amount, steady_amount = amount + total * known.sidecars.bytes, steady_amount + running * known.sidecars.bytes
        requests += total * known.sidecars.requests
        steady_requests += running * known.sidecars.requests
        memory += min(2 * group, info.shards) * info.sidecar + memory * (info.added or 0) / info.typical
    return {
        "lane_memory": round(memory),
        "fetched_bytes": round(amount),
        "requests": round(requests),
        "bytes_per_second": steady_amount * runs_per_second,
        "requests_per_second": steady_requests * runs_per_second,
    }


def _pass_traffic(known: Survey, state: SourceState) -> Traffic:
    """What all lanes together fetch in one pass."""
    info, layout, assignment = known.info, state.layout, state.assignment
    if groups := known.row_groups:
        # Lanes that share a row group each read it up to the end of their part.
        shared = info.kind == "counted" or layout.block < (info.section or 0)
        times = 1 + shared * (assignment.lanes - 1) / (2 * groups)
        return Traffic(times * info.size * known.share, times * groups + info.shards)
    if info.whole:
        # Counted lanes read a shard up to the end of their part; uncounted ones that share a shard read all of it.
        sharing = assignment.lanes / info.shards
        times = 1 + (assignment.lanes - 1) / (2 * info.shards) if info.kind == "counted" else max(1, sharing)
        chunk = max(_GZIP_READS, chunk_for(assignment.memory.window_bytes))
        return Traffic(times * info.size, times * (info.size / chunk + info.shards / 2))
    if layout.kind == "counted":
        return Traffic(info.size, info.samples / layout.block + info.shards - 1)
    blocks = max(assignment.lanes, layout.units / layout.slicing.together) if layout.slicing else layout.units
    times = max(1, assignment.lanes / blocks)
    beyond = 2 * info.typical + 4 * BLOCK_STEP  # read past a block's end, to finish its last sample
    beyond = info.typical if info.kind == "counted" else beyond
    return Traffic(times * (info.size + blocks * beyond), times * (blocks + info.shards - 1))
