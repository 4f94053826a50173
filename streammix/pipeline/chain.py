"""Build the operators that run a pipeline on a reader's samples."""

from itertools import count, repeat
from typing import Any

from streammix.catalog.shardset import refusal
from streammix.errors import SampleError
from streammix.pipeline.apply import Apply, Steps
from streammix.pipeline.items import ENTERED, Context, Gap, Item, Operator, OperatorMaker
from streammix.pipeline.packing import Pack
from streammix.pipeline.stage import Pipeline, Stage, StageKind
from streammix.plan.deal import Window
from streammix.readers.reader import Reader
from streammix.storage.files import printable

# The kinds of stage whose function's results go through an operator of their own.
_OPERATORS: dict[StageKind, OperatorMaker] = {"packed": Pack}


def chain(operator: Operator, pipeline: Pipeline, context: Context) -> Operator:
    stages: list[tuple[str, Stage]] = []
    for label, stage in zip(pipeline.labels, pipeline.stages, strict=True):
        stages.append((label, stage))
        if stage.kind in _OPERATORS:
            operator, stages = (
                _OPERATORS[stage.kind](Apply(operator, Steps(stages, context)), stage.settings, context),
                [],
            )
    return Apply(operator, Steps(stages, context)) if stages else operator


def each_through(pipeline: Pipeline, items: list[Item], remedy: str, no_drop: str) -> list[Any]:
    """For samples whose place no other can take. The texts end the errors of a stage that fails or drops one."""
    steps = Steps(list(zip(pipeline.labels, pipeline.stages, strict=True)), Context(0, False, False), remedy)
    for item in map(steps.run, items):
        if type(item.value) is Gap:
            name = "transform" if pipeline.labels == ["transform"] else "A map"
            raise item.value.error or SampleError(
                printable(f"{name} returned None for sample {item.key}, but {no_drop}")
            )
    return [item.value for item in items]


class Intake:
    """The first operator: it makes items of a reader's chunks.

    Args:
        name: for the samples' `__source__`.
        marks: dicts gain `__pad__`, which is true from the second pass on.
        seeds: each sample has draws of its own, since a resume runs the stages again on one that is half served.
    """

    def __init__(self, reader: Reader, context: Context, name: str | None, marks: bool, seeds: bool) -> None:
        self._reader, self._context, self._name, self._marks, self._seeds = reader, context, name, marks, seeds
        self._window: Window | None = None
        self._read = 0  # of that window

    def take(self, most: int) -> list[Item] | None:
        if (chunk := self._reader.read(most)) is None:
            return None
        window, samples, tags, problems = chunk
        gaps = [Gap(refusal(problem), f"{problem}." if self._context.skips else "") for problem in problems]
        if window is not self._window:
            self._window, self._read, gaps = window, 0, [ENTERED, *gaps]
        dicts = samples if tags is None else [sample for sample in samples if type(sample) is dict]
        stamps: dict[str, Any] = {} if self._name is None else {"__source__": self._name}
        for field, stamp in (stamps | ({"__pad__": bool(window.piece.pass_number)} if self._marks else {})).items():
            for sample in dicts:
                sample[field] = stamp
        if tags is None:
            urls, keys = [sample["__url__"] for sample in samples], [sample["__key__"] for sample in samples]
        else:
            named = [sample if type(sample) is dict else {} for sample in samples]
            urls = [sample.get("__url__") for sample in named]
            keys = [sample.get("__key__", tag) for sample, tag in zip(named, tags, strict=True)]
        items = list(map(Item, samples, repeat(window), count(self._read), urls, keys))
        self._read += len(items)
        for item in items if self._seeds else ():
            item.draws = item.seed(self._context.seed)
        return [Item(gap, window, 0) for gap in gaps] + items
