"""Ranges of files that a server sends whole.

One answer without a range may be a cold cache's, which other ranks never meet. So it has no say in the plan: the file
is copied to this machine, and read from there like any other.
"""

import logging
from collections.abc import Callable
from contextlib import ExitStack, suppress

import platformdirs

from streammix.settings import Cache
from streammix.storage.cache import CHUNK, DiskCache
from streammix.storage.files import File, printable

LARGEST_SOURCE = 4_000_000_000  # on one server. A larger one could push its own copies out before a pass has ended.

log = logging.getLogger("streammix")

# Writes the bytes from a start on to a target, as `Backend.fill` does, but all of them. False if it gave 0.
Fill = Callable[[File, int, memoryview, bool], bool]


class Copies:
    """The copies of one store's files. They are shared with the machine's other processes."""

    def __init__(self, given: Cache | None) -> None:
        roomy = given if given and given.size >= 2 * LARGEST_SOURCE else None
        self._settings = roomy or Cache(platformdirs.user_cache_dir("streammix"))
        self._cache = DiskCache(self._settings)
        self._sent_whole: dict[str, bool] = {}  # by URL, as last seen
        self._copied: set[str] = set()
        self._warned = False

    def fill(self, file: File, start: int, target: memoryview, fill: Fill) -> None:
        if not self._sent_whole.get(file.url, file.sent_whole) and fill(file, start, target, False):
            return
        self._sent_whole[file.url] = True
        key = file.cache_key
        if self._cache.fill(key, file.size, start, target):
            return
        with ExitStack() as stack:
            with suppress(OSError):
                stack.enter_context(self._cache.turn(key))
            if self._cache.fill(key, file.size, start, target):
                return
            if fill(file, start, target, False):
                self._sent_whole[file.url] = len(target) == file.size
            else:
                self._copy(file, key, start, target, fill)

    def _copy(self, file: File, key: str, start: int, target: memoryview, fill: Fill) -> None:
        shown, folder = printable(file.shown), self._settings.folder
        if key in self._copied and not self._warned:
            self._warned = True
            log.warning(
                "%s is fetched again, since its server ignores ranges and %s did not keep its copy. Pass a cache= that "
                "holds the source and at least 8 GB, or copy the shards to a disk.",
                *(shown, folder),
            )
        elif not self._copied:
            log.info("The server of %s ignores ranges, so its files are copied to %s.", shown, folder)
        self._copied.add(key)
        stop, buffer = start + len(target), memoryview(bytearray(CHUNK))
        for at in range(0, file.size, CHUNK):
            fill(file, at, chunk := buffer[: file.size - at], True)
            low, high = max(start, at), min(stop, at + len(chunk))
            if low < high:
                target[low - start : high - start] = chunk[low - at : high - at]
            if not self._cache.put(key, at // CHUNK, chunk) and high == stop:
                return
