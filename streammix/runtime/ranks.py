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
    """The rank and world size: from the arguments, else `torch.distributed`, else the environment.

    They are read as late as possible, since the process group may be started after the mix is made.
    """

    def __init__(self, rank: int | None, world_size: int | None) -> None:
        if rank is None and world_size == 1:
            rank = 0
        if (rank is None) != (world_size is None):
            raise ConfigError(f"Give rank and world_size together or not at all, but got {rank} and {world_size}.")
        self.given: tuple[int, int] | None = None
        if rank is not None:
            self.given = _checked(rank, world_size)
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
        rank = os.environ.get("RANK", "")
        world_size = os.environ.get("WORLD_SIZE", "") or "1"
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
            if self.given or is_split:
                return None
            return launcher_problem()
        if not is_split or dist.get_world_size() == 1:
            return None
        if self.given:
            return accelerate_problem()
        return accelerate_problem() or mesh_problem()

    def in_worker(self) -> tuple[Topology, int]:
        """The topology as seen from inside a DataLoader, and this worker's number."""
        info = get_worker_info()
        if info is None:
            self.check()
            return Topology(*self.current(), 1), 0
        if info.id == 0:
            self.check()
        return Topology(*self.current(), info.num_workers), info.id


def _checked(rank: object, world_size: object) -> tuple[int, int]:
    whole_rank = whole_number("rank", rank, 0)
    whole_size = whole_number("world_size", world_size, 1)
    if whole_rank >= whole_size:
        raise ConfigError(f"rank must be below world_size, but they are {rank} and {world_size}.")
    return whole_rank, whole_size
