"""How a source's passes are shared among the lanes, as plain data.

An assignment is a series of *rounds*, and every lane takes a share of each. A run begins with an assignment whose
rounds are passes 0, 1, 2 and so on. A resume on other lanes, or with other counts, makes a new one. If passes 4 and 5
were open then, its rounds are:

    0: the rest of pass 4   (the backlog)
    1: the rest of pass 5   (the backlog)
    2: pass 6
    3: pass 7 ...
"""

from typing import Annotated, Self

import msgspec
from msgspec.structs import replace

from streammix.integers import Count, Positive
from streammix.mixing.quota import CountSpan
from streammix.order.work import OpenPasses, PoolRemainder, RemainingWork

MOST_LANES = 1 << 20

Lanes = Annotated[int, msgspec.Meta(ge=1, le=MOST_LANES)]
Spans = Annotated[tuple[CountSpan, ...], msgspec.Meta(min_length=1)]

# With no counts to follow, the lanes get equal shares of a pass.
NO_COUNTS = (CountSpan(0, 0, 0),)


class Memory(msgspec.Struct, frozen=True, omit_defaults=True):
    """One lane's, for this source."""

    window_bytes: Positive
    window_units: Positive  # the most units in a window
    pool_bytes: Count = 0
    weighs_all: bool = False  # a pool of the default size weighs every item, and not only a few


class Counts(msgspec.Struct, frozen=True, omit_defaults=True):
    """How many samples the source gives to each batch, since the assignment began."""

    spans: Spans
    planned: Spans | None = None  # the counts that the lanes' shares were cut for, if they were others
    # A stored state leaves a long schedule out. These stand in for the part that is over.
    drawn_before: bytes = b""  # packed, by lane: the samples drawn before `spans` begin
    past_digest: str = ""

    @property
    def of_shares(self) -> tuple[CountSpan, ...]:
        return self.planned or self.spans


class Passes(msgspec.Struct, frozen=True, omit_defaults=True):
    first: Count = 0  # the pass that follows the backlog
    rounds: Count | None = None  # after which the source ends, if it does
    pads_with_one_sample: bool = False  # under until="once", a lane repeats one sample instead of making more
    left_out: Count = 0  # by a seek; they do not show in `stats()`


class Backlog(msgspec.Struct, frozen=True, omit_defaults=True):
    """The rounds that earlier assignments left.

    Their ranges are `listed`, or follow from the `history`, whichever is smaller: a list grows with the lanes.
    Once they are served, a stored state keeps only their sizes.
    """

    sizes: tuple[Count, ...] = ()  # each round's samples; 0 in an uncounted source
    listed: OpenPasses = ()
    history: "tuple[PastAssignment, ...]" = ()  # the oldest first
    pool_remainders: tuple[PoolRemainder, ...] = ()  # listed only when the shards change, which ends a history

    @property
    def is_forgotten(self) -> bool:
        return not (self.listed or self.history or self.pool_remainders)

    @property
    def listed_work(self) -> RemainingWork:
        return RemainingWork(self.listed, self.pool_remainders)

    @property
    def has_frozen_work(self) -> bool:
        """Whether some of it may be of shards as they were before a change."""
        oldest = self.history[0].assignment.backlog if self.history else self
        return any(work.table for work in oldest.listed_work.ranges())


class Assignment(msgspec.Struct, frozen=True, omit_defaults=True):
    lanes: Lanes
    memory: Memory
    counts: Counts
    passes: Passes = Passes()
    backlog: Backlog = Backlog()

    @property
    def first_batch(self) -> int:
        return self.counts.of_shares[0].batch

    def single_pass(self, lanes: int) -> Self:
        """The first fresh pass alone, in equal shares for so many lanes."""
        passes = Passes(first=self.passes.first, rounds=1)
        return replace(self, lanes=lanes, counts=Counts(NO_COUNTS), passes=passes, backlog=Backlog())

    def with_backlog_served(self) -> Self:
        return replace(self, backlog=Backlog(self.backlog.sizes))

    def without_history(self) -> Self:
        return replace(self, backlog=replace(self.backlog, history=()))


class PastAssignment(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True):
    assignment: Assignment  # without its own history
    batch: Count  # before which it ended
    cursors: bytes = b""  # packed, by lane, unless they follow from `batch`
