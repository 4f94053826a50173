"""torch's private names."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.data._utils import pin_memory, worker


def pinned(batch: Any) -> Any:
    return pin_memory.pin_memory(batch)  # type: ignore[no-untyped-call]


def stop_workers(batches: Any) -> bool:
    """Whether this iterator of a DataLoader had any."""
    if had := hasattr(batches, "_shutdown_workers"):
        batches._shutdown_workers()
    return had


@contextmanager
def as_worker(place: tuple[int, int] | None, seed: int) -> Iterator[None]:
    """Have `get_worker_info` answer for lane `place[0]` of `place[1]`, or say that there are no workers.

    After a resume a lane may run in another worker than before, and it must still get the share that it had.
    """
    actual, shown = worker._worker_info, None
    if actual and place:
        shown = copy.copy(actual)
        object.__setattr__(shown, "id", place[0] * actual.num_workers // place[1])
        object.__setattr__(shown, "seed", seed >> 1)
    worker._worker_info = shown
    try:
        yield
    finally:
        worker._worker_info = actual
