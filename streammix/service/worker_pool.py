"""The server's side of its workers: start them, hand each stream to one, and replace those that die."""

import asyncio
import logging
import multiprocessing
import os
import signal
import socket
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

import msgspec
import torch

from streammix.service.worker import SIZE_BYTES, Report, StreamRequest

Work = Callable[[socket.socket], None]

_WATCH_SECONDS = 0.25
_LONGEST_REPORT = 1 << 24

log = logging.getLogger("streammix")


class Link:
    """The server's end of the link to one stream's threads. worker.py tells what is said on it."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    async def report(self) -> Report | None:
        """None once the worker has let go of the stream, or has died."""
        with suppress(ConnectionError, asyncio.IncompleteReadError):
            return msgspec.json.decode(await self._reader.readuntil(), type=Report)
        return None

    def let_begin(self) -> None:
        """Tell the worker that the headers are sent."""
        self._writer.write(b"\n")

    async def end(self) -> None:
        """Returns once the worker has let go."""
        with suppress(OSError):
            self._writer.write_eof()
        while await self.report():
            pass

    def cut(self) -> None:
        self._writer.transport.abort()


class _Worker:
    """A process that keeps only `kept_descriptors` open or, if that is None, a thread of this process."""

    def __init__(self, work: Work, kept_descriptors: set[int] | None) -> None:
        self.channel, their_end = socket.socketpair()
        self.streams = 0  # also those whose link is not open yet
        self.links: set[Link] = set()
        self.process = None
        if kept_descriptors is None:
            threading.Thread(target=work, args=[their_end], name="streammix-worker", daemon=True).start()
            return
        # By fork, so that every worker has the very mix that the id was made from, and a replacement starts at once.
        fork = multiprocessing.get_context("fork")
        self.process = fork.Process(target=_work_in_process, args=[work, their_end, kept_descriptors])
        with their_end:
            self.process.start()
        self.channel.setblocking(False)

    def stop(self) -> None:
        self.channel.close()
        for link in self.links:
            link.cut()
        if self.process:
            self.process.kill()
            self.process.join()


def _work_in_process(work: Work, channel: socket.socket, kept_descriptors: set[int]) -> None:
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and the server ends its workers
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    # If this process held the port and other workers' streams, they would never close. It points them at /dev/null
    # instead of closing them, since the inherited socket objects still own their numbers.
    with open(os.devnull) as null:
        for descriptor in _open_descriptors() - kept_descriptors - {channel.fileno(), null.fileno()}:
            os.dup2(null.fileno(), descriptor, inheritable=False)
    torch.set_num_threads(1)  # as in a DataLoader's workers; OpenMP's threads do not outlive a fork
    work(channel)
    os._exit(0)  # without waiting for a thread that is stuck in a user's stage


def _open_descriptors() -> set[int]:
    return {int(name) for name in os.listdir("/dev/fd") if os.path.exists(f"/dev/fd/{name}")}


class WorkerPool:
    """Make it before the event loop, whose files the workers must not keep. A single worker is a thread."""

    def __init__(self, work: Work, count: int) -> None:
        self._work = work
        self._count = count
        self._workers: list[_Worker] = []
        self._kept_descriptors = None
        if count > 1:
            self._kept_descriptors = _open_descriptors()

    @property
    def pids(self) -> list[int]:
        return [worker.process.pid for worker in self._workers if worker.process and worker.process.pid]

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        watching = asyncio.create_task(self._watch())
        try:
            for _ in range(self._count):
                self._workers.append(_Worker(self._work, self._kept_descriptors))
            yield
        finally:
            watching.cancel()
            for worker in self._workers:
                worker.stop()

    async def _watch(self) -> None:
        while self._count > 1:
            await asyncio.sleep(_WATCH_SECONDS)
            self._replace_dead()

    def _replace_dead(self) -> None:
        for number, worker in enumerate(self._workers):
            process = worker.process
            if process is None or process.exitcode is None:
                continue
            worker.stop()
            try:
                self._workers[number] = _Worker(self._work, self._kept_descriptors)
                log.warning("Worker %d ended with status %d, and is replaced.", process.pid, process.exitcode)
            except OSError as error:
                log.warning("Worker %d cannot be replaced yet (%s).", process.pid, error.strerror)

    @asynccontextmanager
    async def stream(self, client: int, request: StreamRequest) -> AsyncIterator[Link]:
        """Hands a socket's descriptor to the worker with the fewest streams. Raises OSError if that has just died."""
        self._replace_dead()
        worker = min(self._workers, key=lambda worker: worker.streams)
        our_end, their_end = socket.socketpair()
        worker.streams += 1
        try:
            with their_end:
                socket.send_fds(worker.channel, [b"\0"], [client, their_end.fileno()])
            reader, writer = await asyncio.open_connection(sock=our_end, limit=_LONGEST_REPORT)
            link = Link(reader, writer)
            worker.links.add(link)
            try:
                encoded = msgspec.json.encode(request)
                writer.write(len(encoded).to_bytes(SIZE_BYTES) + encoded)
                yield link
            finally:
                worker.links.remove(link)
                link.cut()
        except OSError:
            our_end.close()
            raise
        finally:
            worker.streams -= 1
