"""What `plan` warns of."""

import math
from collections.abc import Iterator

from streammix.catalog.lengths import LARGEST_SCAN
from streammix.checkpoint.state import State
from streammix.cli.output import Report, figure, size
from streammix.cli.plan.outline import Outline
from streammix.cli.plan.survey import Survey
from streammix.order.layout import Layout

_HEAVY_PASSES = 4
_HEAVY_SKEW = 0.03


def cautions(outline: Outline, sources: dict[str, Report], state: State) -> list[str]:
    found = [text for name, source in sources.items() for text in _of_source(outline, name, source, state)]
    return [*found, *_of_start(outline)]


def _of_source(outline: Outline, name: str, source: Report, state: State) -> Iterator[str]:
    known, pipeline, lanes = outline.surveys[name], outline.pipelines[name], state.lanes
    kinds = [stage.kind for stage in pipeline.stages]
    tried = next((at for at, kind in enumerate(kinds) if kind in ("packed", "pooled")), len(kinds))
    if not source["shards"]:
        yield f"{name} is not a Shards, so its memory and traffic are not in these figures."
    elif name not in outline.yields and (pipeline.recuts or pipeline.has("filter")):
        yield (
            f"The stages of {name} kept none of the samples that were tried. The figures take each stored sample for "
            "one that is served."
        )
    elif "filter" in kinds[tried:]:
        yield f"The figures leave out what {name} filters after packing or pooling, so it will make more passes."
    if (source["passes"] or 0) > _HEAVY_PASSES:
        yield (
            f"Each sample of {name} is served about {figure(source['passes'])} times. If that is not meant, lower its "
            "share, add data or train for fewer steps."
        )
    if not source["served"]:
        yield f"{name} serves no sample in these steps."
    if known.row_groups and known.row_groups < lanes:
        yield (
            f"{name} has about {known.row_groups:,} row group(s), for {lanes:,} lanes, so their bytes are fetched "
            "several times. Write the files again with smaller row groups."
        )
    elif source["sequential"] and source["shards"] < lanes:
        yield (
            f"{name} has {source['shards']:,} shard(s) that are read front to back, for {lanes:,} lanes, so their "
            "bytes are fetched several times. `streammix shard` writes them again as plain tars."
        )
    # Lanes that get equal bytes of a source that is cut or packed get about equal numbers of items.
    if source["served"] and outline.plan.until != "once" and not pipeline.recuts:
        unseen = _unseen(known, state.sources[name].layout, lanes)
        if unseen > _HEAVY_SKEW:
            yield (
                f"{name} is not counted, and its shards differ in their samples' size or number, so {lanes:,} lanes "
                f"get uneven parts of it. After a pass's worth of steps about {unseen:.0%} of its samples are unseen, "
                "and as many have come again. Run `streammix index`, and give the source index = true."
            )


def _unseen(known: Survey, layout: Layout, lanes: int) -> float:
    """Each lane gets some of the units at random, and all draw alike. Those with more samples have not got through."""
    if layout.kind != "uncounted" or lanes == 1:
        return 0
    units = max(1, min(layout.units, known.row_groups or layout.units) / lanes)
    variance = units * known.spread**2 + units % 1 * (1 - units % 1)
    return min(1 - 1 / lanes, math.sqrt(variance * (1 - 1 / lanes) / (2 * math.pi)) / units)


def _of_start(outline: Outline) -> Iterator[str]:
    plan, surveys = outline.plan, outline.surveys
    if plan.pad and not plan.steps_per_epoch:
        remedy = "pad = false" if plan.until == "once" else "steps_per_epoch"
        unasked = sum(surveys[name].to_scan for name, index in outline.indexes.items() if not index)
        if never := [name for name, index in outline.indexes.items() if index is False]:
            yield f"The mix will refuse to start: {never[0]} has index = false. Set {remedy}."
        elif plan.recut:
            yield f"The mix will refuse to start: the rows of {plan.recut[0]} have no count. Set {remedy}."
            return
        elif unasked > LARGEST_SCAN:
            yield (
                f"The mix will refuse to start: the epoch's length needs a scan of {size(unasked)}. Set {remedy}, or "
                "run `streammix index`."
            )
            return
    if to_scan := sum(one.to_scan for one in surveys.values() if one.info.kind == "counted"):
        yield (
            f"Before its first batch, each machine will scan {size(to_scan)} to count samples. `streammix index` does "
            "that once for all."
        )
