"""The threads that read windows for all the lanes of one worker."""

import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self, TypeVar

T = TypeVar("T")
U = TypeVar("U")

_LOCAL_READS = 4
_REMOTE_READS = 64  # so that a window needs one round: its 32 blocks make 33 reads or more, beside checks of new files
_WINDOWS_AT_ONCE = 32


class ThreadPools:
    _is_finalizing = staticmethod(sys.is_finalizing)

    def __init__(self) -> None:
        # The pools are separate, because a window's thread waits for its reads.
        self.windows = ThreadPoolExecutor(_WINDOWS_AT_ONCE, "streammix-window")
        self._local = ThreadPoolExecutor(_LOCAL_READS, "streammix-read")
        self._remote = ThreadPoolExecutor(_REMOTE_READS, "streammix-read")
        self._parser = ThreadPoolExecutor(1, "streammix-parse")
        # Parsing needs the interpreter. One thread at a time does it, so that the trainer has only one rival.
        self.turn = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_finalizing():  # the threads have ended, and the modules that shutdown needs may be gone
            return
        for pool in (self.windows, self._local, self._remote, self._parser):
            pool.shutdown(wait=False, cancel_futures=True)

    def parse(self, work: Callable[[], U]) -> U:
        """Run `work` on the one parsing thread. On the windows' threads, glibc would keep its freed memory for each."""

        def in_turn() -> U:
            with self.turn:
                return work()

        return self._parser.submit(in_turn).result()

    def read_each(self, work: Callable[[T], U], items: Iterable[T], local: bool) -> Iterator[U]:
        """Like `map`, but several at once. The results come in order."""
        if local:
            return self._read_just_ahead(work, items)
        return self._remote.map(work, items)

    def _read_just_ahead(self, work: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
        """The page cache is faster than the parser, and bytes that were read far ahead have left the CPU's cache."""
        pending: deque[Future[U]] = deque()
        for item in items:
            pending.append(self._local.submit(work, item))
            if len(pending) > _LOCAL_READS:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
