"""Run a request on the event loop. One that lags is raced by a second, and one that hardly moves is given up."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")

_TICK = 0.25
_HEDGES_AT_ONCE = 2
_LEAST_RATE = 4096  # bytes a second
_ENOUGH_BYTES = 64 << 10  # in `stall_seconds`, so that raising that allows for a slower link


class _Pace:
    """Counts ticks, not the clock's time, so that a process that was suspended or busy does not blame the server."""

    def __init__(self, patience: float, stall_seconds: float) -> None:
        self._left, self._stall_seconds = patience, stall_seconds
        self._received: Callable[[], int] = int
        self._seen = 0

    def follow(self, received: Callable[[], int]) -> None:
        self._received, self._seen, self._left = received, received(), self._stall_seconds

    def tick(self) -> bool:
        """Whether its time is up."""
        if self._received() - self._seen >= min(_ENOUGH_BYTES, _LEAST_RATE * self._stall_seconds):
            self.follow(self._received)
        else:
            self._left -= _TICK
        return self._left < 0


_pace: ContextVar[_Pace | None] = ContextVar("pace", default=None)


def progress(received: Callable[[], int] = int) -> None:
    """The running request got a step further. From now on it must take the next, or receive bytes, in good time."""
    if pace := _pace.get():
        pace.follow(received)


class Races:
    """The requests of one store. Threads may share it."""

    def __init__(self, stall_seconds: float) -> None:
        self.hedged = 0
        self._stall_seconds = stall_seconds
        self._running: set[Future[Any]] = set()
        self._durations: deque[float] = deque(maxlen=32)
        self._hedges = 0  # in flight

    def run(self, loop: Any, request: Callable[[], Awaitable[T]], patience: float, hedge: bool) -> T:
        """`patience` is how long the request may take before it shows any `progress`."""
        running = asyncio.run_coroutine_threadsafe(self._race(request, patience, hedge), loop)
        self._running.add(running)
        try:
            return running.result()
        finally:
            self._running.discard(running)

    def cancel(self) -> None:
        for running in list(self._running):
            running.cancel()

    async def _race(self, request: Callable[[], Awaitable[T]], patience: float, hedge: bool) -> T:
        began = time.monotonic()
        racers: list[asyncio.Future[T]] = []
        paces: list[_Pace] = []

        def enter() -> None:
            paces.append(
                _Pace(max(patience - (time.monotonic() - began), self._stall_seconds + 1), self._stall_seconds)
            )
            _pace.set(paces[-1])  # a task takes a copy of the context
            racers.append(asyncio.ensure_future(request()))

        enter()
        try:
            while not (done := (await asyncio.wait(racers, timeout=_TICK, return_when=asyncio.FIRST_COMPLETED))[0]):
                if sum(pace.tick() for pace in paces) == len(paces):
                    raise TimeoutError("the answer stalled, or came at a trickle")
                if hedge and len(racers) == 1 and self._is_straggler(began):
                    self.hedged += 1
                    self._hedges += 1
                    enter()
            result = done.pop().result()
            if hedge:
                self._durations.append(time.monotonic() - began)
            return result
        finally:
            self._hedges -= len(racers) - 1
            for racer in racers:
                racer.cancel()
            racers.clear()

    def _is_straggler(self, began: float) -> bool:
        """When the link or the processor is the limit, all requests are slow, and racing them would add to the load."""
        recent = sorted(self._durations)
        patience = max(1.0, 4 * recent[len(recent) * 3 // 4]) if recent else 3.0
        return self._hedges < _HEDGES_AT_ONCE and time.monotonic() - began > patience
