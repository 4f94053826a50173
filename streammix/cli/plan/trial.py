"""Run a source's stages on a few of its samples, to learn how many items they make and how long those are."""

import math
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean
from typing import Any

from streammix.cli.plan.serving import Yield
from streammix.errors import ConfigError, placed
from streammix.loader import Loader
from streammix.mix import Mix
from streammix.readers.stream import StreamData
from streammix.runtime.ranks import Ranks
from streammix.sources.streamed import Streamed
from streammix.stages.measures import checked_length, memory_of
from streammix.stages.source import Source
from streammix.stages.stage import Stage

_SAMPLES, _BYTES, _SECONDS = 5000, 32 << 20, 5  # the most that a trial takes


def yield_of(name: str, source: Source, batch_length: float, largest_batch: float) -> Yield | None:
    """None if the stages kept nothing."""
    print(f"Trying the stages of {name} ...", file=sys.stderr)
    pipeline, stored, tried = source.pipeline, _stored_samples(name, source), 0

    def timely() -> Iterator[Any]:
        nonlocal tried
        while stored and time.monotonic() < deadline:
            tried += 1
            yield stored.pop()

    # Packing and pooling hold items back, so the trial ends before them and only measures.
    end = next((at for at, one in enumerate(pipeline.stages) if one.kind in ("packed", "pooled")), None)
    last = None if end is None else pipeline.stages[end]
    packed, sorts = bool(last and last.kind == "packed"), bool(last and last.name == "sort_by")

    def measured(item: Any) -> tuple[float, int] | None:
        if last and packed:
            return (document := last.function(item)) and (document.size, memory_of(document.fields))
        return checked_length(last.function(item), batch_length or math.inf) if last and sorts else 0, memory_of(item)

    tail = Stage(last.name if last else "trial=", measured)
    cut = Source(StreamData(timely, split=True), replace(pipeline, stages=(*pipeline.stages[:end], tail)))
    deadline = time.monotonic() + _SECONDS
    with placed(name):
        found = list(Streamed(cut, Ranks(0, 1)))
    if not found and batch_length:
        raise ConfigError(f"{name}: its stages kept none of {tried:,} samples, so its lengths cannot be told.")
    if not found:
        return None
    lengths, items = [length for length, _ in found], float(len(found))
    if last and packed:
        items, lengths = sum(lengths) / last.settings.length, [last.settings.length]
    batches = (
        fmean(1 / min(largest_batch, batch_length // (length or 1e-9)) for length in lengths) if batch_length else 0
    )
    return Yield(items / tried, fmean(lengths), batches, sum(memory for _, memory in found) / items)


def _stored_samples(name: str, source: Source) -> list[Any]:
    bare = Streamed(Source(source.data, replace(source.pipeline, stages=())), Ranks(None, None))
    mix = Mix({name: bare}, [8], until="once", pad=False, buffer=_BYTES, rank=0, world_size=1, collate_fn=list)
    samples, memory = list[Any](), 0
    with Loader(mix) as loader:
        for batch in loader:
            samples, memory = samples + batch, memory + sum(map(memory_of, batch))
            if len(samples) >= _SAMPLES or memory >= _BYTES:
                break
    return samples
