"""Take a range out of an HTTP answer, whether it holds just that, less, more or the whole file."""

import re
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from streammix.errors import StorageError
from streammix.storage.backends import stream_into
from streammix.storage.faults import PageError, StatusError, changed
from streammix.storage.files import File, printable
from streammix.storage.redirects import secrets_only_for
from streammix.storage.sessions import follow

_OPEN_RESPONSES = 64
_CONTENT_RANGE = re.compile(r"bytes[ =](?:([0-9]+)-([0-9]+)|\*)/(?:([0-9]+)|\*)")


class Extent(NamedTuple):
    """What an answer holds of a file."""

    start: int
    stop: int | None  # None for the whole file
    size: int | None  # of the file

    @classmethod
    def of(cls, status: int, content_range: str | None, length: int | None) -> "Extent":
        if match := _CONTENT_RANGE.fullmatch(content_range or ""):
            first, last, size = match.groups()
            return cls(int(first or 0), int(last or -1) + 1, int(size) if size else None)
        if status == 416:
            return cls(0, 0, 0)
        if status in (200, 203):
            return cls(0, None, length)
        raise ConnectionError(f"the answer, of status {status}, does not say what it holds")

    def serves(self, start: int, target: memoryview) -> memoryview:
        """The part of `target` that it fills, once the bytes before `start` are passed over."""
        if self.stop is not None and not self.start <= start < self.stop:
            raise ConnectionError("the server sent another range than the one asked for")
        return target if self.stop is None else target[: self.stop - start]


def extent_of(response: Any) -> Extent:
    return Extent.of(response.status, response.headers.get("Content-Range"), response.content_length)


async def pass_over(body: Any, size: int) -> None:
    for at in range(0, size, 1 << 20):
        await stream_into(memoryview(bytearray(min(1 << 20, size - at))), body)


async def get(session: Any, url: Any, start: int, stop: int | None, /, method: str = "GET", **options: Any) -> Any:
    """The answer to a GET of a range, or of all if `stop` is None. The stored bytes are never decompressed."""
    ours = {"Range": f"bytes={start}-{stop - 1}"} if stop else {}
    options["headers"] = {"Accept-Encoding": "identity", **options.get("headers", {}), **ours}
    with secrets_only_for(url):
        response = await session.request(method, url, **{"auto_decompress": False, "read_bufsize": 1 << 20} | options)
    follow(response)
    if response.status >= 400 and response.status != 416:
        async with response:
            code = re.search(rb"<Code>(\w{1,64})</Code>", await response.content.read(2048))
        raise StatusError(response.status, response.headers, code[1].decode() if code else "")
    return response


class Answers:
    """Keeps whole-file answers open, so that reading such a file from front to back takes one request."""

    def __init__(self, loop: Any) -> None:
        self._loop = loop
        self._open: OrderedDict[tuple[str, int], Any] = OrderedDict()  # by where they stand

    async def fill(
        self, file: File, start: int, target: memoryview, from_front: bool, ask: Callable[[], Awaitable[Any]]
    ) -> int:
        """As `Backend.fill`. `ask` makes the request, and checks the file's identity."""
        kept = self._open.pop((file.url, start), None) if from_front else None
        response = kept or await ask()
        try:
            extent = extent_of(response)
            _check_extent(file, extent, response)
            if extent.stop is None and not from_front and len(target) < file.size:
                response = self._keep(response, file, 0)
                return 0
            target = extent.serves(start, target)
            follow(response)
            await pass_over(response.content, 0 if kept else start - extent.start)
            stop = start + await stream_into(target, response.content)
            if extent.stop is None and stop < file.size:
                response = self._keep(response, file, stop)
            elif stop == (extent.stop or file.size) and await response.content.read(1):
                raise ConnectionError("the answer is longer than it should be")
            return len(target)
        finally:
            if response is not None:
                response.release()

    def close(self) -> None:
        while self._open:
            self._loop.call_soon_threadsafe(self._open.popitem()[1].close)

    def _keep(self, response: Any, file: File, position: int) -> Any:
        """Returns an answer that is no longer needed, if there is one."""
        if (file.url, position) in self._open:
            return response
        self._open[file.url, position] = response
        return self._open.popitem(last=False)[1] if len(self._open) > _OPEN_RESPONSES else None


def _check_extent(file: File, extent: Extent, response: Any) -> None:
    if extent.size not in (None, file.size):
        raise PageError if response.content_type == "text/html" else changed(file)
    if extent.stop is not None and not file.ranges:
        raise StorageError(
            f"The server of {printable(file.shown)} ignored ranges when the shards were listed, and now honours them, "
            "so other ranks may have shared the shards out in another way. Start all ranks again."
        )
