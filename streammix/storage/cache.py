"""The disk cache: aligned chunks of files, so that any lane finds what any other has fetched."""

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
    """Readers take no lock. Writers share one, which guards the ledger of bytes used and the one partial file."""

    def __init__(self, settings: Cache) -> None:
        self._folder = Path(settings.folder, "streammix-chunks-v1")
        self._size = settings.size
        self._warned = False

    def read(self, key: str, size: int, start: int, stop: int, fetch: Callable[[int, int], bytes]) -> bytes:
        """A range of the file that `key` names. Missing chunks come from `fetch(start, stop)` and are stored."""
        numbers = range(start // CHUNK, -(-stop // CHUNK))
        parts: list[bytes | memoryview] = []
        found = [(number, self._get(key, size, number, start, stop)) for number in numbers]
        for missing, group in groupby(found, lambda pair: pair[1] is None):
            run = list(group)
            if not missing:
                parts += [part for _, part in run if part]
                continue
            first = run[0][0] * CHUNK
            data = memoryview(fetch(first, min(size, first + len(run) * CHUNK)))
            for at in range(0, len(data), CHUNK):
                self.put(key, (first + at) // CHUNK, data[at : at + CHUNK])
            parts.append(data[max(0, start - first) : stop - first])
        return b"".join(parts)

    def fill(self, key: str, size: int, start: int, target: memoryview) -> bool:
        """Whether all of the range was there, to be written to `target`."""
        at, stop = 0, start + len(target)
        for number in range(start // CHUNK, -(-stop // CHUNK)):
            if (part := self._get(key, size, number, start, stop)) is None:
                return False
            target[at : at + len(part)] = part
            at += len(part)
        return True

    def turn(self, key: str) -> FileLock:
        """For those who would otherwise all fetch the same file at once."""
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
        first = number * CHUNK
        try:
            with open(self._path(key, number), "rb", buffering=0) as chunk:
                if os.fstat(chunk.fileno()).st_size != min(CHUNK, size - first):
                    return None
                with suppress(OSError):  # a read-only cache still serves
                    os.utime(chunk.fileno())  # eviction goes by the time of last use
                return os.pread(chunk.fileno(), min(stop, first + CHUNK) - max(start, first), max(0, start - first))
        except OSError:
            return None

    def put(self, key: str, number: int, data: bytes | memoryview) -> bool:
        """Whether it is stored."""
        if len(data) > self._size:
            return False
        path, partial, ledger = self._path(key, number), self._folder / "partial", self._folder / "used"
        try:
            self._make_subfolder(path.parent)
            with FileLock(self._folder / "lock", poll_interval=0.002):
                if path.exists() and path.stat().st_size == len(data):
                    return True
                noted = ledger.read_bytes() if ledger.exists() else b""
                used = int(noted) if noted.isdigit() else self._size
                if used + len(data) > self._size:
                    used = self._evict(int(self._size * _KEPT_AFTER_EVICTION) - len(data))
                # Noted first, so that a writer that is killed leaves the ledger too high, never too low.
                ledger.write_bytes(b"%d" % (used + len(data)))
                partial.write_bytes(data)
                partial.replace(path)
        except OSError as error:
            if not self._warned:
                log.warning("Cannot write to the cache in %s (%s). Reading goes on uncached.", self._folder, error)
            self._warned = True
            return False
        return True

    def _evict(self, target: int) -> int:
        """Delete the chunks that were used longest ago, down to `target` bytes. Returns the bytes left."""
        chunks = sorted((status.st_mtime_ns, status.st_size, path) for path, status in self._chunks())
        used = sum(size for _, size, _ in chunks)
        for _, size, path in chunks:
            if used <= target:
                break
            path.unlink(missing_ok=True)
            used -= size
        return used

    def _chunks(self) -> list[tuple[Path, os.stat_result]]:
        return [(path, path.stat()) for path in self._folder.glob("??/*")]
