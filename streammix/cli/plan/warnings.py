"""What `plan` warns of."""

import math
from collections.abc import Iterator
from itertools import dropwhile

from streammix.catalog.lengths import LARGEST_SCAN
from streammix.checkpoint.state import State
from streammix.cli.output import Report, figure, size
from streammix.cli.plan.outline import Outline
from streammix.cli.plan.survey import Survey
from streammix.order.layout import Layout
from streammix.spec.counting import needs_length
from streammix.stages.stage import Pipeline

_HEAVY_PASSES = 4
_HEAVY_SKEW = 0.03


def warnings_for(outline: Outline, sources: dict[str, Report], state: State) -> list[str]:
    warnings: list[str] = []
    for name, source in sources.items():
        warnings += _about_the_figures(outline, name, source)
        warnings += _about_repeats(name, source)
        warnings += _about_shared_reads(name, source, outline.surveys[name], state.lanes)
        warnings += _about_uneven_lanes(outline, name, source, state)
    warnings += _about_the_start(outline)
    return warnings


def _about_the_figures(outline: Outline, name: str, source: Report) -> Iterator[str]:
    pipeline = outline.pipelines[name]
    if not source["shards"]:
        yield f"{name} is not a Shards, so its memory and traffic are not in these figures."
    elif name not in outline.yields and (pipeline.recuts or pipeline.has("filter")):
        yield (
            f"The stages of {name} kept none of the samples that were tried. The figures take each stored sample for "
            "one that is served."
        )
    elif _filters_beyond_the_trial(pipeline):
        yield f"The figures leave out what {name} filters after packing or pooling, so it will make more passes."


def _filters_beyond_the_trial(pipeline: Pipeline) -> bool:
    kinds = [stage.kind for stage in pipeline.stages]
    return "filter" in dropwhile(lambda kind: kind not in ("packed", "pooled"), kinds)


def _about_repeats(name: str, source: Report) -> Iterator[str]:
    if (source["passes"] or 0) > _HEAVY_PASSES:
        yield (
            f"Each sample of {name} is served about {figure(source['passes'])} times. If that is not meant, lower its "
            "share, add data or train for fewer steps."
        )
    if not source["served"]:
        yield f"{name} serves no sample in these steps."


def _about_shared_reads(name: str, source: Report, survey: Survey, lanes: int) -> Iterator[str]:
    if survey.row_groups and survey.row_groups < lanes:
        yield (
            f"{name} has about {survey.row_groups:,} row group(s), for {lanes:,} lanes, so their bytes are fetched "
            "several times. Write the files again with smaller row groups."
        )
    elif source["sequential"] and source["shards"] < lanes:
        yield (
            f"{name} has {source['shards']:,} shard(s) that are read front to back, for {lanes:,} lanes, so their "
            "bytes are fetched several times. `streammix shard` writes them again as plain tars."
        )


def _about_uneven_lanes(outline: Outline, name: str, source: Report, state: State) -> Iterator[str]:
    if not source["served"] or outline.plan.until == "once":
        return
    if outline.pipelines[name].recuts:  # lanes that get equal bytes of it get about equal numbers of items
        return
    lanes = state.lanes
    unseen = _unseen_share(outline.surveys[name], state.sources[name].layout, lanes)
    if unseen > _HEAVY_SKEW:
        yield (
            f"{name} is not counted, and its shards differ in their samples' size or number, so {lanes:,} lanes "
            f"get uneven parts of it. After a pass's worth of steps about {unseen:.0%} of its samples are unseen, "
            "and as many have come again. Run `streammix index`, and give the source index = true."
        )


def _unseen_share(survey: Survey, layout: Layout, lanes: int) -> float:
    """The share of the samples that a pass's worth of steps leaves unserved.

    Each lane gets some of the blocks or shards at random, and all serve at the same rate. So the lanes that got more
    samples than the mean are not through by then. Their excess is taken from a normal distribution.
    """
    if layout.kind != "uncounted" or lanes == 1:
        return 0
    lane_units = max(1, min(layout.units, survey.row_groups or layout.units) / lanes)
    share_with_one_more = lane_units % 1
    variance = lane_units * survey.spread**2 + share_with_one_more * (1 - share_with_one_more)
    mean_excess = math.sqrt(variance * (1 - 1 / lanes) / (2 * math.pi))
    return min(1 - 1 / lanes, mean_excess / lane_units)


def _about_the_start(outline: Outline) -> Iterator[str]:
    plan = outline.plan
    if needs_length(plan):
        remedy = "pad = false" if plan.until == "once" else "steps_per_epoch"
        never_counted = [name for name, index in outline.index_options.items() if index is False]
        unasked_scan = sum(outline.surveys[name].to_scan for name, index in outline.index_options.items() if not index)
        if never_counted:
            yield f"The mix will refuse to start: {never_counted[0]} has index = false. Set {remedy}."
        elif plan.recut:
            yield f"The mix will refuse to start: the rows of {plan.recut[0]} have no count. Set {remedy}."
            return
        elif unasked_scan > LARGEST_SCAN:
            yield (
                f"The mix will refuse to start: the epoch's length needs a scan of {size(unasked_scan)}. "
                f"Set {remedy}, or run `streammix index`."
            )
            return
    to_scan = sum(survey.to_scan for survey in outline.surveys.values() if survey.info.kind == "counted")
    if to_scan:
        yield (
            f"Before its first batch, each machine will scan {size(to_scan)} to count samples. `streammix index` does "
            "that once for all."
        )
