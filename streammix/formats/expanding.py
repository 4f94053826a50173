"""Read a file's bytes from front to back in bounded memory, compressed or not."""

import io
import re
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import Any, NamedTuple

from xopen import xopen

from streammix.errors import ShardError, StreamMixError
from streammix.formats.protocol import Advance
from streammix.formats.streams import Streams
from streammix.storage.faults import describe
from streammix.storage.files import File, printable
from streammix.storage.store import Store

_CAREFUL_STEP = 512
_MOST_TOLD_EXPANSION = 100
_TOLD_TO_WITHIN = 8 << 10  # bytes
# Longer than xopen's, since a member's name may begin like those. pzstd writes a skippable frame first.
_MAGIC = re.compile(
    rb"(?P<gz>\x1f\x8b)|(?P<bz2>BZh[1-9](1AY&SY|\x17rE8P))|(?P<xz>\xfd7zXZ\0)|(?P<zst>\(\xb5/\xfd|[P-_]\*M\x18)"
)


class Damage(NamedTuple):
    """What is wrong with a file. The message is its name, then `what`, then `remedy`."""

    offset: int
    what: str
    remedy: str = "Copy or write it again"


def is_compressed(head: bytes) -> bool:
    return _MAGIC.match(head) is not None


def decompressor_bytes(head: bytes) -> int:
    """About the memory that reading a file with this start takes: for bzip2 and xz, at their default levels."""
    magic = _MAGIC.match(head)
    if not magic:
        return 0
    if magic.lastgroup == "gz":
        return 600_000
    if magic.lastgroup == "bz2":
        return 4_000_000
    if magic.lastgroup == "zst":
        frame = head.partition(b"(\xb5/\xfd")[2]
        header_gives_window = len(frame) > 1 and not frame[0] & 0x20
        if header_gives_window:
            window_log = 10 + (frame[1] >> 3)
            return 600_000 + (1 << window_log)
    return 9_000_000


def expansion_of(head: bytes) -> float:
    """About the bytes that each byte of a file with this start gives."""
    magic = _MAGIC.match(head)
    if not magic:
        return 1
    stored = io.BufferedReader(io.BytesIO(head))
    expanded = 0
    used = 1  # bzip2 gives nothing of its last block, which is long
    with suppress(Exception):  # the head ends within the stream, for which each decompressor has its own class
        stream = _decompressing(stored, magic.lastgroup)
        while expanded < _MOST_TOLD_EXPANSION * len(head) and (part := stream.read1(_TOLD_TO_WITHIN)):
            expanded += len(part)
            used = stored.tell()
    return max(1, expanded / used)


def start_of(head: bytes, size: int) -> bytes:
    """Up to `size` bytes of what a compressed file with this start gives."""
    magic = _MAGIC.match(head)
    assert magic
    with suppress(Exception):  # as in `expansion_of`
        return bytes(_decompressing(io.BufferedReader(io.BytesIO(head)), magic.lastgroup).read(size))
    return b""


def _decompressing(stored: Any, compression: Any) -> Any:
    if compression in ("xz", "bz2"):
        return Streams(stored, compression)
    return xopen(stored, "rb", threads=0, format=compression)


class _Ranges(io.RawIOBase):
    """A file as a series of ranged reads, so that a retry goes on from the byte where the last one broke."""

    def __init__(self, store: Store, file: File, advance: Advance) -> None:
        self._store = store
        self._file = file
        self._advance = advance
        self._position = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._store.read(self._file, self._position, self._position + len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        self._advance(len(data))
        return len(data)


class Expanded:
    """A shard's bytes after decompression, read forwards only. Damage is located to within `grain` bytes.

    Args:
        read_ahead: the stored bytes to fetch at a time, if that is more than `chunk`.
    """

    def __init__(
        self,
        store: Store,
        file: File,
        chunk: int,
        advance: Advance = lambda _: None,
        grain: int = _CAREFUL_STEP,
        read_ahead: int = 0,
    ) -> None:
        self.store = store
        self.file = file
        self.chunk = chunk
        self.limits = store.limits
        self.position = 0
        self.damage: Damage | None = None  # why decompression ended early
        self.corrupt = False  # not merely cut, so the bytes before the damage may be wrong too
        self._advance = advance
        self._grain = grain
        self._request_bytes = max(chunk, read_ahead, _CAREFUL_STEP)
        self._step = 0  # once a read has failed, the most bytes to decompress at a time
        self._stream, self.compressed = self._open()

    def _open(self) -> tuple[Any, bool]:
        stored = io.BufferedReader(_Ranges(self.store, self.file, self._advance), self._request_bytes)
        magic = _MAGIC.match(stored.peek())
        if not magic:
            return stored, False
        return _decompressing(stored, magic.lastgroup), True

    def read(self, size: int) -> bytes:
        """Fewer than `size` bytes only at the end."""
        parts = []
        stop = self.position + size
        while self.position < stop and self.damage is None:
            try:
                part = self._next(stop - self.position)
            except (StreamMixError, CancelledError, MemoryError):
                raise
            except Exception as error:  # each decompressor has its own class
                self._retry_in_smaller_steps(error)
                continue
            if not part:
                break
            parts.append(part)
            self.position += len(part)
        return b"".join(parts)

    def _retry_in_smaller_steps(self, error: Exception) -> None:
        """A failing read loses what it had decompressed. So start again, and near the damage in ever smaller steps."""
        self._stream = None
        if self._step == self._grain:
            self.corrupt = not isinstance(error, EOFError)
            what = f"it fails to decompress after byte {self.position:,} ({describe(error)})"
            self.damage = Damage(self.position, f"is cut short or damaged: {what}")
        elif self._step:
            self._step = self._grain
        else:
            self._step = _CAREFUL_STEP

    def _reopen(self) -> None:
        self._stream, _ = self._open()
        left = self.position
        while left:
            passed = self._stream.read1(min(left, 1 << 20))
            if not passed:
                return
            left -= len(passed)

    def _next(self, most: int) -> bytes:
        if self._stream is None:
            self._reopen()
        if self._step:
            most = min(most, self._step - self.position % self._step)
        part: bytes = self._stream.read1(most)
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
