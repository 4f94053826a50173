"""Single attempts at a look-up, a listing or a ranged read, on a disk or through any fsspec filesystem.

Each read checks the length and identity of what came back.
"""

import asyncio
import os
import posixpath
import stat
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from datetime import datetime
from typing import Any, NamedTuple, TypeVar

from streammix.internals import clients
from streammix.storage.faults import changed
from streammix.storage.files import UNKNOWN_SIZE, File
from streammix.storage.filesystems import with_own_connection

T = TypeVar("T")

_PIECE = 256 << 10  # what asyncio receives at once
_CONNECTIONS = 4  # servers of FTP and SSH allow few


class Listing(NamedTuple):
    """A folder's entries, spelled like the URL that the user gave."""

    files: list[File]
    folders: list[str]


def identity_of(info: Mapping[str, Any]) -> str:
    for name in ("generation", "ETag", "etag", "blob_id", "mtime", "last_modified", "created", "modify"):
        if info.get(name):
            # A listing and a look-up may give the same time in different types.
            return str(info[name].timestamp() if isinstance(info[name], datetime) else info[name]).strip('"')
    return ""


def stat_local(path: str) -> File | None:
    """None for a folder."""
    status = os.stat(path)
    return None if stat.S_ISDIR(status.st_mode) else File(path, status.st_size, str(status.st_mtime_ns))


def list_local(folder: str) -> Listing:
    listing = Listing([], [])
    with os.scandir(folder or "/") as entries:
        for entry in entries:
            if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():  # a link may be broken, or a loop
                listing.folders.append(entry.path)
            else:
                listing.files.append(File(entry.path, UNKNOWN_SIZE))
    return listing


def read_local(file: File, start: int, stop: int, target: memoryview | None) -> bytes:
    """Empty if the bytes went to `target`."""
    descriptor = os.open(file.url, os.O_RDONLY)
    try:
        data = b"" if target else os.pread(descriptor, stop - start, start)
        got = os.preadv(descriptor, [target], start) if target else len(data)
        status = os.fstat(descriptor)
    finally:
        os.close(descriptor)
    check(file, status.st_size, str(status.st_mtime_ns))
    _check_length(got, stop - start)
    return data


class Backend:
    """An asynchronous filesystem, as one store uses it. The coroutines run on `loop`."""

    may_race = True
    seat: AbstractContextManager[object] = nullcontext()  # held during each attempt

    def __init__(self, fs: Any) -> None:
        from fsspec.asyn import get_loop

        self.fs = fs
        self.loop = fs.loop if fs.async_impl else get_loop()

    async def stat(self, url: str) -> File | None:
        """None for a folder."""
        info = await self._info(url)
        return None if info["type"] == "directory" else File(url, info["size"], identity_of(info))

    async def listing(self, folder: str) -> Listing:
        found, own = Listing([], []), clients.path_in(self.fs, folder).strip("/")
        for info in await self._entries(folder):
            path = info["name"].rstrip("/")
            url = f"{folder}/{posixpath.basename(path)}"
            if path.strip("/") == own:  # the placeholder that a console makes
                continue
            if info["type"] == "file":
                found.files.append(File(url, info["size"], identity_of(info)))
            elif info["type"] == "directory":
                found.folders.append(url)
        return found

    async def fill(self, file: File, start: int, target: memoryview, from_front: bool) -> int:
        """Write the bytes from `start` on to `target`, and return how many: a server may send only the first.

        Racing requests share a target. They write the same bytes, and the loser is cancelled before it is read.

        Args:
            from_front: if the server sends the whole file, read up to the range. Otherwise that gives 0.
        """
        data = await self._read(file.url, start, start + len(target))
        info = await self._info(file.url)
        check(file, info["size"], identity_of(info))
        return copy_into(target, data)

    def close(self) -> None:
        """Let go of what only this store uses."""

    async def _info(self, url: str) -> Any:
        return await clients.info(self.fs, url)

    async def _entries(self, folder: str) -> Any:
        return await clients.entries(self.fs, folder)

    async def _read(self, url: str, start: int, stop: int) -> Any:
        return await clients.read_range(self.fs, url, start, stop)


class Blocking(Backend):
    """A synchronous filesystem. Each call has a thread of its own, which is left behind if it never returns."""

    may_race = False

    async def _info(self, url: str) -> Any:
        return await self._call(lambda fs: fs.info(url))

    async def _entries(self, folder: str) -> Any:
        return await self._call(lambda fs: fs.ls(folder, detail=True))

    async def _read(self, url: str, start: int, stop: int) -> Any:
        def read(fs: Any) -> Any:
            with fs.open(url, "rb", cache_type="none") as opened:
                opened.seek(start)
                return opened.read(stop - start)

        return await self._call(read)

    async def _call(self, work: Callable[[Any], T]) -> T:
        result: Future[T] = Future()

        def run() -> None:
            if result.set_running_or_notify_cancel():
                try:
                    result.set_result(self._on_connection(work))
                except Exception as error:
                    result.set_exception(error)

        threading.Thread(target=run, name="streammix-call", daemon=True).start()
        return await asyncio.wrap_future(result)

    def _on_connection(self, work: Callable[[Any], T]) -> T:
        return work(self.fs)


class Connected(Blocking):
    """A filesystem that is one connection, which two threads cannot share and a fault may have broken."""

    def __init__(self, fs: Any) -> None:
        super().__init__(fs)
        self.seat = threading.Semaphore(_CONNECTIONS)
        self._idle: list[Any] = []

    def close(self) -> None:
        self._idle.clear()

    def _on_connection(self, work: Callable[[Any], T]) -> T:
        try:
            fs = self._idle.pop()
        except IndexError:
            fs = with_own_connection(self.fs)
        result = work(fs)
        self._idle.append(fs)
        return result


async def stream_into(target: memoryview, body: Any) -> int:
    size = 0
    while size < len(target) and (piece := await body.read(min(_PIECE, len(target) - size))):
        target[size : size + len(piece)] = piece
        size += len(piece)
    _check_length(size, len(target))
    return size


def copy_into(target: memoryview, data: bytes) -> int:
    _check_length(len(data), len(target))
    target[:] = data
    return len(data)


def check(file: File, size: int | None, identity: str) -> None:
    if size not in (None, file.size) or (file.identity and identity and identity != file.identity):
        raise changed(file)


def _check_length(got: int, asked: int) -> None:
    if got != asked:
        raise ConnectionError(f"got {got:,} of {asked:,} bytes")
