"""The order of a joined source's pass, which stays with a few shards at a time, whose sidecars a lane keeps."""

import numpy as np

from streammix.hashing import derive
from streammix.integers import Numbers
from streammix.order.permutations import block_order, permuted


def shard_order(shards: int, seed: int) -> Numbers:
    return permuted(np.arange(shards), shards, seed)


class JoinOrder:
    """The shards are laid end to end in a random order, and blocks are permuted within each `group` of them.

    >>> join_order = JoinOrder(np.array([0, 5, 9, 20]), group=2, seed=1)
    >>> sorted(join_order.stored(join_order.places(0, 20, block=2)).tolist()) == list(range(20))
    True

    Args:
        starts: where each shard starts in stored order, and then the end; in samples or in bytes.
    """

    def __init__(self, starts: Numbers, group: int, seed: int) -> None:
        self.order = shard_order(len(starts) - 1, seed)
        self.starts = np.append(0, np.cumsum(np.diff(starts)[self.order]))  # in this order
        self._stored_starts = starts
        self._group = group
        self._seed = seed

    def places(self, start: int, stop: int, block: int = 1, unit: int = 1) -> Numbers:
        """Those that the pass serves from `start` to `stop`. All are in `unit`s of this order's starts."""
        group_starts = np.append(self.starts[:: self._group], self.starts[-1])
        edges = np.unique(-(-group_starts // unit))
        parts = []
        for number in range(int(edges.searchsorted(start, "right")) - 1, int(edges.searchsorted(stop))):
            low, high = edges[number : number + 2].tolist()
            first = max(start, low) - low
            last = min(stop, high) - low
            parts.append(low + block_order(first, last, high - low, block, derive(self._seed, number)))
        return np.concatenate(parts)

    def stored(self, places: Numbers) -> Numbers:
        """Where these places of the pass lie in stored order."""
        shards = self.starts.searchsorted(places, "right") - 1
        stored: Numbers = self._stored_starts[self.order[shards]] + places - self.starts[shards]
        return stored

    def groups_of(self, stored: Numbers) -> Numbers:
        shards = self._stored_starts[:-1].searchsorted(stored, "right") - 1
        return np.argsort(self.order)[shards] // self._group
