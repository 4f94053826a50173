"""Run a source's first filters before its samples are fetched, so that the reader can leave out what they reject.

In `.split(0, 0.5).join(scores).select(f, reads=["score"]).decode()`, the first three stages need only a key and a row
of a sidecar. They are tried on just those. A sample that they reject reaches `Intake` as a stub, and becomes the same
gap as it would have become later. Any other sample is fetched and goes through all the stages, these three included.
So the prefilter only ever saves reading: it changes no batch, and it raises no error of its own.
"""

import logging
from collections import defaultdict
from contextlib import closing, nullcontext, suppress
from dataclasses import replace

from streammix import randomness
from streammix.errors import StreamMixError
from streammix.formats.protocol import Sample
from streammix.order.work import Window
from streammix.readers.reader import Prefilter
from streammix.stages.chain import Given, chain, steps_of
from streammix.stages.items import REJECTED, Context, Gap, Item
from streammix.stages.source import Source
from streammix.stages.stage import Pipeline, Stage

_CHECKS = ("read=", "fields=")  # they change no sample, and a rejected one need not pass them
_IN_AN_INDEX = {"__key__", "__url__"}
_LARGEST_SPLIT_WORTH_IT = 0.75  # of shards: a larger one saves less than the further requests cost

log = logging.getLogger("streammix")


def prefilter_for(source: Source, context: Context) -> Prefilter | None:
    stages = prefilter_stages(source)
    if not stages:
        return None
    return _EarlyFilters(Pipeline(tuple(stages)), context)


def prefilter_stages(source: Source) -> list[Stage]:
    """Empty unless the source begins with such filters."""
    stages = _early_stages(source)
    while stages and stages[-1].kind != "filter":
        stages.pop()
    filters = [stage.name for stage in stages if stage.kind == "filter"]
    saves_little = filters == ["split"] and source.pipeline.fraction > _LARGEST_SPLIT_WORTH_IT and source.data.named
    if saves_little:
        return []
    return stages


def _early_stages(source: Source) -> list[Stage]:
    """The first stages, as long as what they read may be known without the sample."""
    stages = source.pipeline.stages
    if not source.data.named:  # nothing is known of a dataset's item but its index
        return [stage for stage in stages if stage.takes_stored_key]
    early = []
    is_joined = False
    for stage in stages:
        if stage.name in _CHECKS:
            continue
        is_joined = is_joined or stage.name == "join"
        if stage.reads is None or not (is_joined or _IN_AN_INDEX.issuperset(stage.reads)):
            break
        early.append(stage)
    return early


class _EarlyFilters(Prefilter):
    def __init__(self, pipeline: Pipeline, context: Context) -> None:
        self._pipeline = pipeline
        self._context = context
        self._has_drawn = False

    def rejected(self, heads: list[Sample], window: Window) -> set[int]:
        """A function that draws from the global generators may decide otherwise later, so it ends prefiltering."""
        if self._has_drawn:
            return set()
        if all(stage.name == "split" for stage in self._pipeline.stages):
            return self._rejected(heads, window)
        # If the generators are seeded for a batch, it must find them as they were. Else they are the trainer's own.
        with randomness.borrowed() if randomness.is_borrowed() else nullcontext():
            before = randomness.fingerprint()
            rejected = self._rejected(heads, window)
            self._has_drawn = randomness.fingerprint() != before
        if not self._has_drawn:
            return rejected
        log.warning(
            "A filter or a joined source draws from the global random generators, so rejected samples are fetched "
            "too. To leave them out, draw in select(..., rng=True)."
        )
        return set()

    def _rejected(self, heads: list[Sample], window: Window) -> set[int]:
        items = [Item(dict(head), window, place, head["__url__"], head["__key__"]) for place, head in enumerate(heads)]
        context = replace(self._context, seconds=defaultdict(float), on_close=[])
        undecided = items
        with closing(context), suppress(StreamMixError):  # it is raised again when the sample has its turn
            for step in steps_of(self._pipeline, context, in_lane=False):
                needed = set(step.stage.reads or ())
                undecided = [item for item in undecided if type(item.value) is not Gap and needed <= item.value.keys()]
                chain(Given(undecided), [step], depends_on_batch=True).take(len(undecided))
        return {item.number for item in items if item.value is REJECTED}
