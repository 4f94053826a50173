"""Fetch a counted source's samples by their numbers."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import numpy as np

from streammix.catalog.index import Index
from streammix.formats.protocol import Bounds, Opened, ReadContext
from streammix.integers import Numbers
from streammix.storage.store import Store

Pages = Callable[[int, int], Bounds]

PAGE = 1024  # samples
PAGES_KEPT = 512
_LARGEST_RANGE = 4 << 20
_CHEAPER_THAN_A_REQUEST = 1 << 20  # bytes between two wanted samples


class Located(NamedTuple):
    numbers: Numbers  # of samples in the whole source, ascending
    shards: Numbers
    bounds: Bounds


def pages_of(index: Index, store: Store) -> Pages:
    """Gives a shard's page of bounds, and keeps the most recent ones. Threads may share it."""
    return lru_cache(PAGES_KEPT)(lambda shard, page: index.bounds(store, shard, page * PAGE, (page + 1) * PAGE))


def locate(index: Index, context: ReadContext, pages: Pages, numbers: Numbers) -> Located:
    shards = index.firsts.searchsorted(numbers, "right") - 1
    within = numbers - index.firsts[shards]

    def read(run: tuple[int, int]) -> Any:
        shard, wanted = int(shards[run[0]]), within[run[0] : run[1]]
        low, high = int(wanted[0]), int(wanted[-1])
        if low // PAGE == high // PAGE:
            return pages(shard, low // PAGE)[wanted % PAGE]
        return index.bounds(context.store, shard, low, high + 1)[wanted - low]

    apart = changes(shards) | (changes(numbers, 1) & changes(within // PAGE))
    return Located(numbers, shards, np.concatenate(list(context.each(read, runs(apart)))))


def fetch(index: Index, context: ReadContext, opened: dict[int, Opened], load: Located, wanted: Numbers) -> list[Any]:
    """A list as long as the load, with the samples at the places in `wanted`. Unfinished sections stay in `opened`."""
    fetched: list[Any] = [None] * len(load.shards)
    sections = index.sections.searchsorted(load.numbers, "right") - 1

    def read(ranges: list[tuple[int, int]]) -> None:
        shard, section = int(load.shards[ranges[0][0]]), int(sections[ranges[0][0]])
        file, whole = index.files[shard], index.is_whole(shard)
        source = opened.get(section) or index.format.open(context._replace(chunk=context.chunk * whole), file)
        for low, high in ranges:
            found = source.read(load.bounds[low:high], context.buffer)
            if len(samples := found.samples()) != high - low or found.ends != load.bounds[low:high, 1].tolist():
                raise index.mismatch(shard, int(load.bounds[low, 0]))
            fetched[low:high] = samples
        if load.numbers[ranges[-1][1] - 1] + 1 == index.sections[section + 1]:
            opened.pop(section, source).verify(not index.entries[shard].damaged)
        elif whole:
            opened[section] = source

    def reader(where: tuple[int, int]) -> object:
        """The ranges of a section go to one thread, in order."""
        return int(sections[where[0]]) if index.is_whole(int(load.shards[where[0]])) else where

    starts, ends = load.bounds.T
    apart = changes(sections) | ((starts[1:] != ends[:-1]) & index.format.has_table)
    list(context.each(read, [list(ranges) for _, ranges in groupby(_ranges(load, apart, wanted), reader)]))
    return fetched


def runs(apart: Any) -> list[tuple[int, int]]:
    """Cut `len(apart) + 1` items into runs, after each item where `apart` is true."""
    return list(pairwise([0, *(apart.nonzero()[0] + 1).tolist(), len(apart) + 1]))


def changes(values: Numbers, by: int = 0) -> Any:
    """After which items the next is not `by` greater. It spares a few items the overhead of np.diff."""
    return values[1:] != (values[:-1] + by if by else values[:-1])


def _ranges(load: Located, apart: Any, wanted: Numbers) -> Iterator[tuple[int, int]]:
    """Stretches of the load that can be read at once and together cover `wanted`."""
    starts, ends = load.bounds.T
    stretch = np.concatenate([[0], apart.cumsum()])
    far = starts[wanted[1:]] - ends[wanted[:-1]] > _CHEAPER_THAN_A_REQUEST
    for low, high in runs(changes(stretch[wanted]) | far):
        run = wanted[low:high]
        cuts = runs(changes((starts[run] - starts[run[0]]) // _LARGEST_RANGE)) if high - low > 1 else [(0, 1)]
        for first, stop in cuts:
            yield int(run[first]), int(run[stop - 1]) + 1
