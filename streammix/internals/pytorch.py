"""torch's private names."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data._utils import pin_memory, worker


def default_store() -> Any:
    """The key-value store of the default process group."""
    return torch.distributed.distributed_c10d._get_default_store()


def pinned(batch: Any) -> Any:
    return pin_memory.pin_memory(batch)  # type: ignore[no-untyped-call]


def stop_workers(batches: Any) -> bool:
    """Stop the workers of a DataLoader's iterator, and tell whether it had any."""
    if not hasattr(batches, "_shutdown_workers"):
        return False
    batches._shutdown_workers()
    return True


def mesh_groups() -> list[tuple[str, int]]:
    """The dimension's name and the size of each process group that a device mesh has made."""
    groups = [group for group in dist.distributed_c10d._world.pg_map if group.group_desc.startswith("mesh_")]
    return [(group.group_desc.removeprefix("mesh_"), group.size()) for group in groups]


@contextmanager
def as_worker(place: tuple[int, int] | None, seed: int) -> Iterator[None]:
    """Have `get_worker_info` answer for lane `place[0]` of `place[1]`, or say that there are no workers.

    After a resume a lane may run in another worker than before, and it must still get the share that it had.
    """
    actual = worker._worker_info
    shown = None
    if actual and place:
        lane, lanes = place
        shown = copy.copy(actual)
        object.__setattr__(shown, "id", lane * actual.num_workers // lanes)
        object.__setattr__(shown, "seed", seed >> 1)
    worker._worker_info = shown
    try:
        yield
    finally:
        worker._worker_info = actual
