"""Frozen settings, and the checks that turn users' numbers and sizes into integers."""

import math
import os
import re
import warnings
from dataclasses import dataclass
from numbers import Integral, Real

from streammix.errors import ConfigError

CACHE_CHUNK = 1 << 20
_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


def whole_number(what: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ConfigError(f"{what} must be a whole number, {least} or more, but is {value!r}.")
    return int(value)


def byte_size(what: str, value: object) -> int:
    """The bytes in `1000`, `"256MB"` or `"1.5 GiB"`."""
    size = 0.0
    if isinstance(value, str):
        size = _bytes_in(value)
    elif isinstance(value, Real) and not isinstance(value, bool):
        size = float(value)
    if not 1 <= size < 2**62:
        raise ConfigError(f'{what} must be a number of bytes or a size such as "256MB", but is {value!r}.')
    return int(size)


def _bytes_in(text: str) -> float:
    """0 if the text is no size."""
    match = _SIZE.fullmatch(text.strip())
    if match is None:
        return 0
    number, prefix, binary = match.groups()
    if prefix is None:
        return float(number)
    base = 1024.0 if binary else 1000.0
    return float(number) * math.pow(base, 1 + "kmgt".index(prefix.lower()))


@dataclass(frozen=True, init=False)
class Cache:
    """A disk cache for shards in a bucket or on a slow mount, shared by every process that names the same folder.

    >>> Cache("/scratch/shards", "500GB").size
    500000000000
    """

    folder: str
    size: int

    def __init__(self, folder: str | os.PathLike[str], size: int | str = "20GB") -> None:
        if not isinstance(folder, str | os.PathLike):
            raise ConfigError(f"The cache's folder must be a path, but is {folder!r}.")
        path = os.fspath(folder).removeprefix("file://")
        if "://" in path:
            raise ConfigError(f"The cache's folder must be on a local disk, not at {path.partition('://')[0]}://.")
        object.__setattr__(self, "folder", os.path.abspath(os.path.expanduser(path)))
        object.__setattr__(self, "size", byte_size("The cache's size", size))
        if re.search(r"\$[{A-Za-z_]", path) and not os.path.isdir(self.folder):
            raise ConfigError(
                f"Variables in the cache's folder, {path!r}, are not expanded. Write their values there, or pass "
                "os.path.expandvars(folder)."
            )
        if self.size < CACHE_CHUNK:
            warnings.warn(f"A cache of {self.size:,} bytes is too small to keep a chunk of 1 MiB.", stacklevel=2)


@dataclass(frozen=True, init=False)
class Limits:
    """How long to retry, how much to skip, and how large an input may be.

    Args:
        retry_seconds: how long one request is retried before the run fails.
        stall_seconds: how long a connection may stay silent, or trickle, before it counts as a fault.
        skip_count, skip_share: under `on_error="skip"`, a lane fails once it has skipped more than `skip_count`
            samples of a source and these are more than `skip_share` of the samples that it has seen.
        member_bytes: the largest tar member, or file of `fetch`.
        header_bytes: the largest pax or long-name header.
        expanded_bytes: the most that `decode` expands a `.gz` field, a recording, an `npz` or a `pth` to, and
            the most in a clip.
        image_pixels: the most pixels in an image that `decode` and `decode_image` take, and in a video's frame.
        urls: the most URLs that a source has.

    >>> Limits(retry_seconds=600, member_bytes="4GB").member_bytes
    4000000000
    """

    retry_seconds: float
    stall_seconds: float
    skip_count: int
    skip_share: float
    member_bytes: int
    header_bytes: int
    expanded_bytes: int
    image_pixels: int
    urls: int

    def __init__(
        self,
        *,
        retry_seconds: float = 120,
        stall_seconds: float = 20,
        skip_count: int = 1000,
        skip_share: float = 0.1,
        member_bytes: int | str = "2GB",
        header_bytes: int | str = "1MB",
        expanded_bytes: int | str = "1GB",
        image_pixels: int = 64_000_000,
        urls: int = 2_000_000,
    ) -> None:
        vars(self).update(
            retry_seconds=_between("retry_seconds", retry_seconds, 0, 10**6),
            stall_seconds=_between("stall_seconds", stall_seconds, 0.01, 10**6),
            skip_count=whole_number("skip_count", skip_count, 0),
            skip_share=_between("skip_share", skip_share, 0, 1),
            member_bytes=byte_size("member_bytes", member_bytes),
            header_bytes=byte_size("header_bytes", header_bytes),
            expanded_bytes=byte_size("expanded_bytes", expanded_bytes),
            image_pixels=whole_number("image_pixels", image_pixels, 1),
            urls=whole_number("urls", urls, 1),
        )


def _between(what: str, value: object, least: float, most: float) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not least <= float(value) <= most:
        raise ConfigError(f"{what} must be a number from {least} to {most:,}, but is {value!r}.")
    return float(value)
