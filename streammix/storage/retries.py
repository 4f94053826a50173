"""Retry a request within a time budget. Time that a server asks us to wait does not count against the budget."""

import logging
import random
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import TypeVar

import tenacity

from streammix.internals.clients import before_threads_are_joined
from streammix.storage import faults
from streammix.storage.files import origin_of, show

T = TypeVar("T")

LONGEST_WAIT = 900  # seconds that a rate limit may hold up one request, unless the retry budget is longer
_TRIES_FOR_A_LIKELY_MISTAKE = 3
_SECONDS_BETWEEN_WARNINGS = 30

log = logging.getLogger("streammix")
_jitter = random.SystemRandom()  # tenacity's own would draw from the global generator, which stages are using

# Python joins the reading threads before it runs `atexit`, so an outage would hold up the exit for the whole budget.
_exiting = threading.Event()
before_threads_are_joined(_exiting.set)


class Retries:
    """The retries of one store. Threads may share it.

    Args:
        budget: the seconds for which one request is retried.
        closed: once it is set, waiting threads get `CancelledError`.
    """

    def __init__(self, budget: float, closed: threading.Event) -> None:
        self.count = 0
        self._budget = budget
        self._closed = closed
        self._paused_until: dict[str, float] = {}  # by origin
        self._last_warning = float("-inf")

    def run(self, url: str, attempt: Callable[[float], T], has_worked: bool) -> T:
        """The result of `attempt`, which is given the seconds that are left.

        Args:
            has_worked: the URL has been reached before, so what looks like a mistake in the set-up is retried too.
        """
        longest_wait = max(LONGEST_WAIT, self._budget)
        deadline = time.monotonic() + longest_wait
        while True:
            self._wait_out_pause(url)
            try:
                return self._run_within_budget(url, attempt, has_worked)
            except Exception as error:
                pause = faults.pause_asked(error)
                if not pause:
                    raise
            if time.monotonic() + pause > deadline:
                raise faults.OutageError(
                    f"{show(url)} is held up by a rate limit for more than {longest_wait:g} s (the server now asks for "
                    f"{pause:.0f} s). Try later, use fewer workers, or wait for longer with Limits(retry_seconds=...)."
                )
            self._start_pause(url, pause)
            self.count += 1

    def _run_within_budget(self, url: str, attempt: Callable[[float], T], has_worked: bool) -> T:
        def should_retry(state: tenacity.RetryCallState) -> bool:
            error = _error_of(state)
            if not error or faults.pause_asked(error):
                return False
            if faults.may_be_a_mistake(error):
                return has_worked or state.attempt_number < _TRIES_FOR_A_LIKELY_MISTAKE
            return faults.is_transient(error)

        def note_retry(state: tenacity.RetryCallState) -> None:
            self.count += 1
            error, now = _error_of(state), time.monotonic()
            is_warning_due = now > self._last_warning + _SECONDS_BETWEEN_WARNINGS
            if error and state.attempt_number > 2 and is_warning_due:
                self._last_warning = now
                log.warning("Retrying %s (%s).", show(url), faults.describe(error))

        retrying = tenacity.Retrying(
            retry=should_retry,
            stop=tenacity.stop_after_delay(self._budget),
            wait=self._backoff,
            before_sleep=note_retry,
            sleep=self._sleep,
            reraise=True,
        )
        end = time.monotonic() + self._budget
        return retrying(lambda: attempt(end - time.monotonic()))

    def _start_pause(self, url: str, seconds: float) -> None:
        """It holds for all of this store's requests to that server."""
        now, origin = time.monotonic(), origin_of(url)
        paused_until = self._paused_until.get(origin, 0)
        if paused_until <= now:
            log.warning("The server of %s asks for a pause. Waiting %.0f s.", show(url), seconds)
        self._paused_until[origin] = max(now + seconds, paused_until)

    def _wait_out_pause(self, url: str) -> None:
        while self._paused_until:
            seconds_left = self._paused_until.get(origin_of(url), 0) - time.monotonic()
            if seconds_left <= 0:
                return
            self._sleep(min(seconds_left, 1) + _jitter.uniform(0, 0.1))

    def _backoff(self, state: tenacity.RetryCallState) -> float:
        doubling = 0.025 * 2 ** min(state.attempt_number, 10)
        return _jitter.uniform(0, min(doubling, 5, self._budget / 8))

    def _sleep(self, seconds: float) -> None:
        if self._closed.wait(seconds) or _exiting.is_set():
            raise CancelledError


def _error_of(state: tenacity.RetryCallState) -> BaseException | None:
    return state.outcome.exception() if state.outcome else None
