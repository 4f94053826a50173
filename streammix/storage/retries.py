"""Try again within a time budget, and wait outside it for as long as a server asks."""

import logging
import random
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import TypeVar

import tenacity

from streammix.errors import StorageError
from streammix.internals.clients import before_threads_are_joined
from streammix.storage import faults
from streammix.storage.files import origin_of, printable, redact

T = TypeVar("T")

LONGEST_WAIT = 900  # seconds that a rate limit may hold up one request, unless the retry budget is longer
_DOUBTFUL_TRIES = 3
_SECONDS_BETWEEN_WARNINGS = 30

log = logging.getLogger("streammix")
_jitter = random.SystemRandom()  # tenacity's own would draw from the global generator, which stages are using

# Python joins the reading threads before it runs `atexit`, so an outage would hold up the exit for the whole budget.
_exiting = threading.Event()
before_threads_are_joined(_exiting.set)


class Retries:
    """The retries of one store. Threads may share it."""

    def __init__(self, budget: float, closed: threading.Event) -> None:
        self.count = 0
        self._budget, self._closed = budget, closed
        self._resumes: dict[str, float] = {}  # by origin, when it may be asked again
        self._warned_at = float("-inf")

    def run(self, url: str, attempt: Callable[[float], T], proven: bool) -> T:
        """The result of `attempt`, which is told the seconds that are left.

        Args:
            proven: the URL has been reached before, so a doubtful fault is taken for a passing one.
        """
        cap = max(LONGEST_WAIT, self._budget)
        deadline = time.monotonic() + cap
        while True:
            try:
                return self._within_budget(url, attempt, proven)
            except Exception as error:
                if not (pause := faults.pause_asked(error)):
                    raise
            now, origin, shown = time.monotonic(), origin_of(url), printable(redact(url))
            if now + pause > deadline:
                raise StorageError(
                    f"{shown} is held up by a rate limit for more than {cap:g} s (the server now asks for {pause:.0f} "
                    "s). Try later, use fewer workers, or wait for longer with Limits(retry_seconds=...)."
                )
            if self._resumes.get(origin, 0) <= now:
                log.warning("The server of %s asks for a pause. Waiting %.0f s.", shown, pause)
            self._resumes[origin] = max(now + pause, self._resumes.get(origin, 0))
            self.count += 1

    def _within_budget(self, url: str, attempt: Callable[[float], T], proven: bool) -> T:
        def is_worth_another(state: tenacity.RetryCallState) -> bool:
            error = state.outcome and state.outcome.exception()
            if not error or faults.pause_asked(error):
                return False
            if faults.is_doubtful(error):
                return proven or state.attempt_number < _DOUBTFUL_TRIES
            return faults.is_passing(error)

        def note(state: tenacity.RetryCallState) -> None:
            self.count += 1
            if state.attempt_number > 2 and time.monotonic() > self._warned_at + _SECONDS_BETWEEN_WARNINGS:
                self._warned_at = time.monotonic()
                error = state.outcome and state.outcome.exception()
                log.warning("Retrying %s (%s).", printable(redact(url)), error and faults.describe(error))

        while self._resumes and (left := self._resumes.get(origin_of(url), 0) - time.monotonic()) > 0:
            self._sleep(min(left, 1) + _jitter.uniform(0, 0.1))
        retry = tenacity.Retrying(
            retry=is_worth_another,
            stop=tenacity.stop_after_delay(self._budget),
            wait=self._backoff,
            before_sleep=note,
            sleep=self._sleep,
            reraise=True,
        )
        end = time.monotonic() + self._budget
        return retry(lambda: attempt(end - time.monotonic()))

    def _backoff(self, state: tenacity.RetryCallState) -> float:
        return _jitter.uniform(0, min(5, self._budget / 8, 0.025 * 2 ** min(state.attempt_number, 10)))

    def _sleep(self, seconds: float) -> None:
        if self._closed.wait(seconds) or _exiting.is_set():
            raise CancelledError
