"""Serve the outputs of `flat_map` one by one, as they are asked for."""

import math
import sys
from collections.abc import Iterator
from fractions import Fraction
from itertools import islice
from operator import attrgetter
from time import perf_counter
from typing import Any

from msgspec.structs import replace

from streammix import randomness
from streammix.stages.apply import Step
from streammix.stages.items import REJECTED, Gap, Item, Operator


class Flatten:
    """An output's place is its input's, and its number among that input's outputs."""

    def __init__(self, upstream: Operator, step: Step) -> None:
        self._upstream, self._step = upstream, step
        self._open: Item | None = None  # the input; its value gives the numbered outputs that are left
        self._gave = False

    def take(self, most: int) -> list[Item] | None:
        if self._open:
            return self._outputs(self._open, most)
        if (items := self._upstream.take(1)) is None:
            return None
        if not items or type(items[-1].value) is Gap:
            return items
        self._open = item = items.pop()
        served = item.window.work.outputs if not item.number else ()
        passed = served[len(item.path)] if len(served) > len(item.path) and served[: len(item.path)] == item.path else 0
        low, high = item.part or (0, sys.maxsize)
        first = max(passed, math.floor(low) if self._step.is_recut else math.ceil(low))
        item.value, self._gave = islice(enumerate(item.value), first, math.ceil(high)), bool(passed or item.part)
        return items + self._outputs(item, most)

    def _outputs(self, item: Item, most: int) -> list[Item]:
        step, began, outputs = self._step, perf_counter(), list[Item]()
        numbered: Iterator[tuple[int, Any]] = item.value
        draws = item.draws if step.stage.randomness == "global" else None
        if draws is not None:
            randomness.resume(draws)
        self._open = None
        try:
            for number, value in islice(numbered, most):
                outputs.append(replace(item, value=REJECTED if value is None else value, path=(*item.path, number)))
        except Exception as error:
            outputs.append(replace(item, value=step.failure(item, error), part=None))
        else:
            if len(outputs) == most:
                self._open, item.draws = item, None if draws is None else randomness.snapshot()
        for output in filter(attrgetter("part"), outputs) if item.part else ():
            low, high = (edge - output.path[-1] for edge in output.part or ())
            is_cut = step.is_recut and (low > 0 or high < 1)
            output.part = (max(Fraction(0), low), min(Fraction(1), high)) if is_cut else None
        if not (outputs or self._gave):
            outputs.append(replace(item, value=REJECTED))
        self._gave = True
        for output in outputs if step.context.draws else ():
            output.draws = output.seed(step.context.seed)
        step.spent(began)
        return outputs
