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

from streammix.service.sending import SIZE_BYTES, Order, Report

Work = Callable[[socket.socket], None]

_WATCH_SECONDS = 0.25
_LONGEST_REPORT = 1 << 24

log = logging.getLogger("streammix")


class Link:
    """To the threads that make one stream."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    async def report(self) -> Report | None:
        """None once the worker has let go of the stream, or has died."""
        with suppress(ConnectionError, asyncio.IncompleteReadError):
            return msgspec.json.decode(await self._reader.readuntil(), type=Report)
        return None

    def let_begin(self) -> None:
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
    """A process, or without `kept` a thread of this one."""

    def __init__(self, work: Work, kept: set[int] | None) -> None:
        self.channel, theirs = socket.socketpair()
        self.streams, self.links = 0, set[Link]()
        self.process = None
        if kept is None:
            threading.Thread(target=work, args=[theirs], name="streammix-worker", daemon=True).start()
            return
        # By fork, so that every worker has the very mix that the id was made from, and a replacement starts at once.
        self.process = multiprocessing.get_context("fork").Process(target=_work_alone, args=[work, theirs, kept])
        with theirs:
            self.process.start()
        self.channel.setblocking(False)

    def stop(self) -> None:
        self.channel.close()
        for link in self.links:
            link.cut()
        if self.process:
            self.process.kill()
            self.process.join()


def _work_alone(work: Work, channel: socket.socket, kept: set[int]) -> None:
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and the server ends its workers
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    # Held here, the port and other workers' streams would never close. Their objects still own the numbers.
    with open(os.devnull) as nothing:
        for descriptor in _open_descriptors() - kept - {channel.fileno(), nothing.fileno()}:
            os.dup2(nothing.fileno(), descriptor, inheritable=False)
    torch.set_num_threads(1)  # as in a DataLoader's workers; OpenMP's threads do not outlive a fork
    work(channel)
    os._exit(0)  # without waiting for a thread that is stuck in a user's stage


def _open_descriptors() -> set[int]:
    return {int(name) for name in os.listdir("/dev/fd") if os.path.exists(f"/dev/fd/{name}")}


class Workers:
    """Make it before the event loop, whose files the workers must not keep."""

    def __init__(self, work: Work, count: int) -> None:
        self._work, self._count = work, count
        self._kept = _open_descriptors() if count > 1 else None
        self._all: list[_Worker] = []

    @property
    def pids(self) -> list[int]:
        return [worker.process.pid for worker in self._all if worker.process and worker.process.pid]

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async def watch() -> None:
            while self._count > 1:
                await asyncio.sleep(_WATCH_SECONDS)
                self._replace_dead()

        watching = asyncio.create_task(watch())
        try:
            self._all += (_Worker(self._work, self._kept) for _ in range(self._count))
            yield
        finally:
            watching.cancel()
            for worker in self._all:
                worker.stop()

    def _replace_dead(self) -> None:
        for place, worker in enumerate(self._all):
            if worker.process and (status := worker.process.exitcode) is not None:
                worker.stop()
                try:
                    self._all[place] = _Worker(self._work, self._kept)
                    log.warning("Worker %d ended with status %d, and is replaced.", worker.process.pid, status)
                except OSError as error:
                    log.warning("Worker %d cannot be replaced yet (%s).", worker.process.pid, error.strerror)

    @asynccontextmanager
    async def stream(self, client: int, order: Order) -> AsyncIterator[Link]:
        """Hands a socket's descriptor to the worker with the fewest streams. Raises OSError if that has just died."""
        self._replace_dead()
        worker = min(self._all, key=lambda worker: worker.streams)
        ours, theirs = socket.socketpair()
        worker.streams += 1
        try:
            with theirs:
                socket.send_fds(worker.channel, [b"\0"], [client, theirs.fileno()])
            reader, writer = await asyncio.open_connection(sock=ours, limit=_LONGEST_REPORT)
            worker.links.add(link := Link(reader, writer))
            try:
                text = msgspec.json.encode(order)
                writer.write(len(text).to_bytes(SIZE_BYTES) + text)
                yield link
            finally:
                worker.links.remove(link)
                link.cut()
        except OSError:
            ours.close()
            raise
        finally:
            worker.streams -= 1
