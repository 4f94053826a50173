"""Take a byte range out of an HTTP response, which may hold just that range, less, more, or the whole file."""

import re
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from streammix.errors import StorageError
from streammix.storage.backends import stream_into
from streammix.storage.faults import PageError, StatusError, changed_error
from streammix.storage.files import File, show
from streammix.storage.redirects import secrets_only_for
from streammix.storage.sessions import watch_body

_MOST_KEPT_OPEN = 64
_BUFFER_BYTES = 1 << 20
_RANGE_NOT_SATISFIABLE = 416  # the answer to any range of an empty file
_CONTENT_RANGE = re.compile(r"bytes[ =](?:([0-9]+)-([0-9]+)|\*)/(?:([0-9]+)|\*)")


class ContentRange(NamedTuple):
    """The part of a file that a response holds."""

    start: int
    stop: int | None  # None if the server ignored the range, and sends the whole file
    file_size: int | None

    @classmethod
    def parse(cls, status: int, header: str | None, content_length: int | None) -> "ContentRange":
        match = _CONTENT_RANGE.fullmatch(header or "")
        if match:
            first, last, size = match.groups()
            return cls(int(first or 0), int(last or -1) + 1, int(size) if size else None)
        if status == _RANGE_NOT_SATISFIABLE:
            return cls(0, 0, 0)
        if status in (200, 203):
            return cls(0, None, content_length)
        raise ConnectionError(f"the answer, of status {status}, does not say what it holds")

    @classmethod
    def of(cls, response: Any) -> "ContentRange":
        return cls.parse(response.status, response.headers.get("Content-Range"), response.content_length)

    @property
    def is_whole_file(self) -> bool:
        return self.stop is None

    def trim(self, start: int, target: memoryview) -> memoryview:
        """`target` is for the bytes from `start` on. This is the part of it that the response can fill."""
        if self.stop is None:
            return target
        if not self.start <= start < self.stop:
            raise ConnectionError("the server sent another range than the one asked for")
        return target[: self.stop - start]


async def skip_bytes(body: Any, size: int) -> None:
    for skipped in range(0, size, _BUFFER_BYTES):
        await stream_into(memoryview(bytearray(min(_BUFFER_BYTES, size - skipped))), body)


async def first_bytes(body: Any, content: ContentRange, most: int) -> bytes:
    """Up to `most` bytes of a response to a request for a file's start. It must have told the file's size."""
    if content.start:
        raise ConnectionError("the server sent another range than the one asked for")
    buffer = bytearray(min(most, content.stop or content.file_size or 0))
    await stream_into(memoryview(buffer), body)
    return bytes(buffer)


async def request_range(
    session: Any, url: Any, start: int, stop: int | None, /, method: str = "GET", **options: Any
) -> Any:
    """The response for a range, or for the whole file if `stop` is None. The stored bytes are never decompressed."""
    headers = {"Accept-Encoding": "identity", **options.get("headers", {})}
    if stop:
        headers["Range"] = f"bytes={start}-{stop - 1}"
    options = {"auto_decompress": False, "read_bufsize": _BUFFER_BYTES, **options, "headers": headers}
    with secrets_only_for(url):
        response = await session.request(method, url, **options)
    watch_body(response)
    if response.status >= 400 and response.status != _RANGE_NOT_SATISFIABLE:
        async with response:
            code = re.search(rb"<Code>(\w{1,64})</Code>", await response.content.read(2048))
        raise StatusError(response.status, response.headers, code[1].decode() if code else "")
    return response


class RangeReader:
    """Reads ranges from responses.

    A response that holds the whole file is kept open, so that reading the file from front to back takes one request.
    """

    def __init__(self, loop: Any) -> None:
        self._loop = loop
        self._kept: OrderedDict[tuple[str, int], Any] = OrderedDict()  # by URL, and the offset of their next byte

    async def fill(
        self, file: File, start: int, target: memoryview, from_front: bool, request: Callable[[], Awaitable[Any]]
    ) -> int:
        """As `Backend.fill`. `request` gives a new response, and checks the file's identity."""
        kept = self._kept.pop((file.url, start), None) if from_front else None
        response = kept or await request()
        try:
            content = ContentRange.of(response)
            _check_against_listing(file, content, response)
            wants_only_a_part = not from_front and len(target) < file.size
            if content.is_whole_file and wants_only_a_part:
                response = self._keep(response, file, 0)
                return 0
            target = content.trim(start, target)
            watch_body(response)
            if not kept:
                await skip_bytes(response.content, start - content.start)
            stop = start + await stream_into(target, response.content)
            if content.is_whole_file and stop < file.size:
                response = self._keep(response, file, stop)
            elif stop == (content.stop or file.size) and await response.content.read(1):
                raise ConnectionError("the answer is longer than it should be")
            return len(target)
        finally:
            if response is not None:
                response.release()

    def close(self) -> None:
        while self._kept:
            _, response = self._kept.popitem()
            self._loop.call_soon_threadsafe(response.close)

    def _keep(self, response: Any, file: File, offset: int) -> Any:
        """Returns the response that the caller must release, if any: this one if it is a double, or else the oldest."""
        if (file.url, offset) in self._kept:
            return response
        self._kept[file.url, offset] = response
        if len(self._kept) <= _MOST_KEPT_OPEN:
            return None
        _, oldest = self._kept.popitem(last=False)
        return oldest


def _check_against_listing(file: File, content: ContentRange, response: Any) -> None:
    if content.file_size not in (None, file.size):
        raise unexpected_content(file, response)
    if not content.is_whole_file and not file.ranges:
        raise StorageError(
            f"The server of {show(file.url)} ignored ranges when the shards were listed, and now honours them, "
            "so other ranks may have shared the shards out in another way. Start all ranks again."
        )


def unexpected_content(file: File, response: Any) -> Exception:
    """The error for a response that is not of the listed file. A web page, as for a login, may be gone on a retry."""
    if response.content_type == "text/html":
        return PageError()
    return changed_error(file)
