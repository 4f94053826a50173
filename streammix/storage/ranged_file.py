"""A byte range of a stored file as a file object, which fetches only what is asked of it."""

import io
import operator
from typing import Any, NamedTuple

from streammix.errors import StorageError
from streammix.storage.files import File
from streammix.storage.store import Access, Store, shared_store

MOST_HELD = 64 << 20  # bytes, over all spans
HELD_WHILE_WAITING = 128 << 10  # enough for a header that a stage has read
_MOST_SPANS = 8
_FIRST_READ_AHEAD = 64 << 10  # it doubles while reads follow one another
_LONGEST_READ_AHEAD = 2 << 20


class _Span(NamedTuple):
    """Bytes that have been fetched."""

    start: int
    data: bytes

    @property
    def end(self) -> int:
        return self.start + len(self.data)


class RangedFile(io.BufferedIOBase):
    """A seekable, read-only binary file: `size` bytes of `file`, from `offset` on. By default it is all of `file`.

    It keeps the few spans that it used last. Threads must not share one: give each a `copy()`. A fault of the storage
    is a `StorageError`, which is also noted in the store's `lazy_fault`, since the library that reads may hide it.
    """

    def __init__(self, store: Store, file: File, offset: int = 0, size: int | None = None) -> None:
        self.size = file.size - offset if size is None else size
        self._store = store
        self._file = file
        self._offset = offset
        self._position = 0
        self._spans: list[_Span] = []  # the one that was used last comes last
        self._read_ahead = _FIRST_READ_AHEAD
        self._read_ahead_end = -1  # where the last request for a read ended

    def __repr__(self) -> str:
        return f"<lazy file of {self.size:,} bytes>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self._store.access, self._file, self._offset, self.size, self._position)

    def __copy__(self) -> "RangedFile":
        twin = self.copy()
        twin.seek(self._position)
        return twin

    def __deepcopy__(self, memo: object) -> "RangedFile":
        return self.__copy__()

    def copy(self) -> "RangedFile":
        """The same file, at position 0. What the copy fetches is freed with it."""
        twin = RangedFile(self._store, self._file, self._offset, self.size)
        vars(twin).update(_spans=list(self._spans))
        return twin

    def getvalue(self) -> bytes:
        """All of its bytes, whatever its position."""
        return self._bytes_between(0, self.size)

    def prefetch(self, start: int, end: int) -> None:
        """Fetch a range that later reads will use, in one request for each 16 MiB. It takes the first 64 MiB."""
        start = max(0, start)
        end = min(end, self.size, start + MOST_HELD)
        span = self._span_at(start)
        if span:
            start = span.end
        if start < end:
            self._hold(_Span(start, self._fetch(start, end)))

    def shrink(self) -> None:
        """Hold at most `HELD_WHILE_WAITING` bytes, from as near its start as it has them."""
        kept = []
        room = HELD_WHILE_WAITING
        for span in sorted(self._spans):
            if room:
                kept.append(_Span(span.start, span.data[:room]))
                room -= len(kept[-1].data)
        self._spans = kept

    def read(self, size: int | None = -1) -> bytes:
        end = self.size
        if size is not None and size >= 0:
            end = min(end, self._position + size)
        data = self._bytes_between(self._position, end)
        self._position += len(data)
        return data

    def read1(self, size: int = -1) -> bytes:
        return self.read(size)

    def peek(self, size: int = 0) -> bytes:
        """The next bytes, without moving on. `readline` would otherwise read them one by one."""
        return self._bytes_between(self._position, min(self.size, self._position + max(size, 512)))

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self.size}
        if whence not in origins:
            raise ValueError(f"whence must be 0, 1 or 2, but is {whence!r}")
        position = origins[whence] + operator.index(offset)
        if position < 0:
            raise OSError(f"cannot seek to {position}, which is before the file's start")
        self._position = position
        return position

    def tell(self) -> int:
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def close(self) -> None:
        """Free what it holds. It can still be read, since it may go on to a later stage."""
        self._spans = []

    def _bytes_between(self, start: int, end: int) -> bytes:
        parts = []
        while start < end:
            span = self._span_at(start) or self._fetch_for_read(start, end)
            parts.append(span.data[start - span.start : end - span.start])
            start = span.end
        return b"".join(parts)

    def _span_at(self, position: int) -> _Span | None:
        for span in reversed(self._spans):
            if span.start <= position < span.end:
                self._hold(span)
                return span
        return None

    def _fetch_for_read(self, start: int, end: int) -> _Span:
        if start == self._read_ahead_end:
            self._read_ahead = min(2 * self._read_ahead, _LONGEST_READ_AHEAD)
        else:
            self._read_ahead = _FIRST_READ_AHEAD
        held_later = [span.start for span in self._spans if span.start > start]
        stop = min(max(end, start + self._read_ahead), self.size, *held_later)
        self._read_ahead_end = stop
        span = _Span(start, self._fetch(start, stop))
        if len(span.data) <= _LONGEST_READ_AHEAD:  # the caller has a larger one, and is unlikely to read it again
            self._hold(span)
        return span

    def _hold(self, span: _Span) -> None:
        spans = [held for held in self._spans if held is not span]
        spans.append(span)
        while len(spans) > _MOST_SPANS or sum(len(held.data) for held in spans) > MOST_HELD:
            del spans[0]
        self._spans = spans

    def _fetch(self, start: int, end: int) -> bytes:
        store = self._store
        if not store.is_open:  # the file has outlived its reader, or is in a forked child
            store = shared_store(store.access)
        try:
            data = store.read(self._file, self._offset + start, self._offset + end)
        except StorageError as error:
            self._store.lazy_fault = error
            raise
        if len(data) < end - start:
            raise ValueError(f"{self._file.shown} ends at byte {self._file.size:,}, inside this file")
        return data


def _unpickled(access: Access, file: File, offset: int, size: int, position: int) -> RangedFile:
    ranged = RangedFile(shared_store(access), file, offset, size)
    ranged.seek(position)
    return ranged
