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
from typing import Any, NamedTuple, Self, cast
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
_BUSY_STATUSES = (408, 429, 502, 503, 504)


class BusyError(ConnectionError):
    """The server, or a proxy, cannot answer now."""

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
        has_address = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        has_extras = parts.query or parts.fragment or "@" in parts.netloc or " " in parts.geturl()
        if has_address and not has_extras:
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


class _Route(NamedTuple):
    connection: HTTPConnection
    prefix: str  # of each request's path
    headers: dict[str, str]  # for each request


def _route_to(endpoint: Endpoint) -> _Route:
    """Through the environment's proxy, if it names one."""
    server = urlsplit(endpoint.url)
    seconds = endpoint.limits.stall_seconds
    proxy = _proxy_to(endpoint.url)
    if proxy is None:
        return _Route(_connect(server, seconds), server.path, {})
    if server.scheme == "http":
        return _Route(_connect(proxy, seconds), endpoint.url, _proxy_login(proxy))
    if proxy.scheme == "https":
        raise ConfigError(f"RemoteMix needs an http:// proxy. Name one, or add {server.hostname} to no_proxy.")
    tunnel = HTTPSConnection(proxy.hostname or "", proxy.port or 80, timeout=seconds)
    tunnel.set_tunnel(server.netloc, headers=_proxy_login(proxy))
    return _Route(tunnel, server.path, {})


def _proxy_to(url: str) -> SplitResult | None:
    host = urlsplit(url).hostname or ""
    if is_loopback(host) or host in ("0.0.0.0", "::"):  # no proxy could reach it
        return None
    proxy = proxy_for(url, proxies_in_environment())
    if not proxy:
        return None
    return urlsplit(proxy)


def _proxy_login(proxy: SplitResult) -> dict[str, str]:
    if not proxy.username:
        return {}
    login = unquote(f"{proxy.username}:{proxy.password or ''}")
    return {"Proxy-Authorization": f"Basic {b64encode(login.encode()).decode()}"}


def _connect(url: SplitResult, seconds: float) -> HTTPConnection:
    host_and_port = url.netloc.rpartition("@")[2]
    if url.scheme == "https":
        return HTTPSConnection(host_and_port, timeout=seconds)
    return HTTPConnection(host_and_port, timeout=seconds)


class _DeadlineReader(io.RawIOBase):
    """A socket's file, read until a deadline."""

    def __init__(self, raw: Any) -> None:
        self._raw = raw
        self.deadline = math.inf

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> Any:
        if time.monotonic() > self.deadline:
            raise OverdueError("the answer is too slow in coming")
        return self._raw.readinto(buffer)

    def close(self) -> None:
        self._raw.close()
        super().close()


class _Response(HTTPResponse):
    def __init__(self, sock: socket.socket, *arguments: Any, **options: Any) -> None:
        super().__init__(sock, *arguments, **options)
        self.socket = sock
        self.reader = _DeadlineReader(self.fp.detach())
        self.fp = io.BufferedReader(self.reader)


class Answer:
    """A 200 answer. A fault that may pass raises `ConnectionError`, and a refusal raises the server's own error."""

    def __init__(self, endpoint: Endpoint, path: str, body: bytes | None = None) -> None:
        self._connection, prefix, headers = _route_to(endpoint)
        self._connection.response_class = _Response
        self._is_proxied = prefix == endpoint.url
        self._pid = os.getpid()
        if endpoint.token:
            headers["Authorization"] = f"Bearer {endpoint.token}"
        method = "GET" if body is None else "POST"
        try:
            with _as_connection_error():
                self._connection.request(method, prefix + path, body, headers)
                self._response = cast(_Response, self._connection.getresponse())
                self.set_deadline(endpoint.limits.stall_seconds)
                if self._response.status == 200:
                    return
                refusal = self._response.read(_LARGEST_REFUSAL)
            raise self._error(endpoint.url + path, refusal)
        except BaseException:
            self._connection.close()
            raise

    def _error(self, url: str, body: bytes) -> Exception:
        status = self._response.status
        failure = None
        with suppress(ValueError, RecursionError):  # a proxy's own page
            failure = msgspec.json.decode(body, type=Failure)
        if status in _BUSY_STATUSES or (status == 500 and not failure):
            return self._busy_error(failure)
        if failure:
            return failure.exception()
        if status == 407 or (status == 403 and self._is_proxied):
            return StorageError(
                f"{printable(url)} was refused ({status}). Check http_proxy, or add its host to no_proxy."
            )
        return StorageError(f"{printable(url)} answered with status {status}. Pass the address of a `streammix serve`.")

    def _busy_error(self, failure: Failure | None) -> BusyError:
        message = f"status {self._response.status}"
        if failure:
            message += f": {failure.message}"
        error = BusyError(message)
        pause = self._response.headers.get("Retry-After", "")
        if pause.isdecimal():
            error.pause = float(pause)
        return error

    def set_deadline(self, seconds: float) -> None:
        """Reading on after so long from now raises `OverdueError`."""
        self._response.reader.deadline = time.monotonic() + seconds

    def read(self, size: int) -> bytes:
        with _as_connection_error():
            data = self._response.read(size)
        if len(data) < size:
            raise ConnectionError("the answer was cut short")
        return data

    def read_into(self, buffer: memoryview) -> None:
        if not buffer:
            return
        with _as_connection_error():
            size = self._response.readinto(buffer)
        if size < len(buffer):
            raise ConnectionError("the answer was cut short")

    def read_description(self) -> bytes:
        with _as_connection_error():
            data = self._response.read(_LARGEST_DESCRIPTION + 1)
        if len(data) > _LARGEST_DESCRIPTION:
            raise StorageError(
                f"Its description has over {_LARGEST_DESCRIPTION:,} bytes. Pass the address of a `streammix serve`."
            )
        is_cut_short = bool(self._response.length)  # the bytes that are still due
        checksum = self._response.headers.get(CHECKSUM_HEADER)
        if is_cut_short or checksum not in (None, xxh3_64_hexdigest(data)):
            raise DamagedAnswerError("the description is cut short, or does not match its checksum")
        return data

    def close(self) -> None:
        # A process that was forked meanwhile holds the socket too, and would keep the server's slot taken.
        if os.getpid() == self._pid:
            with suppress(OSError):
                self._response.socket.shutdown(socket.SHUT_RDWR)
        self._connection.close()
        self._response.close()
