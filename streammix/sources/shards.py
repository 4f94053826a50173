"""WebDataset tar shards as a source."""

import os
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import nullcontext
from itertools import count
from typing import Any, Literal, Self

from msgspec.structs import replace
from torch.utils.data import IterableDataset

from streammix import randomness
from streammix.catalog.shardset import IndexOption, ShardSet, refusal
from streammix.errors import ConfigError
from streammix.pipeline.fields import Fields
from streammix.plan.deal import Deal
from streammix.plan.layout import COUNTED_FREELY, DEFAULT_BUFFER, Facts, layout_for, window_for
from streammix.plan.order import derive
from streammix.plan.quota import Span
from streammix.plan.state import SourceState
from streammix.readers.crew import Crew
from streammix.readers.shards import open_windows
from streammix.readers.stock import Listed, Stock
from streammix.readers.windows import Load
from streammix.run.ranks import Ranks, SharedEpoch
from streammix.settings import Cache, Limits, byte_size, whole_number
from streammix.sources.feed import Feed, Tally, Window
from streammix.sources.source import Seat, Source
from streammix.sources.stages import Stage, Stages
from streammix.storage.listing import Urls
from streammix.storage.store import Access, Store

_TAKEN_AT_ONCE = 32


class Shards(Source, IterableDataset[Any]):
    """WebDataset tar shards, on a disk or in a bucket, read where they lie.

    Iterated alone it yields one pass: each sample once over all ranks and workers. In a `Mix`, the mix's seed and
    ranks apply. The shards are listed at once, so a wrong path fails here.

    >>> digits = Shards("shards/printed").decode("pil")
    >>> sorted(next(iter(digits)))
    ['__key__', '__url__', 'cls', 'png']

    Args:
        urls: a path, folder, glob, brace pattern or fsspec URL, or a list of them.
        shuffle: False keeps the stored order within each worker's share.
        index: True counts the samples, by a published index or a cached scan. A path or URL names the index, which is
            built there if it is missing. False never counts. By default only small sources are counted.
        fields: the fields that every sample must have; "jpg;png" accepts either.
        on_error: "skip" logs and replaces damaged samples. Faults of the storage are never skipped.
        storage_options: for fsspec, such as credentials or an endpoint.
        cache: a folder or `Cache` that keeps remote bytes on a local disk.
    """

    def __init__(
        self,
        urls: Urls,
        *,
        shuffle: bool = True,
        seed: int = 0,
        index: IndexOption = None,
        fields: str | Iterable[str] | None = None,
        on_error: Literal["raise", "skip"] = "raise",
        storage_options: Mapping[str, Any] | None = None,
        cache: Cache | str | os.PathLike[str] | None = None,
        limits: Limits | None = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        if on_error not in ("raise", "skip"):
            raise ConfigError(f'on_error must be "raise" or "skip", but is {on_error!r}.')
        if not isinstance(shuffle, bool):
            raise ConfigError(f"shuffle must be True or False, but is {shuffle!r}. Mix(buffer=...) sets how well.")
        self._shuffle = shuffle
        self._seed = whole_number("seed", seed, 0)
        self._skips = on_error == "skip"
        self._ranks = Ranks(rank, world_size)
        self._epoch = SharedEpoch()
        if fields is not None:
            self._stages = Stages([Stage("fields=", Fields.of(fields, "fields").require)])
        access = Access.of(storage_options, cache, limits)
        self._limits = access.limits
        self._shards = ShardSet(urls, access, index)
        if index:
            self._shards.index()  # now, or every worker would wait for it

    def __repr__(self) -> str:
        return f"Shards({self._shards})"

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the next pass, when iterating alone."""
        self._epoch.set(epoch)

    def __iter__(self) -> Iterator[Any]:
        (rank, world_size, workers), worker = self._ranks.in_worker()
        lane, lanes, epoch = worker * world_size + rank, world_size * workers, self._epoch.get()
        option = self._shards.index_option
        facts = self._facts(self._shards.size <= COUNTED_FREELY if option is None else bool(option))
        budget = byte_size("buffer", DEFAULT_BUFFER) // 2
        layout = layout_for(facts, budget, lanes)
        deal = Deal(lanes, budget, window_for(facts, layout, budget), (Span(0, 0, 0),), next_pass=epoch)
        state = SourceState(facts.fingerprint, layout, deal, {})
        with Crew() as crew:
            feed = self._open(Seat(None, derive(self._seed, epoch), lane, state, crew, one_pass=True))
            try:
                for batch in count(lane, lanes):
                    with randomness.borrowed() if self._is_custom else nullcontext():
                        samples = feed.take(_TAKEN_AT_ONCE, batch)
                    if not samples:
                        return
                    yield from samples
            finally:
                feed.close()

    def _with(self, stage: Stage) -> Self:
        staged = super()._with(stage)
        staged._epoch = SharedEpoch(self._epoch.get())
        return staged

    def _facts(self, counted: bool) -> Facts:
        facts = self._shards.facts(counted, skips=self._skips, shuffle=self._shuffle)
        return replace(facts, computable=facts.kind == "counted" and self._keeps_count)

    def _open(self, seat: Seat) -> Feed:
        return _ShardFeed(self, seat)


class _ShardFeed(Feed):
    """Serves one load while the next is fetched."""

    _EMPTY: Stock = Listed([])

    def __init__(self, source: Shards, seat: Seat) -> None:
        super().__init__(source, seat)
        self._store = Store(source._shards.access)
        reader = open_windows(source._shards, self._store, seat.crew, seat.seed, seat.state.layout, source._shuffle)
        self._loads: Iterator[tuple[Window, Load]] = (
            (window, load) for window in self._windows() for load in reader.loads(window.piece)
        )
        self._next: Future[tuple[Window, Load] | None] | None = None
        self._ready = self._EMPTY

    def start(self) -> None:
        self._next = self._next or self._seat.crew.windows.submit(next, self._loads, None)

    def close(self) -> None:
        self._store.close()
        self._loads, self._next, self._ready = iter(()), None, self._EMPTY

    def tally(self) -> Tally:
        return super().tally()._replace(bytes=self._store.fetched, retries=self._store.retries)

    def _pull(self, most: int) -> list[Any] | None:
        if not self._ready:
            self._ready = self._EMPTY  # its room is free for the load after the next
            self.start()
            if self._next is None or (loaded := self._next.result()) is None:
                return None
            window, (self._ready, problems) = loaded
            self._next = None
            self.start()
            if window is not self._window:
                self._enter(window)
            for problem in problems:
                if not self._source._skips:
                    raise refusal(problem)
                self._skip(f"{problem}.")
        return self._ready.take(most)
