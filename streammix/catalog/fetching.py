"""Fetch a counted source's samples by their numbers.

It takes two steps. `locate` asks the index where samples 7, 8, 9 and 500 lie. `fetch` then reads the first three with
one request, since they adjoin, and the last with another.
"""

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

PAGE = 1024  # samples, whose bounds are read from the index together
PAGES_KEPT = 512
_LARGEST_RANGE = 4 << 20


class Located(NamedTuple):
    """Some samples, each with its shard and its bounds in that shard."""

    numbers: Numbers  # of samples in the whole source, ascending
    shards: Numbers
    bounds: Bounds


def pages_of(index: Index, store: Store) -> Pages:
    """Gives a shard's page of bounds, and keeps the most recent ones. Threads may share it."""
    return lru_cache(PAGES_KEPT)(lambda shard, page: index.bounds(store, shard, page * PAGE, (page + 1) * PAGE))


def locate(index: Index, context: ReadContext, pages: Pages, numbers: Numbers) -> Located:
    """Where the samples of these ascending numbers lie."""
    shards = index.firsts.searchsorted(numbers, "right") - 1
    in_shard = numbers - index.firsts[shards]

    def read_bounds(run: tuple[int, int]) -> Any:
        shard = int(shards[run[0]])
        wanted = in_shard[run[0] : run[1]]
        low, high = int(wanted[0]), int(wanted[-1])
        if low // PAGE == high // PAGE:
            return pages(shard, low // PAGE)[wanted % PAGE]
        return index.bounds(context.store, shard, low, high + 1)[wanted - low]

    jumps_to_other_page = changes(numbers, 1) & changes(in_shard // PAGE)
    bounds = context.each(read_bounds, runs(changes(shards) | jumps_to_other_page))
    return Located(numbers, shards, np.concatenate(list(bounds)))


def fetch(
    index: Index, context: ReadContext, open_sections: dict[int, Opened], located: Located, wanted: Numbers
) -> list[Any]:
    """A list as long as `located`, with the samples at the places in `wanted`.

    A section that is read from its start stays in `open_sections` until its last sample has been read.
    """
    fetched: list[Any] = [None] * len(located.shards)
    sections = index.sections.searchsorted(located.numbers, "right") - 1

    def read(ranges: list[tuple[int, int]]) -> None:
        """These ranges of places all lie in one section."""
        first, last = ranges[0][0], ranges[-1][1] - 1
        shard = int(located.shards[first])
        section = int(sections[first])
        is_whole = index.is_whole(shard)
        opened = open_sections.get(section)
        if opened is None:
            chunk = context.chunk if is_whole else 0
            opened = index.format.open(context._replace(chunk=chunk), index.files[shard])

        for low, high in ranges:
            bounds = located.bounds[low:high]
            parsed = opened.read(bounds, context.buffer)
            samples = parsed.samples()
            if len(samples) != high - low or parsed.ends != bounds[:, 1].tolist():
                raise index.mismatch(shard, int(bounds[0, 0]))
            fetched[low:high] = samples

        ends_section = located.numbers[last] + 1 == index.sections[section + 1]
        if ends_section:
            open_sections.pop(section, None)
            opened.verify(was_sound=not index.entries[shard].damaged)
        elif is_whole:
            open_sections[section] = opened

    def task_of(places: tuple[int, int]) -> object:
        """The ranges of a section that is read from its start go to one thread, in order."""
        if index.is_whole(int(located.shards[places[0]])):
            return int(sections[places[0]])
        return places

    apart = changes(sections)
    if index.format.has_table:
        starts, ends = located.bounds.T
        apart |= starts[1:] != ends[:-1]
    tasks = [list(ranges) for _, ranges in groupby(_requests(located, apart, wanted, context.fetched_gap), task_of)]
    list(context.each(read, tasks))
    return fetched


def runs(apart: Any) -> list[tuple[int, int]]:
    """Cut `len(apart) + 1` items after each item where `apart` is true: [False, True] gives [(0, 2), (2, 3)]."""
    return list(pairwise([0, *(apart.nonzero()[0] + 1).tolist(), len(apart) + 1]))


def changes(values: Numbers, by: int = 0) -> Any:
    """After which items the next is not `by` greater. It spares a few items the overhead of np.diff."""
    if by:
        return values[1:] != values[:-1] + by
    return values[1:] != values[:-1]


def _requests(located: Located, apart: Any, wanted: Numbers, fetched_gap: int) -> Iterator[tuple[int, int]]:
    """Ranges of places that can each be read at once, and together cover `wanted`."""
    starts, ends = located.bounds.T
    run_of_each = np.concatenate([[0], apart.cumsum()])
    is_far = starts[wanted[1:]] - ends[wanted[:-1]] > fetched_gap
    for low, high in runs(changes(run_of_each[wanted]) | is_far):
        run = wanted[low:high]
        cuts = [(0, 1)]
        if len(run) > 1:
            cuts = runs(changes((starts[run] - starts[run[0]]) // _LARGEST_RANGE))
        for first, stop in cuts:
            yield int(run[first]), int(run[stop - 1]) + 1
