"""Share shards that can only be read from their start among the lanes, by their bytes.

A pass lays the shards end to end in a random order. With shards of 300 and 100 MB, a window from 200 to 350 MB has the
last third of the first and the first half of the second. It reads both from their start to their end, and keeps every
third sample of one and every second of the other.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from streammix.formats.protocol import Parsed
from streammix.integers import Numbers

_WHOLE = 1 << 32
_GOLDEN_STEP = 0x9E3779B9  # its multiples, modulo `_WHOLE`, are spread evenly over any part of that


class ShardShare(NamedTuple):
    shard: int
    low: int  # in 1 / `_WHOLE`
    high: int

    def of(self, chunks: Iterator[Parsed], seed: int) -> Iterator[Parsed]:
        """Its entries among all of the shard's. Their bounds then tell only their sizes."""
        if self.high - self.low == _WHOLE:
            yield from chunks
            return
        number = seed % _WHOLE
        for entries, starts, ends in chunks:
            points = np.arange(number, number + len(entries), dtype=np.uint64) * _GOLDEN_STEP % _WHOLE
            number += len(entries)
            own = np.flatnonzero((points >= self.low) & (points < self.high)).tolist()
            edges = np.cumsum([0, *(ends[place] - starts[place] for place in own)]).tolist()
            yield Parsed([entries[place] for place in own], edges[:-1], edges[1:])


def shares_between(low: int, high: int, starts: Numbers, order: Numbers | None) -> list[ShardShare]:
    """Of the bytes from `low` to `high`, with the shards in this order.

    Args:
        starts: where each shard starts in stored order, and then the end.
    """
    if order is None:
        order = np.arange(len(starts) - 1)
    edges = np.append(0, np.cumsum(np.diff(starts)[order]))
    shares = []
    for turn in range(int(edges.searchsorted(low, "right")) - 1, int(edges.searchsorted(high))):
        begins, ends = edges[turn : turn + 2].tolist()
        first = (max(low, begins) - begins) * _WHOLE // (ends - begins)
        last = (min(high, ends) - begins) * _WHOLE // (ends - begins)
        shares.append(ShardShare(int(order[turn]), first, last))
    return shares
