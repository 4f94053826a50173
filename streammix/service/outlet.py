"""One client's lane, as the pieces of its answer."""

from collections.abc import Callable, Generator, Iterator
from contextlib import nullcontext
from dataclasses import replace
from time import perf_counter
from typing import Any

from streammix import randomness
from streammix.checkpoint.resume import plan_as_saved
from streammix.plan import Topology
from streammix.runtime.local_lane import LocalLaneFactory
from streammix.runtime.run import Run
from streammix.service import compact, tar
from streammix.service.protocol import CursorWriter, Position, Start
from streammix.service.values import Pieces
from streammix.stages.stage import Stage

Written = tuple[Pieces, dict[str, int]]  # a batch, and its count from each source

_WORTH_GIVING_WAY = 0.0003  # seconds of one call; giving way takes a fifth of that


def outlet(
    lane_factory: LocalLaneFactory, start: Start, is_compact: bool
) -> tuple[Run, Generator[Written, None, None]]:
    """Nothing is done before the first batch is asked for. The lane shares no thread, so its stalls are its own."""
    lane_factory = replace(lane_factory, plan=plan_as_saved(lane_factory.plan, start.state))
    run = Run(_giving_way(lane_factory), start.state, Topology(0, start.state.lanes))

    def batches() -> Generator[Written, None, None]:
        if any(stage.may_draw_unseeded for source in lane_factory.sources.values() for stage in source.pipeline.stages):
            randomness.scramble()  # or forked workers, and a server that is started again, would all draw alike
        cursors = CursorWriter(start)
        for message in run.batches():
            number, drawn = message.number, message.raw._replace(samples=message.batch)
            if is_compact:
                pieces = compact.write_batch(number, drawn)
            else:
                pieces = tar.write_batch(number, drawn, cursors.at(Position(number + start.state.lanes, drawn.cursors)))
            counts = {name: len(group) for name, group in drawn.samples.items()}
            del message, drawn
            yield pieces, counts
            del pieces

    return run, batches()


def _giving_way(lane_factory: LocalLaneFactory) -> LocalLaneFactory:
    """One stage that may draw has its lane hold the global generators. The other stages must not keep them so."""
    holds_generators = any(source.draws for source in lane_factory.sources.values())

    def changed(stage: Stage) -> Stage:
        is_apart = stage.randomness == "global" or stage.threads > 1 or stage.kind not in ("one", "filter", "many")
        if holds_generators and not is_apart:
            stage = replace(stage, function=_GivingWay(stage.function, stage.kind == "many"))
        return replace(stage, beside_other_lanes=True)

    sources = {
        name: source._replace(pipeline=replace(source.pipeline, stages=tuple(map(changed, source.pipeline.stages))))
        for name, source in lane_factory.sources.items()
    }
    return replace(lane_factory, sources=sources)


class _GivingWay:
    def __init__(self, function: Callable[..., Any], yields: bool = False) -> None:
        self._function = function
        self._next = _GivingWay(next) if yields else None
        self._seconds = 0.0  # a running mean

    def __call__(self, *arguments: Any) -> Any:
        with randomness.aside() if self._seconds > _WORTH_GIVING_WAY else nullcontext():
            began = perf_counter()
            result = self._function(*arguments)
            self._seconds += (perf_counter() - began - self._seconds) / 8
        return self._each(self._next, result) if self._next and isinstance(result, Iterator) else result

    def _each(self, advance: Callable[..., Any], outputs: Iterator[Any]) -> Iterator[Any]:
        while (output := advance(outputs, self)) is not self:
            yield output
