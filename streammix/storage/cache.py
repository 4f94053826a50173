"""The disk cache. It keeps files in aligned chunks of 1 MiB, so that any worker finds what any other has fetched.

Its folder holds:

    ab/KEY.NUMBER   a chunk, in a sub-folder named by the start of its key
    used            the bytes in all chunks
    partial         the chunk that is being written
    lock            held by whoever writes `used` or `partial`. Readers take no lock.
    turns/          the locks of `download_lock`
"""

import logging
import os
import stat
from collections.abc import Callable
from contextlib import suppress
from itertools import groupby
from pathlib import Path

from filelock import FileLock

from streammix.settings import CACHE_CHUNK, Cache
from streammix.storage.folders import OWNER_ONLY, make_private_folder

CHUNK = CACHE_CHUNK
_KEPT_AFTER_EVICTION = 0.9

log = logging.getLogger("streammix")


class DiskCache:
    """Methods take a file's `key` (see `File.cache_key`) and its `size`. Threads and processes may share a cache."""

    def __init__(self, settings: Cache) -> None:
        self._folder = Path(settings.folder, "streammix-chunks-v1")
        self._size = settings.size
        self._warned = False

    def read(self, key: str, size: int, start: int, stop: int, fetch: Callable[[int, int], bytes]) -> bytes:
        """A range of the file that `key` names. Missing chunks come from `fetch(start, stop)` and are stored."""
        parts: list[bytes | memoryview] = []
        found = [(number, self._get(key, size, number, start, stop)) for number in _chunk_numbers(start, stop)]
        for missing, group in groupby(found, lambda pair: pair[1] is None):
            run = list(group)
            if not missing:
                parts += [part for _, part in run if part]
                continue
            first_number = run[0][0]
            first = first_number * CHUNK
            data = memoryview(fetch(first, min(size, first + len(run) * CHUNK)))
            for at in range(0, len(data), CHUNK):
                self.put(key, first_number + at // CHUNK, data[at : at + CHUNK])
            parts.append(data[max(0, start - first) : stop - first])
        return b"".join(parts)

    def fill(self, key: str, size: int, start: int, target: memoryview) -> bool:
        """Write the bytes from `start` on to `target`. False if a chunk is missing."""
        at, stop = 0, start + len(target)
        for number in _chunk_numbers(start, stop):
            part = self._get(key, size, number, start, stop)
            if part is None:
                return False
            target[at : at + len(part)] = part
            at += len(part)
        return True

    def download_lock(self, key: str) -> FileLock:
        """Held while a whole file is downloaded, so that the machine's processes do not all fetch it at once."""
        self._make_subfolder(self._folder / "turns")
        return FileLock(self._folder / "turns" / key[:3], poll_interval=0.01)

    def _make_subfolder(self, folder: Path) -> None:
        """It is the owner's alone, unless the owner has let a group write to the cache."""
        if folder.is_dir():
            return
        make_private_folder(self._folder)
        is_shared = self._folder.stat().st_mode & stat.S_IWGRP
        make_private_folder(folder, OWNER_ONLY | stat.S_IRWXG if is_shared else OWNER_ONLY)

    def _path(self, key: str, number: int) -> Path:
        return self._folder / key[:2] / f"{key}.{number}"

    def _get(self, key: str, size: int, number: int, start: int, stop: int) -> bytes | None:
        """The part of a chunk that lies between `start` and `stop` in the file. None if it is missing or cut."""
        first = number * CHUNK
        low, high = max(start, first), min(stop, first + CHUNK)
        try:
            with open(self._path(key, number), "rb", buffering=0) as chunk:
                if os.fstat(chunk.fileno()).st_size != min(CHUNK, size - first):
                    return None
                with suppress(OSError):  # a read-only cache still serves
                    os.utime(chunk.fileno())  # eviction goes by the time of last use
                return os.pread(chunk.fileno(), high - low, low - first)
        except OSError:
            return None

    def put(self, key: str, number: int, data: bytes | memoryview) -> bool:
        """Store a chunk. False if that could not be done."""
        if len(data) > self._size:
            return False
        path = self._path(key, number)
        try:
            self._make_subfolder(path.parent)
            with FileLock(self._folder / "lock", poll_interval=0.002):
                is_stored = path.exists() and path.stat().st_size == len(data)
                if not is_stored:
                    self._write(path, data)
        except OSError as error:
            if not self._warned:
                log.warning("Cannot write to the cache in %s (%s). Reading goes on uncached.", self._folder, error)
            self._warned = True
            return False
        return True

    def _write(self, path: Path, data: bytes | memoryview) -> None:
        """The caller holds the lock."""
        ledger, partial = self._folder / "used", self._folder / "partial"
        noted = ledger.read_bytes() if ledger.exists() else b""
        used = int(noted) if noted.isdigit() else self._size  # if it is unknown, an eviction counts the chunks
        if used + len(data) > self._size:
            used = self._evict(int(self._size * _KEPT_AFTER_EVICTION) - len(data))
        # Noted first, so that a writer that is killed leaves the ledger too high, never too low.
        ledger.write_bytes(b"%d" % (used + len(data)))
        partial.write_bytes(data)
        partial.replace(path)

    def _evict(self, target: int) -> int:
        """Delete the chunks that were used longest ago, down to `target` bytes. Returns the bytes left."""
        statuses = {path: path.stat() for path in self._folder.glob("??/*")}
        chunks = sorted((status.st_mtime_ns, status.st_size, path) for path, status in statuses.items())
        used = sum(size for _, size, _ in chunks)
        for _, size, path in chunks:
            if used <= target:
                break
            path.unlink(missing_ok=True)
            used -= size
        return used


def _chunk_numbers(start: int, stop: int) -> range:
    return range(start // CHUNK, (stop + CHUNK - 1) // CHUNK)
