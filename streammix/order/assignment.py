"""How a source's passes are shared among the lanes, and where a lane stands, as plain data.

A *deal* is a series of rounds: first the leftovers of earlier deals, one round for each pass that was open,
then one round for each fresh pass. Every lane takes a share of every round, and cuts it into windows.
"""

from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec.structs import replace

from streammix.mixing.quota import CountSpan
from streammix.order.layout import Count, Positive

MOST_LANES = 1 << 20

_Slots = Annotated[int, msgspec.Meta(ge=0, le=1 << 23)]


class WorkRange(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True):
    """The units from `start` to `stop` of a pass's order.

    With a `budget` it is one window, whose samples have a fixed order, and stands for `[first:last:step]` of them.
    """

    pass_number: Count
    start: Count
    stop: Count
    budget: Count = 0
    first: Count = 0
    last: Count | None = None
    step: Positive = 1
    tokens: Count = 0  # of its first sample that were packed already
    outputs: tuple[Count, ...] = ()  # of its first sample that were served already, for each flat_map in turn

    def after(self, served: int, tokens: int = 0, outputs: tuple[int, ...] = ()) -> "WorkRange":
        if not (served or tokens or outputs):
            return self
        return replace(self, first=self.first + served * self.step, tokens=tokens, outputs=outputs)

    def within(self, passed: int, size: int) -> slice:
        """Its part of the window's `size` samples that follow the first `passed`."""
        first = self.first - passed if self.first >= passed else (self.first - passed) % self.step
        return slice(first, size if self.last is None else max(0, min(size, self.last - passed)), self.step)

    @property
    def samples(self) -> int:
        """In a counted source."""
        return (self.stop - self.start if self.last is None else self.last) - self.first


class Place(NamedTuple):
    """Names a window: the round, the piece within the lane's share, and the window within the piece."""

    round: Count = 0
    work: Count = 0
    window: Count = 0


class PoolCursor(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True):
    """What a lane's pool has taken in: `size` items, from the start of a stretch or else from the cursor on."""

    stretch: Count  # how many of the lane's stretches are done with
    size: _Slots = 0
    waiting: bytes = b""  # a packed bit for each item: it is yet to be served
    end: "Cursor | None" = None  # after the last item, unless that is in a stretch


class Cursor(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True):
    """Where a lane stands in a source."""

    place: Place = Place()
    served: Count = 0  # samples of that window, rejected ones too
    tokens: Count = 0  # of the next sample that were packed already
    dropped: bool = False  # a sample was rejected, so the lane is ahead of what the step implies
    saved: Any = None  # a stream's own state
    outputs: tuple[Count, ...] = ()  # of the next sample; `tokens` are then those of the next output
    deficit: Annotated[int, msgspec.Meta(ge=-(2**62), le=2**62)] = 0  # its shares so far less what it gave, in 1 / ONE
    pooled: PoolCursor | None = None

    @property
    def format(self) -> int:
        return 2 if self.outputs or self.deficit or self.pooled else 1

    @property
    def frontier(self) -> "Cursor":
        """Where reading goes on."""
        return (self.pooled and self.pooled.end) or self


class PoolRemainder(msgspec.Struct, frozen=True, array_like=True):
    """What waited in a pool when the lanes changed: some of the first `size` items that the stages make of `ranges`."""

    ranges: tuple[WorkRange, ...]
    size: _Slots
    waiting: bytes


class LaneBacklog(msgspec.Struct, frozen=True, array_like=True):
    """One lane's part of what earlier deals left."""

    rounds: tuple[tuple[WorkRange, ...], ...] = ()
    stretches: tuple[PoolRemainder, ...] = ()


class Window(NamedTuple):
    place: Place
    work: WorkRange  # what is left of it
    served: int  # what is not


_Spans = Annotated[tuple[CountSpan, ...], msgspec.Meta(min_length=1)]


class Assignment(msgspec.Struct, frozen=True, omit_defaults=True):
    """Its leftovers are listed in `pool`, or follow from the `earlier` deals, or are all served and forgotten."""

    lanes: Annotated[int, msgspec.Meta(ge=1, le=MOST_LANES)]
    budget: Positive  # bytes in a window
    window: Positive  # units in a window
    spans: _Spans  # the source's counts since the deal
    planned: _Spans | None = None  # the counts that the shares were cut for, if they are others
    next_pass: Count = 0
    pool: tuple[tuple[WorkRange, ...], ...] = ()
    rounds: Count | None = None  # after which the source ends
    repeats: bool = False  # under until="once", a lane pads with one sample instead of making more
    passes_left_out: Count = 0  # by a seek
    room: Count = 0  # bytes for a pool of items
    earlier: "tuple[PastAssignment, ...]" = ()  # the oldest first
    sizes: tuple[Count, ...] = ()  # of the rounds of leftovers that `pool` does not list; 0 if uncounted
    drawn: bytes = b""  # packed, by lane: the draws before `spans` begin
    past: str = ""  # where `spans` leave a long schedule out, a digest of its part that is over

    @property
    def format(self) -> int:
        begun = any(work.outputs for pool in self.pool for work in pool)
        new = self.repeats or self.room or self.earlier or self.sizes or self.drawn
        return 2 if begun or new or self.rounds is not None else 1

    @property
    def began(self) -> int:
        """Its first batch."""
        return (self.planned or self.spans)[0].batch

    @property
    def left_sizes(self) -> tuple[int, ...]:
        return self.sizes or tuple(sum(work.samples for work in pool) for pool in self.pool)


class PastAssignment(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True):
    assignment: Assignment  # without its own `earlier`
    batch: Count
    cursors: bytes = b""  # packed, by lane, unless `batch` tells them
