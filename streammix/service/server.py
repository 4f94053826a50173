"""The HTTP server. It admits streams and hands them to its workers, and keeps nothing of a client but a connection."""

import asyncio
import dataclasses
import gc
import logging
import signal
import socket
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial

import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError
from xxhash import xxh3_64_hexdigest

from streammix.checkpoint.state import State
from streammix.errors import ConfigError, StateError, StreamMixError
from streammix.mixing.quota import ONE
from streammix.plan import MixPlan, Topology
from streammix.runtime.local_lane import LocalLaneFactory
from streammix.runtime.source_infos import with_uncounted_infos
from streammix.service.access import is_authorized
from streammix.service.admission import Admission, Admitted, OtherMixError
from streammix.service.capacity import Caps, OpenStreams
from streammix.service.identity import identity_of
from streammix.service.metrics import Metrics, SentCounters
from streammix.service.protocol import CHECKSUM_HEADER, FORMAT, LARGEST_CURSOR, Description, Failure
from streammix.service.refusals import Refusal, error_response
from streammix.service.sending import Sender
from streammix.service.worker import StreamRequest, serve_streams
from streammix.service.worker_pool import WorkerPool
from streammix.storage.arena import keep_freed_batches

_LONGEST_URL = 32 << 10
_BODY_SECONDS = 30

_http_log = logging.getLogger("streammix.http")


def _is_safe_to_log(record: logging.LogRecord) -> bool:
    """A malformed request gets its 400. aiohttp would also log its bytes, which may hold the token."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))


_http_log.addFilter(_is_safe_to_log)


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
        self._streams = OpenStreams(caps)

        sent = SentCounters(plan.weight_schedule.names, caps.streams)
        self._metrics = Metrics(sent)
        self._workers = WorkerPool(partial(serve_streams, lane_factory=lane_factory, counters=sent), workers)
        self._sender = Sender(self._workers, self._metrics, caps.idle_seconds)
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
        self._streams.cancel()

    @web.middleware
    async def _guard(
        self, request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
    ) -> web.StreamResponse:
        """Check the token, and turn each refusal into its status."""
        try:
            if request.path != "/healthz":
                self._authorize(request)
            return await handler(request)
        except Refusal as refusal:
            return self._refuse(refusal.status, Failure("StorageError", str(refusal)))
        except OtherMixError as error:
            return self._refuse(409, Failure("StateError", str(error)))
        except (ConfigError, StateError) as error:
            return self._refuse(400, Failure(type(error).__name__, str(error)))

    def _refuse(self, status: int, failure: Failure) -> web.Response:
        self._metrics.refused.labels(status).inc()
        return error_response(status, failure)

    def _authorize(self, request: web.Request) -> None:
        if not is_authorized(request.headers.get("Authorization", ""), self._token):
            raise Refusal(
                401,
                "The token is missing or wrong. Set STREAMMIX_TOKEN to the server's, or send `Authorization: Bearer`. "
                "A server without STREAMMIX_TOKEN prints at start-up which file holds its token.",
            )

    async def _health(self, _: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def _render_metrics(self, _: web.Request) -> web.Response:
        body = self._metrics.render(len(self._streams), self._streams.reserved, self._workers.pids)
        return web.Response(body=body, content_type="text/plain; version=0.0.4", charset="utf-8")

    async def _describe(self, _: web.Request) -> web.Response:
        headers = {CHECKSUM_HEADER: xxh3_64_hexdigest(self._description)}
        return web.Response(body=self._description, headers=headers, content_type="application/json")

    async def _stream(self, request: web.Request) -> web.StreamResponse:
        with self._streams.slot() as slot:
            cursor = await _cursor_of(request)
            admitted = await asyncio.wrap_future(self._checking.submit(self._admit, dict(request.query), cursor))
            if request.path == "/v1/batches" and admitted.has_earlier_format:
                raise StateError("This RemoteMix is of an earlier release than its server. Upgrade streammix there.")
            with self._streams.reservation(admitted.memory):
                return await self._sender.send(request, admitted, slot)

    def _admit(self, query: dict[str, str], cursor: bytes | None) -> Admitted:
        admitted = self._admission.admit(query, cursor)
        if admitted.memory > self._caps.memory:
            raise ConfigError(
                f"One stream takes {admitted.memory:,} bytes, but the server has {self._caps.memory:,} for all. Raise "
                "--max-memory, or lower the mix's buffer."
            )
        return admitted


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
        raise Refusal(413, f"A cursor has at most {LARGEST_CURSOR:,} bytes.") from None
    except TimeoutError:
        raise Refusal(408, f"The cursor did not arrive within {_BODY_SECONDS} s.") from None
