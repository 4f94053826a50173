"""A model of one source's memory and traffic, from the way that its lanes will read it."""

from dataclasses import dataclass

from streammix.catalog.fetching import PAGE, PAGES_KEPT
from streammix.checkpoint.state import SourceState
from streammix.cli.plan.serving import StageYield
from streammix.cli.plan.survey import Survey, Traffic
from streammix.order.layout import BLOCK_STEP
from streammix.order.sizing import chunk_for
from streammix.stages.stage import FEWEST_POOLED_ROWS, POOLED_ROWS, Pipeline

_GZIP_READS = 512 << 10  # the least that its decompressor asks for


@dataclass
class Costs:
    """The traffic is that of all ranks over the whole run. Its steady part leaves out what is fetched only at first."""

    lane_memory: float = 0
    bytes: float = 0
    requests: float = 0
    steady_bytes: float = 0
    steady_requests: float = 0


def reading_costs(survey: Survey, state: SourceState, samples_read: float, workers: int) -> Costs:
    info = survey.info
    lanes = state.assignment.lanes
    window_bytes = state.assignment.memory.window_bytes
    size_in_memory = info.samples * info.typical if info.whole or info.density or info.lazy else info.size

    # These are all in passes over the source. A window ends with its lane's share of a pass. A lane stands, on average,
    # half-way through one window and holds the next.
    window = min(window_bytes / size_in_memory, max(1 / lanes, 1 / info.samples))
    steady_passes = samples_read / info.samples
    read_passes = steady_passes
    if samples_read:
        read_passes += 1.5 * window * lanes
    fetched_passes = read_passes

    memory = 2 * window * size_in_memory
    if state.layout.kind == "counted" and size_in_memory <= window_bytes and not info.lazy:
        # Each lane keeps what it has fetched of a source that fits its buffer.
        fetched_passes = min(read_passes, _distinct(read_passes, among=lanes))
        steady_passes = 0
        memory = max(memory, fetched_passes / lanes * size_in_memory) if lanes > 1 else size_in_memory

    one_pass = _traffic_of_a_pass(survey, state)
    costs = Costs(
        lane_memory=memory,
        bytes=fetched_passes * one_pass.bytes,
        requests=fetched_passes * one_pass.requests,
        steady_bytes=steady_passes * one_pass.bytes,
        steady_requests=steady_passes * one_pass.requests,
    )
    if info.kind == "counted" and survey.remote_index and not info.whole:
        _add_index_pages(costs, survey, lanes)
    if info.kind == "uncounted" and not (info.whole or survey.row_groups):
        # A worker asks once of each shard that it meets whether it can be entered.
        costs.requests += workers * _distinct(costs.requests / workers, among=info.shards)
    _add_sidecars(costs, survey, state, read_passes, steady_passes)
    return costs


def pool_memory(pipeline: Pipeline, state: SourceState, stage_yield: StageYield, samples: int) -> float:
    pool = pipeline.pool
    if pool is None:
        return 0
    fitting = int(state.assignment.memory.pool_bytes / (stage_yield.memory or 1))
    capacity = pool.size or pool.least
    if pool.rule == "whole=True":
        rows = POOLED_ROWS
        if pipeline.stages[pipeline.pool_place - 1].settings.keep:
            rows = max(FEWEST_POOLED_ROWS, min(rows, fitting))
        capacity = max(rows, pool.least)
    is_sized_by_memory = pool.rule in ("sort_by", "group_by") and not pool.size
    if is_sized_by_memory:
        capacity = max(capacity, min(pipeline.most_pooled, fitting))
    lane_items = samples * stage_yield.items / state.assignment.lanes  # a pool never holds more than one pass
    return min(capacity, lane_items) * stage_yield.memory


def _distinct(picks: float, among: int) -> float:
    """How many different things are expected in so many random picks."""
    return float(among * (1 - (1 - 1 / among) ** picks))


def _add_index_pages(costs: Costs, survey: Survey, lanes: int) -> None:
    """Each block needs a page of offsets, of which a lane keeps the most recent."""
    pages = survey.info.samples // PAGE + survey.info.shards
    miss_rate = max(0, 1 - PAGES_KEPT / pages)
    costs.requests += min(costs.requests, lanes * min(pages, PAGES_KEPT) + costs.requests * miss_rate)
    costs.steady_requests *= 1 + miss_rate


def _add_sidecars(costs: Costs, survey: Survey, state: SourceState, read_passes: float, steady_passes: float) -> None:
    """Each lane that comes to a group of shards fetches their sidecars, and keeps those of two groups."""
    info = survey.info
    group = state.layout.group
    if not (group and info.sidecar):
        return
    lanes = state.assignment.lanes
    fetches_in_a_pass = min(lanes, 1 + (lanes - 1) * group / info.shards)
    fetches = fetches_in_a_pass * read_passes
    steady_fetches = fetches_in_a_pass * steady_passes
    lanes_keep_all = 2 * group >= info.shards
    if lanes_keep_all:
        fetches = min(lanes, fetches)
        steady_fetches = 0
    if read_passes:  # every lane needs its first group
        fetches = max(fetches, lanes * group / info.shards)

    costs.bytes += fetches * survey.sidecars.bytes
    costs.requests += fetches * survey.sidecars.requests
    costs.steady_bytes += steady_fetches * survey.sidecars.bytes
    costs.steady_requests += steady_fetches * survey.sidecars.requests
    joined_fields = costs.lane_memory * (info.added or 0) / info.typical
    costs.lane_memory += min(2 * group, info.shards) * info.sidecar + joined_fields


def _traffic_of_a_pass(survey: Survey, state: SourceState) -> Traffic:
    """What all lanes together fetch. `times` is how often a byte is fetched, on average."""
    info = survey.info
    layout = state.layout
    lanes = state.assignment.lanes
    is_counted = info.kind == "counted"
    if info.lazy:  # at most: a sample's small members, and all of its file
        return Traffic(info.size, 3 * info.samples)
    if survey.row_groups:
        times = 1.0
        if is_counted or layout.block < (info.section or 0):
            # Lanes that share a row group each read it up to the end of their part.
            times += (lanes - 1) / (2 * survey.row_groups)
        return Traffic(times * info.size * survey.column_share, times * survey.row_groups + info.shards)

    if info.whole:
        # Counted lanes read a shard up to the end of their part; uncounted ones that share a shard read all of it.
        times = 1 + (lanes - 1) / (2 * info.shards) if is_counted else max(1, lanes / info.shards)
        if layout.shares_shards:  # the shard at each border between windows is read on both sides of it
            times = 1 + (max(lanes, layout.units / state.assignment.memory.window_units) - 1) / info.shards
        chunk = max(_GZIP_READS, chunk_for(state.assignment.memory.window_bytes))
        return Traffic(times * info.size, times * (info.size / chunk + info.shards / 2))

    if layout.kind == "counted":
        return Traffic(info.size, info.samples / layout.block + info.shards - 1)

    blocks: float = layout.units
    if layout.slicing:
        blocks = max(lanes, layout.units / layout.slicing.together)
    times = max(1, lanes / blocks)
    # A reader goes past a block's end, to finish its last sample.
    overrun = info.typical if is_counted else 2 * info.typical + 4 * BLOCK_STEP
    return Traffic(times * (info.size + blocks * overrun), times * (blocks + info.shards - 1))
