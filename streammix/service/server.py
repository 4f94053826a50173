"""The HTTP server. It admits streams and hands them to its workers, and keeps nothing of a client but a connection."""

import asyncio
import gc
import logging
import signal
import socket
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError, HttpVersion11
from xxhash import xxh3_64_hexdigest

from streammix.errors import ConfigError, StateError, StreamMixError
from streammix.mixing.quota import ONE
from streammix.plan import Topology
from streammix.runtime.local_lane import LocalLaneFactory
from streammix.service import compact, tar
from streammix.service.access import is_authorized
from streammix.service.admission import Admission, Admitted, OtherMixError
from streammix.service.identity import identity_of
from streammix.service.metrics import Counts, Metrics
from streammix.service.protocol import CHECKSUM_HEADER, FORMAT, LARGEST_CURSOR, Description, Failure
from streammix.service.sending import HEARTBEAT_SECONDS, Order, work
from streammix.service.workers import Link, Workers
from streammix.storage.arena import keep_freed_batches

_LONGEST_URL = 32 << 10
_BODY_SECONDS = 30
_RETRY_AFTER = "1"

log = logging.getLogger("streammix")
# A malformed request gets its 400. aiohttp would also log its bytes, which may hold the token.
_http_log = log.getChild("http")
_http_log.addFilter(lambda record: not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError)))


class Caps(NamedTuple):
    lanes: int
    streams: int
    memory: int
    idle_seconds: float = 600  # a client that reads nothing for so long gives up its place


class _Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Server:
    def __init__(self, lane_factory: LocalLaneFactory, caps: Caps, token: str, workers: int = 1, tag: str = "") -> None:
        plan, weight_schedule = lane_factory.plan, lane_factory.plan.weight_schedule
        self._caps, self._token = caps, token
        self.mix_id = identity_of(lane_factory, tag)
        self._admission = Admission(plan, self.mix_id, caps.lanes)
        counts = {
            step: {
                name: share / ONE if share % ONE else share // ONE
                for name, share in zip(weight_schedule.names, shares, strict=True)
            }
            for step, shares in zip(weight_schedule.steps, weight_schedule.shares, strict=True)
        }
        length = plan.epoch_length(Topology())
        self._description = msgspec.json.encode(Description(FORMAT, self.mix_id, counts, length, caps.lanes, plan))
        self._trial = self._admit({}, None)
        self.room = min(caps.streams, caps.memory // self._trial.memory)  # in streams
        self._streams: dict[int, asyncio.Task[Any] | None] = {}  # by place
        self._reserved = 0
        sent = Counts(weight_schedule.names, caps.streams)
        self._metrics = Metrics(sent)
        self._workers = Workers(partial(work, lane_factory=lane_factory, counts=sent), workers)
        self._checking = ThreadPoolExecutor(1, "streammix-check")  # so only one cursor is being expanded at a time

    def run(self, host: str, port: int, announce: Callable[[str], None]) -> None:
        """Serve until SIGTERM or SIGINT."""

        async def serve() -> None:
            stop = asyncio.Event()
            for number in (signal.SIGTERM, signal.SIGINT):
                asyncio.get_running_loop().add_signal_handler(number, stop.set)
            async with self.listening(host, port) as url:
                announce(url)
                await stop.wait()

        # A stream's thread gives up the interpreter at every send, and by default waits up to 5 ms to get it back.
        sys.setswitchinterval(0.0005)
        gc.freeze()  # or each full collection would go through all of torch
        keep_freed_batches()
        asyncio.run(serve())

    @asynccontextmanager
    async def listening(self, host: str, port: int) -> AsyncIterator[str]:
        """Yields the server's URL. A mix that cannot be served is refused, at the cost of one trial batch."""
        app = web.Application(middlewares=[self._guard], client_max_size=LARGEST_CURSOR)
        app.router.add_get("/healthz", self._health)
        app.router.add_get("/metrics", self._report)
        app.router.add_get("/v1/mix", self._describe)
        app.router.add_get("/v1/stream", self._stream, allow_head=False)
        app.router.add_post("/v1/stream", self._stream)
        app.router.add_post("/v1/batches", self._stream)
        app.on_shutdown.append(self._end_streams)
        runner = web.AppRunner(
            app,
            access_log=None,
            logger=_http_log,
            handler_cancellation=True,
            auto_decompress=False,
            max_line_size=_LONGEST_URL,
            shutdown_timeout=2,
        )
        await runner.setup()
        try:
            async with self._workers.running():
                await self._try_a_batch()
                try:
                    await web.TCPSite(runner, host, port).start()
                except OSError as error:
                    raise ConfigError(
                        f"Cannot listen on {host!r}, port {port} ({error.strerror}). Choose another --host or --port."
                    ) from None
                try:
                    yield f"http://{f'[{host}]' if ':' in host else host}:{runner.addresses[0][1]}"
                finally:
                    await runner.cleanup()
        finally:
            self._checking.shutdown(wait=False, cancel_futures=True)

    async def _try_a_batch(self) -> None:
        """In a worker, so that what a dataset opens on first use is never shared by a fork."""
        nobody, other = socket.socketpair()
        with nobody, other:
            async with self._workers.stream(nobody.fileno(), Order(self._trial.start, 1, True, is_trial=True)) as link:
                report = await link.report()
                await link.end()
        if report is None:
            raise StreamMixError("A worker died while it made a trial batch. Iterate the mix in Python to see why.")
        if report.failure:
            raise report.failure.exception()

    async def _end_streams(self, _: web.Application) -> None:
        for task in filter(None, self._streams.values()):
            task.cancel()

    @web.middleware
    async def _guard(
        self, request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
    ) -> web.StreamResponse:
        try:
            if request.path != "/healthz":
                self._authorize(request)
            return await handler(request)
        except _Refusal as refusal:
            status, failure = refusal.status, Failure("StorageError", str(refusal))
        except OtherMixError as error:
            status, failure = 409, Failure("StateError", str(error))
        except (ConfigError, StateError) as error:
            status, failure = 400, Failure(type(error).__name__, str(error))
        self._metrics.refused.labels(status).inc()
        return _answer(status, failure)

    def _authorize(self, request: web.Request) -> None:
        if not is_authorized(request.headers.get("Authorization", ""), self._token):
            raise _Refusal(
                401,
                "The token is missing or wrong. Set STREAMMIX_TOKEN to the server's, or send `Authorization: Bearer`. "
                "A server without STREAMMIX_TOKEN prints at start-up which file holds its token.",
            )

    async def _health(self, _: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def _report(self, _: web.Request) -> web.Response:
        body = self._metrics.render(len(self._streams), self._reserved, self._workers.pids)
        return web.Response(body=body, content_type="text/plain; version=0.0.4", charset="utf-8")

    async def _describe(self, _: web.Request) -> web.Response:
        headers = {CHECKSUM_HEADER: xxh3_64_hexdigest(self._description)}
        return web.Response(body=self._description, headers=headers, content_type="application/json")

    async def _stream(self, request: web.Request) -> web.StreamResponse:
        with self._place() as place:
            cursor = await _cursor_of(request)
            admitted = await asyncio.wrap_future(self._checking.submit(self._admit, dict(request.query), cursor))
            if request.path == "/v1/batches" and admitted.has_earlier_format:
                raise StateError("This RemoteMix is of an earlier release than its server. Upgrade streammix there.")
            with self._reservation(admitted.memory):
                return await self._send(request, admitted, place)

    def _admit(self, query: dict[str, str], cursor: bytes | None) -> Admitted:
        admitted = self._admission.admit(query, cursor)
        if admitted.memory > self._caps.memory:
            raise ConfigError(
                f"One stream takes {admitted.memory:,} bytes, but the server has {self._caps.memory:,} for all. Raise "
                "--max-memory, or lower the mix's buffer."
            )
        return admitted

    @contextmanager
    def _place(self) -> Iterator[int]:
        if len(self._streams) >= self._caps.streams:
            raise _Refusal(503, f"All {self._caps.streams} streams are taken. Add a replica, or raise --max-streams.")
        place = next(place for place in count() if place not in self._streams)
        self._streams[place] = asyncio.current_task()
        try:
            yield place
        finally:
            del self._streams[place]

    @contextmanager
    def _reservation(self, memory: int) -> Iterator[None]:
        if self._reserved + memory > self._caps.memory:
            raise _Refusal(
                503, "The buffer memory is all taken. Add a replica, raise --max-memory, or lower the mix's buffer."
            )
        self._reserved += memory
        try:
            yield
        finally:
            self._reserved -= memory

    async def _send(self, request: web.Request, admitted: Admitted, place: int) -> web.StreamResponse:
        is_compact, is_chunked = request.path == "/v1/batches", request.version >= HttpVersion11
        order = Order(admitted.start, admitted.batches, is_compact, is_chunked, place, self._caps.idle_seconds)
        # The last header keeps nginx from spooling an endless answer to its disk.
        kind = (compact if is_compact else tar).CONTENT_TYPE
        response = web.StreamResponse(
            headers={"Content-Type": kind, "Cache-Control": "no-store", "X-Accel-Buffering": "no"}
        )
        if (transport := request.transport) is None:
            return response
        with suppress(OSError), transport.get_extra_info("socket").dup() as client:
            async with self._workers.stream(client.fileno(), order) as link:
                answer = None
                try:
                    answer = await self._follow(request, response, link, order.start.lane)
                finally:
                    # Without HTTP's last chunk, no reader takes a stream that was cut short for a whole one.
                    if answer is None:
                        with suppress(OSError):
                            client.shutdown(socket.SHUT_RDWR)
                        transport.abort()
                    # Its place and memory stay taken until its threads have let go, though the client leave meanwhile.
                    ending = asyncio.ensure_future(link.end())
                    while not ending.done():
                        with suppress(asyncio.CancelledError):
                            await asyncio.shield(ending)
                return response if answer is None else answer
        transport.abort()
        return response

    async def _follow(
        self, request: web.Request, response: web.StreamResponse, link: Link, lane: int
    ) -> web.StreamResponse | None:
        """None if the stream was cut short."""
        # The status waits for the first batch if that is quick, so that an early failure can be a 500.
        with suppress(TimeoutError):
            async with asyncio.timeout(HEARTBEAT_SECONDS):
                report = await link.report()
            if report is None:
                return None
            if report.failure:
                return _answer(500, self._noted(report.failure, lane))
        if request.transport:
            request.transport.set_write_buffer_limits(0)  # so that draining leaves no byte of the headers behind
        await response.prepare(request)
        await request.writer.drain()
        link.let_begin()
        while report := await link.report():
            if report.failure:
                self._noted(report.failure, lane)
            if report.is_whole:
                return response
        return None

    def _noted(self, failure: Failure, lane: int) -> Failure:
        self._metrics.failed.inc()
        log.error("Lane %d failed: %s", lane, failure.message)
        return failure


async def _cursor_of(request: web.Request) -> bytes | None:
    if request.method == "GET":
        return request.query["cursor"].encode(errors="replace") if "cursor" in request.query else None
    if "cursor" in request.query:
        raise ConfigError("A POST carries its cursor as its body. Leave cursor= out.")
    try:
        return await asyncio.wait_for(request.read(), _BODY_SECONDS)
    except web.HTTPRequestEntityTooLarge:
        raise _Refusal(413, f"A cursor has at most {LARGEST_CURSOR:,} bytes.") from None
    except TimeoutError:
        raise _Refusal(408, f"The cursor did not arrive within {_BODY_SECONDS} s.") from None


def _answer(status: int, failure: Failure) -> web.Response:
    headers = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": _RETRY_AFTER}}.get(status)
    return web.Response(
        status=status, headers=headers, body=msgspec.json.encode(failure), content_type="application/json"
    )
