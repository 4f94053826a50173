"""What `plan` warns of."""

from collections.abc import Iterator
from itertools import dropwhile

from msgspec.structs import replace

from streammix.catalog.lengths import LARGEST_SCAN
from streammix.catalog.unevenness import of_samples
from streammix.checkpoint.state import State
from streammix.cli.output import Report, figure, size
from streammix.cli.plan.outline import Outline
from streammix.cli.plan.survey import Survey
from streammix.order.fairness import MOST_UNSEEN, unseen_share
from streammix.spec.counting import needs_length
from streammix.stages.stage import Pipeline

_HEAVY_PASSES = 4
_NOTABLE_UNSEEN = 0.02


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
    info = outline.surveys[name].info
    shards = outline.surveys[name].shards
    if not (source["served"] and shards and info.kind == "uncounted") or outline.plan.until == "once":
        return
    if not (info.unevenness or outline.pipelines[name].recuts):  # a run does not look into a small source
        info = replace(info, unevenness=of_samples(shards.places, shards.files))
    unseen = unseen_share(info, state.sources[name].layout, state.lanes)
    if unseen <= _NOTABLE_UNSEEN:
        return
    cause = f"{name} is not counted, and {state.lanes:,} lanes get uneven parts of it."
    effect = f"After a pass's worth of steps about {unseen:.0%} of its samples are unseen, and as many have come again."
    if shards.index_option is False:
        yield f"{cause} {effect} Leave index = false out."
    elif unseen > MOST_UNSEEN:
        yield f"The mix will refuse to start: {cause} {effect} Run `streammix index`, or accept it by index = false."
    else:
        yield f"{cause} {effect} Run `streammix index`."


def _about_the_start(outline: Outline) -> Iterator[str]:
    plan = outline.plan
    if needs_length(plan):
        never_counted = [name for name, index in outline.index_options.items() if index is False]
        unasked_scan = sum(outline.surveys[name].to_scan for name, index in outline.index_options.items() if not index)
        if never_counted:
            yield f"The mix will refuse to start: {never_counted[0]} has index = false. Set steps_per_epoch."
        elif plan.recut:
            yield f"The mix will refuse to start: the rows of {plan.recut[0]} have no count. Set steps_per_epoch."
            return
        elif unasked_scan > LARGEST_SCAN:
            yield (
                f"The mix will refuse to start: the epoch's length needs a scan of {size(unasked_scan)}. "
                f"Set steps_per_epoch, or run `streammix index`."
            )
            return
    to_scan = sum(survey.to_scan for survey in outline.surveys.values() if survey.info.kind == "counted")
    if to_scan:
        yield (
            f"Before its first batch, each machine will scan {size(to_scan)} to count samples. `streammix index` does "
            "that once for all."
        )
