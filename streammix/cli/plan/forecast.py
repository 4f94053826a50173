"""A run's repeats, memory and traffic, worked out from the very plan that the mix would follow."""

from msgspec.structs import replace

from streammix.checkpoint.start import first_state
from streammix.checkpoint.state import SourceState
from streammix.cli.output import Report
from streammix.cli.plan.costs import Costs, pool_memory, reading_costs
from streammix.cli.plan.outline import Outline
from streammix.cli.plan.serving import Serving, StageYield
from streammix.cli.plan.survey import surveys_on
from streammix.cli.plan.warnings import warnings_for
from streammix.mixing.quota import ONE
from streammix.order.source_info import SourceInfo
from streammix.plan import Topology

_BATCHES_IN_FLIGHT = 3  # for each worker: the DataLoader's two, and the one being made
_COSTS = ("lane_memory", "fetched_bytes", "requests", "bytes_per_second", "requests_per_second")


def forecast(outline: Outline, ranks: int, workers: int, steps: int | None, steps_per_second: float) -> Report:
    topology = Topology(0, ranks, max(1, workers))
    lanes = outline.plan.lanes or ranks * topology.workers
    outline = outline._replace(surveys=surveys_on(lanes, outline.plan, outline.surveys))
    plan = replace(outline.plan, sources={name: survey.info for name, survey in outline.surveys.items()})
    state = first_state(plan, topology)
    serving = Serving(plan, topology, outline.yields)
    steps = steps or serving.epoch_steps
    served = serving.served(steps)
    runs_per_second = steps_per_second / steps
    sources = {
        name: _source_report(outline, name, state.sources[name], items, ranks * topology.workers, runs_per_second)
        for name, items in served.items()
    }
    totals = {cost: sum(source[cost] for source in sources.values()) for cost in _COSTS}

    batch_size_varies = bool(plan.sizes or plan.batch_length)
    if batch_size_varies:
        counts = {name: items / steps / state.clock.batches for name, items in served.items()}
        batch_size = round(sum(counts.values()))
    else:
        counts = {name: plan.weight_schedule.largest_share(name) for name in plan.sources}
        batch_size = sum(plan.weight_schedule.shares[0]) // ONE
    batch_bytes = sum(counts[name] * _item_bytes(outline, name) for name in plan.sources)
    bytes_in_flight = round(batch_bytes * _BATCHES_IN_FLIGHT * topology.workers)

    some_count_is_estimated = any(survey.estimated for survey in outline.surveys.values())
    return {
        "ranks": ranks,
        "workers": workers,
        "lanes": state.lanes,
        "batch_size": batch_size,
        "batch_size_varies": batch_size_varies,
        "accumulation_steps": state.accumulation_steps,
        "epoch_steps": serving.epoch_steps,
        "epoch_estimated": not plan.pad or (not plan.steps_per_epoch and some_count_is_estimated),
        "pad": plan.pad or plan.pads_until_all_end,
        "steps": steps,
        "epochs": steps / serving.epoch_steps,
        "steps_per_second": steps_per_second,
        "rank_memory": totals["lane_memory"] * state.lanes // ranks + bytes_in_flight,
        **totals,
        "sources": sources,
        "warnings": warnings_for(outline, sources, state),
    }


def _item_bytes(outline: Outline, name: str) -> float:
    if name in outline.yields:
        return outline.yields[name].memory
    return outline.surveys[name].info.typical


def _source_report(
    outline: Outline, name: str, state: SourceState, served: int, workers: int, runs_per_second: float
) -> Report:
    survey = outline.surveys[name]
    info = survey.info
    stage_yield = outline.yields.get(name, StageYield())
    samples_read = served / stage_yield.items
    costs = Costs()  # those of datasets and streams are not known
    pooled_bytes = 0.0
    if info.shards:
        costs = reading_costs(survey, state, samples_read, workers)
        if served:
            pooled_bytes = pool_memory(outline.pipelines[name], state, stage_yield, info.samples)
    return {
        "kind": _kind_shown(info),
        "sequential": info.whole and not survey.row_groups,
        "estimated": survey.estimated,
        "shards": info.shards,
        "bytes": info.size,
        "samples": info.samples or None,
        "served": served,
        "items_per_sample": stage_yield.items,
        "item_length": stage_yield.length or None,
        "passes": samples_read / info.samples if info.samples else None,
        "lane_memory": round(costs.lane_memory) + round(pooled_bytes),
        "fetched_bytes": round(costs.bytes),
        "requests": round(costs.requests),
        "bytes_per_second": costs.steady_bytes * runs_per_second,
        "requests_per_second": costs.steady_requests * runs_per_second,
    }


def _kind_shown(info: SourceInfo) -> str:
    if info.shards:
        return info.kind
    if info.samples:
        return "dataset"
    return "stream"
