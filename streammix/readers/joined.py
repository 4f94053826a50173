"""Find the rows that twin files hold for a lane's samples."""

import logging
from collections import defaultdict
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

_SUSPICIOUS = 100  # samples, if none of them has a twin


class Lacking(NamedTuple):
    """Stands for the row of a sample that has none."""

    why: str


def slot(number: int) -> str:
    """The field in which a sample carries its row of the source's n-th join, up to that stage."""
    return f"__join_{number}__"


class Matcher:
    """Keeps the twins of the shards that came last: those of two groups."""

    def __init__(self, shards: ShardSet, twins: Twins, field: str, crew: Crew, group: int) -> None:
        self.store = Store(twins.shards.access)
        self._twins, self._field, self._group = twins, field, group
        self._numbers = shards.numbers
        self._each = partial(crew.read_each, local=is_local(twins.shards.files[0].url))
        self._kept: dict[int, Twin] = {}
        self._said = {"damage": False, "no match": False}

    def match(self, samples: list[Sample], order: Numbers | None) -> list[str]:
        """Give each sample its row, and return the problems of the twins that were read. `order` is the pass's."""
        by_url = defaultdict(list)
        for sample in samples:
            by_url[sample["__url__"]].append(sample)
        by_shard = {self._numbers[url]: ones for url, ones in by_url.items()}
        shards = sorted(by_shard) if order is None else order[np.isin(order, list(by_shard))].tolist()
        problems, matched = [], 0
        for at in range(0, len(shards), self._group):
            problems += self._hold(together := shards[at : at + self._group])
            matched += sum(self._match(by_shard[shard], shard) for shard in together)
        if not matched and len(samples) >= _SUSPICIOUS:
            self._say("no match", f"none of {len(samples):,} samples has a twin. One {samples[0][self._field].why}")
        if problems and self._twins.skips:
            self._say("damage", f"what is damaged in the twins is left out. The first: {problems[0]}")
        return [] if self._twins.skips else problems

    def _hold(self, shards: list[int]) -> list[str]:
        kept, new = self._kept, [shard for shard in shards if shard not in self._kept]
        kept.update({shard: kept.pop(shard) for shard in shards if shard in kept})
        while len(kept) + len(new) > 2 * self._group:
            del kept[next(iter(kept))]
        kept.update(zip(new, self._each(partial(self._twins.read, self.store), new), strict=True))
        return [problem for shard in new for problem in kept[shard].problems]

    def _match(self, samples: list[Sample], shard: int) -> int:
        rows, column, matched = self._kept[shard].rows, self._twins.own_key, 0
        for sample in samples:
            key = value if type(value := sample.get(column)) is str else key_text(value)
            if key is not None and (row := rows.get(key)):
                sample[self._field], matched = row, matched + 1
            else:
                example = f", whose keys are like {next(iter(rows))!r}" if rows else ""
                where = self._twins.shards.files[shard].shown
                sample[self._field] = Lacking(f"has the key {key!r}, which is not in {where}{example}")
        return matched

    def _say(self, what: str, text: str) -> None:
        if not self._said[what]:
            log.warning("join: %s.", text)
        self._said[what] = True
