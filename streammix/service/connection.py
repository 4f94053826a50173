"""The client's requests. They block, and use no event loop or thread, so they are safe in forked workers."""

import io
import math
import os
import socket
import time
from base64 import b64encode
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from typing import Any, Self, cast
from urllib.parse import SplitResult, unquote, urlsplit

import msgspec
from xxhash import xxh3_64_hexdigest

from streammix.errors import ConfigError, StorageError
from streammix.service.access import client_token, is_loopback
from streammix.service.protocol import CHECKSUM_HEADER, DamagedAnswerError, Failure
from streammix.settings import Limits
from streammix.storage.files import printable, redact
from streammix.storage.proxies import proxies_in_environment, proxy_for

_LARGEST_REFUSAL = 64 << 10
_LARGEST_DESCRIPTION = 64 << 20


class BusyError(ConnectionError):
    pause = 0.0  # seconds, that the server has asked for


class OverdueError(ConnectionError):
    """Bytes or signs of life keep coming, but too slowly."""


@dataclass(frozen=True)
class Endpoint:
    url: str
    token: str | None = field(repr=False)
    limits: Limits

    @classmethod
    def of(cls, url: str, token: str | None, limits: Limits) -> Self:
        parts = _checked_url(url)
        return cls(parts.geturl().rstrip("/"), client_token(token, parts.hostname or ""), limits)


def _checked_url(url: str) -> SplitResult:
    with suppress(ValueError):
        parts = urlsplit(str(url).strip())
        plain = not (parts.query or parts.fragment or "@" in parts.netloc or " " in parts.geturl())
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and plain:
            return parts
    raise ConfigError(
        'url must be a server\'s address, such as "http://127.0.0.1:8642", with no password or query, but is '
        f"{redact(str(url))!r}."
    )


@contextmanager
def _as_connection_error() -> Iterator[None]:
    """While a server restarts, its name may not resolve and its host may have no route. These pass too."""
    try:
        yield
    except OverdueError:
        raise
    except (OSError, HTTPException) as error:
        raise ConnectionError(str(error) or type(error).__name__) from error


def _connection_to(endpoint: Endpoint) -> tuple[HTTPConnection, str, dict[str, str]]:
    """By the environment's proxy, if it names one. Also gives what each request's path begins with, and its headers."""
    parts, seconds = urlsplit(endpoint.url), endpoint.limits.stall_seconds
    kind = HTTPSConnection if parts.scheme == "https" else HTTPConnection
    is_here = is_loopback(parts.hostname or "") or parts.hostname in ("0.0.0.0", "::")  # no proxy could reach it
    if is_here or not (named := proxy_for(endpoint.url, proxies_in_environment())):
        return kind(parts.netloc, timeout=seconds), parts.path, {}
    proxy = urlsplit(named)
    login = b64encode(unquote(f"{proxy.username}:{proxy.password or ''}").encode()).decode()
    headers = {"Proxy-Authorization": f"Basic {login}"} if proxy.username else {}
    if parts.scheme == "http":
        kind = HTTPSConnection if proxy.scheme == "https" else HTTPConnection
        return kind(proxy.netloc.rpartition("@")[2], timeout=seconds), endpoint.url, headers
    if proxy.scheme == "https":
        raise ConfigError(f"RemoteMix needs an http:// proxy. Name one, or add {parts.hostname} to no_proxy.")
    connection = HTTPSConnection(proxy.hostname or "", proxy.port or 80, timeout=seconds)
    connection.set_tunnel(parts.netloc, headers=headers)
    return connection, parts.path, {}


class _Watched(io.RawIOBase):
    """A socket's file, read until a deadline."""

    def __init__(self, raw: Any) -> None:
        self._raw, self.deadline = raw, math.inf

    def readable(self) -> bool:
        return True

    def readinto(self, room: Any) -> Any:
        if time.monotonic() > self.deadline:
            raise OverdueError("the answer is too slow in coming")
        return self._raw.readinto(room)

    def close(self) -> None:
        self._raw.close()
        super().close()


class _Response(HTTPResponse):
    def __init__(self, sock: socket.socket, *arguments: Any, **options: Any) -> None:
        super().__init__(sock, *arguments, **options)
        self.socket, self.watched = sock, _Watched(self.fp.detach())
        self.fp = io.BufferedReader(self.watched)


class Answer:
    """A 200 answer. A fault that may pass raises `ConnectionError`, and a refusal raises the server's own error."""

    def __init__(self, endpoint: Endpoint, path: str, body: bytes | None = None) -> None:
        self._connection, base, headers = _connection_to(endpoint)
        self._connection.response_class = _Response
        self._is_proxied = base == endpoint.url
        self._pid = os.getpid()
        if endpoint.token:
            headers["Authorization"] = f"Bearer {endpoint.token}"
        try:
            with _as_connection_error():
                self._connection.request("GET" if body is None else "POST", base + path, body, headers)
                self._response = cast(_Response, self._connection.getresponse())
                self.allow(endpoint.limits.stall_seconds)
                refusal = None if self._response.status == 200 else self._response.read(_LARGEST_REFUSAL)
            if refusal is not None:
                raise self._error(endpoint.url + path, refusal)
        except BaseException:
            self._connection.close()
            raise

    def _error(self, url: str, body: bytes) -> Exception:
        status, failure = self._response.status, None
        with suppress(ValueError, RecursionError):  # a proxy's own page
            failure = msgspec.json.decode(body, type=Failure)
        if status in (408, 429, 502, 503, 504) or (status == 500 and not failure):
            busy = BusyError(f"status {status}" + (f": {failure.message}" if failure else ""))
            if (pause := self._response.headers.get("Retry-After", "")).isdecimal():
                busy.pause = float(pause)
            return busy
        if failure:
            return failure.exception()
        if status == 407 or (status == 403 and self._is_proxied):
            return StorageError(
                f"{printable(url)} was refused ({status}). Check http_proxy, or add its host to no_proxy."
            )
        return StorageError(f"{printable(url)} answered with status {status}. Pass the address of a `streammix serve`.")

    def allow(self, seconds: float) -> None:
        """Reading on after so long from now raises `OverdueError`."""
        self._response.watched.deadline = time.monotonic() + seconds

    def read(self, size: int) -> bytes:
        with _as_connection_error():
            data = self._response.read(size)
        if len(data) < size:
            raise ConnectionError("the answer was cut short")
        return data

    def read_into(self, room: memoryview) -> None:
        with _as_connection_error():
            size = self._response.readinto(room) if room else 0
        if size < len(room):
            raise ConnectionError("the answer was cut short")

    def read_description(self) -> bytes:
        with _as_connection_error():
            data = self._response.read(_LARGEST_DESCRIPTION + 1)
        if len(data) > _LARGEST_DESCRIPTION:
            raise StorageError(
                f"Its description has over {_LARGEST_DESCRIPTION:,} bytes. Pass the address of a `streammix serve`."
            )
        if self._response.length or self._response.headers.get(CHECKSUM_HEADER) not in (None, xxh3_64_hexdigest(data)):
            raise DamagedAnswerError("the description is cut short, or does not match its checksum")
        return data

    def close(self) -> None:
        # A process that was forked meanwhile holds the socket too, and would keep the server's place taken.
        if os.getpid() == self._pid:
            with suppress(OSError):
                self._response.socket.shutdown(socket.SHUT_RDWR)
        self._connection.close()
        self._response.close()
