"""What passes from operator to operator. Each item knows its place, so the cursor is that of the last one consumed."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import msgspec

from streammix.errors import StreamMixError
from streammix.hashing import derive
from streammix.order.work import Window
from streammix.randomness import Snapshot
from streammix.readers.lane_stores import LaneStores
from streammix.readers.reader import OutputShare
from streammix.storage.files import relative_to

Names = tuple[list[str | None], list[Any]]  # the urls and the keys of some samples


class Gap(NamedTuple):
    """Stands in an item for a value that is missing: the sample was rejected, a stage failed, or a shard is damaged.

    Operators pass it on untouched. So it is counted or raised in its turn, however far they have read ahead.
    """

    error: StreamMixError | None = None  # without one, a stage rejected the sample
    skip_message: str = ""  # if there is one, it is logged and the error is not raised
    is_damage: bool = False  # to a shard, which cannot be put down to one sample


REJECTED = Gap()
WINDOW_START = Gap()  # it equals REJECTED, so compare with `is`
SERVED = object()  # stands in a pool for the value of an item that has left it


class Item(msgspec.Struct, gc=False):
    """A value on its way through the stages, and where in the source it comes from."""

    value: Any
    window: Window
    number: int  # of its raw sample, among those that are left of the window
    url: str | None = None
    key: Any = None
    tag: Any = None  # tells the sample from all others of its source, where its url and key do not
    path: tuple[int, ...] = ()  # flat_map's: which output of the sample it is, for each flat_map in turn
    tokens: int = 0  # pack_tokens': where its document goes on in the next row, or 0 if that ends here
    random_state: int | Snapshot | None = None  # its own seed or state of the global generators; see seeding.py
    length: float = 0  # its tokens, or what sort_by measured
    part: OutputShare | None = None  # this lane's fraction of a long sample that several lanes share
    documents: Names | None = None  # pack_tokens': those in a row

    @property
    def pass_number(self) -> int:
        return self.window.work.pass_number

    @property
    def stored_key(self) -> Any:
        """A dataset's index, or a shard's key, whatever the stages have made of the sample."""
        if self.tag is None:
            return self.key
        return self.tag

    def seed(self, source_seed: int) -> int:
        """It follows from the item's position in its window, which no resume and no new assignment changes."""
        work = self.window.work
        if self.part:  # each lane that shares the sample must make the same outputs of it
            return derive(source_seed, "part", work.pass_number, ascii(self.key), *self.path)
        position = work.first + self.number * work.step
        return derive(source_seed, "document", work.pass_number, work.start, position, *self.path)

    def identity(self, folder: str) -> str:
        """A name that is the same in whichever lane reads the item, and wherever the source's `folder` lies."""
        sample = self.tag
        if sample is None:
            url = self.url or ""
            if url and not url.startswith(folder):  # it was added beside the folder that the run began with
                url = relative_to(url, folder)
            sample = url.removeprefix(folder), self.key
        return ascii((sample, self.path))


class Picked(NamedTuple):
    """One source's samples in a batch."""

    samples: Sequence[Any]  # a list, or a `RowBlock`
    urls: list[str | None]
    keys: list[Any]
    repeats: int = 0  # under until="once", how many of the last ones are of a later pass
    documents: Sequence[Names] = ()  # of each sample, if the samples are rows of documents

    @classmethod
    def of(cls, items: list[Item], repeats: int = 0) -> "Picked":
        samples = [item.value for item in items]
        urls = [item.url for item in items]
        keys = [item.key for item in items]
        documents = []
        if items and items[0].documents:
            documents = [item.documents for item in items if item.documents]
        return cls(samples, urls, keys, repeats, documents)


class Operator(Protocol):
    def take(self, most: int) -> list[Item] | None:
        """Up to `most` items with a value, and any gaps among them. None at the end.

        No gap follows the last value that was asked for, since that gap belongs to a later batch.
        """


@dataclass
class Context:
    """What the operators of one source in one lane share."""

    seed: int = 0  # the source's
    rng_seed: int = 0  # of the generators that stages with rng=True are handed
    folder: str = ""  # the start of the samples' urls, which changes when the data is moved
    skips: bool = False  # the source has on_error="skip"
    draws: bool = False  # some stage may draw from the global generators
    pooled: bool = False  # items are made before it is known for which batch
    may_read_ahead: bool = False  # how many samples are read at a time changes neither them nor a cursor
    finishes_rows: bool = False  # a last row of tokens is padded where the source ends
    remedy: str = ""  # ends the message of a stage's error, where the stage's own advice would not work
    batch: int = 0  # the one that is being made
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))  # by stage
    stores: LaneStores = field(default_factory=LaneStores)
    on_close: list[Callable[[], None]] = field(default_factory=list)

    def close(self) -> None:
        for release in self.on_close:
            release()
