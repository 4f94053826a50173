"""Notice a field that the default collation lays out in one way in some batches, and in another way in others."""

from enum import Enum
from functools import lru_cache

from streammix.errors import SampleError
from streammix.hashing import derive
from streammix.shared_memory.numbers import SharedNumbers
from streammix.storage.files import printable

_SLOTS = 1024
_REMEDY = "Pass collate_fn=streammix.Collate(), under which batch[field][i] is always sample i."


class Layout(Enum):
    BY_SAMPLE = "an entry for each sample"
    BY_ENTRY = "an entry for each key or place"  # of dicts and tuples


Layouts = dict[str, Layout]  # by the field's path in the batch


class LayoutWatch:
    """Remembers the layouts in shared memory, since under a plain DataLoader only the workers run our code."""

    def __init__(self) -> None:
        self._seen = SharedNumbers(2 * _SLOTS)  # in a path's slot: its hash, on the side of its layout

    def check(self, layouts: Layouts) -> None:
        for path, layout in layouts.items():
            mark = _hash(path)
            slot = 2 * (mark % _SLOTS) + (layout is Layout.BY_SAMPLE)
            self._seen[slot] = mark
            if self._seen[slot ^ 1] == mark:
                raise SampleError(
                    f"batch{printable(path)} has an entry for each sample in some batches, and one for each key or "
                    f"place in those whose samples happen to have the same keys or lengths there. {_REMEDY}"
                )


@lru_cache(4096)
def _hash(path: str) -> int:
    return derive(path) >> 1
