"""What the stages need of any kind of data.

A `Data` describes it for planning, and opens a `Reader` for each lane. The reader is given the lane's windows, and
answers with `Chunk`s of raw samples. Shards, map-style datasets and streams each implement the two.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from streammix.checkpoint.listing import FrozenTable, Listing
from streammix.checkpoint.state import SourceState
from streammix.order.cursor import Cursor, FillRecord
from streammix.order.layout import Layout
from streammix.order.source_info import SourceInfo
from streammix.order.work import Window, WorkRange
from streammix.readers.lane_stores import LaneStores
from streammix.readers.thread_pools import ThreadPools

# The field that marks a stub, which a reader gives in place of a rejected sample.
PREFILTERED_OUT = "__prefiltered_out__"


class Prefilter(ABC):
    """Tells from what is known of samples before they are read, which of them the stages will reject."""

    @abstractmethod
    def rejected(self, heads: list[dict[str, Any]], window: Window) -> set[int]:
        """Their places in `heads`. It runs users' functions, so only the lane's own thread may call it."""


class LaneContext(NamedTuple):
    """One lane's place in one source."""

    name: str | None  # None outside a mix
    seed: int
    lane: int
    state: SourceState
    thread_pools: ThreadPools
    stores: LaneStores
    prefilter: Prefilter | None = None  # a reader may use it, to read less
    tables: str = ""  # of its shards, packed
    on_change: str = "raise"

    @property
    def known_fills(self) -> set[FillRecord]:
        """What the state tells of the windows that were begun when it was saved."""
        cursor = self.state.cursors.get(self.lane, Cursor())
        return {*(self.state.fills or ()), *cursor.fills, *cursor.frontier.fills}


# The fraction of a long sample's outputs that one lane serves: (1/4, 1/2) is the second quarter. See `sliced`.
OutputShare = tuple[Fraction, Fraction]
OUTPUT_SHARE = "__part__"  # the field in which a reader gives it


class Chunk(NamedTuple):
    """Raw samples that follow one another in a window. They are the caller's to change."""

    window: Window
    samples: Sequence[Any]  # a list, or a `RowBlock`
    tags: Sequence[Any] | None = None  # for samples that need not have a `__key__`: an index, or an item's number
    problems: Sequence[tuple[str | None, str]] = ()  # damage that was met on the way: the shard, and the message
    holes: int = 0  # the positions just before these samples whose shard has been removed
    fill: FillRecord | None = None  # for the cursors that stand after these samples


class Reader(ABC):
    """Reads one lane's windows of one source."""

    fetched = 0  # bytes
    retries = 0

    @abstractmethod
    def read(self, most: int) -> Chunk | None:
        """Up to `most` samples, and at least one chunk for each window. None after the last window."""

    def saved(self, window: Window, served: int) -> Any:
        """What a cursor that stands after so many samples of the window should keep for this reader."""
        return None

    def start(self) -> None:  # noqa: B027
        """Begin loading, since samples will soon be asked for."""

    def close(self) -> None:  # noqa: B027
        """Release what it holds. Any thread may call this."""


class Data(ABC):
    """Describes where a source's samples come from. It is pickled to the workers."""

    draws = False  # reading runs users' code, which may use the global random generators
    named = False  # all samples are dicts with a `__key__` and a `__url__`
    folder = ""  # what may change in a sample's `__url__` when the data is moved
    targets: str | None = None  # the field that holds each token's next token
    row_length = 0  # the tokens of each sample, if all are rows of one length

    @abstractmethod
    def info(self, counted: bool, skips: bool) -> SourceInfo:
        """`counted` asks for the exact number of samples. Unless it `skips`, known damage is refused here."""

    @abstractmethod
    def open(self, context: LaneContext, windows: Iterator[Window]) -> Reader: ...

    # Data in files implements the rest, so that a run goes on when those change. See checkpoint/listing.py.

    def listing(self, layout: Layout) -> Listing | None:
        return None

    def frozen(self, table: FrozenTable) -> "Data":
        """The data as it was in this table. Its readers pass over the holes."""
        raise NotImplementedError

    def shards_in(self, windows: Sequence[WorkRange], layout: Layout, seed: int) -> list[set[int]]:
        """For each window, the shards that it may take samples from."""
        raise NotImplementedError

    def named_from(self, root: str) -> "Data":
        """The same data, with the files named in keys by their path from `root`, which is relative to `folder`."""
        return self
