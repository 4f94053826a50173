"""Read any shard from front to back in bounded memory, compressed or not."""

import io
import re
import sys
from collections.abc import Generator
from concurrent.futures import CancelledError
from typing import Any

from xopen import xopen

from streammix.errors import ShardError, StreamMixError
from streammix.formats.tar.headers import RECORD, parse_header
from streammix.formats.tar.samples import Found, SampleParser
from streammix.formats.tar.walk import Damage
from streammix.storage.faults import describe
from streammix.storage.files import File, printable
from streammix.storage.store import Store

_LARGEST_STEP = 8 << 20
_SKIPPABLE_FRAME = re.compile(rb"[\x50-\x5f]\x2a\x4d\x18")  # of Zstandard, as pzstd writes first


class _Ranges(io.RawIOBase):
    """A file as a series of ranged reads, so that a retry goes on from the byte where the last one broke."""

    def __init__(self, store: Store, file: File) -> None:
        self._store, self._file, self._position = store, file, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._store.read(self._file, self._position, self._position + len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


class TarBytes:
    """A shard's bytes after decompression, read forwards only."""

    def __init__(self, store: Store, file: File, chunk: int) -> None:
        self.position = 0
        self.damage: Damage | None = None  # why decompression ended early
        self.corrupt = False  # not merely cut, so the bytes before the damage may be wrong too
        self._store, self._file, self._chunk = store, file, max(chunk, RECORD)
        self._careful = False
        self._stream, self.compressed = self._open()

    def _open(self) -> tuple[Any, bool]:
        stored = io.BufferedReader(_Ranges(self._store, self._file), self._chunk)
        # A header is looked for first, since a member's name may begin like a compressor's magic.
        head = stored.peek(RECORD)
        known = "zst" if _SKIPPABLE_FRAME.match(head) else None
        stream = stored if parse_header(head) else xopen(stored, "rb", threads=0, format=known)
        return stream, stream is not stored

    def read(self, size: int) -> bytes:
        """Fewer than `size` bytes only at the end."""
        parts, stop = [], self.position + size
        while self.position < stop and self.damage is None:
            try:
                part = self._next(stop - self.position)
            except (StreamMixError, CancelledError, MemoryError):
                raise
            except Exception as error:  # each decompressor has its own class
                if self._careful:
                    self.corrupt = not isinstance(error, EOFError)
                    what = f"it fails to decompress after byte {self.position:,} ({describe(error)})"
                    self.damage = Damage(self.position, f"is cut short or damaged: {what}")
                self._careful, self._stream = True, None
                continue
            if not part:
                break
            parts.append(part)
            self.position += len(part)
        return b"".join(parts)

    def _next(self, most: int) -> bytes:
        """A failing read loses what it had decompressed, so the damage is then neared again, record by record."""
        if self._stream is None:
            self._stream, left = self._open()[0], self.position
            while left and (passed := self._stream.read1(min(left, 1 << 20))):
                left -= len(passed)
        part: bytes = self._stream.read1(min(most, RECORD - self.position % RECORD) if self._careful else most)
        return part

    def read_range(self, start: int, stop: int) -> bytes:
        """Bytes that were sound when the shard was counted. They come short if it is no longer that long."""
        while self.position < start and self.read(min(1 << 20, start - self.position)):
            pass
        data = self.read(stop - start)
        if self.position != stop and self.damage:
            raise self._spoilt(self.damage)
        return data

    def verify(self, was_sound: bool) -> None:
        """Read on to the end, where a compressor keeps its checksum."""
        while self.compressed and self.read(1 << 20):
            pass
        if self.damage and (self.corrupt or was_sound):
            raise self._spoilt(self.damage)

    def _spoilt(self, damage: Damage) -> ShardError:
        return ShardError(
            f"{printable(self._file.shown)} {damage.what}. It was sound when it was counted, and samples that it has "
            "given since may be wrong. Copy it again."
        )


def read_shard(
    store: Store, file: File, chunk: int = 4 << 20, remember: int = sys.maxsize, source: TarBytes | None = None
) -> Generator[Found, None, None]:
    """A shard's entries, as each `chunk` bytes finish them."""
    source = source or TarBytes(store, file, chunk)
    parser = SampleParser(file.shown, store.limits, remember=remember)
    # A large member is fetched in large requests, however small the chunks.
    while data := source.read(max(chunk, min(parser.walker.wanted, _LARGEST_STEP))):
        parser.feed(data)
        del data
        yield parser.take()
    if source.damage:
        parser.damaged(source.damage)
    else:
        parser.finish()
    yield parser.take()
