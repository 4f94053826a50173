"""What a shard format must implement. The catalog, the readers and the commands know formats only through this.

To add a format, subclass `ShardFormat`, and list the class in `registry.FORMATS`. If its samples lie one after another
in a file, subclass `bytewise.ByteFormat`, which implements half of the methods; `jsonl.py` is the shortest example.

A shard is read in three ways, and all must give the same samples:

    from front to back    `read`, and `inspect` for `streammix check`
    by blocks of bytes    `read_blocks`, if the source has no index. `is_whole` says that a shard cannot be read so
    by an index           `count` once finds where each sample lies, and `open` later reads any of them

Before any of that, `probe` looks into a few shards and `open_bytes` weighs an open one, so that windows can be sized.
`densities` looks into a few dozen, to tell whether lanes that get equal bytes would get equal numbers of samples.

Say a shard's samples lie at bytes 0 to 700, 700 to 1,500 and 1,500 to 1,800. Then `count` gives those three bounds.
`read_blocks` may give the first two samples to the block from 0 to 1,024, and the third to the next. The rule is the
format's own, but each sample must belong to exactly one block, wherever the borders fall.

Three more rules:

- A sample is a dict with a `__key__` and a `__url__`.
- Damage is returned as a `Problem`, since the source's `on_error` decides about it. Only what may never be skipped,
  such as a sample over a limit, raises `ShardError`.
- The same bytes always give the same entries in the same chunks. Stored states rest on that.
"""

import hashlib
import operator
import re
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from fractions import Fraction
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from streammix.storage.arena import ArenaBuffer
from streammix.storage.files import File, relative_to
from streammix.storage.store import Store

Sample = dict[str, Any]
Bounds = NDArray[np.int64]  # for each sample, its start and its end in the shard
Advance = Callable[[int], None]  # moves a progress bar on by so many stored bytes
Note = Callable[[str, str], None]  # takes a kind of finding of `streammix check`, and what follows the shard's name

_MARKED_BYTES = 16 << 10


class Problem(NamedTuple):
    """Takes the place of what could not be read. `text` names the shard, the place and the remedy."""

    text: str


class Parsed(NamedTuple):
    """What some bytes of a shard hold: entries in stored order, and where each starts and ends.

    An entry of None stands for a sample that nearby damage may have cut.
    """

    entries: list[Sample | Problem | None]
    starts: list[int]
    ends: list[int]

    def samples(self) -> list[Sample]:
        return [entry for entry in self.entries if type(entry) is dict]

    def problems(self) -> list[str]:
        return [entry.text for entry in self.entries if type(entry) is Problem]


class Offsets(NamedTuple):
    """Sound samples with the same fields, whose bytes still lie in `ReadContext.buffer`.

    This is an optional, faster form of `Parsed`: a sample's dict is made only when it is served.
    """

    url: str
    keys: list[str]
    fields: list[str]
    ranges: NDArray[np.int64]  # for each sample, each field's start and stop in the buffer
    size: int  # the bytes that the samples take in the shard


# What a block holds, or some of it. An iterator is not advanced until the shuffle buffer has space for it.
BlockResult = Parsed | Offsets | Iterator[Parsed]


class Probe(NamedTuple):
    """What a look into a few shards tells of a source."""

    typical: int  # bytes of memory for each sample
    whole: bool  # the shards should be read front to back, not cut into blocks
    digest: str  # of the samples seen, by which a state notices other data
    problems: list[str]
    sound: bool  # whether it saw a sample
    expansion: float = 1  # bytes of memory for each byte between a sample's bounds
    density: float = 1  # bytes of memory for each stored byte
    section: int = 0  # the stored bytes of a section, if the format has them (see `ShardFormat.has_table`)


class Density(NamedTuple):
    """The samples for each stored byte, in two adjoining stretches of a shard. One sure figure is given twice."""

    first: float
    second: float
    stretch: int = 0  # the bytes of each, if samples were counted in so many
    whole: bool = False  # the shard can only be read from its start

    @property
    def mean(self) -> float:
        return (self.first + self.second) / 2


class Contents(NamedTuple):
    """What counting one shard gives, and the index stores."""

    samples: int
    table: bytes  # the samples' bounds as little-endian int64, then their keys, each ended by NUL
    extent: int  # the size after decompression
    compressed: bool
    problems: list[str]
    sections: Sequence[tuple[int, int]] = ()  # [(1000, 3), (40, 1)] is three of 1,000 samples, then one of 40


class Block(NamedTuple):
    """A range of a shard's stored bytes. `start` is a multiple of 512, and `stop` may lie past the shard's end."""

    file: File
    start: int
    stop: int


class ReadContext(NamedTuple):
    """What a format reads with. With the defaults, all is done on the calling thread."""

    store: Store
    typical: int = 0  # bytes of memory for each sample
    chunk: int = 0  # the bytes that a shard which is read front to back takes in at a time; 0 to read it in any order
    slack: int = 0  # how far a block's border may move to meet a section's
    fetched_gap: int = 1 << 20  # so many bytes between two wanted samples are cheaper than another request
    buffer: ArenaBuffer | None = None  # to fetch bytes into, with `store.view`
    turn: AbstractContextManager[object] = nullcontext()  # a lock to hold while parsing in Python
    each: Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]] = map  # like `map`, on several threads
    parse: Callable[[Callable[[], Any]], Any] = operator.call  # runs work that takes much memory, on one thread


class Opened(Protocol):
    """A shard that is read by its index. If `ReadContext.chunk` is set, it is only ever read forwards."""

    def read(self, bounds: Bounds, buffer: ArenaBuffer | None) -> Parsed:
        """The samples within these bounds, which adjoin if the format has a table."""

    def verify(self, was_sound: bool) -> None:
        """The last sample has been read, so check the shard's own checksum. `was_sound`: when it was counted."""


class ShardFormat(ABC):
    """One source's way to read its shards. It is pickled to the workers, and several threads use it at once.

    Args:
        folder: the one that all the shards lie in.
        columns: those to read, if the format has rows; None for all.
        label: the field that tells a row's place.
        partitions: by a file's folder, the columns that names such as `lang=de/` give to all its rows.
    """

    name: ClassVar[str]  # as users give it in `format=`
    names: ClassVar[re.Pattern[str]]  # finds the extensions of its files
    keys: ClassVar[str]  # what a sample's key is, for messages
    grain: ClassVar[int] = 1  # a number that divides all bounds
    has_rows: ClassVar[bool] = False  # its samples have columns of any type, and keys that tell their place

    # Whether the index holds each sample's bounds. Without a table, a shard consists of *sections*, such as row groups,
    # that can only be read from their start. Its samples are then given made-up bounds, all of one size.
    has_table: ClassVar[bool] = True

    lazy: tuple[str, ...] = ()  # the fields that it does not read, but gives as a `RangedFile`

    def __init__(
        self,
        folder: str = "",
        columns: tuple[str, ...] | None = None,
        label: str = "__key__",
        partitions: dict[str, Sample] | None = None,
    ) -> None:
        self.folder = folder
        self.columns = columns
        self.label = label
        self.partitions = partitions or {}

    # Every format implements these.

    @abstractmethod
    def probe(self, store: Store, files: Sequence[File]) -> Probe:
        """Look into these few of a source's shards. Every rank does so at start-up, so it should read little."""

    @abstractmethod
    def glance(self, store: Store, file: File) -> float:
        """Very roughly the bytes of one of the shard's samples, from a small read. It tells odd shards from others."""

    @abstractmethod
    def densities(self, store: Store, file: File, offsets: list[int]) -> list[Density]:
        """Near each of these bytes, or else one for the whole shard. It should take few requests, one after another."""

    @abstractmethod
    def open_bytes(self, store: Store, file: File) -> int:
        """About how much memory it takes to have a section of the shard open, beside what has been read from it."""

    @abstractmethod
    def read(self, store: Store, file: File, chunk: int) -> Iterator[Parsed]:
        """The whole shard from front to back, about `chunk` bytes at a time. Nothing is read before it is iterated."""

    @abstractmethod
    def inspect(self, store: Store, file: File, advance: Advance, note: Note) -> Iterator[Parsed]:
        """Like `read`, with every check that the format has."""

    @abstractmethod
    def is_whole(self, store: Store, file: File) -> bool:
        """Whether the shard can only be read from its start, as a compressed one. `read_blocks` never gets such."""

    @abstractmethod
    def read_blocks(self, context: ReadContext, blocks: list[Block]) -> list[list[BlockResult]]:
        """For each block, the entries that belong to it. It may read past a block's end to finish a sample."""

    @abstractmethod
    def count(self, store: Store, file: File, advance: Advance) -> Contents:
        """Scan the shard for the index."""

    @abstractmethod
    def open(self, context: ReadContext, file: File) -> Opened:
        """The shard, ready to give samples by the bounds that `count` found."""

    # A format may override these.

    def bytes_to_count(self, file: File) -> int:
        """How much of the shard `count` reads."""
        return file.size

    def asked_share(self, store: Store, file: File) -> float:
        """The share of the shard's bytes that is fetched for the asked columns."""
        return 1

    def samples_before(self, context: ReadContext, file: File, share: Fraction) -> Fraction | None:
        """How many samples hold this share of the shard's data. None where its index tells."""
        return None

    def mark(self, store: Store, file: File) -> int:
        """A checksum that is quick to get, by which an index recognises a copy of the shard."""
        tail = store.read(file, max(_MARKED_BYTES, file.size - _MARKED_BYTES), file.size)
        return zlib.crc32(store.read(file, 0, _MARKED_BYTES) + tail)

    # For formats that have rows.

    def partition_columns(self, file: File) -> Sample:
        """The asked columns that the file's folder gives. One of the same name in the file itself takes precedence."""
        values = self.partitions.get(file.shown.rpartition("/")[0], {})
        return {name: value for name, value in values.items() if not self.columns or name in self.columns}

    def prefix(self, file: File) -> str:
        """What the keys of the shard's samples begin with. An index leaves it out, as it depends on other shards."""
        if not self.has_rows:
            return ""
        return f"{relative_to(file.shown, self.folder)}:"


def digest_of(*parts: bytes) -> str:
    return hashlib.blake2b(b"".join(parts), digest_size=8).hexdigest()
