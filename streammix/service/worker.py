"""A worker: it makes the batches of the streams that the server hands it, and writes them to their clients.

Each stream comes as two sockets: the client's, and a *link* to the server. On the link:

1. The server sends a `StreamRequest`, after its size.
2. The worker sends a `Report`, as a line, once the first batch is ready or has failed.
3. The server sends HTTP's headers to the client, and then one byte. It may do so before step 2.
4. The worker sends the body, and a `Report` if that fails or is whole. It closes the link once it has let go of all.
"""

import logging
import math
import os
import socket
import threading
import time
from bisect import bisect_right
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing, suppress
from functools import partial
from itertools import accumulate

import msgspec

from streammix.errors import SampleError, StreamMixError
from streammix.runtime.local_lane import LocalLaneFactory
from streammix.service import compact, tar
from streammix.service.lane_output import EncodedBatch, open_lane
from streammix.service.metrics import SentCounters
from streammix.service.protocol import Failure, Start
from streammix.service.values import Segments
from streammix.storage.files import printable

HEARTBEAT_SECONDS = 1.0
SIZE_BYTES = 4
_SEGMENTS_AT_ONCE = os.sysconf("SC_IOV_MAX")

log = logging.getLogger("streammix")

_NextBatch = Future[EncodedBatch | None]  # None at the lane's end


class StreamRequest(msgspec.Struct, frozen=True):
    start: Start
    batches: int | None  # None for no end
    is_compact: bool
    is_chunked: bool = False  # not for HTTP/1.0
    slot: int = 0  # among the open streams
    idle_seconds: float = 0
    is_trial: bool = False  # there is no client, and step 3 never comes


class Report(msgspec.Struct, frozen=True):
    failure: Failure | None = None
    is_whole: bool = False


def serve_streams(channel: socket.socket, lane_factory: LocalLaneFactory, counters: SentCounters) -> None:
    """Start a thread for each stream that comes through `channel`, until the server closes it."""

    def serve(client: socket.socket, link: socket.socket) -> None:
        # A cut or a timeout loses nothing, since the client has its cursor.
        with link, client, suppress(OSError, msgspec.DecodeError):
            size = int.from_bytes(link.recv(SIZE_BYTES, socket.MSG_WAITALL))
            request = msgspec.json.decode(link.recv(size, socket.MSG_WAITALL), type=StreamRequest)
            _Stream(request, client, link, counters).send(lane_factory)

    with channel, suppress(ConnectionError):
        while True:
            message, descriptors, _, _ = socket.recv_fds(channel, 1, 2)
            if not message:
                return
            for descriptor in descriptors:
                os.set_inheritable(descriptor, False)
            sockets = [socket.socket(fileno=descriptor) for descriptor in descriptors]
            if len(sockets) == 2:  # fewer where this process is out of descriptors, and the client tries again
                threading.Thread(target=serve, args=sockets, name="streammix-send", daemon=True).start()
            del sockets  # which closes a lone one


class _Stream:
    def __init__(
        self, request: StreamRequest, client: socket.socket, link: socket.socket, counters: SentCounters
    ) -> None:
        self._request = request
        self._client = client
        self._link = link
        self._counters = counters
        self._output = compact if request.is_compact else tar
        self._has_begun = False

    def send(self, lane_factory: LocalLaneFactory) -> None:
        run, batches = open_lane(lane_factory, self._request.start, self._request.is_compact)
        with closing(batches), ThreadPoolExecutor(1, "streammix-stream") as thread:
            try:
                is_whole = self._send_batches(partial(thread.submit, partial(next, batches, None)))
                if is_whole:
                    self._write(self._output.END)
                    self._report(Report(is_whole=True))
            finally:
                run.cancel()

    def _send_batches(self, start_next: Callable[[], _NextBatch]) -> bool:
        """One batch is made while the one before it is sent, and no more. False if one has failed."""
        left = math.inf if self._request.batches is None else self._request.batches
        if not left:
            self._report(Report())
            return True

        pending = start_next()
        while left:
            self._send_heartbeats_until_done(pending)
            error = pending.exception()
            if error is not None:
                failure = _failure_of(error)
                self._report(Report(failure))
                self._write(self._output.write_failure(failure))
                return False
            if not self._has_begun:
                self._report(Report())

            batch = pending.result()
            if batch is None:
                break
            left -= 1
            if left:
                pending = start_next()
            self._write(batch.segments, batch.counts)
            del batch
        return True

    def _send_heartbeats_until_done(self, pending: _NextBatch) -> None:
        if self._request.is_trial:
            wait([pending])
        while not wait([pending], HEARTBEAT_SECONDS).done:
            self._write(self._output.WAIT)

    def _report(self, report: Report) -> None:
        self._link.sendall(msgspec.json.encode(report) + b"\n")

    def _write(self, segments: Segments, counts: dict[str, int] | None = None) -> None:
        """Write to the client. `counts` is given for a batch."""
        if not self._has_begun:
            headers_are_sent = self._link.recv(1)
            if not headers_are_sent:
                raise ConnectionResetError
            self._has_begun = True
        size = sum(map(len, segments))
        if self._request.is_chunked:
            segments = [b"%x\r\n" % size, *segments, b"\r\n"]
        _send_all(self._client, segments, self._request.idle_seconds)
        self._counters.add(self._request.slot, size, counts)


def _send_all(client: socket.socket, segments: Segments, seconds: float) -> None:
    """Send the segments from where they lie. Through aiohttp, each payload would be copied three more times."""
    deadline = time.monotonic() + seconds
    offsets = [0, *accumulate(map(len, segments))]
    sent = 0
    while sent < offsets[-1]:
        first = bisect_right(offsets, sent) - 1
        rest_of_first = memoryview(segments[first])[sent - offsets[first] :]
        client.settimeout(max(0.001, deadline - time.monotonic()))
        sent += client.sendmsg([rest_of_first, *segments[first + 1 : first + _SEGMENTS_AT_ONCE]])


def _failure_of(error: BaseException) -> Failure:
    if not isinstance(error, StreamMixError):
        log.error("A batch could not be made.", exc_info=error)
        return Failure("StreamMixError", f"The server failed with {type(error).__name__}. Its log tells more.")
    sample = None
    if isinstance(error, SampleError) and error.key is not None:
        url = error.url
        if url:
            url = printable(url)
        sample = url, printable(str(error.key)), error.source
    return Failure(_public_name(type(error)), printable(str(error)), sample)


def _public_name(kind: type) -> str:
    """That of its nearest base class in `streammix.errors`."""
    return next(base.__name__ for base in kind.__mro__ if base.__module__ == StreamMixError.__module__)
