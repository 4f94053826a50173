"""Reads that survive transient faults: retried within a time budget, hedged when slow, and cached if asked."""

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

from streammix.errors import ConfigError, StorageError, StreamMixError
from streammix.settings import Cache, Limits
from streammix.storage import backends
from streammix.storage.arena import ArenaBuffer
from streammix.storage.backends import Backend, Listing
from streammix.storage.cache import CHUNK, DiskCache
from streammix.storage.clouds import S3, Azure, Gcs
from streammix.storage.copies import LocalCopies
from streammix.storage.files import File, is_local
from streammix.storage.filesystems import family_of, filesystem
from streammix.storage.folders import make_private_folder
from streammix.storage.hedging import HedgedRequests
from streammix.storage.http import Http
from streammix.storage.hub import Hub
from streammix.storage.messages import error_for_user
from streammix.storage.proxies import Proxies, proxies_in_environment
from streammix.storage.retries import Retries
from streammix.storage.synchronous import ConnectionPool, Synchronous

T = TypeVar("T")
U = TypeVar("U")

_LARGEST_REQUEST = 16 << 20
_MOST_PENDING = 4096
_BACKENDS = {
    "http": Http,
    "s3": S3,
    "gcs": Gcs,
    "azure": Azure,
    "ftp": ConnectionPool,
    "sftp": ConnectionPool,
    "ssh": ConnectionPool,
}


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
        if not isinstance(cache, Cache | None):
            cache = Cache(cache)
        return cls(dict(options or {}), cache, limits or Limits())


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
    """A connection to storage, within one process. Threads may share it."""

    def __init__(self, access: Access) -> None:
        self.access = access
        self.limits = access.limits
        self.cache = DiskCache(access.cache) if access.cache else None
        self.fetched = 0  # bytes
        self.lazy_fault: StorageError | None = None  # the last that one of its `RangedFile`s met
        self._closed = threading.Event()
        self._pid = os.getpid()
        self._backends: dict[tuple[int, bool], tuple[Any, Backend]] = {}  # see `_backend`
        self._retries = Retries(self.limits.retry_seconds, self._closed)
        self._requests = HedgedRequests(self.limits.stall_seconds)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def retries(self) -> int:
        return self._retries.count + self._requests.hedges_sent

    @property
    def is_open(self) -> bool:
        """False once it is closed, and in a forked child."""
        return os.getpid() == self._pid and not self._closed.is_set()

    def close(self) -> None:
        """Abandon the requests in flight. Their threads get `CancelledError`."""
        if os.getpid() != self._pid:  # a forked child must leave its parent's connections alone
            return
        self._closed.set()
        self._requests.cancel()
        for _, backend in list(self._backends.values()):
            backend.close()

    def filesystem(self, url: str, check_credentials: bool = False) -> Any:
        options = {} if is_local(url) else self.access.options
        return filesystem(url, options, self.limits.stall_seconds, self._proxies, check_credentials)

    def stat(self, url: str) -> File | None:
        """The file's size and identity, or None for a folder."""
        if is_local(url):
            return self._explaining_errors(url, lambda: backends.stat_local(url))
        return self._request(url, lambda backend: backend.stat(url))

    def stat_and_read(self, url: str, most: int) -> tuple[File | None, bytes]:
        """`stat`, and up to `most` of the file's first bytes where the same request can bring them.

        It is for a file that is first met in mid-run, so what would look like a mistake at the start is retried.
        """
        if is_local(url):
            return self.stat(url), b""
        if self.cache or not most:  # the cache may have the bytes, under the identity that this tells
            return self._request(url, lambda backend: backend.stat(url), has_worked=True), b""
        file, data = self._request(url, lambda backend: backend.stat_and_read(url, most), has_worked=True)
        self.fetched += len(data)
        return file, data

    def listing(self, folder: str) -> Listing:
        if is_local(folder):
            return self._explaining_errors(folder, lambda: backends.list_local(folder))
        return self._request(folder, lambda backend: backend.listing(folder), hedge=False)

    def ignores_ranges(self, file: File) -> bool:
        """Whether its server never honours a range. A cold CDN cache does, once the file has been read through."""
        target = memoryview(bytearray(CHUNK))
        if self._fill(file, 0, target[:1], False):
            return False
        for at in range(0, file.size, CHUNK):
            self._fill(file, at, target[: file.size - at], True)
        return not self._fill(file, 0, target[:1], False)

    def read(self, file: File, start: int, stop: int) -> bytes:
        """Exactly the bytes from `start` to `stop`, or to the file's end if that comes first."""
        stop = min(stop, file.size)
        if start >= stop:
            return b""
        return self._read(file, start, stop)

    def view(self, file: File, start: int, stop: int, buffer: ArenaBuffer | None) -> bytes | memoryview:
        """Like `read`, but into `buffer` if that has space."""
        size = min(stop, file.size) - start
        target = None
        if buffer and 0 < size <= _LARGEST_REQUEST:
            target = buffer.claim(size)
        if target is None:
            return self.read(file, start, stop)
        self.read_into(file, start, target)
        return target

    def read_into(self, file: File, start: int, target: memoryview) -> None:
        """Fill `target` with the bytes from `start` on, all of which the file must have."""
        data = self._read(file, start, start + len(target), target)
        if data:
            target[:] = data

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

        self._explaining_errors(url, replace)

    def retrying(self, url: str, attempt: Callable[[], T]) -> T:
        """The result of `attempt`, or a `StorageError` once its fault proves lasting."""
        return self._explaining_errors(
            url, lambda: self._retries.run(url, lambda seconds_left: attempt(), has_worked=False)
        )

    def call_filesystem(self, url: str, call: Callable[[Any], T]) -> T:
        """Like `retrying`, for a call that takes the URL's fsspec filesystem."""
        return self._retry(url, lambda fs, seconds_left: call(fs), has_worked=False)

    def _retry(self, url: str, call: Callable[[Any, float], T], has_worked: bool) -> T:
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

        return self._explaining_errors(url, lambda: self._retries.run(url, attempt, has_worked))

    @cached_property
    def _proxies(self) -> Proxies:
        return proxies_in_environment()

    @cached_property
    def _copies(self) -> LocalCopies:
        return LocalCopies(self.access.cache)

    def _explaining_errors(self, url: str, attempt: Callable[[], T]) -> T:
        """Call `attempt` once, and turn a client's error into a `StorageError`."""
        if self._closed.is_set():
            raise CancelledError
        try:
            return attempt()
        except (StreamMixError, CancelledError, MemoryError):
            raise
        except Exception as error:
            failure = error_for_user(url, error, self.limits.retry_seconds)
        raise failure  # outside the handler, so that the original and its signed URL are not even its context

    def _read(self, file: File, start: int, stop: int, target: memoryview | None = None) -> bytes:
        """Returns the bytes, or none if they have been written to `target`. The cache never writes there."""
        if self.cache:
            return self.cache.read(file.cache_key, file.size, start, stop, lambda a, b: self._fetch(file, a, b))
        return self._fetch(file, start, stop, target)

    def _fetch(self, file: File, start: int, stop: int, target: memoryview | None = None) -> bytes:
        """Like `_read`, past the cache."""
        if is_local(file.url):
            return self._fetch_local(file, start, stop, target)
        buffer = target or np.empty(stop - start, np.uint8).data
        if file.ranges:
            self._copies.fill(file, start, buffer, self._fill)
        else:
            self._fill(file, start, buffer, True)
        return b"" if target else bytes(buffer)

    def _fetch_local(self, file: File, start: int, stop: int, target: memoryview | None = None) -> bytes:
        if stop - start > _LARGEST_REQUEST:
            starts = range(start, stop, _LARGEST_REQUEST)
            return b"".join([self._fetch_local(file, at, min(stop, at + _LARGEST_REQUEST)) for at in starts])
        data = self._explaining_errors(file.url, lambda: backends.read_local(file, start, stop, target))
        self.fetched += stop - start
        return data

    def _fill(self, file: File, start: int, target: memoryview, from_front: bool) -> bool:
        """Like `Backend.fill`, but it fills all of `target`. Each of its requests has its own budget of retries.

        Returns False if the server offers only the whole file, and `from_front` is False.
        """

        def request(backend: Backend) -> Awaitable[int]:
            return backend.fill(file, start, target[:_LARGEST_REQUEST], from_front)

        while target:
            got = self._request(file.url, request, hedge=not from_front, has_worked=True)
            if not got:
                return False
            self.fetched += got
            start, target = start + got, target[got:]
        return True

    def _request(
        self, url: str, request: Callable[[Backend], Awaitable[T]], hedge: bool = True, has_worked: bool = False
    ) -> T:
        """The result of a request to the URL's back end, with retries and hedging."""

        def attempt(fs: Any, seconds: float) -> T:
            backend = self._backend(url, fs)
            with backend.concurrency_limit:
                return self._requests.run(backend.loop, lambda: request(backend), seconds, hedge and backend.may_hedge)

        return self._retry(url, attempt, has_worked)

    def _backend(self, url: str, fs: Any) -> Backend:
        is_hub_repository = url.startswith("hf://") and not url.startswith("hf://buckets/")
        key = id(fs), is_hub_repository
        known = self._backends.get(key)
        if known:
            return known[1]
        backend: Backend
        if is_hub_repository:
            backend = Hub(fs, filesystem("https://", {}, self.limits.stall_seconds, self._proxies))
        elif family_of(url) in _BACKENDS:
            backend = _BACKENDS[family_of(url)](fs)
        elif fs.async_impl:
            backend = Backend(fs)
        else:
            backend = Synchronous(fs)
        # The filesystem is kept with it, so that no other can get the same id.
        return self._backends.setdefault(key, (fs, backend))[1]


# By process and access. Those inherited through fork are kept, but never used.
_shared_stores: dict[tuple[int, str], Store] = {}


def shared_store(access: Access) -> Store:
    """This process's store for reads that belong to no lane. It is never closed."""
    key = os.getpid(), repr((access.options, access.cache, access.limits))
    return _shared_stores.get(key) or _shared_stores.setdefault(key, Store(access))
