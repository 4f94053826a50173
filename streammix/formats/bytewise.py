"""What formats share whose samples lie one after another in a file, which may be compressed."""

from abc import abstractmethod
from collections.abc import Iterator

import numpy as np

from streammix.formats.expanding import Expanded, decompressor_bytes, expansion_of, is_compressed, start_of
from streammix.formats.protocol import (
    Advance,
    Bounds,
    Contents,
    Density,
    Note,
    Opened,
    Parsed,
    ReadContext,
    ShardFormat,
)
from streammix.order.sizing import MOST_EXPANSION
from streammix.storage.arena import ArenaBuffer
from streammix.storage.files import File
from streammix.storage.store import Store

SCAN_CHUNK = 4 << 20
SMALL_GAP = 64 << 10  # bytes between two samples, which the index gives to the second
HEAD_BYTES = 16 << 10

_GLANCED_BYTES = 64 << 10  # of a compressed shard; zstd gives nothing of less than a block
_SURVEYED_SAMPLES = 16
_SURVEYED_BYTES = 512 << 10
_MOST_SURVEYED_BYTES = 4 << 20


class ByteFormat(ShardFormat):
    """A subclass implements the methods below, and `probe`, `densities`, `is_whole` and `read_blocks`."""

    @abstractmethod
    def entries(self, source: Expanded) -> Iterator[Parsed]:
        """Parse a shard's decompressed bytes from front to back, about `source.chunk` of them at a time."""

    @abstractmethod
    def parse(self, store: Store, file: File, data: bytes | memoryview, start: int) -> Parsed:
        """Parse `data`, which lies at `start` in the shard and holds only whole samples."""

    @abstractmethod
    def sample_bytes(self, store: Store, file: File, head: bytes) -> int:
        """About the size of the samples with which the shard's decompressed bytes begin."""

    def glance(self, store: Store, file: File) -> float:
        head = store.read(file, 0, HEAD_BYTES)
        if is_compressed(head):
            head = start_of(store.read(file, 0, _GLANCED_BYTES), HEAD_BYTES)
        return self.sample_bytes(store, file, head)

    def read(self, store: Store, file: File, chunk: int) -> Iterator[Parsed]:
        yield from self.entries(Expanded(store, file, chunk, grain=self.grain))

    def inspect(self, store: Store, file: File, advance: Advance, note: Note) -> Iterator[Parsed]:
        source = Expanded(store, file, SCAN_CHUNK, advance, self.grain)
        yield from self.entries(source)
        if source.compressed:
            note("sequential", " (compressed)")

    def open_bytes(self, store: Store, file: File) -> int:
        return min(MOST_EXPANSION * file.size, decompressor_bytes(store.read(file, 0, 64)))

    def density_from_start(self, store: Store, file: File) -> Density:
        """Of a shard that can only be read from there: by the sizes of its first samples."""
        source = Expanded(store, file, _SURVEYED_BYTES // 2, grain=self.grain)
        ends: list[int] = []
        for parsed in self.entries(source):
            ends += parsed.ends
            has_enough = len(ends) >= _SURVEYED_SAMPLES and source.position >= _SURVEYED_BYTES
            if has_enough or source.position >= _MOST_SURVEYED_BYTES:
                break
        else:
            return Density(len(ends) / file.size, len(ends) / file.size, whole=True)
        expansion = expansion_of(store.read(file, 0, _SURVEYED_BYTES))
        if len(ends) < 2:  # its samples are about that large or larger, if it has any
            density = expansion / source.position
            return Density(density, density, whole=True)
        half = len(ends) // 2
        first = half / ends[half - 1]
        second = (len(ends) - half) / max(1, ends[-1] - ends[half - 1])
        return Density(first * expansion, second * expansion, whole=True)

    def count(self, store: Store, file: File, advance: Advance) -> Contents:
        source = Expanded(store, file, SCAN_CHUNK, advance, self.grain)
        contents = self.contents_of(file, self.entries(source))
        if source.corrupt:  # a compressor's checksum comes last, and does not tell which bytes are wrong
            contents = contents._replace(samples=0, table=b"")
        return contents._replace(extent=source.position, compressed=source.compressed)

    def contents_of(self, file: File, chunks: Iterator[Parsed]) -> Contents:
        """Of a plain shard with these entries."""
        bounds: list[int] = []
        keys: list[str] = []
        problems: list[str] = []
        prefix_length = len(self.prefix(file))
        follows_sample = False
        for parsed in chunks:
            problems += parsed.problems()
            for entry, start, end in zip(*parsed, strict=True):
                if type(entry) is not dict:
                    follows_sample = False
                    continue
                # Folders and the like go with the next sample, so that neighbours can be fetched as one range.
                if follows_sample and start - bounds[-1] <= SMALL_GAP:
                    start = bounds[-1]
                bounds += start, end
                keys.append(entry["__key__"][prefix_length:] + "\0")
                follows_sample = True
        table = np.array(bounds, "<i8").tobytes() + "".join(keys).encode("utf-8", "surrogateescape")
        return Contents(len(keys), table, file.size, False, problems)

    def open(self, context: ReadContext, file: File) -> Opened:
        return _Opened(self, context, file)


class _Opened:
    def __init__(self, format: ByteFormat, context: ReadContext, file: File) -> None:
        self._format = format
        self._store = context.store
        self._turn = context.turn
        self._file = file
        self._source: Expanded | None = None  # if it is read front to back
        if context.chunk:
            self._source = Expanded(context.store, file, context.chunk, grain=format.grain)

    def read(self, bounds: Bounds, buffer: ArenaBuffer | None) -> Parsed:
        start, stop = int(bounds[0, 0]), int(bounds[-1, 1])
        data: bytes | memoryview
        if self._source:
            data = self._source.read_range(start, stop)
        else:
            data = self._store.view(self._file, start, stop, buffer)
        with self._turn:
            return self._format.parse(self._store, self._file, data, start)

    def verify(self, was_sound: bool) -> None:
        if self._source:
            self._source.verify(was_sound)
