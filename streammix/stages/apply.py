"""The one place where a stage's function is called."""

import copy
import sys
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence, Sized
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from itertools import islice
from time import perf_counter
from typing import Any

import numpy as np

from streammix import randomness
from streammix.errors import ConfigError, SampleError, StreamMixError, about
from streammix.hashing import derive
from streammix.media.stray import StrayDraws
from streammix.readers.reader import Part
from streammix.stages.items import REJECTED, Context, Gap, Item, Operator
from streammix.stages.stage import Stage
from streammix.storage.files import printable

_MADE_ON_A_THREAD = 256  # of one input's outputs; a generator may have too many to hold
_MOST_COUNTED = 10_000_000  # or no end


@dataclass(frozen=True)
class Step:
    """A stage at work in one lane."""

    stage: Stage
    label: str
    context: Context
    stream: int  # which of a sample's generators it gets
    is_recut: bool  # a later stage can serve a part of what this one gives
    stray_draws: StrayDraws | None = None  # if nothing else seeds the global generators for it

    def apply(self, item: Item) -> Any:
        """What becomes of the item's value."""
        stray = self.stray_draws
        if stray is None or not stray.are_possible or self.stage.threads > 1:
            return self._result(item)
        seed = self.stray_seed(item)
        with stray.seeded(seed):
            result = self._result(item)
        if self.stage.kind == "many" and type(result) is not Gap:
            return stray.seeding_each(result, seed)
        return result

    def stray_seed(self, item: Item) -> int:
        return derive(item.seed(self.context.rng_seed), self.label, item.tokens)

    def _result(self, item: Item) -> Any:
        stage, value, began = self.stage, item.value, perf_counter()
        try:
            if item.part and stage.kind == "many":
                return self._outputs_in_part(item, item.part, began)
            result = stage.function(value, self._rng(item)) if stage.randomness == "rng" else stage.function(value)
            if stage.kind == "filter":
                result = value if result else None
            elif stage.kind == "many":
                result = _outputs(result, stage.threads > 1)
        except Exception as error:
            result = self.failure(item, error)
        self.spent(began)
        return REJECTED if result is None else result

    def phases(self, item: Item) -> Generator[None, None, Any]:
        phases = self.stage.phases
        assert phases
        return phases(item.value, self._rng(item)) if self.stage.randomness == "rng" else phases(item.value)

    def _outputs_in_part(self, item: Item, part: Part, began: float) -> Iterator[Any]:
        """It turns the item's `part` into numbers of outputs. A generator's are counted first, and made again."""

        def call() -> Any:
            value = copy.deepcopy(item.value)
            return self.stage.function(*((value, self._rng(item)) if self.stage.randomness == "rng" else (value,)))

        draws = randomness.snapshot() if self.stage.randomness == "global" else None
        outputs, number = _outputs(result := call(), False), 0
        if isinstance(result, Sized):
            number = len(result)
        else:
            with suppress(Exception):  # the last part gets to it again
                for _ in islice(outputs, _MOST_COUNTED):
                    number += 1
            if draws:
                randomness.restore(draws)
            outputs = _outputs(call(), False)
        item.part = part[0] * number, Fraction(sys.maxsize) if part[1] == 1 else part[1] * number
        self.spent(began)
        return outputs

    def spent(self, began: float) -> None:
        seconds = perf_counter() - began
        self.context.seconds[self.label] += seconds

    def failure(self, item: Item, cause: Exception) -> Gap:
        if isinstance(cause, MemoryError | StreamMixError) and not isinstance(cause, SampleError):
            raise cause
        where = ("a sample" if item.key is None else f"sample {item.key}") + (f" of {item.url}" if item.url else "")
        notes = "".join(f" {note}" for note in getattr(cause, "__notes__", ()))
        why = printable(f"{self.label} failed on {where}{notes} ({type(cause).__name__}: {cause}).")
        if isinstance(cause, ImportError):  # no fault of the sample's, so never skipped
            raise ConfigError(f"{why} Install that package.") from cause
        error = about(SampleError(f"{why} {self.context.remedy or self.stage.remedy}"), item.url, item.key)
        error.__cause__ = cause
        skips = self.context.skips if self.stage.on_error is None else self.stage.on_error == "skip"
        return Gap(error, why if skips else "")

    def _rng(self, item: Item) -> np.random.Generator:
        name = item.identity(self.context.folder)
        seed = derive(self.context.rng_seed, "rng", item.window.work.pass_number, self.stream, name)
        return np.random.Generator(np.random.PCG64(seed))


def _outputs(result: Any, ahead: bool) -> Iterator[Any]:
    if isinstance(result, Mapping | str | bytes) or not isinstance(result, Iterable):
        raise TypeError(f"it must return or yield samples, but gave a {type(result).__name__}; [sample] is one")
    outputs, made, failure = _copies(result), list[Any](), None
    if not ahead:
        return outputs
    try:
        for output in islice(outputs, _MADE_ON_A_THREAD):
            made.append(output)
    except Exception as error:  # it must come after the outputs before it, as it does without threads
        failure = error

    def in_order() -> Iterator[Any]:
        yield from made
        if failure:
            raise failure
        yield from outputs

    return in_order()


def _copies(outputs: Iterable[Any]) -> Iterator[Any]:
    """A generator may change one dict and yield it again."""
    return (dict(output) if type(output) is dict else output for output in outputs)


class Apply:
    """An item goes through all the steps before the next one does, and the global generators' draws rest on that.

    Args:
        pauses: the item's draws go on later, in a generator or after a threaded stage.
    """

    def __init__(self, upstream: Operator, steps: Sequence[Step], pauses: bool) -> None:
        self._upstream, self._steps, self._pauses = upstream, steps, pauses
        self._draws = any(step.stage.randomness == "global" for step in steps)

    def take(self, most: int) -> list[Item] | None:
        items = self._upstream.take(most)
        for item in items or ():
            draws = item.draws if self._draws else None
            if draws is not None:
                randomness.resume(draws)
            for step in self._steps:
                if type(item.value) is Gap:
                    break
                item.value = step.apply(item)
            if draws is not None and self._pauses:
                item.draws = randomness.snapshot()
        return items


class ApplyInPhases:
    """All the items go through one phase before any enters the next.

    A decoder sweeps the interpreter out of the processor's caches, so Python that runs between two of its calls takes
    several times as long as Python that runs in one stretch.
    """

    def __init__(self, upstream: Operator, step: Step) -> None:
        self._upstream, self._step = upstream, step

    def take(self, most: int) -> list[Item] | None:
        items, step, began = self._upstream.take(most), self._step, perf_counter()
        running = [(item, step.phases(item)) for item in items or () if type(item.value) is not Gap]
        while running:
            unfinished = []
            for item, phases in running:
                try:
                    next(phases)
                    unfinished.append((item, phases))
                except StopIteration as end:
                    item.value = end.value
                except Exception as error:
                    item.value = step.failure(item, error)
            running = unfinished
        step.spent(began)
        return items


class ApplyOnThreads:
    """Args:
    reads_ahead: false where what comes before it depends on the batch that is being made.
    """

    def __init__(self, upstream: Operator, step: Step, reads_ahead: bool) -> None:
        self._upstream, self._step = upstream, step
        self._ahead = 2 * step.stage.threads if reads_ahead else 0
        self._pool = ThreadPoolExecutor(step.stage.threads, "streammix-stage")
        self._pending: deque[tuple[Item, Future[Any] | None]] = deque()
        step.context.on_close.append(lambda: self._pool.shutdown(wait=False, cancel_futures=True))

    def take(self, most: int) -> list[Item] | None:
        pending, stray = self._pending, self._step.stray_draws
        if stray is None or not stray.are_possible:
            for items in self._inputs(most):
                self._submit(items)
        elif len(pending) < most:
            self._apply_seeded([item for items in self._inputs(most) for item in items], stray)
        taken = [pending.popleft() for _ in range(min(most, len(pending)) if self._ahead else len(pending))]
        with randomness.aside():
            for item, result in taken:
                if result:
                    item.value = result.result()
        return [item for item, _ in taken] or None

    def _inputs(self, most: int) -> Iterator[list[Item]]:
        held = len(self._pending)
        while held < most + self._ahead and (self._ahead or not held):
            items = self._upstream.take(most + self._ahead - held)
            if items is None:
                return
            held += len(items)
            yield items

    def _submit(self, items: list[Item]) -> None:
        for item in items:
            result = None if type(item.value) is Gap else self._pool.submit(self._step.apply, item)
            self._pending.append((item, result))

    def _apply_seeded(self, items: list[Item], stray: StrayDraws) -> None:
        """All calls end before the generators are given back, or they would draw from the trainer's."""
        inputs = [item for item in items if type(item.value) is not Gap]
        if not inputs:
            self._submit(items)
            return
        with stray.seeded(self._step.stray_seed(inputs[0]), len(inputs)):
            self._submit(items)
            wait([result for _, result in self._pending if result])
