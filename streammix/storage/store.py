"""Reads that survive passing faults: retried within a time budget, hedged when slow, and cached if asked."""

import os
import threading
import uuid
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Mapping
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np

from streammix.errors import ConfigError, StreamMixError
from streammix.settings import Cache, Limits
from streammix.storage import backends, faults
from streammix.storage.arena import Room
from streammix.storage.backends import Backend, Blocking, Connected, Listing
from streammix.storage.cache import CHUNK, DiskCache
from streammix.storage.clouds import S3, Azure, Gcs
from streammix.storage.copies import Copies
from streammix.storage.files import File, is_local
from streammix.storage.filesystems import family_of, filesystem
from streammix.storage.folders import make_private_folder
from streammix.storage.hub import Hub
from streammix.storage.proxies import Proxies, proxies_in_environment
from streammix.storage.races import Races
from streammix.storage.retries import Retries
from streammix.storage.web import Http

T = TypeVar("T")
U = TypeVar("U")

_LARGEST_REQUEST = 16 << 20
_MOST_PENDING = 4096
_BACKENDS = {"http": Http, "s3": S3, "gcs": Gcs, "azure": Azure, "ftp": Connected, "sftp": Connected, "ssh": Connected}


@dataclass(frozen=True)
class Access:
    """How to reach a source's files. Plain data, so it travels to workers; each opens its own `Store`."""

    options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    cache: Cache | None = None
    limits: Limits = field(default_factory=Limits)

    @classmethod
    def of(cls, options: Mapping[str, Any] | None, cache: object = None, limits: Limits | None = None) -> Self:
        """From the public arguments `storage_options`, `cache` and `limits`."""
        if not isinstance(options, Mapping | None):
            raise ConfigError(f"storage_options must be a dict, but is a {type(options).__name__}.")
        if not isinstance(cache, Cache | str | os.PathLike | None):
            raise ConfigError(f"cache must be a folder or a Cache(folder, size), but is {cache!r}.")
        if not isinstance(limits, Limits | None):
            raise ConfigError(f"limits must be a Limits(...), but is {limits!r}.")
        return cls(dict(options or {}), cache if isinstance(cache, Cache | None) else Cache(cache), limits or Limits())


def concurrently(work: Callable[[T], U], items: Iterable[T], threads: int = 32) -> list[U]:
    """`work` on each item, in order. The first failure cancels the rest."""
    pool = ThreadPoolExecutor(threads, "streammix")
    results: list[U] = []
    pending: deque[Future[U]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > _MOST_PENDING:  # millions of futures would take gigabytes
                results.append(pending.popleft().result())
        return results + [future.result() for future in pending]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


class Store:
    """One user's connection to storage, within one process. Threads may share it."""

    def __init__(self, access: Access) -> None:
        self.access = access
        self.limits = access.limits
        self.cache = DiskCache(access.cache) if access.cache else None
        self.fetched = 0  # bytes
        self._closed = threading.Event()
        self._pid = os.getpid()
        self._backends: dict[tuple[int, bool], tuple[Any, Backend]] = {}  # each with its filesystem
        self._retries = Retries(self.limits.retry_seconds, self._closed)
        self._races = Races(self.limits.stall_seconds)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def retries(self) -> int:
        return self._retries.count + self._races.hedged

    def close(self) -> None:
        """Abandon the requests in flight. Their threads get `CancelledError`."""
        if os.getpid() != self._pid:  # a forked child must leave its parent's connections alone
            return
        self._closed.set()
        self._races.cancel()
        for _, backend in list(self._backends.values()):
            backend.close()

    def filesystem(self, url: str, check_credentials: bool = False) -> Any:
        options = {} if is_local(url) else self.access.options
        return filesystem(url, options, self.limits.stall_seconds, self._proxies, check_credentials)

    def stat(self, url: str) -> File | None:
        """The file's size and identity, or None for a folder."""
        if is_local(url):
            return self._once(url, lambda: backends.stat_local(url))
        return self._ask(url, lambda backend: backend.stat(url))

    def listing(self, folder: str) -> Listing:
        if is_local(folder):
            return self._once(folder, lambda: backends.list_local(folder))
        return self._ask(folder, lambda backend: backend.listing(folder), hedge=False)

    def ignores_ranges(self, file: File) -> bool:
        """Whether its server sends it whole even once it has been read through, as a cold cache would not."""
        target = memoryview(bytearray(CHUNK))
        if self._fill(file, 0, target[:1], False):
            return False
        for at in range(0, file.size, CHUNK):
            self._fill(file, at, target[: file.size - at], True)
        return not self._fill(file, 0, target[:1], False)

    def read(self, file: File, start: int, stop: int) -> bytes:
        """Exactly the bytes from `start` to `stop`, or to the file's end if that comes first."""
        stop = min(stop, file.size)
        return self._read(file, start, stop) if start < stop else b""

    def view(self, file: File, start: int, stop: int, room: Room | None) -> bytes | memoryview:
        """Like `read`, but into the room if there is space."""
        size = min(stop, file.size) - start
        target = room.claim(size) if room and 0 < size <= _LARGEST_REQUEST else None
        if target is None:
            return self.read(file, start, stop)
        if data := self._read(file, start, start + size, target):
            target[:] = data
        return target

    def write(self, url: str, data: bytes, private: bool = False) -> None:
        """Readers see all of `data` or none of it: a bucket's uploads are atomic, and a disk's renames are.

        Args:
            private: the local folders that this makes are their owner's alone.
        """
        if not is_local(url):
            self.call_filesystem(url, lambda fs: fs.pipe_file(url, data))
            self._backends.clear()  # with the listings that they keep
            return
        path = Path(url)
        partial = path.with_name(f".{uuid.uuid4().hex}.partial")

        def replace() -> None:
            if private:
                make_private_folder(path.parent)
            else:
                path.parent.mkdir(parents=True, exist_ok=True)
            try:
                partial.write_bytes(data)
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)

        self._once(url, replace)

    def retrying(self, url: str, attempt: Callable[[], T]) -> T:
        """The result of `attempt`, or a `StorageError` once its fault proves lasting."""
        return self._once(url, lambda: self._retries.run(url, lambda seconds_left: attempt(), proven=False))

    def call_filesystem(self, url: str, call: Callable[[Any], T]) -> T:
        """Like `retrying`, for a call that takes the URL's fsspec filesystem."""
        return self._retry(url, lambda fs, seconds_left: call(fs), proven=False)

    def _retry(self, url: str, call: Callable[[Any, float], T], proven: bool) -> T:
        def attempt(seconds_left: float) -> T:
            fs = self.filesystem(url)
            try:
                return call(fs, seconds_left)
            except (StreamMixError, CancelledError):
                raise
            except Exception:
                # Stores refuse an old key in many ways, some with no word of why. So any failure prompts this check.
                renewed = self.filesystem(url, check_credentials=True)
                if renewed is fs:
                    raise
            return call(renewed, seconds_left)

        return self._once(url, lambda: self._retries.run(url, attempt, proven))

    @cached_property
    def _proxies(self) -> Proxies:
        return proxies_in_environment()

    @cached_property
    def _copies(self) -> Copies:
        return Copies(self.access.cache)

    def _once(self, url: str, attempt: Callable[[], T]) -> T:
        if self._closed.is_set():
            raise CancelledError
        try:
            return attempt()
        except (StreamMixError, CancelledError, MemoryError):
            raise
        except Exception as error:
            failure = faults.lasting(url, error, self.limits.retry_seconds)
        raise failure  # outside the handler, so that the original and its signed URL are not even its context

    def _read(self, file: File, start: int, stop: int, target: memoryview | None = None) -> bytes:
        """Empty if the bytes have been written to `target`, which the cache does not do."""
        if self.cache:
            return self.cache.read(file.cache_key, file.size, start, stop, lambda a, b: self._fetch(file, a, b))
        return self._fetch(file, start, stop, target)

    def _fetch(self, file: File, start: int, stop: int, target: memoryview | None = None) -> bytes:
        if not is_local(file.url):
            into = target or np.empty(stop - start, np.uint8).data
            if file.ranges:
                self._copies.fill(file, start, into, self._fill)
            else:
                self._fill(file, start, into, True)
            return b"" if target else bytes(into)
        if stop - start > _LARGEST_REQUEST:
            starts = range(start, stop, _LARGEST_REQUEST)
            return b"".join([self._fetch(file, at, min(stop, at + _LARGEST_REQUEST)) for at in starts])
        data = self._once(file.url, lambda: backends.read_local(file, start, stop, target))
        self.fetched += stop - start
        return data

    def _fill(self, file: File, start: int, target: memoryview, from_front: bool) -> bool:
        """False if the server offers only the whole file, and that is not wanted. Each request has its own budget."""

        def request(backend: Backend) -> Awaitable[int]:
            return backend.fill(file, start, target[:_LARGEST_REQUEST], from_front)

        while target:
            if not (got := self._ask(file.url, request, hedge=not from_front, proven=True)):
                return False
            self.fetched += got
            start, target = start + got, target[got:]
        return True

    def _ask(self, url: str, request: Callable[[Backend], Awaitable[T]], hedge: bool = True, proven: bool = False) -> T:
        def attempt(fs: Any, seconds: float) -> T:
            backend = self._backend(url, fs)
            with backend.seat:
                return self._races.run(backend.loop, lambda: request(backend), seconds, hedge and backend.may_race)

        return self._retry(url, attempt, proven)

    def _backend(self, url: str, fs: Any) -> Backend:
        key = id(fs), url.startswith("hf://") and not url.startswith("hf://buckets/")
        if known := self._backends.get(key):
            return known[1]
        if key[1]:
            backend: Backend = Hub(fs, filesystem("https://", {}, self.limits.stall_seconds, self._proxies))
        else:
            backend = _BACKENDS.get(family_of(url), Backend if fs.async_impl else Blocking)(fs)
        return self._backends.setdefault(key, (fs, backend))[1]
