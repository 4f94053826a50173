"""The file that FFmpeg reads a video from."""

import io
from collections.abc import Iterator
from contextlib import contextmanager

from streammix.storage.ranged_file import RangedFile

_WHOLE_BELOW = 2 << 20  # bytes. Up to here, one request for all costs less than three for parts
_LONGEST_FETCH = 16 << 20
_LONGEST_MARGIN = 1 << 20
READ_BYTES = 1 << 15  # FFmpeg reads so much at a time, and so beyond the last packet that it needs


class VideoFile:
    """Fetches a lazy file in planned ranges, and keeps what a read raises away from FFmpeg.

    FFmpeg would take a fault of the storage for the end of the file, or for damage.
    """

    def __init__(self, file: io.BytesIO | RangedFile) -> None:
        self.size = file.seek(0, io.SEEK_END)
        self._file = file
        self._position = 0
        self._planned = range(0)
        self._fetched = range(0)
        self._fault: BaseException | None = None
        self._held = 0  # bytes of planned ranges that `file` may hold
        # The index lies at one end and the first frame at the start. Each is seldom over a hundredth of the file.
        self._margin = self.size
        if self.size >= _WHOLE_BELOW:
            self._margin = min(max(self.size // 100, 2 * READ_BYTES), _LONGEST_MARGIN)
        if isinstance(file, RangedFile):
            file.prefetch(0, self._margin)

    @contextmanager
    def raising_faults(self) -> Iterator[None]:
        """If a read within has failed, raise its error in place of whatever FFmpeg made of it."""
        try:
            yield
        except Exception:
            if self._fault is None:
                raise
        if self._fault is not None:
            raise self._fault

    def plan(self, start: int, end: int) -> None:
        """The first read within this range fetches the rest of it."""
        self._planned = range(start, end + READ_BYTES)

    def read_at(self, position: int, size: int) -> bytes:
        if position >= self.size:
            return b""
        if isinstance(self._file, RangedFile) and position not in self._fetched:
            self._fetch_from(self._file, position)
        if position in self._fetched and size == READ_BYTES:  # FFmpeg does not mind a short read
            size = min(size, self._fetched.stop - position)
        self._file.seek(position)
        return self._file.read(size)

    def _fetch_from(self, file: RangedFile, position: int) -> None:
        if position in self._planned:
            self._fetched = range(position, min(self._planned.stop, position + _LONGEST_FETCH))
            self._held += len(self._fetched)
            if self._held > _LONGEST_FETCH:
                file.close()  # which only frees what it holds
                self._held = len(self._fetched)
            file.prefetch(position, self._fetched.stop)
        elif position >= self.size - self._margin:
            file.prefetch(position, self.size)

    def read(self, size: int) -> bytes:
        if self._fault is not None:
            return b""
        try:
            data = self.read_at(self._position, size)
        except BaseException as error:  # PyAV would lose a KeyboardInterrupt too
            self._fault = error
            return b""
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self.size}
        position = origins[whence] + offset
        if position < 0:
            return -1  # how FFmpeg is told of an error
        self._position = position
        return position

    def tell(self) -> int:
        return self._position
