"""Seed the global generators for a stage that has `rng=True` or `threads=` and draws from them all the same.

Few such stages do, and seeding would slow the others: their threads could no longer work ahead of the batch. So a
stage's first calls are watched, and only one that is seen to draw is seeded from then on.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

from streammix import randomness
from streammix.hashing import derive

_CALLS_WATCHED = 16
_END = object()


class GlobalRngWatch:
    """Watches one stage in one lane."""

    def __init__(self) -> None:
        self._calls = 0
        self._has_drawn = False

    @property
    def are_possible(self) -> bool:
        """Whether the stage has drawn from the global generators, or is still being watched."""
        return self._has_drawn or self._calls < _CALLS_WATCHED

    @contextmanager
    def seeded(self, seed: int, calls: int = 1) -> Iterator[None]:
        with randomness.borrowed():
            randomness.reseed(seed)
            if self._has_drawn:
                yield
            else:
                before = randomness.fingerprint()
                yield
                if randomness.fingerprint() != before:
                    self._has_drawn = True
        self._calls += calls

    def seeding_each(self, outputs: Iterator[Any], seed: int) -> Iterator[Any]:
        """A generator draws when it is asked for an output, not when it is called."""
        for number in count():
            if not self.are_possible:
                yield from outputs
                return
            with self.seeded(derive(seed, number)):
                output = next(outputs, _END)
            if output is _END:
                return
            yield output
