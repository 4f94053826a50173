"""The HTTP server. It admits streams and hands them to its workers, and keeps nothing of a client but a connection."""

import asyncio
import dataclasses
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

from streammix.checkpoint.state import State
from streammix.errors import ConfigError, StateError, StreamMixError
from streammix.mixing.quota import ONE
from streammix.plan import MixPlan, Topology
from streammix.runtime.local_lane import LocalLaneFactory
from streammix.runtime.source_infos import with_uncounted_infos
from streammix.service import compact, tar
from streammix.service.access import is_authorized
from streammix.service.admission import Admission, Admitted, OtherMixError
from streammix.service.identity import identity_of
from streammix.service.metrics import Metrics, SentCounters
from streammix.service.protocol import CHECKSUM_HEADER, FORMAT, LARGEST_CURSOR, Description, Failure
from streammix.service.worker import HEARTBEAT_SECONDS, StreamRequest, serve_streams
from streammix.service.worker_pool import Link, WorkerPool
from streammix.storage.arena import keep_freed_batches

_LONGEST_URL = 32 << 10
_BODY_SECONDS = 30
_REFUSAL_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}

log = logging.getLogger("streammix")
_http_log = log.getChild("http")


def _is_safe_to_log(record: logging.LogRecord) -> bool:
    """A malformed request gets its 400. aiohttp would also log its bytes, which may hold the token."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))


_http_log.addFilter(_is_safe_to_log)


class Caps(NamedTuple):
    """The most that a server takes on."""

    lanes: int  # of one run
    streams: int  # open at once
    memory: int  # bytes, for all open streams
    idle_seconds: float = 600  # a client that reads nothing for so long gives up its slot


class _Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Server:
    def __init__(self, lane_factory: LocalLaneFactory, caps: Caps, token: str, workers: int = 1, tag: str = "") -> None:
        plan = with_uncounted_infos(lane_factory.plan, lane_factory.sources)
        lane_factory = dataclasses.replace(lane_factory, plan=plan)
        self._caps = caps
        self._token = token
        self.mix_id = identity_of(lane_factory, tag)
        self._admission = Admission(plan, self.mix_id, caps.lanes)
        self._trial = self._admit({}, None)
        start = lane_factory.with_tables(self._trial.start.state)
        self._description = msgspec.json.encode(_description_of(plan, start, self.mix_id, caps.lanes))
        self.capacity = min(caps.streams, caps.memory // self._trial.memory)  # in streams
        self._streams: dict[int, asyncio.Task[Any] | None] = {}  # by slot
        self._reserved = 0  # bytes

        sent = SentCounters(plan.weight_schedule.names, caps.streams)
        self._metrics = Metrics(sent)
        self._workers = WorkerPool(partial(serve_streams, lane_factory=lane_factory, counters=sent), workers)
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
        runner = self._make_runner()
        await runner.setup()
        try:
            async with self._workers.running():
                await self._try_a_batch()
                url = await _listen(runner, host, port)
                try:
                    yield url
                finally:
                    await runner.cleanup()
        finally:
            self._checking.shutdown(wait=False, cancel_futures=True)

    def _make_runner(self) -> web.AppRunner:
        app = web.Application(middlewares=[self._guard], client_max_size=LARGEST_CURSOR)
        app.router.add_get("/healthz", self._health)
        app.router.add_get("/metrics", self._render_metrics)
        app.router.add_get("/v1/mix", self._describe)
        app.router.add_get("/v1/stream", self._stream, allow_head=False)
        app.router.add_post("/v1/stream", self._stream)
        app.router.add_post("/v1/batches", self._stream)
        app.on_shutdown.append(self._end_streams)
        return web.AppRunner(
            app,
            access_log=None,
            logger=_http_log,
            handler_cancellation=True,
            auto_decompress=False,
            max_line_size=_LONGEST_URL,
            shutdown_timeout=2,
        )

    async def _try_a_batch(self) -> None:
        """In a worker, so that what a dataset opens on first use is never shared by a fork."""
        trial = StreamRequest(self._trial.start, batches=1, is_compact=True, is_trial=True)
        client, unread_end = socket.socketpair()
        with client, unread_end:
            async with self._workers.stream(client.fileno(), trial) as link:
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
        """Check the token, and turn each refusal into its status."""
        try:
            if request.path != "/healthz":
                self._authorize(request)
            return await handler(request)
        except _Refusal as refusal:
            return self._refuse(refusal.status, Failure("StorageError", str(refusal)))
        except OtherMixError as error:
            return self._refuse(409, Failure("StateError", str(error)))
        except (ConfigError, StateError) as error:
            return self._refuse(400, Failure(type(error).__name__, str(error)))

    def _refuse(self, status: int, failure: Failure) -> web.Response:
        self._metrics.refused.labels(status).inc()
        return _error_response(status, failure)

    def _authorize(self, request: web.Request) -> None:
        if not is_authorized(request.headers.get("Authorization", ""), self._token):
            raise _Refusal(
                401,
                "The token is missing or wrong. Set STREAMMIX_TOKEN to the server's, or send `Authorization: Bearer`. "
                "A server without STREAMMIX_TOKEN prints at start-up which file holds its token.",
            )

    async def _health(self, _: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def _render_metrics(self, _: web.Request) -> web.Response:
        body = self._metrics.render(len(self._streams), self._reserved, self._workers.pids)
        return web.Response(body=body, content_type="text/plain; version=0.0.4", charset="utf-8")

    async def _describe(self, _: web.Request) -> web.Response:
        headers = {CHECKSUM_HEADER: xxh3_64_hexdigest(self._description)}
        return web.Response(body=self._description, headers=headers, content_type="application/json")

    async def _stream(self, request: web.Request) -> web.StreamResponse:
        with self._slot() as slot:
            cursor = await _cursor_of(request)
            admitted = await asyncio.wrap_future(self._checking.submit(self._admit, dict(request.query), cursor))
            if request.path == "/v1/batches" and admitted.has_earlier_format:
                raise StateError("This RemoteMix is of an earlier release than its server. Upgrade streammix there.")
            with self._reservation(admitted.memory):
                return await self._send(request, admitted, slot)

    def _admit(self, query: dict[str, str], cursor: bytes | None) -> Admitted:
        admitted = self._admission.admit(query, cursor)
        if admitted.memory > self._caps.memory:
            raise ConfigError(
                f"One stream takes {admitted.memory:,} bytes, but the server has {self._caps.memory:,} for all. Raise "
                "--max-memory, or lower the mix's buffer."
            )
        return admitted

    @contextmanager
    def _slot(self) -> Iterator[int]:
        if len(self._streams) >= self._caps.streams:
            raise _Refusal(503, f"All {self._caps.streams} streams are taken. Add a replica, or raise --max-streams.")
        slot = next(slot for slot in count() if slot not in self._streams)
        self._streams[slot] = asyncio.current_task()
        try:
            yield slot
        finally:
            del self._streams[slot]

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

    async def _send(self, request: web.Request, admitted: Admitted, slot: int) -> web.StreamResponse:
        """Hand the client's socket to a worker, which writes the body, and wait until it is done."""
        for_worker = StreamRequest(
            admitted.start,
            admitted.batches,
            is_compact=request.path == "/v1/batches",
            is_chunked=request.version >= HttpVersion11,
            slot=slot,
            idle_seconds=self._caps.idle_seconds,
        )
        response = _stream_response(for_worker.is_compact)
        transport = request.transport
        if transport is None:  # the client has left
            return response

        with suppress(OSError), transport.get_extra_info("socket").dup() as client:
            async with self._workers.stream(client.fileno(), for_worker) as link:
                finished = None
                try:
                    finished = await self._follow(request, response, link, admitted.start.lane)
                finally:
                    # Without HTTP's last chunk, no reader takes a stream that was cut short for a whole one.
                    if finished is None:
                        with suppress(OSError):
                            client.shutdown(socket.SHUT_RDWR)
                        transport.abort()
                    await _end_despite_cancellation(link)
                if finished is None:
                    return response
                return finished
        transport.abort()
        return response

    async def _follow(
        self, request: web.Request, response: web.StreamResponse, link: Link, lane: int
    ) -> web.StreamResponse | None:
        """Send the headers, and read the worker's reports. Returns None if the stream was cut short."""
        # The status waits for the first batch if that is quick, so that an early failure can be a 500.
        with suppress(TimeoutError):
            async with asyncio.timeout(HEARTBEAT_SECONDS):
                report = await link.report()
            if report is None:
                return None
            if report.failure:
                self._log_failure(report.failure, lane)
                return _error_response(500, report.failure)

        if request.transport:
            request.transport.set_write_buffer_limits(0)  # so that draining leaves no byte of the headers behind
        await response.prepare(request)
        await request.writer.drain()
        link.let_begin()
        while report := await link.report():
            if report.failure:
                self._log_failure(report.failure, lane)
            if report.is_whole:
                return response
        return None

    def _log_failure(self, failure: Failure, lane: int) -> None:
        self._metrics.failed.inc()
        log.error("Lane %d failed: %s", lane, failure.message)


def _description_of(plan: MixPlan, start: State, mix_id: str, max_lanes: int) -> Description:
    schedule = plan.weight_schedule
    counts = {}
    for step, shares in zip(schedule.steps, schedule.shares, strict=True):
        counts[step] = dict(zip(schedule.names, map(_as_count, shares), strict=True))
    tables = {name: (start.sources[name].layout, text) for name, text in start.tables.items()}
    return Description(FORMAT, mix_id, counts, plan.epoch_length(Topology()), max_lanes, plan, tables)


def _as_count(share: int) -> float:
    """A whole count stays an integer, so that JSON shows no fraction."""
    if share % ONE:
        return share / ONE
    return share // ONE


async def _listen(runner: web.AppRunner, host: str, port: int) -> str:
    """Returns the URL, with the port that was taken."""
    try:
        await web.TCPSite(runner, host, port).start()
    except OSError as error:
        raise ConfigError(
            f"Cannot listen on {host!r}, port {port} ({error.strerror}). Choose another --host or --port."
        ) from None
    is_ipv6 = ":" in host
    if is_ipv6:
        host = f"[{host}]"
    return f"http://{host}:{runner.addresses[0][1]}"


async def _end_despite_cancellation(link: Link) -> None:
    """A stream's slot and memory stay taken until its threads have let go, even if the client leaves meanwhile."""
    ending = asyncio.ensure_future(link.end())
    while not ending.done():
        with suppress(asyncio.CancelledError):
            await asyncio.shield(ending)


async def _cursor_of(request: web.Request) -> bytes | None:
    if request.method == "GET":
        if "cursor" not in request.query:
            return None
        return request.query["cursor"].encode(errors="replace")
    if "cursor" in request.query:
        raise ConfigError("A POST carries its cursor as its body. Leave cursor= out.")
    try:
        return await asyncio.wait_for(request.read(), _BODY_SECONDS)
    except web.HTTPRequestEntityTooLarge:
        raise _Refusal(413, f"A cursor has at most {LARGEST_CURSOR:,} bytes.") from None
    except TimeoutError:
        raise _Refusal(408, f"The cursor did not arrive within {_BODY_SECONDS} s.") from None


def _stream_response(is_compact: bool) -> web.StreamResponse:
    headers = {
        "Content-Type": compact.CONTENT_TYPE if is_compact else tar.CONTENT_TYPE,
        "Cache-Control": "no-store",
        "X-Accel-Buffering": "no",  # or nginx would spool an endless answer to its disk
    }
    return web.StreamResponse(headers=headers)


def _error_response(status: int, failure: Failure) -> web.Response:
    body = msgspec.json.encode(failure)
    return web.Response(status=status, headers=_REFUSAL_HEADERS.get(status), body=body, content_type="application/json")
