"""What counted and uncounted windows share. A window is served as *loads*, each of which fits the budget."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from streammix.catalog.shardset import ShardSet
from streammix.formats.protocol import Bench
from streammix.plan.course import Course, shard_order
from streammix.plan.deal import Piece
from streammix.plan.layout import Layout, chunk_for, open_at_most
from streammix.plan.order import Numbers, derive, shuffled
from streammix.readers.crew import Crew
from streammix.readers.stock import Stock
from streammix.storage.arena import Arena
from streammix.storage.files import is_local
from streammix.storage.store import Store

_TRIFLE = 16 << 10  # bytes


class Load(NamedTuple):
    samples: Stock
    problems: list[str]


class WindowReader(ABC):
    def __init__(self, shards: ShardSet, store: Store, crew: Crew, seed: int, layout: Layout, shuffle: bool) -> None:
        self._shards, self._seed, self._layout, self._shuffle = shards, seed, layout, shuffle
        self._local = is_local(shards.files[0].url) and is_local(shards.files[-1].url)
        each = partial(crew.read_each, local=self._local)
        self._bench = Bench(store, layout.typical, turn=crew.turn, each=each, parse=crew.parse)
        self._arena = Arena() if layout.block else None

    @abstractmethod
    def loads(self, piece: Piece) -> Iterator[Load]:
        """The piece's samples in their final order, which depends only on the seed and the window."""

    def is_trifle(self, piece: Piece) -> bool:
        """Whether reading it costs less than handing that to a thread. A small source on many lanes is all trifles."""
        unit = self._layout.typical if self._layout.kind == "counted" else self._layout.block
        return self._local and bool(self._layout.block) and (piece.stop - piece.start) * unit <= _TRIFLE

    def shard_order(self, piece: Piece) -> Numbers | None:
        """In which a joined source's pass meets its shards; None for the stored one."""
        return shard_order(len(self._shards.files), self._pass_seed(piece)) if self._shuffle else None

    def _course(self, piece: Piece, starts: Numbers) -> Course | None:
        return (
            Course(starts, self._layout.group, self._pass_seed(piece)) if self._layout.group and self._shuffle else None
        )

    def _bench_for(self, piece: Piece, with_room: bool) -> Bench:
        if self.is_trifle(piece):
            return self._bench._replace(chunk=chunk_for(piece.budget), each=map)
        room = self._arena.room(piece.budget * 5 // 4) if self._arena and with_room else None
        return self._bench._replace(chunk=chunk_for(piece.budget), room=room)

    def _reach(self, piece: Piece) -> int:
        """The budget in the bytes that lie between samples' bounds."""
        return max(1, int(piece.budget / self._shards.expansion))

    def _pass_seed(self, piece: Piece) -> int:
        return derive(self._seed, "pass", piece.pass_number)

    def _chosen(self, piece: Piece, passed: int, size: int) -> Numbers:
        """The piece's part of a load of `size` samples that follows `passed` others, in serving order."""
        if size < 2 or not self._shuffle:
            return np.arange(size)[piece.within(passed, size)]
        seed = derive(self._seed, "load", piece.pass_number, piece.start, piece.stop, passed)
        return shuffled(size, seed)[piece.within(passed, size)]

    def _open_at_once(self, piece: Piece) -> int:
        most = open_at_most(piece.budget, self._shards.open_bytes(self._bench.store) if self._layout.thrifty else 0)
        most = min(most, self._layout.group or most)
        return max(1, min(most, piece.budget // (2 * self._layout.typical))) if self._shuffle else 1
