"""Plain HTTP. The requests are made here, on fsspec's session, because its own calls hide the status and headers."""

import re
from typing import Any

from streammix.internals import clients
from streammix.storage.answers import Answers, extent_of, get
from streammix.storage.backends import Backend, Listing
from streammix.storage.faults import PageError, changed
from streammix.storage.files import SHARD_NAME, UNKNOWN_SIZE, File
from streammix.storage.redirects import secrets_only_for

_BEFORE_A_PAGE = (b"", b"<", b" ", b"\t", b"\r", b"\n", b"\xef")  # some servers call any file text/html


class Http(Backend):
    def __init__(self, fs: Any) -> None:
        super().__init__(fs)
        self._answers = Answers(self.loop)

    async def stat(self, url: str) -> File | None:
        """By a GET, since signed URLs and some servers refuse HEAD."""
        async with await self._get(url, 0, 1) as response:
            if _is_folder(response):
                return None
            extent = extent_of(response)
            # Reading a range's one byte keeps the connection for the next request.
            first = await response.content.read(1) if extent.stop or response.content_type == "text/html" else None
            if response.content_type == "text/html" and response.status != 416 and first in _BEFORE_A_PAGE:
                raise PageError
            tags = _tags_of(response)
        size = await self._measure(url) if extent.size is None else extent.size
        return File(url, size, tags[0] or tags[1], sent_whole=extent.stop is None)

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
        async def ask() -> Any:
            response = await self._get(file.url, start, start + len(target))
            # A cache may pass on only one of the two, so like is compared with like.
            tag = _tags_of(response)[file.identity.endswith(" GMT")]
            if file.identity and tag and tag != file.identity:
                response.release()
                raise PageError if response.content_type == "text/html" else changed(file)
            return response

        return await self._answers.fill(file, start, target, from_front, ask)

    def close(self) -> None:
        self._answers.close()

    async def _get(self, url: str, start: int, stop: int | None) -> Any:
        import yarl

        # A signature covers the URL as it is spelled, so a URL with a query is not encoded again.
        address = yarl.URL(url, encoded=self.fs.encoded or "?" in url)
        return await get(await self.fs.set_session(), address, start, stop, **self.fs.kwargs)

    async def _measure(self, url: str) -> int:
        """A body that only the connection's end closes may have been cut, so its length must come twice."""
        sizes: list[int] = []
        while True:
            async with await self._get(url, 0, None) as response:
                if (size := extent_of(response).size) is not None:
                    return size
                size = sum([len(chunk) async for chunk in response.content.iter_any()])
            if "chunked" in response.headers.get("Transfer-Encoding", "") or size == max(sizes, default=None):
                return size
            if len(sizes) > 2:
                raise ConnectionError("the answers differ in length")
            sizes.append(size)


def _is_folder(response: Any) -> bool:
    """A redirect alone, as to a mirror or to a page for logging in, does not make a folder of a shard."""
    asked, final = (response.history or [response])[0].url, response.url
    if asked.path.endswith("/") or final.path == asked.path + "/":
        return True
    is_page = response.content_type == "text/html" and (final.path.endswith("/") or not final.suffix)
    return is_page and not SHARD_NAME.search(asked.path)


def _tags_of(response: Any) -> tuple[str, str]:
    return response.headers.get("ETag", "").removeprefix("W/").strip('"'), response.headers.get("Last-Modified", "")
