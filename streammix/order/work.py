"""Ranges of work: parts of a pass, which can be handed from one lane to another.

A pass is a seeded order of a source's units (see `Layout`). `WorkRange(3, 40, 80)` is units 40 to 79 of pass 3.

A lane cuts a range into *windows*, and shuffles the samples of each together. Once a window is begun, it can no longer
be cut by units. So `WorkRange(3, 40, 48, budget, first=10)` is that window's shuffled samples from the 11th on.

These are stored as arrays, so fields may be added only at the end.
"""

from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from streammix.integers import Count, Positive
from streammix.order.cursor import FillRecord, Place, PoolSize, WindowKey
from streammix.order.layout import Layout


class WorkRange(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True):
    pass_number: Count
    start: Count
    stop: Count
    # The rest is set only for a window.
    budget: Count = 0  # its bytes of memory, on which the order of its samples rests
    first: Count = 0  # it stands for `[first:last:step]` of those
    last: Count | None = None
    step: Positive = 1
    tokens: Count = 0  # of its first sample, as in a cursor
    outputs: tuple[Count, ...] = ()
    table: Count = 0  # of any range: the frozen table of shards that its units are of, or 0. See checkpoint/listing.py

    @property
    def key(self) -> WindowKey:
        return WindowKey(self.table, self.pass_number, self.start, self.stop)

    @property
    def is_window(self) -> bool:
        return bool(self.budget)

    @property
    def units(self) -> int:
        return self.stop - self.start

    @property
    def samples(self) -> int:
        """In a counted source, whose units are samples."""
        if self.last is None:
            return self.units - self.first
        return self.last - self.first

    def part(self, start: int, stop: int, budget: int = 0) -> "WorkRange":
        """These units of the same pass. With a budget they are a window."""
        return WorkRange(self.pass_number, start, stop, budget, table=self.table)

    def after(self, served: int, tokens: int = 0, outputs: tuple[int, ...] = ()) -> "WorkRange":
        """What is left of this window once so much of it is served."""
        if not (served or tokens or outputs):
            return self
        return replace(self, first=self.first + served * self.step, tokens=tokens, outputs=outputs)

    def within(self, passed: int, size: int) -> slice:
        """Its part of the `size` samples of the window that follow the first `passed`."""
        first = self.first - passed
        if first < 0:
            first %= self.step
        last = size
        if self.last is not None:
            last = max(0, min(size, self.last - passed))
        return slice(first, last, self.step)


# What is left of the passes that were open when an assignment ended: one tuple of ranges for each pass.
OpenPasses = tuple[tuple[WorkRange, ...], ...]


class Window(NamedTuple):
    """A window as a reader is asked for it."""

    place: Place
    work: WorkRange  # what is left of it
    served: int  # the samples before that
    # `Intake` sets these in the window that it gives to an item.
    samples_before: int = 0  # that it has read of earlier windows
    fill: FillRecord | None = None


class PoolRemainder(msgspec.Struct, frozen=True, array_like=True):
    """What waited in a pool when the lanes changed: some of the first `size` items that the stages make of `ranges`."""

    ranges: tuple[WorkRange, ...]
    size: PoolSize
    waiting: bytes  # a packed bit for each item
    origins: bytes = b""  # as in a `PoolCursor`
    row_length: Count = 0  # the same


class RemainingWork(msgspec.Struct, frozen=True, array_like=True):
    """What earlier assignments left unserved, or one lane's share of that."""

    rounds: OpenPasses = ()
    pool_remainders: tuple[PoolRemainder, ...] = ()

    def ranges(self) -> Iterator[WorkRange]:
        return chain(*self.rounds, *(remainder.ranges for remainder in self.pool_remainders))


def round_sizes(layout: Layout, rounds: OpenPasses) -> tuple[int, ...]:
    """The samples in each round, or 0 where they are not counted."""
    if not layout.is_counted:
        return (0,) * len(rounds)
    return tuple(sum(work.samples for work in ranges) for ranges in rounds)
