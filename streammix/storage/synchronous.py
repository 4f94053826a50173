"""Back ends for fsspec's synchronous filesystems, such as FTP, SFTP and HDFS."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from streammix.storage.backends import Backend
from streammix.storage.filesystems import with_own_connection

T = TypeVar("T")

_MOST_CONNECTIONS = 4  # servers of FTP and SSH allow few


class Synchronous(Backend):
    """Each call runs on a thread of its own, which is left behind if the call never returns."""

    may_hedge = False

    async def _info(self, url: str) -> Any:
        return await self._call_on_thread(lambda fs: fs.info(url))

    async def _entries(self, folder: str) -> Any:
        return await self._call_on_thread(lambda fs: fs.ls(folder, detail=True))

    async def _read(self, url: str, start: int, stop: int) -> Any:
        def read(fs: Any) -> Any:
            with fs.open(url, "rb", cache_type="none") as opened:
                opened.seek(start)
                return opened.read(stop - start)

        return await self._call_on_thread(read)

    async def _call_on_thread(self, work: Callable[[Any], T]) -> T:
        result: Future[T] = Future()

        def run() -> None:
            if result.set_running_or_notify_cancel():
                try:
                    result.set_result(self._call(work))
                except Exception as error:
                    result.set_exception(error)

        threading.Thread(target=run, name="streammix-call", daemon=True).start()
        return await asyncio.wrap_future(result)

    def _call(self, work: Callable[[Any], T]) -> T:
        return work(self.fs)


class ConnectionPool(Synchronous):
    """For a filesystem that is one connection, which two threads cannot share. Each call borrows a copy of it."""

    def __init__(self, fs: Any) -> None:
        super().__init__(fs)
        self.concurrency_limit = threading.Semaphore(_MOST_CONNECTIONS)
        self._idle: list[Any] = []

    def close(self) -> None:
        self._idle.clear()

    def _call(self, work: Callable[[Any], T]) -> T:
        try:
            fs = self._idle.pop()
        except IndexError:
            fs = with_own_connection(self.fs)
        result = work(fs)
        self._idle.append(fs)  # only after a success, since a fault may have broken the connection
        return result
