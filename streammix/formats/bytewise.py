"""What formats share whose samples lie one after another in a file, which may be compressed."""

from abc import abstractmethod
from collections.abc import Iterator

import numpy as np

from streammix.formats.expanding import Expanded, decompressor_bytes
from streammix.formats.protocol import Advance, Bounds, Contents, Note, Opened, Parsed, ReadContext, ShardFormat
from streammix.order.sizing import MOST_EXPANSION
from streammix.storage.arena import ArenaBuffer
from streammix.storage.files import File
from streammix.storage.store import Store

SCAN_CHUNK = 4 << 20
SMALL_GAP = 64 << 10


class ByteFormat(ShardFormat):
    @abstractmethod
    def entries(self, source: Expanded) -> Iterator[Parsed]: ...

    @abstractmethod
    def parse(self, store: Store, file: File, data: bytes | memoryview, start: int) -> Parsed:
        """`data` lies at `start`, and holds whole samples."""

    def read(self, store: Store, file: File, chunk: int) -> Iterator[Parsed]:
        yield from self.entries(Expanded(store, file, chunk, grain=self.grain))

    def inspect(self, store: Store, file: File, advance: Advance, note: Note) -> Iterator[Parsed]:
        yield from self.entries(source := Expanded(store, file, SCAN_CHUNK, advance, self.grain))
        if source.compressed:
            note("sequential", " (compressed)")

    def open_bytes(self, store: Store, file: File) -> int:
        return min(MOST_EXPANSION * file.size, decompressor_bytes(store.read(file, 0, 64)))

    def count(self, store: Store, file: File, advance: Advance) -> Contents:
        source = Expanded(store, file, SCAN_CHUNK, advance, self.grain)
        bounds: list[int] = []
        keys, problems, joined, prefix = [], [], False, len(self.prefix(file))
        for parsed in self.entries(source):
            problems += parsed.problems()
            for entry, start, end in zip(*parsed, strict=True):
                if type(entry) is dict:
                    # Folders and the like go with the next sample, so that neighbours can be fetched as one range.
                    bounds += bounds[-1] if joined and start - bounds[-1] <= SMALL_GAP else start, end
                    keys.append(entry["__key__"][prefix:] + "\0")
                joined = type(entry) is dict
        if source.corrupt:  # a compressor's checksum comes last, and does not tell which bytes are wrong
            bounds, keys = [], []
        table = np.array(bounds, "<i8").tobytes() + "".join(keys).encode("utf-8", "surrogateescape")
        return Contents(len(keys), table, source.position, source.compressed, problems)

    def open(self, context: ReadContext, file: File) -> Opened:
        return _Opened(self, context, file)


class _Opened:
    def __init__(self, format: ByteFormat, context: ReadContext, file: File) -> None:
        self._format, self._store, self._turn, self._file = format, context.store, context.turn, file
        self._source = Expanded(context.store, file, context.chunk, grain=format.grain) if context.chunk else None

    def read(self, bounds: Bounds, buffer: ArenaBuffer | None) -> Parsed:
        start, stop = int(bounds[0, 0]), int(bounds[-1, 1])
        data = (
            self._source.read_range(start, stop) if self._source else self._store.view(self._file, start, stop, buffer)
        )
        with self._turn:
            return self._format.parse(self._store, self._file, data, start)

    def verify(self, was_sound: bool) -> None:
        if self._source:
            self._source.verify(was_sound)
