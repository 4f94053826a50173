"""The HTTP server. It keeps nothing of a client beyond an open connection."""

import asyncio
import gc
import logging
import math
import signal
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing, contextmanager
from typing import Any, NamedTuple

import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError

from streammix.errors import ConfigError, SampleError, StateError, StreamMixError
from streammix.plan.blueprint import Topology
from streammix.plan.quota import ONE
from streammix.readers.crew import Crew
from streammix.run.lane import LocalSupply
from streammix.service import wire
from streammix.service.access import check_host, is_authorized, names_loopback
from streammix.service.admission import Admission, Admitted, OtherMixError
from streammix.service.body import Body
from streammix.service.identity import identity_of
from streammix.service.metrics import Metrics
from streammix.service.outlet import Written, outlet
from streammix.service.protocol import LARGEST_CURSOR, Description, Failure
from streammix.storage.arena import keep_freed_batches
from streammix.storage.files import printable

_LONGEST_URL = 32 << 10
_BODY_SECONDS = 30
_HEARTBEAT_SECONDS = 1.0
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
    """Refuses a mix that it cannot serve, at the cost of one trial batch."""

    def __init__(self, supply: LocalSupply, caps: Caps, authorization: str | None) -> None:
        blueprint, recipe = supply.blueprint, supply.blueprint.recipe
        self._supply, self._caps, self._authorization = supply, caps, authorization
        self._metrics = Metrics(recipe.names)
        self.identity = identity_of(supply)
        self._admission = Admission(blueprint, self.identity, caps.lanes)
        counts = {
            step: {
                name: share / ONE if share % ONE else share // ONE
                for name, share in zip(recipe.names, shares, strict=True)
            }
            for step, shares in zip(recipe.steps, recipe.shares, strict=True)
        }
        length = blueprint.epoch_length(Topology())
        # A client of format 1 would drop what it does not know from the states that it saves.
        version = 2 if not blueprint.pad or any(one.pipeline.has("many") for one in supply.sources.values()) else 1
        self._description = msgspec.json.encode(
            Description(version, self.identity, counts, length, caps.lanes, blueprint)
        )
        trial = self._admit({}, None)
        with Crew() as crew, closing(outlet(supply, trial.start, crew)[1]) as batches:
            next(batches)
        self.room = min(caps.streams, caps.memory // trial.memory)  # in streams
        self._streams: set[asyncio.Task[Any] | None] = set()
        self._reserved = 0
        self._metrics.streams.set_function(lambda: len(self._streams))
        self._metrics.memory.set_function(lambda: self._reserved)
        self._crew = Crew()
        self._drawing = ThreadPoolExecutor(caps.streams, "streammix-stream")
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

        # The event loop gives up the interpreter at every send, and by default waits up to 5 ms to get it back.
        sys.setswitchinterval(0.0005)
        gc.freeze()  # or each full collection would go through all of torch
        keep_freed_batches()
        asyncio.run(serve())

    @asynccontextmanager
    async def listening(self, host: str, port: int) -> AsyncIterator[str]:
        """Yields the server's URL."""
        check_host(host, self._authorization)
        app = web.Application(middlewares=[self._guard], client_max_size=LARGEST_CURSOR)
        app.router.add_get("/healthz", self._health)
        app.router.add_get("/metrics", self._report)
        app.router.add_get("/v1/mix", self._describe)
        app.router.add_get("/v1/stream", self._stream, allow_head=False)
        app.router.add_post("/v1/stream", self._stream)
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
            with self._crew:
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
            for pool in (self._drawing, self._checking):
                pool.shutdown(wait=False, cancel_futures=True)

    async def _end_streams(self, _: web.Application) -> None:
        for task in filter(None, self._streams):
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
        if self._authorization is None:
            if not names_loopback(request.host):
                raise _Refusal(403, "Without STREAMMIX_TOKEN, the server answers only as localhost or 127.0.0.1.")
        elif not is_authorized(request.headers.get("Authorization", ""), self._authorization):
            raise _Refusal(401, "The token is missing or wrong. Set STREAMMIX_TOKEN, or send `Authorization: Bearer`.")

    async def _health(self, _: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def _report(self, _: web.Request) -> web.Response:
        return web.Response(body=self._metrics.render(), content_type="text/plain; version=0.0.4", charset="utf-8")

    async def _describe(self, _: web.Request) -> web.Response:
        return web.Response(body=self._description, content_type="application/json")

    async def _stream(self, request: web.Request) -> web.StreamResponse:
        with self._place():
            cursor = await _cursor_of(request)
            admitted = await asyncio.wrap_future(self._checking.submit(self._admit, dict(request.query), cursor))
            with self._reservation(admitted.memory):
                return await self._send(request, admitted)

    def _admit(self, query: dict[str, str], cursor: bytes | None) -> Admitted:
        admitted = self._admission.admit(query, cursor)
        if admitted.memory > self._caps.memory:
            raise ConfigError(
                f"One stream takes {admitted.memory:,} bytes, but the server has {self._caps.memory:,} for all. Raise "
                "--max-memory, or lower the mix's buffer."
            )
        return admitted

    @contextmanager
    def _place(self) -> Iterator[None]:
        if len(self._streams) >= self._caps.streams:
            raise _Refusal(503, f"All {self._caps.streams} streams are taken. Add a replica, or raise --max-streams.")
        self._streams.add(task := asyncio.current_task())
        try:
            yield
        finally:
            self._streams.remove(task)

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

    async def _send(self, request: web.Request, admitted: Admitted) -> web.StreamResponse:
        # The last header keeps nginx from spooling an endless answer to its disk.
        headers = {"Content-Type": "application/x-tar", "Cache-Control": "no-store", "X-Accel-Buffering": "no"}
        response, (run, batches) = web.StreamResponse(headers=headers), outlet(self._supply, admitted.start, self._crew)
        whole, left = False, math.inf if admitted.batches is None else admitted.batches
        body: Body | None = None

        def begin() -> asyncio.Future[Written | None] | None:
            return asyncio.wrap_future(self._drawing.submit(next, batches, None)) if left else None

        async def write(pieces: wire.Pieces) -> None:
            """Waits for the client to read, so the server is never more than one batch ahead of the socket."""
            nonlocal body
            async with asyncio.timeout(self._caps.idle_seconds):
                body = body or await Body.begin(request, response)
                self._metrics.sent.inc(await body.send(pieces))

        making = begin()
        try:
            while making:
                # The status waits for the first batch if that is quick, so that an early failure can be a 500.
                while not (await asyncio.wait([making], timeout=_HEARTBEAT_SECONDS))[0]:
                    await write(wire.write_wait())
                if error := making.exception():
                    failure = self._failure(error, admitted)
                    if not response.prepared:
                        whole = True
                        return _answer(500, failure)
                    await write(wire.write_failure(failure))
                    return response
                if (made := making.result()) is None:
                    break
                (pieces, counts), left = made, left - 1
                making = begin()
                await write(pieces)
                del pieces, made
                self._metrics.batches.inc()
                for name, samples in counts.items():
                    self._metrics.samples.labels(name).inc(samples)
            await write([wire.END])
            whole = True
        except (ConnectionError, TimeoutError):
            pass  # the client has its cursor
        finally:
            # Without HTTP's last chunk, no reader takes a stream that was cut short for a whole one.
            if not whole and request.transport:
                request.transport.abort()
            if body:
                body.close()
            run.cancel()
            if making:  # its place and memory stay taken until its thread has let go
                await asyncio.gather(making, return_exceptions=True)
            batches.close()
        return response

    def _failure(self, error: BaseException, admitted: Admitted) -> Failure:
        self._metrics.failed.inc()
        ours = isinstance(error, StreamMixError)
        log.error("Lane %d failed: %s", admitted.start.lane, printable(str(error)), exc_info=None if ours else error)
        if ours:
            sample = (
                (error.url, printable(str(error.key)), error.source)
                if isinstance(error, SampleError) and error.key is not None
                else None
            )
            return Failure(type(error).__name__, printable(str(error)), sample)
        return Failure("StreamMixError", f"The server failed with {type(error).__name__}. Its log tells more.")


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
