"""The Hugging Face Hub, within its rate limits: only listing uses the API, and a process resolves each file once.

A listing pins each file to a commit and to its contents' hash. `/resolve/` redirects to a signed address on a CDN,
which is then read like any other HTTP server's until it expires.
"""

import asyncio
import os
import posixpath
import re
from collections import OrderedDict
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import quote, unquote
from weakref import WeakValueDictionary

from streammix.errors import ConfigError
from streammix.storage.backends import Backend, Listing
from streammix.storage.faults import StatusError, changed_error
from streammix.storage.files import UNKNOWN_SIZE, File, printable
from streammix.storage.responses import ContentRange, RangeReader, first_bytes, request_range

_URL = re.compile(
    r"hf://(?:(datasets|spaces|models)/)?+([^/@]+/[^/@]+)(?:@(refs/(?:convert/[\w.-]+|pr/\d+)|[^/]+))?(?:/+(.*))?",
    re.DOTALL,
)
_EXPIRED = (400, 401, 403, 404, 410)  # as CDNs variously say
_ADDRESSES_KEPT = 20_000
_MOST_REDIRECTS = 5
_MOST_RENEWALS = 3  # of an address, within one attempt


class _Place(NamedTuple):
    """The parts of an hf:// URL."""

    kind: str  # datasets, models or spaces
    repository: str
    revision: str  # quoted
    path: str

    @classmethod
    def of(cls, url: str) -> "_Place":
        match = _URL.fullmatch(url)
        if not match:
            raise ConfigError(f"{printable(url)} names no repository. Write hf://datasets/OWNER/NAME/PATH.")
        kind, repository, revision, path = match.groups()
        return cls(kind or "models", repository, quote(unquote(revision or "main"), safe=""), (path or "").rstrip("/"))


class _Address(NamedTuple):
    """Where a file's bytes are read."""

    url: Any
    is_confirmed: bool  # the Hub has confirmed the contents' hash. The CDN's own ETag is then of another kind


# All stores of a process share these, and forked workers begin with their parent's.
_addresses: OrderedDict[tuple[str, str, str], _Address] = OrderedDict()
_locks: WeakValueDictionary[tuple[int, str], asyncio.Lock] = WeakValueDictionary()
_lost_commits: set[tuple[str, str]] = set()


class Hub(Backend):
    """huggingface_hub's filesystem, `fs`, gives only the endpoint and the token. Requests go on `http`'s session."""

    def __init__(self, fs: Any, http: Any) -> None:
        from huggingface_hub import constants

        if constants.HF_HUB_OFFLINE:
            raise ConfigError("hf:// needs the network, but HF_HUB_OFFLINE is set. Unset it, or read a local copy.")
        super().__init__(http)
        self._endpoint: str = fs.endpoint.rstrip("/")
        self._token = fs.token
        self._reader = RangeReader(self.loop)
        self._listings: dict[str, Listing] = {}
        self._commits: dict[_Place, str] = {}

    async def stat(self, url: str) -> File | None:
        """By its folder's listing, which then serves its neighbours too."""
        if not _Place.of(url).path:
            return None
        url = url.rstrip("/")
        files, folders = await self.listing(posixpath.dirname(url))
        if url in folders:
            return None
        for file in files:
            if file.url == url:
                return file
        raise FileNotFoundError(url)

    async def stat_and_read(self, url: str, most: int) -> tuple[File | None, bytes]:
        """With no listing, since rows may name files in thousands of folders."""
        async with await self._request_file(File(url, UNKNOWN_SIZE), 0, most) as response:
            content = ContentRange.of(response)
            if content.file_size is not None:
                return File(url, content.file_size), await first_bytes(response.content, content, most)
        return await self.stat(url), b""

    async def listing(self, folder: str) -> Listing:
        async with _lock_for(folder):
            if folder not in self._listings:
                self._listings[folder] = await self._list(folder)
        return self._listings[folder]

    async def fill(self, file: File, start: int, target: memoryview, from_front: bool) -> int:
        request = partial(self._request_file, file, start, start + len(target))
        return await self._reader.fill(file, start, target, from_front, request)

    def close(self) -> None:
        self._reader.close()

    async def _list(self, folder: str) -> Listing:
        place, entries = _Place.of(folder), []
        api = f"{self._endpoint}/api/{place.kind}/{place.repository}"
        page = f"{api}/tree/{place.revision}/{quote(place.path)}".rstrip("/")
        while page:
            async with await self._get(page) as response:
                entries += await response.json(content_type=None)
                page = response.links.get("next", {}).get("url")
        async with _lock_for(api):
            root = place._replace(path="")
            if root not in self._commits:
                async with await self._get(f"{api}/revision/{place.revision}?expand=sha") as response:
                    self._commits[root] = (await response.json(content_type=None))["sha"]
        found = Listing([], [])
        for entry in entries:
            url = f"{folder}/{posixpath.basename(entry['path'])}"
            if entry["type"] == "directory":
                found.folders.append(url)
            else:
                contents_hash = (entry.get("lfs") or entry)["oid"]
                pin = f"{self._commits[root]} {contents_hash}"
                found.files.append(File(url, entry["size"], entry["oid"], pin=pin))
        return found

    async def _request_file(self, file: File, start: int, stop: int) -> Any:
        """The response for a range. An address that has expired is resolved again."""
        import aiohttp

        renewals = 0
        while True:
            address = await self._address_of(file)
            try:
                response = await self._get(address.url, start, stop)
            except aiohttp.ClientConnectorError:
                self._forget(file, address)  # the next attempt may be sent to another host
                raise
            except StatusError as error:
                if error.status not in _EXPIRED:
                    raise
                self._forget(file, address)
                renewals += 1
                if renewals > _MOST_RENEWALS:
                    raise
                continue
            if not address.is_confirmed and _differs(file, response.headers.get("ETag", "")):
                response.release()
                raise changed_error(file)
            return response

    async def _address_of(self, file: File) -> _Address:
        key = self._endpoint, file.url, file.pin
        async with _lock_for(file.url):
            address = _addresses.get(key) or await self._resolve(file)
            _addresses[key] = address
            _addresses.move_to_end(key)
            if len(_addresses) > _ADDRESSES_KEPT:
                _addresses.popitem(last=False)
        return address

    def _forget(self, file: File, address: _Address) -> None:
        """Unless another request has replaced it already."""
        key = self._endpoint, file.url, file.pin
        if _addresses.get(key) is address:
            del _addresses[key]

    async def _resolve(self, file: File) -> _Address:
        """At the listing's commit. A squashed history has lost that, but its branch may still hold the same file."""
        place, commit = _Place.of(file.url), file.pin.partition(" ")[0]
        if commit and (self._endpoint, commit) not in _lost_commits:
            try:
                return await self._resolve_at(place._replace(revision=commit), file)
            except StatusError as error:
                if error.status != 404:
                    raise
                _lost_commits.add((self._endpoint, commit))
        return await self._resolve_at(place, file)

    async def _resolve_at(self, place: _Place, file: File) -> _Address:
        import yarl

        kind = "" if place.kind == "models" else f"{place.kind}/"
        path = f"{kind}{place.repository}/resolve/{place.revision}/{quote(place.path)}"
        url = yarl.URL(f"{self._endpoint}/{path}", encoded=True)
        for _ in range(_MOST_REDIRECTS):  # a repository that was renamed redirects to its new name first
            # No range, as in huggingface_hub: the Hub may sign it into the address, which then serves no other.
            async with await self._get(url, method="HEAD", allow_redirects=False) as response:
                linked_etag, location = response.headers.get("X-Linked-ETag", ""), response.headers.get("Location")
            if _differs(file, linked_etag):
                raise changed_error(file)
            if not location:
                break
            url = url.join(yarl.URL(location, encoded=True))
            is_still_to_resolve = not linked_etag and self._is_hub(url) and "/resolve/" in url.path
            if not is_still_to_resolve:
                break
        return _Address(url, bool(linked_etag))

    async def _get(self, url: Any, start: int = 0, stop: int | None = None, **options: Any) -> Any:
        import yarl
        from huggingface_hub import utils

        url = yarl.URL(str(url), encoded=True)
        headers = {}
        if self._is_hub(url):  # the token is not for the CDN. It is read each time, since a new login replaces it
            headers = utils.build_hf_headers(token=self._token)  # type: ignore[attr-defined]
        return await request_range(await self.fs.set_session(), url, start, stop, headers=headers, **options)

    def _is_hub(self, url: Any) -> bool:
        return str(url).startswith(f"{self._endpoint}/")


def _lock_for(name: str) -> asyncio.Lock:
    """Requests that need the same answer share a lock, so that only the first of them asks the Hub."""
    return _locks.setdefault((os.getpid(), name), asyncio.Lock())


def _differs(file: File, tag: str) -> bool:
    """Whether an ETag shows other contents than were listed. One of another length is another kind of hash."""
    tag, contents = tag.removeprefix("W/").strip('"'), file.pin.partition(" ")[2]
    return len(tag) == len(contents) and tag != contents
