"""Read a file's bytes from front to back in bounded memory, compressed or not."""

import io
import re
from concurrent.futures import CancelledError
from typing import Any, NamedTuple

from xopen import xopen

from streammix.errors import ShardError, StreamMixError
from streammix.formats.protocol import Advance
from streammix.formats.streams import Streams
from streammix.storage.faults import describe
from streammix.storage.files import File, printable
from streammix.storage.store import Store

_CAREFUL_STEP = 512
# Longer than xopen's, since a member's name may begin like those. pzstd writes a skippable frame first.
_MAGIC = re.compile(
    rb"(?P<gz>\x1f\x8b)|(?P<bz2>BZh[1-9](1AY&SY|\x17rE8P))|(?P<xz>\xfd7zXZ\0)|(?P<zst>\(\xb5/\xfd|[P-_]\*M\x18)"
)


class Damage(NamedTuple):
    offset: int
    what: str
    remedy: str = "Copy or write it again"


def decompressor_bytes(head: bytes) -> int:
    """About the memory that reading a file with this start takes: for bzip2 and xz, at their default levels."""
    if not (magic := _MAGIC.match(head)):
        return 0
    frame = head.partition(b"(\xb5/\xfd")[2]
    if magic.lastgroup == "zst" and len(frame) > 1 and not frame[0] & 0x20:  # its header gives its window
        return 600_000 + (1 << 10 + (frame[1] >> 3))
    return {"gz": 600_000, "bz2": 4_000_000}.get(magic.lastgroup or "", 9_000_000)


class _Ranges(io.RawIOBase):
    """A file as a series of ranged reads, so that a retry goes on from the byte where the last one broke."""

    def __init__(self, store: Store, file: File, advance: Advance) -> None:
        self._store, self._file, self._advance, self._position = store, file, advance, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._store.read(self._file, self._position, self._position + len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        self._advance(len(data))
        return len(data)


class Expanded:
    """A shard's bytes after decompression, read forwards only. Damage is located to within `grain` bytes."""

    def __init__(
        self, store: Store, file: File, chunk: int, advance: Advance = lambda _: None, grain: int = _CAREFUL_STEP
    ) -> None:
        self.file, self.chunk, self.limits = file, chunk, store.limits
        self.position = 0
        self.damage: Damage | None = None  # why decompression ended early
        self.corrupt = False  # not merely cut, so the bytes before the damage may be wrong too
        self.store, self._advance, self._grain = store, advance, grain
        self._step = 0  # once a read has failed
        self._stream, self.compressed = self._open()

    def _open(self) -> tuple[Any, bool]:
        stored = io.BufferedReader(_Ranges(self.store, self.file, self._advance), max(self.chunk, _CAREFUL_STEP))
        magic: Any = _MAGIC.match(stored.peek())
        if not magic:
            return stored, False
        if magic.lastgroup in ("xz", "bz2"):
            return Streams(stored, magic.lastgroup), True
        return xopen(stored, "rb", threads=0, format=magic.lastgroup), True

    def read(self, size: int) -> bytes:
        """Fewer than `size` bytes only at the end."""
        parts, stop = [], self.position + size
        while self.position < stop and self.damage is None:
            try:
                part = self._next(stop - self.position)
            except (StreamMixError, CancelledError, MemoryError):
                raise
            except Exception as error:  # each decompressor has its own class
                if self._step == self._grain:
                    self.corrupt = not isinstance(error, EOFError)
                    what = f"it fails to decompress after byte {self.position:,} ({describe(error)})"
                    self.damage = Damage(self.position, f"is cut short or damaged: {what}")
                self._step, self._stream = self._grain if self._step else _CAREFUL_STEP, None
                continue
            if not part:
                break
            parts.append(part)
            self.position += len(part)
        return b"".join(parts)

    def _next(self, most: int) -> bytes:
        """A failing read loses what it had decompressed, so the damage is then neared again, in small steps."""
        if self._stream is None:
            self._stream, left = self._open()[0], self.position
            while left and (passed := self._stream.read1(min(left, 1 << 20))):
                left -= len(passed)
        step = self._step - self.position % self._step if self._step else most
        part: bytes = self._stream.read1(min(most, step))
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
            f"{printable(self.file.shown)} {damage.what}. It was sound when it was counted, and samples that it has "
            "given since may be wrong. Copy it again."
        )
