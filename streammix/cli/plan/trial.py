"""Run a source's stages on a few of its samples, to learn how many items they make and how long those are."""

import math
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from typing import Any

from streammix.cli.plan.serving import StageYield
from streammix.errors import ConfigError, placed
from streammix.loader import Loader
from streammix.mix import Mix
from streammix.readers.stream import StreamData
from streammix.runtime.ranks import Ranks
from streammix.sources.streamed import Streamed
from streammix.stages.item_memory import memory_of
from streammix.stages.measures import checked_length
from streammix.stages.packing import DocumentSize
from streammix.stages.source import Source
from streammix.stages.stage import Pipeline, Stage

# The most that a trial takes.
_SAMPLES = 5000
_BYTES = 32 << 20
_SECONDS = 5


def try_stages(name: str, source: Source, batch_length: float, largest_batch: float) -> StageYield | None:
    """None if the stages kept nothing."""
    print(f"Trying the stages of {name} ...", file=sys.stderr)
    stored = _stored_samples(name, source)
    available = len(stored)
    # Packing and pooling hold items back, so the trial ends before them and only measures.
    stages, holding_stage = _split_at_holding_stage(source.pipeline)
    # The trial's stream has no stored keys to split by, and the fraction is known anyway.
    unsplit = tuple(stage for stage in stages if not stage.takes_stored_key)
    fraction = source.pipeline.fraction if unsplit != stages else 1
    label = "trial=" if holding_stage is None else holding_stage.name
    measuring = Stage(label, partial(_length_and_memory, holding_stage, batch_length))
    deadline = time.monotonic() + _SECONDS

    def samples_until_deadline() -> Iterator[Any]:
        while stored and time.monotonic() < deadline:
            yield stored.pop()

    pipeline = replace(source.pipeline, stages=(*unsplit, measuring))
    with placed(name):
        measured = list(Streamed(Source(StreamData(samples_until_deadline, split=True), pipeline), Ranks(0, 1)))
    tried = available - len(stored)
    if not measured:
        if batch_length:
            raise ConfigError(f"{name}: its stages kept none of {tried:,} samples, so its lengths cannot be told.")
        return None

    lengths = [length for length, _ in measured]
    items = float(len(measured))
    if holding_stage is not None and holding_stage.kind == "packed":
        row_length = holding_stage.settings.length
        items = sum(lengths) / row_length
        lengths = [row_length]
    batch_fraction = 0.0
    if batch_length:
        batch_fraction = fmean(1 / min(largest_batch, batch_length // (length or 1e-9)) for length in lengths)
    memory = sum(memory for _, memory in measured)
    return StageYield(fraction * items / tried, fmean(lengths), batch_fraction, memory / items)


def _split_at_holding_stage(pipeline: Pipeline) -> tuple[tuple[Stage, ...], Stage | None]:
    """The first stage that packs or pools, if there is one, after the stages before it."""
    for position, stage in enumerate(pipeline.stages):
        if stage.kind in ("packed", "pooled"):
            return pipeline.stages[:position], stage
    return pipeline.stages, None


def _length_and_memory(holding_stage: Stage | None, batch_length: float, item: Any) -> tuple[float, int] | None:
    if holding_stage is not None and holding_stage.kind == "packed":
        document = holding_stage.function(item)
        if document is None:
            return None
        return document.size, memory_of(document.fields) + DocumentSize.of(document).kept_bytes
    if holding_stage is not None and holding_stage.name == "sort_by":
        return checked_length(holding_stage.function(item), batch_length or math.inf), memory_of(item)
    return 0, memory_of(item)


@dataclass
class _Boxed:
    """A batch does not look into it, so the sample's lazy files stay unread."""

    sample: Any


def _stored_samples(name: str, source: Source) -> list[Any]:
    boxing = replace(source.pipeline, stages=(Stage("trial=", _Boxed),))
    unstaged = Streamed(Source(source.data, boxing), Ranks(None, None))
    mix = Mix({name: unstaged}, [8], until="once", pad=False, buffer=_BYTES, rank=0, world_size=1, collate_fn=list)
    samples: list[Any] = []
    memory = 0
    with Loader(mix) as loader:
        for batch in loader:
            samples += [boxed.sample for boxed in batch]
            memory += sum(memory_of(boxed.sample) for boxed in batch)
            if len(samples) >= _SAMPLES or memory >= _BYTES:
                break
    return samples
