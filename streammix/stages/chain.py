"""Build the operators that run a pipeline on a reader's samples."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import accumulate, count, repeat
from time import perf_counter
from typing import Any

from torch.utils.data import get_worker_info

from streammix.catalog.shardset import refusal
from streammix.errors import SampleError, about
from streammix.media.stray import StrayDraws
from streammix.order.work import Window
from streammix.readers.reader import PART, LaneContext, Reader
from streammix.stages.apply import Apply, ApplyInPhases, ApplyOnThreads, Step
from streammix.stages.flat_map import Flatten
from streammix.stages.items import ENTERED, Context, Gap, Item, Operator
from streammix.stages.packing import packer
from streammix.stages.stage import Pipeline, Stage, StageKind
from streammix.storage.files import printable

# The kinds of stage whose function's results go through an operator of their own.
_OPERATORS: dict[StageKind, Callable[[Operator, Step], Operator]] = {"many": Flatten, "packed": packer}


def steps_of(pipeline: Pipeline, context: Context, in_lane: bool = True) -> list[Step]:
    """Outside a lane, the global generators are the caller's to seed."""
    streams = accumulate((stage.randomness == "rng" for stage in pipeline.stages), initial=0)
    recut = (Pipeline(pipeline.stages[place + 1 :]).recuts for place in count())
    strays = [StrayDraws() if in_lane and _needs_watching(stage, context) else None for stage in pipeline.stages]
    return list(map(Step, pipeline.stages, pipeline.labels, repeat(context), streams, recut, strays))


def _needs_watching(stage: Stage, context: Context) -> bool:
    if not stage.may_draw_unseeded or stage.beside_other_lanes:
        return False
    if stage.threads > 1:
        return True
    # In the trainer's process, rng=True is the way to leave its generators alone while its other threads draw.
    return not context.draws and get_worker_info() is not None


def chain(operator: Operator, steps: Sequence[Step], by_batch: bool, shares_draws: bool = False) -> Operator:
    """Args:
    by_batch: what `operator` gives depends on the batch that is being made, so none may read ahead.
    shares_draws: the items of a batch draw in turn from generators that were seeded for the batch.
    """
    waiting: list[Step] = []

    def applied(pauses: bool) -> Operator:
        together, waiting[:] = list(waiting), []
        return Apply(operator, together, pauses) if together else operator

    for step in steps:
        stage = step.stage
        if stage.threads > 1:
            operator = ApplyOnThreads(applied(pauses=True), step, not by_batch)
        elif stage.phases:
            operator = ApplyInPhases(applied(pauses=True), step)
        else:
            waiting.append(step)
        if stage.kind in _OPERATORS:
            operator = _OPERATORS[stage.kind](applied(pauses=stage.kind == "many"), step)
        by_batch |= step.context.draws if stage.kind == "packed" else stage.randomness == "global" and shares_draws
    return applied(pauses=False)


def each_through(pipeline: Pipeline, items: list[Item], context: Context, no_drop: str) -> list[Any]:
    """For samples whose place no other can take. `no_drop` ends the error for a stage that drops one."""
    with closing(context):
        chain(Given(items), steps_of(pipeline, context, in_lane=False), by_batch=True).take(len(items))
    for item in items:
        if type(item.value) is Gap:
            name = "transform" if pipeline.labels == ["transform"] else "A map"
            dropped = SampleError(printable(f"{name} returned None for sample {item.key}, but {no_drop}"))
            raise item.value.error or about(dropped, item.url, item.key)
    return [item.value for item in items]


@dataclass
class Given:
    items: list[Item]

    def take(self, most: int) -> list[Item] | None:
        return self.items or None


class Intake:
    """The first operator: it makes items of a reader's chunks.

    Args:
        marks: dicts gain `__pad__`, which is true from the second pass on.
        seeded_from: from this pass on each sample has draws of its own, since a resume may run its stages again.
    """

    def __init__(
        self, reader: Reader, context: Context, lane_context: LaneContext, marks: bool, seeded_from: float
    ) -> None:
        self._reader, self._context, self._marks, self._seeded_from = reader, context, marks, seeded_from
        self._name, self._sliced = lane_context.name, bool(lane_context.state.layout.slicing)
        self._window: Window | None = None
        self._read = 0  # of that window

    def take(self, most: int, as_one: bool = False) -> list[Item] | None:
        """`as_one` gives all the samples as one item's value, with the last one's place."""
        began, chunk = perf_counter(), self._reader.read(most)
        self._context.seconds["read"] += perf_counter() - began
        if chunk is None:
            return None
        window, samples, tags, problems = chunk
        skips = self._context.skips
        gaps = [Item(Gap(refusal(text), f"{text}." if skips else ""), window, 0, url) for url, text in problems]
        if window is not self._window:
            self._window, self._read, gaps = window, 0, [Item(ENTERED, window, 0), *gaps]
        dicts = samples if tags is None else [sample for sample in samples if type(sample) is dict]
        stamps: dict[str, Any] = {} if self._name is None else {"__source__": self._name}
        for field, stamp in (stamps | ({"__pad__": bool(window.work.pass_number)} if self._marks else {})).items():
            for sample in dicts:
                sample[field] = stamp
        if as_one:
            self._read += len(samples)
            return gaps + [Item(samples, window, self._read - 1)] * bool(samples)
        if tags is None:
            urls, keys = [sample["__url__"] for sample in samples], [sample["__key__"] for sample in samples]
        else:
            named = [sample if type(sample) is dict else {} for sample in samples]
            urls = [sample.get("__url__") for sample in named]
            keys = [sample.get("__key__", tag) for sample, tag in zip(named, tags, strict=True)]
        items = list(map(Item, samples, repeat(window), count(self._read), urls, keys, tags or repeat(None)))
        self._read += len(items)
        for item in items if self._sliced else ():
            item.part = item.value.pop(PART, None)
        for item in items if window.work.pass_number >= self._seeded_from else ():
            item.draws = item.seed(self._context.seed)
        return gaps + items
