"""Serve the outputs of `flat_map` one by one, as they are asked for.

It owns the cursor's `outputs`. An output has the place of its sample, and its own number in `Item.path`. After the
third output of a sample, whose path is (2,), the cursor stays on that sample and has `outputs=(3,)`. A resume calls the
function again and passes over three outputs. Each further flat_map adds a number.
"""

import math
import sys
from collections.abc import Iterator
from fractions import Fraction
from itertools import islice
from time import perf_counter
from typing import Any

from msgspec.structs import replace

from streammix import randomness
from streammix.stages.items import REJECTED, Gap, Item, Operator
from streammix.stages.step import Step


def outputs_after(item: Item) -> tuple[int, ...]:
    """The cursor's `outputs` once this output is served."""
    return (*item.path[:-1], item.path[-1] + 1)


def _outputs_served(item: Item) -> int:
    """How many of this input's outputs were served before a resume. Only a window's first sample can have any."""
    if item.number > 0:
        return 0
    saved = item.window.work.outputs
    depth = len(item.path)
    if len(saved) > depth and saved[:depth] == item.path:
        return saved[depth]
    return 0


class Flatten:
    """The stage's function was applied upstream, so each input's value is an iterator of outputs."""

    def __init__(self, upstream: Operator, step: Step) -> None:
        self._upstream = upstream
        self._step = step
        self._input: Item | None = None  # that may have more outputs
        self._numbered: Iterator[tuple[int, Any]] = iter(())  # those outputs
        self._gave_an_output = False  # here, before a resume, or in another lane

    def take(self, most: int) -> list[Item] | None:
        if self._input is not None:
            return self._next_outputs(self._input, most)
        items = self._upstream.take(1)
        if not items or type(items[-1].value) is Gap:
            return items
        *gaps, item = items
        self._open(item)
        return gaps + self._next_outputs(item, most)

    def _open(self, item: Item) -> None:
        served = _outputs_served(item)
        # Where lanes share the sample, this lane has the outputs from 2.5 to 5, say. If a later stage can cut output
        # 2, each of two lanes gets a half of it. Otherwise it belongs to the lane in whose part it begins.
        start, stop = item.part or (0, sys.maxsize)
        first = math.floor(start) if self._step.is_cut_later else math.ceil(start)
        self._numbered = islice(enumerate(item.value), max(served, first), math.ceil(stop))
        self._gave_an_output = served > 0 or item.part is not None

    def _next_outputs(self, item: Item, most: int) -> list[Item]:
        step = self._step
        began = perf_counter()
        outputs = self._make_outputs(item, most)
        if item.part:
            for output in outputs:
                self._narrow_part(output)
        if not outputs and not self._gave_an_output:  # a sample without outputs counts as rejected
            outputs.append(replace(item, value=REJECTED))
        self._gave_an_output = True
        if step.context.draws:
            for output in outputs:
                output.random_state = output.seed(step.context.seed)
        step.add_time_since(began)
        return outputs

    def _make_outputs(self, item: Item, most: int) -> list[Item]:
        """A generator runs only now, so it gets back the global generators as it left them."""
        random_state = None
        if self._step.stage.randomness == "global":
            random_state = item.random_state
        if random_state is not None:
            randomness.resume(random_state)

        self._input = None
        outputs = []
        try:
            for number, value in islice(self._numbered, most):
                if value is None:
                    value = REJECTED
                outputs.append(replace(item, value=value, path=(*item.path, number), length=0, documents=None))
        except Exception as error:
            outputs.append(replace(item, value=self._step.failure(item, error), part=None))
        else:
            if len(outputs) == most:
                self._input = item

        if self._input is None:
            self._numbered = iter(())  # let go of the sample
        elif random_state is not None:
            item.random_state = randomness.snapshot()
        return outputs

    def _narrow_part(self, output: Item) -> None:
        """From this lane's part of all the outputs to its part of this one: of output 2, (2.5, 5) leaves (0.5, 1)."""
        if not output.part:
            return
        number = output.path[-1]
        start = max(Fraction(0), output.part[0] - number)
        stop = min(Fraction(1), output.part[1] - number)
        is_shared = start > 0 or stop < 1
        if is_shared and self._step.is_cut_later:
            output.part = start, stop
        else:
            output.part = None
