"""Single attempts at a look-up, a listing or a ranged read, on a disk or through any fsspec filesystem.

Each read checks the length and identity of what came back.
"""

import os
import posixpath
import stat
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from datetime import datetime
from typing import Any, NamedTuple

from streammix.internals import clients
from streammix.storage.faults import changed_error
from streammix.storage.files import UNKNOWN_SIZE, File

_PIECE = 256 << 10  # what asyncio receives at once
_IDENTITY_FIELDS = ("generation", "ETag", "etag", "blob_id", "mtime", "last_modified", "created", "modify")


class Listing(NamedTuple):
    """A folder's entries, spelled like the URL that the user gave."""

    files: list[File]
    folders: list[str]


def identity_of(info: Mapping[str, Any]) -> str:
    """What tells this version of a file from others, by fsspec's `info`. Empty if the store has no such thing."""
    for name in _IDENTITY_FIELDS:
        value = info.get(name)
        if isinstance(value, datetime):  # a listing and a look-up may give the same time in different types
            return str(value.timestamp())
        if value:
            return str(value).strip('"')
    return ""


def stat_local(path: str) -> File | None:
    """None for a folder."""
    status = os.stat(path)
    if stat.S_ISDIR(status.st_mode):
        return None
    return File(path, status.st_size, str(status.st_mtime_ns))


def list_local(folder: str) -> Listing:
    listing = Listing([], [])
    with os.scandir(folder or "/") as entries:
        for entry in entries:
            # os.path.isdir is slower, but does not fail on a link that loops.
            is_folder = os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()
            if is_folder:
                listing.folders.append(entry.path)
            else:
                listing.files.append(File(entry.path, UNKNOWN_SIZE))
    return listing


def read_local(file: File, start: int, stop: int, target: memoryview | None) -> bytes:
    """Returns the bytes. Given a `target`, it writes them there and returns none."""
    descriptor = os.open(file.url, os.O_RDONLY)
    try:
        if target:
            data, got = b"", os.preadv(descriptor, [target], start)
        else:
            data = os.pread(descriptor, stop - start, start)
            got = len(data)
        status = os.fstat(descriptor)
    finally:
        os.close(descriptor)
    check_unchanged(file, status.st_size, str(status.st_mtime_ns))
    _check_length(got, stop - start)
    return data


class Backend:
    """Any asynchronous fsspec filesystem, as one store uses it. The coroutines run on `loop`.

    Subclasses serve the protocols for which there is a cheaper or safer way.
    """

    may_hedge = True
    concurrency_limit: AbstractContextManager[object] = nullcontext()  # held during each attempt

    def __init__(self, fs: Any) -> None:
        from fsspec.asyn import get_loop

        self.fs = fs
        self.loop = fs.loop if fs.async_impl else get_loop()

    async def stat(self, url: str) -> File | None:
        """None for a folder."""
        info = await self._info(url)
        if info["type"] == "directory":
            return None
        return File(url, info["size"], identity_of(info))

    async def stat_and_read(self, url: str, most: int) -> tuple[File | None, bytes]:
        """As `Store.stat_and_read`."""
        return await self.stat(url), b""

    async def listing(self, folder: str) -> Listing:
        found = Listing([], [])
        own_path = clients.path_in(self.fs, folder).strip("/")
        for info in await self._entries(folder):
            path = info["name"].rstrip("/")
            url = f"{folder}/{posixpath.basename(path)}"
            if path.strip("/") == own_path:  # the empty object by which a cloud's console marks a folder
                continue
            if info["type"] == "file":
                found.files.append(File(url, info["size"], identity_of(info)))
            elif info["type"] == "directory":
                found.folders.append(url)
        return found

    async def fill(self, file: File, start: int, target: memoryview, from_front: bool) -> int:
        """Write the bytes from `start` on to `target`, and return how many: a server may send only the first.

        A request and its hedge share a target. They write the same bytes, and the loser is cancelled before it is read.

        Args:
            from_front: what to do if the server sends the whole file. True reads up to the range, and False returns 0.
        """
        data = await self._read(file.url, start, start + len(target))
        info = await self._info(file.url)
        check_unchanged(file, info["size"], identity_of(info))
        return copy_into(target, data)

    def close(self) -> None:
        """Let go of what only this store uses."""

    async def _info(self, url: str) -> Any:
        return await clients.info(self.fs, url)

    async def _entries(self, folder: str) -> Any:
        return await clients.entries(self.fs, folder)

    async def _read(self, url: str, start: int, stop: int) -> Any:
        return await clients.read_range(self.fs, url, start, stop)


async def stream_into(target: memoryview, body: Any) -> int:
    """Fill all of `target` from a response's body."""
    size = 0
    while size < len(target):
        piece = await body.read(min(_PIECE, len(target) - size))
        if not piece:
            break
        target[size : size + len(piece)] = piece
        size += len(piece)
    _check_length(size, len(target))
    return size


def copy_into(target: memoryview, data: bytes) -> int:
    _check_length(len(data), len(target))
    target[:] = data
    return len(data)


def check_unchanged(file: File, size: int | None, identity: str) -> None:
    """`size` and `identity` came with a read. Either may be unknown."""
    has_other_size = size not in (None, file.size)
    has_other_identity = file.identity and identity and identity != file.identity
    if has_other_size or has_other_identity:
        raise changed_error(file)


def _check_length(got: int, asked: int) -> None:
    if got != asked:
        raise ConnectionError(f"got {got:,} of {asked:,} bytes")
