"""What counted and uncounted windows share. A window is served as *loads*, each of which fits the budget."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from streammix.catalog.shardset import ShardSet
from streammix.formats.protocol import ReadContext
from streammix.hashing import derive
from streammix.integers import Numbers
from streammix.order.join_order import JoinOrder, shard_order
from streammix.order.layout import Layout
from streammix.order.permutations import shuffled
from streammix.order.sizing import chunk_for, open_at_most
from streammix.order.work import WorkRange
from streammix.readers.sample_buffer import SampleBuffer
from streammix.readers.thread_pools import ThreadPools
from streammix.storage.arena import Arena
from streammix.storage.files import is_local
from streammix.storage.store import Store

_TRIFLE = 16 << 10  # bytes


class Load(NamedTuple):
    samples: SampleBuffer
    problems: list[str]


class WindowReader(ABC):
    def __init__(
        self, shards: ShardSet, store: Store, thread_pools: ThreadPools, seed: int, layout: Layout, shuffle: bool
    ) -> None:
        self._shards, self._seed, self._layout, self._shuffle = shards, seed, layout, shuffle
        self._local = is_local(shards.files[0].url) and is_local(shards.files[-1].url)
        each = partial(thread_pools.read_each, local=self._local)
        self._read_context = ReadContext(
            store, layout.typical, turn=thread_pools.turn, each=each, parse=thread_pools.parse
        )
        self._arena = Arena() if layout.block else None

    @abstractmethod
    def loads(self, work: WorkRange) -> Iterator[Load]:
        """The piece's samples in their final order, which depends only on the seed and the window."""

    def is_small_read(self, work: WorkRange) -> bool:
        """Whether reading it costs less than handing that to a thread. A small source on many lanes is all trifles."""
        unit = self._layout.typical if self._layout.kind == "counted" else self._layout.block
        return self._local and bool(self._layout.block) and (work.stop - work.start) * unit <= _TRIFLE

    def shard_order(self, work: WorkRange) -> Numbers | None:
        """In which a joined source's pass meets its shards; None for the stored one."""
        return shard_order(len(self._shards.files), self._pass_seed(work)) if self._shuffle else None

    def _join_order(self, work: WorkRange, starts: Numbers) -> JoinOrder | None:
        return (
            JoinOrder(starts, self._layout.group, self._pass_seed(work))
            if self._layout.group and self._shuffle
            else None
        )

    def _read_context_for(self, work: WorkRange, with_buffer: bool) -> ReadContext:
        if self.is_small_read(work):
            return self._read_context._replace(chunk=chunk_for(work.budget), each=map)
        buffer = self._arena.allocate(work.budget * 5 // 4) if self._arena and with_buffer else None
        return self._read_context._replace(chunk=chunk_for(work.budget), buffer=buffer)

    def _reach(self, work: WorkRange) -> int:
        """The budget in the bytes that lie between samples' bounds."""
        return max(1, int(work.budget / self._shards.expansion))

    def _pass_seed(self, work: WorkRange) -> int:
        return derive(self._seed, "pass", work.pass_number)

    def _chosen(self, work: WorkRange, passed: int, size: int) -> Numbers:
        """The piece's part of a load of `size` samples that follows `passed` others, in serving order."""
        if size < 2 or not self._shuffle:
            return np.arange(size)[work.within(passed, size)]
        seed = derive(self._seed, "load", work.pass_number, work.start, work.stop, passed)
        return shuffled(size, seed)[work.within(passed, size)]

    def _open_at_once(self, work: WorkRange) -> int:
        most = open_at_most(
            work.budget, self._shards.open_bytes(self._read_context.store) if self._layout.limits_open_shards else 0
        )
        most = min(most, self._layout.group or most)
        return max(1, min(most, work.budget // (2 * self._layout.typical))) if self._shuffle else 1
