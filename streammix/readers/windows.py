"""What the readers of counted and uncounted shards share.

A lane reads its work one window at a time. The samples that are in memory together, and are shuffled together, are a
*fill* of the shuffle buffer. Most windows are one fill. A window over 16 compressed shards of 1 GB, with a budget of
128 MB, is served as many fills, each of which takes the next 8 MB or so from every one of those shards.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from streammix.catalog.shardset import ShardSet
from streammix.formats.protocol import ReadContext
from streammix.hashing import derive
from streammix.integers import Numbers
from streammix.order.cursor import FillRecord
from streammix.order.join_order import JoinOrder, shard_order
from streammix.order.layout import Layout, Unit
from streammix.order.permutations import shuffled
from streammix.order.sizing import chunk_for, open_at_most
from streammix.order.work import WorkRange
from streammix.readers.holes import Holes
from streammix.readers.sample_buffer import SampleBuffer
from streammix.readers.thread_pools import ThreadPools
from streammix.storage.arena import Arena
from streammix.storage.files import is_local
from streammix.storage.store import Store

_SMALL_READ = 16 << 10  # bytes


class Fill(NamedTuple):
    """Samples that were shuffled together, and the damage that was met while they were read."""

    samples: SampleBuffer
    problems: list[str]
    holes: Holes | None = None
    record: FillRecord | None = None


class WindowReader(ABC):
    """Turns one lane's windows of a set of shards into fills."""

    def __init__(
        self,
        shards: ShardSet,
        store: Store,
        thread_pools: ThreadPools,
        seed: int,
        layout: Layout,
        shuffle: bool,
        known_fills: Iterable[FillRecord] = (),
    ) -> None:
        self._shards = shards
        self._seed = seed
        self._layout = layout
        self._unit = layout.unit
        self._shuffle = shuffle
        self._known_fills = known_fills
        self._is_local = is_local(shards.files[0].url) and is_local(shards.files[-1].url)
        self._context = ReadContext(
            store,
            layout.typical,
            turn=thread_pools.turn,
            each=partial(thread_pools.read_each, local=self._is_local),
            parse=thread_pools.parse,
        )
        self._arena: Arena | None = None
        if self._unit in (Unit.SAMPLE, Unit.BLOCK):
            self._arena = Arena()

    @abstractmethod
    def fills(self, work: WorkRange) -> Iterator[Fill]:
        """What is left of the window, in its final order, which depends only on the seed and the window."""

    @abstractmethod
    def shards_in(self, work: WorkRange) -> set[int]:
        """Those that the window may take samples from."""

    def is_small_read(self, work: WorkRange) -> bool:
        """Whether reading it costs less than handing that to a thread, as with a small source on many lanes."""
        match self._unit:
            case Unit.SAMPLE:
                unit_bytes = self._layout.typical
            case Unit.BLOCK | Unit.SLICE:
                unit_bytes = self._layout.block
            case _:
                return False
        return self._is_local and work.units * unit_bytes <= _SMALL_READ

    def shard_order(self, work: WorkRange) -> Numbers | None:
        """The order in which a joined source's pass meets its shards. None stands for the stored order."""
        if not self._shuffle:
            return None
        return shard_order(len(self._shards.files), self._pass_seed(work))

    def _join_order(self, work: WorkRange, starts: Numbers) -> JoinOrder | None:
        """None unless the source is joined and shuffled."""
        if self._layout.group and self._shuffle:
            return JoinOrder(starts, self._layout.group, self._pass_seed(work))
        return None

    def _context_for(self, work: WorkRange, with_buffer: bool) -> ReadContext:
        context = self._context._replace(chunk=chunk_for(work.budget))
        if self.is_small_read(work):
            return context._replace(each=map)
        if self._arena and with_buffer:
            return context._replace(buffer=self._arena.allocate(work.budget * 5 // 4))
        return context

    def _budget_in_shard(self, work: WorkRange) -> int:
        """The budget, which is in bytes of memory, as the bytes that lie between samples' bounds in a shard."""
        return max(1, int(work.budget / self._shards.expansion))

    def _pass_seed(self, work: WorkRange) -> int:
        return derive(self._seed, "pass", work.pass_number)

    def _serving_order(self, work: WorkRange, passed: int, size: int) -> Numbers:
        """The places to serve, of a fill of `size` samples that follows `passed` others in its window."""
        unserved = work.within(passed, size)
        if size < 2 or not self._shuffle:
            return np.arange(size)[unserved]
        seed = derive(self._seed, "load", work.pass_number, work.start, work.stop, passed)
        return shuffled(size, seed)[unserved]

    def _open_at_once(self, work: WorkRange) -> int:
        """How many shards or sections are read from front to back side by side."""
        if not self._shuffle:
            return 1
        decoder_memory = 0
        if self._layout.limits_open_shards:
            decoder_memory = self._shards.open_bytes(self._context.store)
        most = open_at_most(work.budget, decoder_memory)
        if self._layout.group:
            most = min(most, self._layout.group)
        with_two_samples_each = work.budget // (2 * self._layout.typical)
        return max(1, min(most, with_two_samples_each))
