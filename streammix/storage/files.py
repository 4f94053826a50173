"""A stored file's address and identity, and how to show an address without its secrets."""

import hashlib
import os
import re
import uuid
from typing import NamedTuple

SHARD_NAME = re.compile(r"\.(tar(\.(gz|bz2|xz|zstd?))?|tgz|tbz2?|txz|tzst)$", re.IGNORECASE)

UNKNOWN_SIZE = -1  # of a file that has been listed, but not looked up yet

# The parameters of a query that sign it.
_SIGNING = re.compile(
    r"(x-amz-[^=]*|x-goog-[^=]*|awsaccesskeyid|googleaccessid|signature|expires|policy|key-pair-id|[^=]*token"
    r"|sig|s[eprstv]|s[ip][pr]|srt|sk[estv]|sk[ot]id)=",  # Azure's
    re.IGNORECASE,
)
_THIS_RUN = uuid.uuid4().hex


class File(NamedTuple):
    url: str  # may be signed: show `shown` instead
    size: int
    identity: str = ""  # an ETag, generation or time of change; empty where the store has none
    ranges: bool = True  # False if it is read from front to back, since its server never honours a range
    sent_whole: bool = False  # its look-up's range was ignored. That may be chance, so it must not affect the plan
    pin: str = ""  # on the Hub: the commit and the contents' hash, by which this version is asked for

    def __repr__(self) -> str:  # some tracebacks show local variables
        return f"File({self.shown!r}, {self.size}, {self.identity!r}, {self.ranges})"

    @property
    def shown(self) -> str:
        """The URL without its password and query."""
        return redact(self.url)

    @property
    def key(self) -> str:
        """Names this version of the file in caches, whichever signature its URL carries."""
        query = self.url.partition("?")[2] if is_http(self.url) else ""
        # Where the path names no shard, as in /download?token=..., any part of the query may be what does.
        kept = [part for part in query.split("&") if part]
        if SHARD_NAME.search(self.shown):
            kept = [part for part in kept if not _SIGNING.match(part)]
        return hashlib.blake2b(ascii((self.shown, kept, self.size, self.identity)).encode(), digest_size=16).hexdigest()

    @property
    def cache_key(self) -> str:
        """Without an identity, a file of the same size could replace it unseen, so no later run may find its bytes."""
        if self.identity:
            return self.key
        return self._replace(identity=_THIS_RUN).key


def relative_to(path: str, folder: str) -> str:
    """The way from a folder to a path or URL: "../b/0.tar" from /data/a to /data/b/0.tar."""
    parts = path.split("/")
    folder_parts = folder.split("/")
    common = len(os.path.commonprefix([parts, folder_parts]))  # noqa: RUF071 (these are lists)
    return "/".join([".."] * (len(folder_parts) - common) + parts[common:])


def resolved(folder: str, way: str) -> str:
    """The inverse of `relative_to`."""
    for part in filter(None, way.split("/")):
        folder = folder.rpartition("/")[0] if part == ".." else f"{folder}/{part}"
    return folder


def is_local(url: str) -> bool:
    return "://" not in url


def is_http(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def origin_of(url: str) -> str:
    """The protocol with the host or bucket: `s3://data` for `s3://data/a/0.tar`."""
    return "/".join(url.split("/", 3)[:3])


def redact(text: str) -> str:
    """`text` without the passwords and query strings of the URLs in it."""
    if "://" not in text:
        return text
    text = re.sub(r"(?<=://)[^/\s@:]*:[^/\s]*@|(?:(?<=http://)|(?<=https://))[^/\s]*@", "", text)
    return re.sub(r"(https?://[^?\n]*)\?\S*", r"\1", text)


def show(url: str) -> str:
    """The URL as a message may hold it."""
    return printable(redact(url))


def printable(text: str) -> str:
    """`text` with control characters and undecodable bytes spelled out, so that it is safe in a terminal."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
