"""The operators that apply stages to items: one item at a time, in phases, or on threads.

They own no part of the cursor. What they have read ahead is read again after a resume.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from time import perf_counter
from typing import Any

from streammix import randomness
from streammix.global_rng_watch import GlobalRngWatch
from streammix.stages.items import Gap, Item, Operator
from streammix.stages.step import Step


class Apply:
    """An item goes through all the steps before the next one does. The order of random draws rests on that.

    Args:
        draws_on_later: an item may draw again later, in a generator or after a threaded stage, so it keeps the state
            of the global generators.
    """

    def __init__(self, upstream: Operator, steps: Sequence[Step], draws_on_later: bool) -> None:
        self._upstream = upstream
        self._steps = steps
        self._draws_on_later = draws_on_later
        self._draws = any(step.stage.randomness == "global" for step in steps)

    def take(self, most: int) -> list[Item] | None:
        items = self._upstream.take(most)
        if items is None:
            return None
        for item in items:
            random_state = item.random_state if self._draws else None
            if random_state is not None:
                randomness.resume(random_state)
            for step in self._steps:
                if type(item.value) is Gap:
                    break
                item.value = step.apply(item)
            if random_state is not None and self._draws_on_later:
                item.random_state = randomness.snapshot()
        return items


class ApplyInPhases:
    """All the items go through one phase of a decoder before any enters the next.

    A decoder sweeps the interpreter out of the processor's caches, so Python that runs between two of its calls takes
    several times as long as Python that runs without a break.
    """

    def __init__(self, upstream: Operator, step: Step) -> None:
        self._upstream = upstream
        self._step = step

    def take(self, most: int) -> list[Item] | None:
        items = self._upstream.take(most)
        if items is None:
            return None
        step = self._step
        began = perf_counter()
        running = [(item, step.phases(item)) for item in items if type(item.value) is not Gap]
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
        step.add_time_since(began)
        return items


class ApplyOnThreads:
    """Runs a stage with `threads=`, and keeps the items' order.

    Args:
        reads_ahead: false where what comes before it depends on the batch that is being made.
    """

    def __init__(self, upstream: Operator, step: Step, reads_ahead: bool) -> None:
        self._upstream = upstream
        self._step = step
        self._items_ahead = 2 * step.stage.threads if reads_ahead else 0
        self._executor = ThreadPoolExecutor(step.stage.threads, "streammix-stage")
        self._pending: deque[tuple[Item, Future[Any] | None]] = deque()  # a gap has no future
        step.context.on_close.append(lambda: self._executor.shutdown(wait=False, cancel_futures=True))

    def take(self, most: int) -> list[Item] | None:
        watch = self._step.rng_watch
        if watch is None or not watch.are_possible:
            for items in self._inputs(most):
                self._submit(items)
        elif len(self._pending) < most:
            self._apply_seeded([item for items in self._inputs(most) for item in items], watch)
        return self._collect(most) or None

    def _inputs(self, most: int) -> Iterator[list[Item]]:
        """Enough to have `most` items pending, and those ahead. If it may not read ahead, it stops at the first."""
        wanted = most + self._items_ahead
        held = len(self._pending)
        while held < wanted:
            if held and not self._items_ahead:
                return
            items = self._upstream.take(wanted - held)
            if items is None:
                return
            held += len(items)
            yield items

    def _submit(self, items: list[Item]) -> None:
        for item in items:
            future = None
            if type(item.value) is not Gap:
                future = self._executor.submit(self._step.apply, item)
            self._pending.append((item, future))

    def _apply_seeded(self, items: list[Item], watch: GlobalRngWatch) -> None:
        """All calls end before the generators are given back, or they would draw from the trainer's."""
        inputs = [item for item in items if type(item.value) is not Gap]
        if not inputs:
            self._submit(items)
            return
        with watch.seeded(self._step.global_seed(inputs[0]), len(inputs)):
            self._submit(items)
            wait([future for _, future in self._pending if future])

    def _collect(self, most: int) -> list[Item]:
        count = len(self._pending)
        if self._items_ahead:
            count = min(most, count)
        taken = [self._pending.popleft() for _ in range(count)]
        with randomness.aside():
            for item, future in taken:
                if future:
                    item.value = future.result()
        return [item for item, _ in taken]
