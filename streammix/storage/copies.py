"""Read ranges of a file whose server sends it whole, by copying it to this machine.

A cold CDN cache may send the whole file to one rank and a range to the next. Ranks must plan alike, so such a response
must not change how the file is read. The copy hides the difference.
"""

import logging
from collections.abc import Callable
from contextlib import ExitStack, suppress

import platformdirs

from streammix.settings import Cache
from streammix.storage.cache import CHUNK, DiskCache
from streammix.storage.files import File, show

LARGEST_SOURCE = 4_000_000_000  # on one server. A larger one could push its own copies out before a pass has ended.

log = logging.getLogger("streammix")

# Takes the arguments of `Backend.fill`, and fills all of the target. False if the server offered only the whole file.
Fetch = Callable[[File, int, memoryview, bool], bool]


class LocalCopies:
    """The copies of one store's files. They are shared with the machine's other processes.

    Args:
        user_cache: the source's `cache=`, which holds them if it is large enough.
    """

    def __init__(self, user_cache: Cache | None) -> None:
        if user_cache and user_cache.size >= 2 * LARGEST_SOURCE:
            self._settings = user_cache
        else:
            self._settings = Cache(platformdirs.user_cache_dir("streammix"))
        self._cache = DiskCache(self._settings)
        self._sent_whole: dict[str, bool] = {}  # by URL, as last seen
        self._copied: set[str] = set()  # the cache keys
        self._has_warned = False

    def fill(self, file: File, start: int, target: memoryview, fetch: Fetch) -> None:
        """From the server if it honours the range, and otherwise from the copy."""
        was_sent_whole = self._sent_whole.get(file.url, file.sent_whole)
        if not was_sent_whole and fetch(file, start, target, False):
            return
        self._sent_whole[file.url] = True
        key = file.cache_key
        if self._cache.fill(key, file.size, start, target):
            return
        with ExitStack() as stack:
            with suppress(OSError):  # a cache that cannot be written has no locks either
                stack.enter_context(self._cache.download_lock(key))
            if self._cache.fill(key, file.size, start, target):  # another process has copied it meanwhile
                return
            if fetch(file, start, target, False):
                self._sent_whole[file.url] = len(target) == file.size
            else:
                self._log_copy(file, key)
                self._copy(file, key, start, target, fetch)

    def _copy(self, file: File, key: str, start: int, target: memoryview, fetch: Fetch) -> None:
        """Download the whole file into the cache, and fill `target` as its bytes go by."""
        stop = start + len(target)
        buffer = memoryview(bytearray(CHUNK))
        for offset in range(0, file.size, CHUNK):
            chunk = buffer[: file.size - offset]
            fetch(file, offset, chunk, True)
            low, high = max(start, offset), min(stop, offset + len(chunk))
            if low < high:
                target[low - start : high - start] = chunk[low - offset : high - offset]
            is_stored = self._cache.put(key, offset // CHUNK, chunk)
            is_target_full = high == stop
            if is_target_full and not is_stored:
                return

    def _log_copy(self, file: File, key: str) -> None:
        folder = self._settings.folder
        if not self._copied:
            log.info("The server of %s ignores ranges, so its files are copied to %s.", show(file.url), folder)
        elif key in self._copied and not self._has_warned:
            self._has_warned = True
            log.warning(
                "%s is fetched again, since its server ignores ranges and %s did not keep its copy. Pass a cache= that "
                "holds the source and at least 8 GB, or copy the shards to a disk.",
                show(file.url),
                folder,
            )
        self._copied.add(key)
