"""Sample some dozens of places at once, to tell how unevenly a source's samples are spread over its bytes.

A third of the places are spread over the bytes, and a third over the shards, since small ones may hold most samples.
The rest are spread over the *kinds* of shard, as a glance at each tells them, so that a single odd one is not missed.
Each place gives the *density*, in samples for each stored byte, of two adjoining stretches. What the two have in common
is a trait of that part of the source. How they differ is chance, which evens out within a block.

All ranks must come to the same figures, so they rest on the shards' bytes and on exactly rounded sums alone.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import chain
from statistics import fmean
from typing import NamedTuple

import numpy as np

from streammix.catalog.index import Index
from streammix.errors import ShardError
from streammix.formats.bytewise import HEAD_BYTES
from streammix.formats.protocol import Density, ShardFormat
from streammix.integers import Numbers
from streammix.order.layout import BLOCK_STEP
from streammix.order.permutations import noise
from streammix.order.source_info import Unevenness
from streammix.storage.files import File
from streammix.storage.store import Access, Store, concurrently

_PLACES = 32
_MOST_GLANCES = 256  # shards; every rank makes a request for each
_GLANCES_AT_ONCE = 64
_BYTES_OF_A_REQUEST = 1 << 20  # that take as long to fetch as a request takes to answer
_ROUNDING_VARIANCE = 0.25  # of the number of samples in a stretch, even where all are of one size


class Place(NamedTuple):
    density: Density
    shard_bytes: int
    shards: float  # how many of the source's it stands for, in proportion to the other places

    @property
    def bytes(self) -> float:
        return self.shards * self.shard_bytes


class _Pick(NamedTuple):
    shard: int
    offsets: list[int]
    shards: float  # that it stands for


class _HeadCachingStore(Store):
    """Fetches each shard's first few kilobytes only once."""

    def __init__(self, access: Access) -> None:
        super().__init__(access)
        self._heads: dict[File, bytes] = {}

    def read(self, file: File, start: int, stop: int) -> bytes:
        if stop > HEAD_BYTES:
            return super().read(file, start, stop)
        if file not in self._heads:
            self._heads[file] = super().read(file, 0, HEAD_BYTES)
        return self._heads[file][start:stop]


def survey(access: Access, format: ShardFormat, files: Sequence[File], wholes: dict[int, bool]) -> list[Place]:
    """`wholes` is told which shards can only be read from their start, which spares every reader a request for each."""

    def places_in(pick: _Pick) -> list[Place]:
        file = files[pick.shard]
        try:
            densities = format.densities(store, file, pick.offsets)
        except ShardError:  # whoever reads the shard will meet this, and knows whether it may be skipped
            return []
        return [Place(density, file.size, pick.shards / len(densities)) for density in densities]

    with _HeadCachingStore(access) as store:
        picks = _picks(files, _kinds(store, format, files, wholes))
        return list(chain.from_iterable(concurrently(places_in, picks, _PLACES)))


def _kinds(store: Store, format: ShardFormat, files: Sequence[File], wholes: dict[int, bool]) -> Numbers:
    """A number for each shard. Those of one kind are read in the same way, and begin with samples of a like size."""

    def kind_of(shard: int) -> int:
        try:
            kind = _size_class(format.glance(store, files[shard]))
        except ShardError:
            return 0
        wholes[shard] = format.is_whole(store, files[shard])
        return -kind if wholes[shard] else kind

    if len(files) > _MOST_GLANCES:
        return np.zeros(len(files), np.int64)
    return np.array(concurrently(kind_of, range(len(files)), _GLANCES_AT_ONCE))


def _size_class(sample_bytes: float) -> int:
    """It rises by one where the size grows fourfold."""
    return int(sample_bytes).bit_length() // 2


def survey_index(store: Store, index: Index) -> list[Place]:
    """The same from an index, for which a place is a run of a shard's samples."""

    def places_in(pick: _Pick) -> list[Place]:
        entry = index.entries[pick.shard]
        runs = min(entry.samples, len(pick.offsets))
        firsts = [entry.samples * run // runs for run in range(1, runs)]
        starts = [int(index.bounds(store, pick.shard, first, first + 1)[0, 0]) for first in firsts]
        sizes = np.diff([0, *starts, entry.extent]).tolist()[:runs]
        densities = [entry.samples / runs / size for size in sizes]
        return [Place(Density(one, one), size, pick.shards) for one, size in zip(densities, sizes, strict=True)]

    kinds = np.array([_size_class(entry.extent / max(1, entry.samples)) for entry in index.entries])
    return list(chain.from_iterable(concurrently(places_in, _picks(index.files, kinds), _PLACES)))


def _picks(files: Sequence[File], kinds: Numbers) -> list[_Pick]:
    """The shards, by kind, size and then as listed, are cut into parts of equal chance. Each gets one place."""
    sizes = np.array([file.size for file in files])
    _, kinds, of_kind = np.unique(kinds, return_inverse=True, return_counts=True)
    chances = 1 / len(files) + sizes / max(1, sizes.sum()) + 1 / (len(of_kind) * of_kind[kinds])
    order = np.lexsort((np.frexp(sizes)[1], kinds))
    edges = np.append(0, np.cumsum(chances[order]))
    offsets = defaultdict(list)
    for point in (np.arange(_PLACES) + noise(_PLACES, seed=1)) / _PLACES * edges[-1]:
        turn = int(edges.searchsorted(point, "right")) - 1
        shard = int(order[turn])
        offset = int((point - edges[turn]) / chances[shard] * sizes[shard])
        offsets[shard].append(offset - offset % BLOCK_STEP)
    return [_Pick(shard, own, len(own) / float(chances[shard])) for shard, own in offsets.items() if sizes[shard]]


def mean_density(places: Sequence[Place]) -> float:
    if not places:
        return 0
    return fmean([place.density.mean for place in places], [place.bytes for place in places])


def share_to_fetch(format: ShardFormat, places: Sequence[Place]) -> float:
    """What counting costs beside a full scan. It is under 1 where that goes from header to header."""
    if format.has_rows or any(place.density.whole for place in places):
        return 1
    return min(1, mean_density(places) * _BYTES_OF_A_REQUEST) or 1


def of_samples(places: Sequence[Place], files: Sequence[File]) -> Unevenness:
    """For a source whose samples are served one for one."""
    by_bytes = [place.bytes for place in places]
    by_shards = [place.shards for place in places]
    density = mean_density(places)
    if not density:
        return of_bytes(places, files)

    def relative_mean(value: Callable[[Place], float]) -> float:
        return fmean(map(value, places), by_bytes) / density**2

    shard_samples = [(one.first * shard_bytes, one.second * shard_bytes) for one, shard_bytes, _ in places]
    return Unevenness(
        mean_bytes=math.ceil(1 / density),
        density=_spread([place.density[:2] for place in places], by_bytes),
        displaced=round(fmean([abs(place.density.mean / density - 1) for place in places], by_bytes) / 2, 4),
        shard_samples=_spread(shard_samples, by_shards),
        scatter=max(0, round(relative_mean(lambda place: _scatter(place.density)))),
        whole_bytes=round(relative_mean(lambda place: place.density.mean**2 * _bytes_if_whole(place))),
    )


def of_bytes(places: Sequence[Place], files: Sequence[File]) -> Unevenness:
    """For a source whose samples give as many items as they have bytes, as packed documents do."""
    sizes = [(file.size or 1, file.size or 1) for file in files]
    whole_bytes = 0.0
    if places:
        whole_bytes = fmean(map(_bytes_if_whole, places), [place.bytes for place in places])
    return Unevenness(shard_samples=_spread(sizes, [1] * len(sizes)), whole_bytes=round(whole_bytes))


def of_sample_sizes(places: Sequence[Place]) -> Unevenness:
    """For such a source whose lanes take equal numbers of samples, as they do of counted row groups."""
    places = [place for place in places if place.density.mean]
    if not places:
        return Unevenness()
    size = fmean([1 / place.density.mean for place in places], [place.bytes for place in places])
    return Unevenness(sample_size=_root(mean_density(places) * size - 1))


def _spread(pairs: Sequence[tuple[float, float]], weights: Sequence[float]) -> float:
    """The standard deviation over the mean, of what each pair are two measurements of, less what chance explains."""
    mean = fmean([(first + second) / 2 for first, second in pairs], weights)
    covariance = fmean([(first - mean) * (second - mean) for first, second in pairs], weights)
    errors = [weight * (first - second) ** 2 / 2 for (first, second), weight in zip(pairs, weights, strict=True)]
    by_chance = math.hypot(*errors) / math.fsum(weights)
    return _root((covariance - by_chance) / mean**2)


def _root(variance: float) -> float:
    return round(math.sqrt(max(0, variance)), 3)


def _scatter(density: Density) -> float:
    """The variance of the number of samples in a stretch, for each of its bytes."""
    if not density.stretch:
        return 0
    difference = (density.first - density.second) * density.stretch
    return (difference**2 / 2 - _ROUNDING_VARIANCE) / density.stretch


def _bytes_if_whole(place: Place) -> int:
    if place.density.whole:
        return place.shard_bytes
    return 0
