"""Where a lane stands in a source.

A lane that has served 10 samples of its third window, and packed 50 tokens of the 11th, stands at
`Cursor(Place(round=0, work=0, window=2), served=10, tokens=50)`.

These are stored as arrays, so fields may be added only at the end.
"""

from typing import Annotated, Any, NamedTuple

import msgspec

from streammix.integers import Count, Signed

PoolSize = Annotated[int, msgspec.Meta(ge=0, le=1 << 23)]


class Place(NamedTuple):
    """Names one of a lane's windows."""

    round: Count = 0  # of the assignment
    work: Count = 0  # which range of the lane's share of that round
    window: Count = 0  # within that range


class WindowKey(NamedTuple):
    """Names a window, whichever lane has it."""

    table: Count
    pass_number: Count
    start: Count
    stop: Count


class FillRecord(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True):
    """What some samples of a window were made of, where no index tells. A resume holds the data against it."""

    window: WindowKey
    passed: Count  # the window's samples before these
    size: Count
    contents: bytes  # the reader's own
    ends_window: bool = False

    @property
    def end(self) -> int:
        return self.passed + self.size


class PoolCursor(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True):
    """The `size` items that a pool has taken in: first those of its `PoolRemainder`s, then those after the cursor."""

    remainders_done: Count
    size: PoolSize = 0
    waiting: bytes = b""  # a packed bit for each item: it is yet to be served
    end: "Cursor | None" = None  # after the last item, unless that is of a remainder
    origins: bytes = b""  # packed, for each item after the cursor: its raw sample. Earlier releases kept none
    row_length: Count = 0  # of pack_tokens, which cut the items; 0 if none did, or the release did not say


class Cursor(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True):
    """Each field belongs to one part of the pipeline, which its comment names."""

    place: Place = Place()  # the reader's
    served: Count = 0  # the reader's: samples of that window, rejected ones too
    tokens: Count = 0  # pack_tokens': of the next sample or output, those that were packed already
    dropped: bool = False  # the stage runner's: a sample was rejected, so the lane is further than the step implies
    stream_state: Any = None  # a Stream's: what its iterable's state_dict() gave
    outputs: tuple[Count, ...] = ()  # each flat_map's in turn: of the next sample, those that were served already
    deficit: Signed = 0  # the batch counts': the source's shares so far, less what it gave, in 1 / ONE
    pool: PoolCursor | None = None  # the pool's
    fills: tuple[FillRecord, ...] = ()  # the reader's: of the last sample. A pool's end has all since the cursor

    @property
    def frontier(self) -> "Cursor":
        """Where reading goes on. With a pool, the cursor itself stands before the oldest item that waits."""
        if self.pool and self.pool.end:
            return self.pool.end
        return self

    @property
    def has_begun_window(self) -> bool:
        return bool(self.served or self.tokens or self.outputs)
