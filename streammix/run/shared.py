"""Numbers in shared memory, since persistent workers never see a plain attribute change."""

import multiprocessing
from collections.abc import Sequence
from multiprocessing.context import get_spawning_popen
from typing import Any


class SharedNumbers:
    def __init__(self, size_or_values: int | Sequence[int] = 1) -> None:
        self._cells = multiprocessing.RawArray("q", size_or_values)

    def __reduce_ex__(self, protocol: Any) -> Any:
        # Shared memory can be pickled only for a process that is starting. Any other copy is independent.
        return super().__reduce_ex__(protocol) if get_spawning_popen() else (SharedNumbers, (self._cells[:],))

    def __getitem__(self, place: int) -> int:
        return int(self._cells[place])

    def __setitem__(self, place: int, value: int) -> None:
        self._cells[place] = value

    def read(self, start: int, stop: int) -> tuple[int, ...]:
        return tuple(self._cells[start:stop])

    def write(self, start: int, values: Sequence[int]) -> None:
        self._cells[start : start + len(values)] = values
