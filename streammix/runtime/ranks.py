"""Which rank and worker this is."""

import os
from typing import Any

import torch.distributed as dist
from torch.utils.data import get_worker_info

from streammix.errors import ConfigError
from streammix.plan import Topology
from streammix.runtime.launchers import accelerate_problem, launcher_problem, mesh_problem
from streammix.settings import whole_number


def has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


class Ranks:
    """From the arguments, else `torch.distributed`, else the environment, read as late as possible."""

    def __init__(self, rank: int | None, world_size: int | None) -> None:
        if rank is None and world_size == 1:
            rank = 0
        if (rank is None) != (world_size is None):
            raise ConfigError(f"Give rank and world_size together or not at all, but got {rank} and {world_size}.")
        self.given = None if rank is None else _checked(rank, world_size)
        self._inherited: tuple[int, int] | None = None
        self._inherited_problem: str | None = None

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker has no process group, so it is told what its parent sees.
        return {"given": self.given, "_inherited": self.current(), "_inherited_problem": self._problem()}

    def current(self) -> tuple[int, int]:
        if self.given:
            return self.given
        if has_process_group():
            return dist.get_rank(), dist.get_world_size()
        if self._inherited and get_worker_info():
            return self._inherited
        rank, world_size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "") or "1"
        if world_size == "1" and not rank:
            return 0, 1
        if not (rank.isdecimal() and world_size.isdecimal()):
            raise ConfigError(
                f"RANK={rank!r} and WORLD_SIZE={world_size!r} do not tell this process's rank. Start the process group "
                "first, or pass rank= and world_size=."
            )
        return _checked(int(rank), int(world_size))

    def check(self) -> None:
        """Refuses ranks that would get the wrong data. Call it at `iter()`, since the process group may come late."""
        problem = self._problem()
        if problem:
            raise ConfigError(problem)

    def _problem(self) -> str | None:
        if self._inherited and get_worker_info():
            return self._inherited_problem
        is_split = self.current()[1] > 1
        if not has_process_group():
            return None if self.given or is_split else launcher_problem()
        if not is_split or dist.get_world_size() == 1:
            return None
        if self.given:
            return accelerate_problem()
        return accelerate_problem() or mesh_problem()

    def in_worker(self) -> tuple[Topology, int]:
        """The topology as seen from inside a DataLoader, and this worker's number."""
        if not (info := get_worker_info()) or not info.id:
            self.check()
        return Topology(*self.current(), info.num_workers if info else 1), info.id if info else 0


def _checked(rank: object, world_size: object) -> tuple[int, int]:
    pair = whole_number("rank", rank, 0), whole_number("world_size", world_size, 1)
    if pair[0] >= pair[1]:
        raise ConfigError(f"rank must be below world_size, but they are {rank} and {world_size}.")
    return pair
