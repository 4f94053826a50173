"""Find the rows that twin files hold for a lane's samples."""

import logging
from collections import Counter, defaultdict
from functools import partial
from typing import NamedTuple

import numpy as np

from streammix.catalog.shardset import ShardSet
from streammix.catalog.twins import Twin, Twins, key_text
from streammix.formats.protocol import Sample
from streammix.plan.order import Numbers
from streammix.readers.crew import Crew
from streammix.storage.files import is_local
from streammix.storage.store import Store

log = logging.getLogger("streammix")


class Lacking(NamedTuple):
    """Stands for the row of a sample that has none."""

    why: str


def slot(number: int) -> str:
    """The field in which a sample carries its row of the source's n-th join, up to that stage."""
    return f"__join_{number}__"


class Matcher:
    """Keeps the twins of the shards that came last: those of two groups."""

    def __init__(self, shards: ShardSet, shard_store: Store, twins: Twins, field: str, crew: Crew, group: int) -> None:
        self._shard_store = shard_store
        self.store = Store(twins.shards.access)
        self._twins, self._field, self._group = twins, field, group
        self._numbers = shards.numbers
        self._each = partial(crew.read_each, local=is_local(twins.shards.files[0].url))
        self._kept: dict[int, Twin] = {}
        self._related: set[int] = set()  # the shards that are known to share a key with their twins
        self._misses: Counter[int] = Counter()  # of each of the others, the samples so far
        self._has_logged_damage = False

    def match(self, samples: list[Sample], order: Numbers | None) -> list[str]:
        """Give each sample its row, and return the problems of the twins that were read. `order` is the pass's."""
        by_url = defaultdict(list)
        for sample in samples:
            by_url[sample["__url__"]].append(sample)
        by_shard = {self._numbers[url]: ones for url, ones in by_url.items()}
        shards = sorted(by_shard) if order is None else order[np.isin(order, list(by_shard))].tolist()
        problems = []
        for at in range(0, len(shards), self._group):
            together = shards[at : at + self._group]
            problems += self._hold(together)
            for shard in together:
                self._match(by_shard[shard], shard)
            for shard in together:
                self._check_related(shard)
        if not self._twins.skips:
            return problems
        if problems and not self._has_logged_damage:
            log.warning("join: what is damaged in the twins is left out. The first: %s.", problems[0])
            self._has_logged_damage = True
        return []

    def _hold(self, shards: list[int]) -> list[str]:
        kept, new = self._kept, [shard for shard in shards if shard not in self._kept]
        kept.update({shard: kept.pop(shard) for shard in shards if shard in kept})
        while len(kept) + len(new) > 2 * self._group:
            del kept[next(iter(kept))]
        kept.update(zip(new, self._each(partial(self._twins.read, self.store), new), strict=True))
        return [problem for shard in new for problem in kept[shard].problems]

    def _match(self, samples: list[Sample], shard: int) -> None:
        twin = self._kept[shard]
        rows, column, misses = twin.rows, self._twins.own_key, 0
        for sample in samples:
            value = sample.get(column)
            key = value if type(value) is str else key_text(value)
            if key in rows:
                sample[self._field] = rows[key]
            else:
                twin.refuse_lost_zeros(value)
                sample[self._field] = Lacking(f"has the key {key!r}, which is not in {twin.described}")
                misses += 1
        if misses < len(samples):
            self._related.add(shard)
        elif shard not in self._related:
            self._misses[shard] += misses

    def _check_related(self, shard: int) -> None:
        """A lane sees only some of a shard's samples, so the shard is searched before its twin is refused.

        A twin may have rows for just a few. So once the keys of any pair have matched, the search waits until a match
        was to be expected. It then reads about as much as the lane has read of that shard.
        """
        twin = self._kept[shard]
        if shard in self._related or not twin.rows:
            return
        if self._related and self._misses[shard] * len(twin.rows) < self._twins.samples_in(shard):
            return
        self._twins.refuse_unrelated(self._shard_store, shard, twin)
        self._related.add(shard)
