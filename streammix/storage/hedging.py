"""Run requests on the event loop, with a guard against slow ones.

A request that takes much longer than recent ones is hedged: the same request is sent again, and the first answer wins.
A request that hardly moves is given up with a `TimeoutError`, so that it can be retried.
"""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")

_TICK_SECONDS = 0.25
_HEDGES_AT_ONCE = 2
_LEAST_RATE = 4096  # bytes a second
_ENOUGH_BYTES = 64 << 10  # within `stall_seconds`, so that raising that allows for a slower link


def _no_bytes() -> int:
    return 0


class _StallTimer:
    """Runs out unless its request keeps receiving bytes.

    It counts ticks, not the clock's time, so that a process that was suspended or busy does not blame the server.
    """

    def __init__(self, first_seconds: float, stall_seconds: float) -> None:
        self._seconds_left = first_seconds
        self._stall_seconds = stall_seconds
        self._bytes_received: Callable[[], int] = _no_bytes
        self._bytes_at_restart = 0

    @property
    def has_run_out(self) -> bool:
        return self._seconds_left < 0

    def restart(self, bytes_received: Callable[[], int]) -> None:
        self._bytes_received = bytes_received
        self._bytes_at_restart = bytes_received()
        self._seconds_left = self._stall_seconds

    def tick(self) -> None:
        new_bytes = self._bytes_received() - self._bytes_at_restart
        if new_bytes >= min(_ENOUGH_BYTES, _LEAST_RATE * self._stall_seconds):
            self.restart(self._bytes_received)
        else:
            self._seconds_left -= _TICK_SECONDS


_current_timer: ContextVar[_StallTimer | None] = ContextVar("stall_timer", default=None)


def report_progress(bytes_received: Callable[[], int] = _no_bytes) -> None:
    """The running request got a step further. Within `stall_seconds` it must take the next step, or receive bytes."""
    timer = _current_timer.get()
    if timer:
        timer.restart(bytes_received)


class HedgedRequests:
    """The requests of one store. Threads may share it."""

    def __init__(self, stall_seconds: float) -> None:
        self.hedges_sent = 0
        self._stall_seconds = stall_seconds
        self._running: set[Future[Any]] = set()
        self._recent_durations: deque[float] = deque(maxlen=32)
        self._hedges_in_flight = 0

    def run(self, loop: Any, request: Callable[[], Awaitable[T]], timeout: float, may_hedge: bool) -> T:
        """Wait for the request's result. `timeout` holds until it first calls `report_progress`."""
        running = asyncio.run_coroutine_threadsafe(self._supervise(request, timeout, may_hedge), loop)
        self._running.add(running)
        try:
            return running.result()
        finally:
            self._running.discard(running)

    def cancel(self) -> None:
        for running in list(self._running):
            running.cancel()

    async def _supervise(self, request: Callable[[], Awaitable[T]], timeout: float, may_hedge: bool) -> T:
        began = time.monotonic()
        tasks: list[asyncio.Future[T]] = []  # the request, and then perhaps its hedge
        timers: list[_StallTimer] = []

        def send() -> None:
            seconds_left = timeout - (time.monotonic() - began)
            timer = _StallTimer(max(seconds_left, self._stall_seconds + 1), self._stall_seconds)
            timers.append(timer)
            _current_timer.set(timer)  # the task takes a copy of the context, so it keeps this timer
            tasks.append(asyncio.ensure_future(request()))

        send()
        try:
            while True:
                done, _ = await asyncio.wait(tasks, timeout=_TICK_SECONDS, return_when=asyncio.FIRST_COMPLETED)
                if done:
                    break
                for timer in timers:
                    timer.tick()
                if all(timer.has_run_out for timer in timers):
                    raise TimeoutError("the answer stalled, or came at a trickle")
                if may_hedge and len(tasks) == 1 and self._deserves_hedge(began):
                    self.hedges_sent += 1
                    self._hedges_in_flight += 1
                    send()
            result = done.pop().result()
            if may_hedge:
                self._recent_durations.append(time.monotonic() - began)
            return result
        finally:
            self._hedges_in_flight -= len(tasks) - 1
            for task in tasks:
                task.cancel()
            tasks.clear()

    def _deserves_hedge(self, began: float) -> bool:
        """Only an outlier does. When the link or the CPU is the limit, all are slow, and hedges would add load."""
        if self._hedges_in_flight >= _HEDGES_AT_ONCE:
            return False
        elapsed = time.monotonic() - began
        durations = sorted(self._recent_durations)
        if not durations:
            return elapsed > 3
        upper_quartile = durations[len(durations) * 3 // 4]
        return elapsed > max(1, 4 * upper_quartile)
