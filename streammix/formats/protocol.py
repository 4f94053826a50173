"""What the catalog, the readers and the commands need of a shard format."""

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
from streammix.storage.files import File
from streammix.storage.store import Store

Sample = dict[str, Any]
Bounds = NDArray[np.int64]  # for each sample, its start and its end in the shard
Advance = Callable[[int], None]  # is told of the stored bytes as they are read
Note = Callable[[str, str], None]  # takes a kind of finding of `streammix check`, and what follows the shard's name

_MARKED_BYTES = 16 << 10


class Problem(NamedTuple):
    """Takes the place of what could not be read. `text` names the shard, the place and the remedy."""

    text: str


class Parsed(NamedTuple):
    """Entries in stored order, with their offsets. None stands for a sample that nearby damage may have cut."""

    entries: list[Sample | Problem | None]
    starts: list[int]
    ends: list[int]

    def samples(self) -> list[Sample]:
        return [entry for entry in self.entries if type(entry) is dict]

    def problems(self) -> list[str]:
        return [entry.text for entry in self.entries if type(entry) is Problem]


class Offsets(NamedTuple):
    """Sound samples with like fields, whose bytes still lie in a buffer."""

    url: str
    keys: list[str]
    fields: list[str]
    ranges: NDArray[np.int64]  # for each sample, each field's start and stop in the buffer
    size: int  # of the samples in the shard


BlockResult = Parsed | Offsets | Iterator[Parsed]  # an iterator is not read until a load has buffer for it


class Probe(NamedTuple):
    typical: int  # bytes of memory for each sample
    whole: bool  # the shards should be read front to back, not cut into blocks
    digest: str  # of the samples seen
    problems: list[str]
    sound: bool  # whether it saw a sample
    expansion: float = 1  # bytes of memory for each byte between a sample's bounds
    density: float = 1  # and for each stored byte
    section: int = 0  # the stored bytes of a part of a shard that can only be read from its start, if it has such


class Contents(NamedTuple):
    samples: int
    table: bytes  # the samples' bounds as little-endian int64, then their keys, each ended by NUL
    extent: int  # the size after decompression
    compressed: bool
    problems: list[str]
    sections: Sequence[tuple[int, int]] = ()  # if it has any: so many samples, so many times


class Block(NamedTuple):
    file: File
    start: int
    stop: int


class ReadContext(NamedTuple):
    """What a format reads with."""

    store: Store
    typical: int = 0
    chunk: int = 0  # what a shard that is read front to back takes in at a time; 0 to read it in any order
    slack: int = 0  # how far a block's border may move to meet a section's
    buffer: ArenaBuffer | None = None
    turn: AbstractContextManager[object] = nullcontext()  # to hold while parsing
    each: Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]] = map  # on several threads
    parse: Callable[[Callable[[], Any]], Any] = operator.call  # on the one thread for work that takes much memory


class Opened(Protocol):
    def read(self, bounds: Bounds, buffer: ArenaBuffer | None) -> Parsed:
        """The samples within these bounds, which adjoin if the format has a table."""

    def verify(self, was_sound: bool) -> None:
        """The last sample has been read, so check the shard's own checksum."""


class ShardFormat(ABC):
    """One source's way to read its shards. The same bytes always give the same entries in the same parts.

    Args:
        folder: that all the shards lie in.
        columns: of a format that has rows; None for all.
        label: the field that tells a row's place.
        partitions: by a file's folder, the columns that names such as `lang=de/` give to all its rows.
    """

    name: ClassVar[str]
    names: ClassVar[re.Pattern[str]]  # of its files
    keys: ClassVar[str]  # what a sample's key is, for messages
    grain: ClassVar[int] = 1  # that divides all bounds
    has_rows: ClassVar[bool] = False  # its samples have columns of any type, and keys that tell their place
    has_table: ClassVar[bool] = True  # else a shard's samples are taken to be all of one size

    def __init__(
        self,
        folder: str = "",
        columns: tuple[str, ...] | None = None,
        label: str = "__key__",
        partitions: dict[str, Sample] | None = None,
    ) -> None:
        self.folder, self.columns, self.label = folder, columns, label
        self.partitions = partitions or {}

    @abstractmethod
    def probe(self, store: Store, files: Sequence[File]) -> Probe:
        """Look into these few of a source's shards."""

    @abstractmethod
    def is_whole(self, store: Store, file: File) -> bool:
        """Whether the shard can only be read from its start."""

    @abstractmethod
    def open_bytes(self, store: Store, file: File) -> int:
        """About how much memory it takes to have a section of the shard open, beside what has been read from it."""

    @abstractmethod
    def read(self, store: Store, file: File, chunk: int) -> Iterator[Parsed]:
        """From front to back, about `chunk` bytes at a time."""

    @abstractmethod
    def inspect(self, store: Store, file: File, advance: Advance, note: Note) -> Iterator[Parsed]:
        """Like `read`, with every check that the format has."""

    @abstractmethod
    def read_blocks(self, context: ReadContext, blocks: list[Block]) -> list[list[BlockResult]]:
        """What belongs to each block. Every entry of a shard belongs to just one of the blocks that it is cut into."""

    @abstractmethod
    def count(self, store: Store, file: File, advance: Advance) -> Contents: ...

    @abstractmethod
    def open(self, context: ReadContext, file: File) -> Opened: ...

    def bytes_to_count(self, file: File) -> int:
        return file.size

    def asked_share(self, store: Store, file: File) -> float:
        """Of the shard's bytes, those that are fetched for its columns."""
        return 1

    def samples_before(self, context: ReadContext, file: File, share: Fraction) -> Fraction | None:
        """How many samples hold this share of the shard's data. None where its index tells."""
        return None

    def mark(self, store: Store, file: File) -> int:
        """A checksum that is quick to get, by which an index recognises a copy of the shard."""
        tail = store.read(file, max(_MARKED_BYTES, file.size - _MARKED_BYTES), file.size)
        return zlib.crc32(store.read(file, 0, _MARKED_BYTES) + tail)

    def partition_columns(self, file: File) -> Sample:
        """Those that are asked for. A column of the same name in the file itself takes precedence."""
        values = self.partitions.get(file.shown.rpartition("/")[0], {})
        return {name: value for name, value in values.items() if not self.columns or name in self.columns}

    def prefix(self, file: File) -> str:
        """Of the keys of the shard's samples. An index leaves it out, since it depends on the other shards."""
        return f"{file.shown[len(self.folder) + 1 :]}:" if self.has_rows else ""


def digest_of(*parts: bytes) -> str:
    return hashlib.blake2b(b"".join(parts), digest_size=8).hexdigest()
