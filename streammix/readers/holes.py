"""Pass over the positions whose samples were in a shard that has been removed."""

from collections import deque

import numpy as np

from streammix.checkpoint.packed import Bits


class Holes:
    """Where they lie among samples that are about to be served.

    >>> holes = Holes(np.array([False, True, True, False, False, True]))
    >>> [holes.next_run(most=9) for _ in range(3)]
    [(0, 1), (2, 2), (1, 9)]
    """

    def __init__(self, is_hole: Bits) -> None:
        edges = np.flatnonzero(np.diff(is_hole, prepend=True, append=True))  # where samples start and stop in turn
        lengths = np.diff(edges, prepend=0, append=len(is_hole)).tolist()
        self._runs = deque(zip(lengths[:-1:2], lengths[1::2], strict=True))  # so many holes, then so many samples
        self._at_the_end: int = lengths[-1]

    def __bool__(self) -> bool:
        return bool(self._runs or self._at_the_end)

    def next_run(self, most: int) -> tuple[int, int]:
        """How many holes come next, and how many samples may be taken after them."""
        if not self._runs:
            holes, self._at_the_end = self._at_the_end, 0
            return holes, most
        holes, samples = self._runs.popleft()
        if samples > most:
            self._runs.appendleft((0, samples - most))
        return holes, min(samples, most)
