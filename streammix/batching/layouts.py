"""Notice a field that the default collation lays out in one way in some batches, and in another way in others.

The tuples (1, 2) and (3, 4) are collated to an entry for each place: [tensor([1, 3]), tensor([2, 4])]. The tuples
(1, 2) and (3,) stay an entry for each sample. If both happen to a field, `batch[field][0]` has two meanings.
"""

from enum import Enum
from functools import lru_cache

from streammix.errors import SampleError
from streammix.hashing import derive
from streammix.shared_memory.numbers import SharedNumbers
from streammix.storage.files import printable

_SLOTS = 1024
_REMEDY = "Pass collate_fn=streammix.Collate(), under which batch[field][i] is always sample i."


class FieldLayout(Enum):
    BY_SAMPLE = "an entry for each sample"
    BY_ENTRY = "an entry for each key or place"  # of dicts and tuples


Layouts = dict[str, FieldLayout]  # by the field's path in the batch


class LayoutWatch:
    """Remembers the layouts in shared memory, since under a plain DataLoader only the workers run our code."""

    def __init__(self) -> None:
        # A path has a slot with a cell for each layout. The path's hash is written into that of its layout.
        self._seen = SharedNumbers(2 * _SLOTS)

    def check(self, layouts: Layouts) -> None:
        for path, layout in layouts.items():
            mark = _hash(path)
            own_cell = 2 * (mark % _SLOTS)
            other_cell = own_cell + 1
            if layout is FieldLayout.BY_SAMPLE:
                own_cell, other_cell = other_cell, own_cell
            self._seen[own_cell] = mark
            if self._seen[other_cell] == mark:
                raise SampleError(
                    f"batch{printable(path)} has an entry for each sample in some batches, and one for each key or "
                    f"place in those whose samples happen to have the same keys or lengths there. {_REMEDY}"
                )


@lru_cache(4096)
def _hash(path: str) -> int:
    return derive(path) >> 1
