"""Answer an admitted request: the server sends the headers, and a worker sends the body."""

import asyncio
import logging
import socket
from contextlib import suppress

from aiohttp import web
from aiohttp.http import HttpVersion11

from streammix.service import compact, tar
from streammix.service.admission import Admitted
from streammix.service.metrics import Metrics
from streammix.service.protocol import Failure
from streammix.service.refusals import error_response
from streammix.service.worker import HEARTBEAT_SECONDS, StreamRequest
from streammix.service.worker_pool import Link, WorkerPool

log = logging.getLogger("streammix")


class Sender:
    def __init__(self, workers: WorkerPool, metrics: Metrics, idle_seconds: float) -> None:
        self._workers = workers
        self._metrics = metrics
        self._idle_seconds = idle_seconds

    async def send(self, request: web.Request, admitted: Admitted, slot: int) -> web.StreamResponse:
        """Hand the client's socket to a worker, which writes the body, and wait until it is done."""
        for_worker = StreamRequest(
            admitted.start,
            admitted.batches,
            is_compact=request.path == "/v1/batches",
            is_chunked=request.version >= HttpVersion11,
            slot=slot,
            idle_seconds=self._idle_seconds,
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
                return error_response(500, report.failure)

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


def _stream_response(is_compact: bool) -> web.StreamResponse:
    headers = {
        "Content-Type": compact.CONTENT_TYPE if is_compact else tar.CONTENT_TYPE,
        "Cache-Control": "no-store",
        "X-Accel-Buffering": "no",  # or nginx would spool an endless answer to its disk
    }
    return web.StreamResponse(headers=headers)


async def _end_despite_cancellation(link: Link) -> None:
    """A stream's slot and memory stay taken until its threads have let go, even if the client leaves meanwhile."""
    ending = asyncio.ensure_future(link.end())
    while not ending.done():
        with suppress(asyncio.CancelledError):
            await asyncio.shield(ending)
