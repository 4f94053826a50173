"""Plain HTTP. The requests are made here, on fsspec's session, because its own calls hide the status and headers."""

import re
from typing import Any

from streammix.internals import clients
from streammix.storage.backends import Backend, Listing
from streammix.storage.faults import PageError
from streammix.storage.files import SHARD_NAME, UNKNOWN_SIZE, File
from streammix.storage.redirects import secrets_only_for
from streammix.storage.responses import ContentRange, RangeReader, first_bytes, request_range, unexpected_content

# Some servers call any file text/html, so a page must also begin like one.
_FIRST_BYTE_OF_A_PAGE = (b"", b"<", b" ", b"\t", b"\r", b"\n", b"\xef")


class Http(Backend):
    def __init__(self, fs: Any) -> None:
        super().__init__(fs)
        self._reader = RangeReader(self.loop)

    async def stat(self, url: str) -> File | None:
        """By a GET of one byte, since signed URLs and some servers refuse HEAD."""
        file, _ = await self.stat_and_read(url, 1)
        return file

    async def stat_and_read(self, url: str, most: int) -> tuple[File | None, bytes]:
        async with await self._get(url, 0, most) as response:
            if _is_folder(response):
                return None, b""
            content = ContentRange.of(response)
            if content.file_size is None:
                data = await response.content.read(1)
            else:  # reading all of a range also keeps the connection for the next request
                data = await first_bytes(response.content, content, most)
            is_called_html = response.content_type == "text/html"
            is_empty_file = response.status == 416
            if is_called_html and not is_empty_file and data[:1] in _FIRST_BYTE_OF_A_PAGE:
                raise PageError
            identity = _etag(response) or _last_modified(response)
        size = content.file_size
        if size is None:
            size, data = await self._measure(url), b""
        return File(url, size, identity, sent_whole=content.is_whole_file), data

    async def listing(self, folder: str) -> Listing:
        """The links of its index page. One that does not end in a slash may yet turn out to be a folder."""
        with secrets_only_for(folder):
            links = {entry["name"] for entry in await clients.entries(self.fs, folder)}
        if folder.startswith("https://"):  # a plain link would send the user's headers unencrypted
            links = {"https://" + link.partition("://")[2] for link in links}
        listing = Listing([], [])
        for link in links:
            name = link.partition("://")[2].removeprefix(folder.partition("://")[2])
            if not link.endswith("/"):
                listing.files.append(File(link, UNKNOWN_SIZE))
            elif re.fullmatch(r"[^/?#]+/", name):
                listing.folders.append(link.rstrip("/"))
        return listing

    async def fill(self, file: File, start: int, target: memoryview, from_front: bool) -> int:
        async def request() -> Any:
            response = await self._get(file.url, start, start + len(target))
            # A cache may pass on only one of the two headers, so like is compared with like.
            is_known_by_date = file.identity.endswith(" GMT")
            identity = _last_modified(response) if is_known_by_date else _etag(response)
            if file.identity and identity and identity != file.identity:
                response.release()
                raise unexpected_content(file, response)
            return response

        return await self._reader.fill(file, start, target, from_front, request)

    def close(self) -> None:
        self._reader.close()

    async def _get(self, url: str, start: int, stop: int | None) -> Any:
        import yarl

        # A signature covers the URL as it is spelled, so a URL with a query is not encoded again.
        address = yarl.URL(url, encoded=self.fs.encoded or "?" in url)
        return await request_range(await self.fs.set_session(), address, start, stop, **self.fs.kwargs)

    async def _measure(self, url: str) -> int:
        """The size of a file whose server does not tell it, by downloading it.

        A body that just ends with its connection may have been cut, so the largest length must come twice.
        """
        sizes: list[int] = []
        while True:
            async with await self._get(url, 0, None) as response:
                size = ContentRange.of(response).file_size
                if size is not None:
                    return size
                size = sum([len(chunk) async for chunk in response.content.iter_any()])
            has_marked_end = "chunked" in response.headers.get("Transfer-Encoding", "")
            if has_marked_end or size == max(sizes, default=None):
                return size
            if len(sizes) > 2:
                raise ConnectionError("the answers differ in length")
            sizes.append(size)


def _is_folder(response: Any) -> bool:
    """A redirect alone, as to a mirror or to a page for logging in, does not make a folder of a shard."""
    first_response = response.history[0] if response.history else response
    asked, final = first_response.url, response.url
    if asked.path.endswith("/") or final.path == asked.path + "/":
        return True
    is_page = response.content_type == "text/html" and (final.path.endswith("/") or not final.suffix)
    return is_page and not SHARD_NAME.search(asked.path)


def _etag(response: Any) -> str:
    return str(response.headers.get("ETag", "")).removeprefix("W/").strip('"')


def _last_modified(response: Any) -> str:
    return str(response.headers.get("Last-Modified", ""))
