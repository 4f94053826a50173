"""Read a counted source without the samples that its first filters reject.

A fill is made in three steps. A thread finds its samples' places in the index, and their *heads*: a sample's key and
URL, with its rows in the sidecars. The lane's own thread then asks the `Prefilter`, since that runs users' functions.
Last, a thread fetches what was kept. While fill 1 is served, fill 2 is fetched and fill 3 is looked up.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from functools import lru_cache, partial
from typing import Any

import numpy as np

from streammix import randomness
from streammix.catalog.fetching import Located
from streammix.catalog.shardset import ShardSet
from streammix.formats.bytewise import SMALL_GAP
from streammix.formats.protocol import Sample
from streammix.integers import Numbers
from streammix.order.layout import Layout
from streammix.order.work import Window, WorkRange
from streammix.readers.counted import CountedReader
from streammix.readers.reader import PREFILTERED_OUT, Prefilter
from streammix.readers.sample_buffer import SampleBuffer
from streammix.readers.sliced import CountedSlices
from streammix.readers.windows import Fill

_KEYS_KEPT = 200_000  # by each lane
_SMALLEST_SAMPLE = 4 << 10  # bytes. The gaps between smaller ones are fetched anyway
_KEY_BYTES = 16  # as a rule


def is_worth_prefiltering(layout: Layout, shards: ShardSet) -> bool:
    """Whether single samples can be left out, and reading their keys costs much less than that saves."""
    if layout.data_kind != "counted" or layout.typical < _SMALLEST_SAMPLE:
        return False
    index = shards.index()
    if any(map(index.is_whole, range(len(index.files)))):
        return False
    if index.samples <= _KEYS_KEPT:
        return True
    # A shard's keys are read all together, so each block may cost that much.
    keys_of_a_shard = _KEY_BYTES * index.samples // len(index.files)
    block_bytes = layout.block * layout.typical
    if layout.slicing:
        block_bytes = layout.slicing.together * layout.block
    return 4 * keys_of_a_shard <= block_bytes


class Unfetched:
    """A fill's samples, of which only the heads are known until the first is taken, or one of the fill before."""

    def __init__(self, heads: list[Sample], fetch: Callable[[Numbers], SampleBuffer]) -> None:
        self.following: Unfetched | None = None
        self._heads = heads  # in serving order
        self._fetch = fetch
        self._taken = 0
        self._begin: Callable[[], Future[SampleBuffer]] | None = None
        self._fetching: Future[SampleBuffer] | None = None
        self._fetched: SampleBuffer | None = None

    def __len__(self) -> int:
        return len(self._heads) - self._taken

    def heads(self) -> list[Sample]:
        return self._heads

    def filter_with(self, prefilter: Prefilter, window: Window, threads: Executor) -> None:
        self._begin = partial(_filter_and_fetch, self._heads, self._fetch, prefilter, window, threads)

    def fetching(self) -> Future[SampleBuffer]:
        """The first call asks the prefilter, and has a thread fetch what it keeps."""
        if self._fetching is None:
            assert self._begin is not None
            self._fetching = self._begin()
        return self._fetching

    def take(self, most: int) -> list[Sample]:
        if self._fetched is None:
            fetching = self.fetching()
            with randomness.aside():
                self._fetched = fetching.result()
            if self.following is not None:
                self.following.fetching()

        heads = self._heads[self._taken : self._taken + most]
        self._taken += len(heads)
        places = [place for place, head in enumerate(heads) if PREFILTERED_OUT not in head]
        if places:
            for place, sample in zip(places, self._fetched.take(len(places)), strict=True):
                sample.update(heads[place])
                heads[place] = sample
        return heads


def _filter_and_fetch(
    heads: list[Sample],
    fetch: Callable[[Numbers], SampleBuffer],
    prefilter: Prefilter,
    window: Window,
    threads: Executor,
) -> Future[SampleBuffer]:
    is_kept = np.ones(len(heads), bool)
    for place in prefilter.rejected(heads, window):
        heads[place][PREFILTERED_OUT] = True
        is_kept[place] = False
    return threads.submit(fetch, np.flatnonzero(is_kept))


class PrefilteredReader(CountedReader):
    """Its fills are `Unfetched`, and must go through `prefiltered`."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._context = self._context._replace(fetched_gap=SMALL_GAP)
        shards_kept = max(1, _KEYS_KEPT * len(self._index.files) // self._index.samples)
        self._keys_of = lru_cache(shards_kept)(partial(self._index.keys, self._context.store))

    def _samples(self, located: Located, order: Numbers, work: WorkRange) -> SampleBuffer:
        fetch_samples = super()._samples

        def fetch_kept(kept: Numbers) -> SampleBuffer:
            return fetch_samples(located, order[kept], work)

        return Unfetched(self._heads(located.shards[order], located.numbers[order]), fetch_kept)

    def _heads(self, shards: Numbers, numbers: Numbers) -> list[Sample]:
        heads: list[Sample] = [{} for _ in numbers]

        def fill_in(shard: int) -> None:
            keys = self._keys_of(shard)
            url = self._index.files[shard].shown
            places = np.flatnonzero(shards == shard)
            in_shard = numbers[places] - self._index.firsts[shard]
            for place, number in zip(places.tolist(), in_shard.tolist(), strict=True):
                heads[place] = {"__key__": keys[number], "__url__": url}

        list(self._context.each(fill_in, np.unique(shards).tolist()))
        return heads


class PrefilteredSlices(CountedSlices, PrefilteredReader):
    """The marks of samples that lanes share go into the heads, and from there into what is fetched."""


def prefiltered(
    fills: Iterator[tuple[Window, Fill]], prefilter: Prefilter, threads: Executor
) -> Iterator[tuple[Window, Fill]]:
    """The same fills. Each is given only once the next is looked up, whose fetching it then starts."""
    waiting: list[tuple[Window, Fill]] = []
    last: Unfetched | None = None
    try:
        for window, fill in fills:
            assert isinstance(fill.samples, Unfetched)
            fill.samples.filter_with(prefilter, window, threads)
            if last is not None:
                last.following = fill.samples
            last = fill.samples
            waiting.append((window, fill))
            if len(waiting) > 1:
                yield waiting.pop(0)
    except Exception:  # it belongs to a later fill than the one that waits
        yield from waiting
        raise
    yield from waiting
