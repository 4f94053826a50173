"""Where a trainer posts new weights for its workers to read."""

from collections.abc import Iterator

from streammix.mixing.live_weights import WeightChange
from streammix.shared_memory.numbers import SharedNumbers


class WeightMailbox:
    """A change is posted for a step that no worker has begun, and read only at that step, so timing has no say.

    Changes lie in a ring of rows in shared memory. With 4 rows, the shares (3, 1) for step 10 are row 2: [11, 3, 1].
    A row begins with its step + 1, so that an empty one, which is all zeros, belongs to no step.

    Args:
        steps: the most by which a change that is posted can be ahead of one that is still to be read.
    """

    def __init__(self, sources: int, steps: int) -> None:
        self._width = 1 + sources
        self._rows = 1 + steps
        self._cells = SharedNumbers(self._width * self._rows)

    def post(self, change: WeightChange) -> None:
        self._cells.write(self._start_of(change.step), (change.step + 1, *change.shares))

    def due(self, steps: range) -> Iterator[WeightChange]:
        """The changes that were posted for these steps."""
        for step in steps:
            start = self._start_of(step)
            if step >= 0 and self._cells[start] == step + 1:
                yield WeightChange(step, self._cells.read(start + 1, start + self._width))

    def _start_of(self, step: int) -> int:
        return step % self._rows * self._width
