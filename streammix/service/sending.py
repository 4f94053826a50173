"""A worker: it makes the batches of the streams that the server hands it, and writes them to their clients.

Each stream comes as two sockets: the client's, and a *link* to the server.

1. The server sends an `Order`, after its size.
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
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing, suppress
from itertools import accumulate

import msgspec

from streammix.errors import SampleError, StreamMixError
from streammix.runtime.local_lane import LocalLaneFactory
from streammix.service import compact, tar
from streammix.service.metrics import Counts
from streammix.service.outlet import Written, outlet
from streammix.service.protocol import Failure, Start
from streammix.service.values import Pieces
from streammix.storage.files import printable

HEARTBEAT_SECONDS = 1.0
SIZE_BYTES = 4
_PIECES_AT_ONCE = os.sysconf("SC_IOV_MAX")

log = logging.getLogger("streammix")


class Order(msgspec.Struct, frozen=True):
    start: Start
    batches: int | None
    is_compact: bool
    is_chunked: bool = False  # not for HTTP/1.0
    place: int = 0  # among the open streams
    idle_seconds: float = 0
    is_trial: bool = False  # there is no client, and step 3 never comes


class Report(msgspec.Struct, frozen=True):
    failure: Failure | None = None
    is_whole: bool = False


def work(channel: socket.socket, lane_factory: LocalLaneFactory, counts: Counts) -> None:
    """Until the server closes the channel."""

    def serve(client: socket.socket, link: socket.socket) -> None:
        # After a cut or a timeout, the client has its cursor.
        with link, client, suppress(OSError, msgspec.DecodeError):
            size = int.from_bytes(link.recv(SIZE_BYTES, socket.MSG_WAITALL))
            order = msgspec.json.decode(link.recv(size, socket.MSG_WAITALL), type=Order)
            _Stream(order, client, link, counts).send(lane_factory)

    with channel, suppress(ConnectionError):
        while (message := socket.recv_fds(channel, 1, 2))[0]:
            for descriptor in message[1]:
                os.set_inheritable(descriptor, False)
            ends = [socket.socket(fileno=descriptor) for descriptor in message[1]]
            if len(ends) == 2:  # fewer where this process is out of descriptors, and the client tries again
                threading.Thread(target=serve, args=ends, name="streammix-send", daemon=True).start()
            del ends


class _Stream:
    def __init__(self, order: Order, client: socket.socket, link: socket.socket, counts: Counts) -> None:
        self._order, self._client, self._link, self._counts = order, client, link, counts
        self._form = compact if order.is_compact else tar
        self._has_begun = False

    def send(self, lane_factory: LocalLaneFactory) -> None:
        """One batch is made while the one before it is sent, and no more."""
        order = self._order
        run, batches = outlet(lane_factory, order.start, order.is_compact)
        left = math.inf if order.batches is None else order.batches
        with closing(batches), ThreadPoolExecutor(1, "streammix-stream") as maker:
            try:
                making = maker.submit(next, batches, None) if left else None
                if not making:
                    self._report(Report())
                while making and (made := self._await(making)):
                    making = maker.submit(next, batches, None) if (left := left - 1) else None
                    self._write(*made)
                    del made
                if not (making and making.exception()):
                    self._write(self._form.END)
                    self._report(Report(is_whole=True))
            finally:
                run.cancel()

    def _await(self, making: Future[Written | None]) -> Written | None:
        while not wait([making], None if self._order.is_trial else HEARTBEAT_SECONDS).done:
            self._write(self._form.WAIT)
        if error := making.exception():
            self._report(Report(failure := _failure(error)))
            self._write(self._form.write_failure(failure))
            return None
        if not self._has_begun:
            self._report(Report())
        return making.result()

    def _report(self, report: Report) -> None:
        self._link.sendall(msgspec.json.encode(report) + b"\n")

    def _write(self, pieces: Pieces, samples: dict[str, int] | None = None) -> None:
        """From the pieces as they lie. Through aiohttp, each payload would be copied three more times."""
        if not self._has_begun and not self._link.recv(1):
            raise ConnectionResetError
        self._has_begun = True
        size, deadline = sum(map(len, pieces)), time.monotonic() + self._order.idle_seconds
        if self._order.is_chunked:
            pieces = [b"%x\r\n" % size, *pieces, b"\r\n"]
        edges, sent = [0, *accumulate(map(len, pieces))], 0
        while sent < edges[-1]:
            first = bisect_right(edges, sent) - 1
            rest = memoryview(pieces[first])[sent - edges[first] :]
            self._client.settimeout(max(0.001, deadline - time.monotonic()))
            sent += self._client.sendmsg([rest, *pieces[first + 1 : first + _PIECES_AT_ONCE]])
        self._counts.add(self._order.place, size, samples)


def _failure(error: BaseException) -> Failure:
    if not isinstance(error, StreamMixError):
        log.error("A batch could not be made.", exc_info=error)
        return Failure("StreamMixError", f"The server failed with {type(error).__name__}. Its log tells more.")
    sample = None
    if isinstance(error, SampleError) and error.key is not None:
        sample = error.url and printable(error.url), printable(str(error.key)), error.source
    return Failure(_public_name(type(error)), printable(str(error)), sample)


def _public_name(kind: type) -> str:
    return next(base.__name__ for base in kind.__mro__ if base.__module__ == StreamMixError.__module__)
