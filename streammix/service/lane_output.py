"""Run one client's lane, and encode each of its batches for the answer."""

from collections.abc import Callable, Generator, Iterator
from contextlib import nullcontext
from dataclasses import replace
from time import perf_counter
from typing import Any, NamedTuple

from streammix import randomness
from streammix.checkpoint.resume import plan_as_saved
from streammix.plan import Topology
from streammix.runtime.local_lane import LocalLaneFactory
from streammix.runtime.run import BatchMessage, Run
from streammix.service import compact, tar
from streammix.service.protocol import CursorWriter, Position, Start
from streammix.service.values import Segments
from streammix.stages.stage import Stage

_SLOW_CALL_SECONDS = 0.0003  # releasing the generators and taking them back costs a fifth of that
_END = object()


class EncodedBatch(NamedTuple):
    segments: Segments
    counts: dict[str, int]  # by source


def open_lane(
    lane_factory: LocalLaneFactory, start: Start, is_compact: bool
) -> tuple[Run, Generator[EncodedBatch, None, None]]:
    """Nothing is done before the first batch is asked for. The lane shares no thread, so its stalls are its own."""
    lanes = start.state.lanes
    lane_factory = replace(lane_factory, plan=plan_as_saved(lane_factory.plan, start.state))
    run = Run(_beside_other_lanes(lane_factory), start.state, Topology(0, lanes))

    def encode(message: BatchMessage, cursors: CursorWriter) -> EncodedBatch:
        raw = message.raw._replace(samples=message.batch)
        if is_compact:
            segments = compact.write_batch(message.number, raw)
        else:
            cursor = cursors.at(Position(message.number + lanes, raw.cursors))
            segments = tar.write_batch(message.number, raw, cursor)
        return EncodedBatch(segments, {name: len(samples) for name, samples in raw.samples.items()})

    def batches() -> Generator[EncodedBatch, None, None]:
        stages = [stage for source in lane_factory.sources.values() for stage in source.pipeline.stages]
        if any(stage.may_draw_unseeded for stage in stages):
            randomness.scramble()  # or forked workers, and a server that is started again, would all draw alike
        cursors = CursorWriter(start)
        for message in run.batches():
            encoded = encode(message, cursors)
            # No batch may stay in memory while the next is made.
            del message
            yield encoded
            del encoded

    return run, batches()


def _beside_other_lanes(lane_factory: LocalLaneFactory) -> LocalLaneFactory:
    """The same stages, fit to share a process with other clients' lanes.

    If one stage may use the global random generators, its lane holds their lock while it makes a batch. The lane's
    other stages must then release it, or they would keep every other lane waiting.
    """
    holds_generators = any(source.draws for source in lane_factory.sources.values())

    def adapted(stage: Stage) -> Stage:
        is_called_in_lane = stage.threads <= 1 and stage.kind in ("one", "filter", "many")
        if holds_generators and is_called_in_lane and stage.randomness != "global":
            stage = replace(stage, function=_ReleasingGenerators(stage.function, stage.kind == "many"))
        return replace(stage, beside_other_lanes=True)

    sources = {}
    for name, source in lane_factory.sources.items():
        stages = tuple(map(adapted, source.pipeline.stages))
        sources[name] = source._replace(pipeline=replace(source.pipeline, stages=stages))
    return replace(lane_factory, sources=sources)


class _ReleasingGenerators:
    """A function that runs without the lock on the global random generators, once it has proved slow."""

    def __init__(self, function: Callable[..., Any], yields: bool = False) -> None:
        self._function = function
        self._mean_seconds = 0.0
        self._next: _ReleasingGenerators | None = None
        if yields:
            self._next = _ReleasingGenerators(next)  # a generator function does its work in `next`

    def __call__(self, *arguments: Any) -> Any:
        is_slow = self._mean_seconds > _SLOW_CALL_SECONDS
        with randomness.aside() if is_slow else nullcontext():
            began = perf_counter()
            result = self._function(*arguments)
            self._mean_seconds += (perf_counter() - began - self._mean_seconds) / 8
        if self._next and isinstance(result, Iterator):
            return _advanced_by(self._next, result)
        return result


def _advanced_by(advance: Callable[..., Any], outputs: Iterator[Any]) -> Iterator[Any]:
    while (output := advance(outputs, _END)) is not _END:
        yield output
