"""Where a trainer posts new weights for its workers to read."""

from collections.abc import Iterator

from streammix.mixing.live_weights import WeightChange
from streammix.shared_memory.numbers import SharedNumbers


class WeightMailbox:
    """A change is posted for a step that no worker has begun, and read only at that step, so timing has no say.

    Args:
        steps: the most by which a change that is posted can be ahead of one that is still to be read.
    """

    def __init__(self, sources: int, steps: int) -> None:
        self._width, self._rows = 1 + sources, 1 + steps
        self._cells = SharedNumbers(self._width * self._rows)

    def post(self, change: WeightChange) -> None:
        self._cells.write(change.step % self._rows * self._width, (change.step + 1, *change.shares))

    def due(self, steps: range) -> Iterator[WeightChange]:
        for step in steps:
            if self._cells[start := step % self._rows * self._width] == step + 1 > 0:
                yield WeightChange(step, self._cells.read(start + 1, start + self._width))
