"""Find the rows that sidecar files hold for a lane's samples."""

import logging
from collections import Counter, defaultdict
from functools import partial
from typing import NamedTuple

import numpy as np

from streammix.catalog.shardset import ShardSet
from streammix.catalog.sidecars import Sidecar, Sidecars, key_text
from streammix.formats.protocol import Sample
from streammix.integers import Numbers
from streammix.readers.thread_pools import ThreadPools
from streammix.storage.files import is_local
from streammix.storage.store import Store

log = logging.getLogger("streammix")


class Lacking(NamedTuple):
    """Stands for the row of a sample that has none."""

    why: str


def slot(number: int) -> str:
    """The field in which a sample carries its row of the source's n-th join, up to that stage."""
    return f"__join_{number}__"


class SidecarMatcher:
    """Puts each sample's row into its `field`. It keeps the sidecars of the last two groups of shards in memory.

    Args:
        group: the number of shards that a pass stays with at a time.
    """

    def __init__(
        self,
        shards: ShardSet,
        shard_store: Store,
        sidecars: Sidecars,
        field: str,
        thread_pools: ThreadPools,
        group: int,
    ) -> None:
        self._shard_store = shard_store
        self.store = Store(sidecars.shards.access)
        self._sidecars = sidecars
        self._field = field
        self._group = group
        self._shard_numbers = shards.numbers
        self._each = partial(thread_pools.read_each, local=is_local(sidecars.shards.files[0].url))
        self._kept: dict[int, Sidecar] = {}  # by shard, the most recently used last
        self._related: set[int] = set()  # the shards that are known to share a key with their sidecars
        self._misses: Counter[int] = Counter()  # of each of the others, the samples so far
        self._has_logged_damage = False

    def match(self, samples: list[Sample], order: Numbers | None) -> list[str]:
        """Give each sample its row, and return the problems of the sidecars that were read. `order` is the pass's."""
        by_url = defaultdict(list)
        for sample in samples:
            by_url[sample["__url__"]].append(sample)
        by_shard = {self._shard_numbers[url]: of_shard for url, of_shard in by_url.items()}
        shards = sorted(by_shard)
        if order is not None:
            shards = order[np.isin(order, list(by_shard))].tolist()

        problems = []
        for at in range(0, len(shards), self._group):
            together = shards[at : at + self._group]
            problems += self._hold(together)
            for shard in together:
                self._match(by_shard[shard], shard)
            for shard in together:
                self._check_related(shard)
        if not self._sidecars.skips:
            return problems
        if problems and not self._has_logged_damage:
            log.warning("join: what is damaged in the sidecars is left out. The first: %s.", problems[0])
            self._has_logged_damage = True
        return []

    def _hold(self, shards: list[int]) -> list[str]:
        """Have these shards' sidecars in memory, and return the problems of those that had to be read."""
        kept = self._kept
        new = [shard for shard in shards if shard not in kept]
        for shard in shards:
            if shard in kept:
                kept[shard] = kept.pop(shard)  # moves it to the end
        while len(kept) + len(new) > 2 * self._group:
            del kept[next(iter(kept))]
        kept.update(zip(new, self._each(partial(self._sidecars.read, self.store), new), strict=True))
        return [problem for shard in new for problem in kept[shard].problems]

    def _match(self, samples: list[Sample], shard: int) -> None:
        sidecar = self._kept[shard]
        rows = sidecar.rows
        column = self._sidecars.own_key
        misses = 0
        for sample in samples:
            value = sample.get(column)
            key = value if type(value) is str else key_text(value)  # spares most samples a call
            if key in rows:
                sample[self._field] = rows[key]
            else:
                sidecar.refuse_lost_zeros(value)
                sample[self._field] = Lacking(f"has the key {key!r}, which is not in {sidecar.described}")
                misses += 1
        if misses < len(samples):
            self._related.add(shard)
        elif shard not in self._related:
            self._misses[shard] += misses

    def _check_related(self, shard: int) -> None:
        """A lane sees only some of a shard's samples, so the shard is searched before its sidecar is refused.

        A sidecar may have rows for just a few. So once any pair's keys have matched, the search waits until a match
        was to be expected. It then reads about as much as the lane has read of that shard.
        """
        sidecar = self._kept[shard]
        if shard in self._related or not sidecar.rows:
            return
        if self._related and self._misses[shard] * len(sidecar.rows) < self._sidecars.samples_in(shard):
            return
        self._sidecars.refuse_unrelated(self._shard_store, shard, sidecar)
        self._related.add(shard)
