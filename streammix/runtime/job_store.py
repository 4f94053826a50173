"""The key-value store of the process group, through which ranks leave notes for each other.

Nothing here is a collective call. A write never fails, and every wait ends, whatever became of the other ranks.
"""

import os
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Self, TypeVar

import torch.distributed as dist
from torch.utils.data import get_worker_info

from streammix.internals.pytorch import default_store

T = TypeVar("T")

DEFAULT_WAIT_SECONDS = 60

_FIRST_PAUSE = 0.001
_LONGEST_PAUSE = 0.1
_GRACE_SECONDS = 2  # that calls which began in time may take beyond the wait


@dataclass
class OwnRecords:
    """What this process has done as one rank, by key. It outlives the loaders, as the store's entries do."""

    lists: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    counts: Counter[str] = field(default_factory=Counter)
    has_lost_store: bool = False  # its host has ended
    stuck: threading.Thread | None = None  # in a call that the store has not answered, which blocks all others


@lru_cache(64)
def _own_records(store: Any, rank: int) -> OwnRecords:
    return OwnRecords()


def _restart_count() -> str:
    """torchrun keeps its store when it restarts a job, so each attempt gets its own keys where it can.

    On several nodes it cannot: each node counts only the failures that it saw itself, so the ranks would never meet.
    An earlier attempt's entry is then read only for a rank that is behind, and only if it had the same plan, starting
    step and weights.
    """
    is_one_node = os.environ.get("GROUP_WORLD_SIZE", "1") == "1"
    if is_one_node:
        return os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return "0"


class JobStore:
    """Args:
    store: a `torch.distributed.Store`.
    rank, world_size: the data-parallel ones, as the mix has them.
    replicas: how many processes may have the same rank, as those of a tensor-parallel group do.
    """

    def __init__(self, store: Any, rank: int, world_size: int, replicas: int = 1) -> None:
        self.rank = rank
        self.world_size = world_size
        self.replicas = replicas
        self.own = _own_records(store, rank)
        self._store = store
        self._prefix = f"streammix/{_restart_count()}/"

    @classmethod
    def of_process_group(cls, rank: int, world_size: int) -> Self | None:
        """None where the other ranks of the mix cannot be reached."""
        if world_size == 1 or not (dist.is_available() and dist.is_initialized()):
            return None
        # A forked worker shares its parent's connection, so it must not use it.
        if get_worker_info() is not None or world_size > dist.get_world_size():
            return None
        return cls(default_store(), rank, world_size, dist.get_world_size() // world_size)

    @property
    def is_lost(self) -> bool:
        """Its host has ended, or does not answer."""
        stuck = self.own.stuck
        return self.own.has_lost_store or (stuck is not None and stuck.is_alive())

    @property
    def timeout_seconds(self) -> float:
        """The process group's: how long a collective call would wait for a slow rank."""
        return float(self._store.timeout.total_seconds())

    def set(self, key: str, value: bytes) -> None:
        self._call(self._store.set, self._prefix + key, value)

    def append(self, key: str, value: bytes) -> None:
        self._call(self._store.append, self._prefix + key, value)

    # The calls from here on wait for the store's answer, so make them only within `attempt` or `wait_until`.

    def set_if_absent(self, key: str, value: bytes) -> bytes | None:
        """Returns what the key holds afterwards."""
        return self._call(self._store.compare_set, self._prefix + key, b"", value)

    def has(self, key: str) -> bool:
        return bool(self._call(self._store.check, [self._prefix + key]))

    def get_present(self, keys: Sequence[str]) -> dict[str, bytes]:
        """The values of the keys that are set. A plain `get` would wait for the others."""
        full_keys = [self._prefix + key for key in keys]
        if keys and self._call(self._store.check, full_keys):
            values = self._call(self._store.multi_get, full_keys)
            return dict(zip(keys, values or (), strict=False))
        if len(keys) <= 1 or self.is_lost:
            return {}
        middle = len(keys) // 2
        return self.get_present(keys[:middle]) | self.get_present(keys[middle:])

    def attempt(self, calls: Callable[[], T], seconds: float) -> T | None:
        """What `calls` returns, or None if the store has not answered them within `seconds`."""
        if self.is_lost:
            return None
        results: list[T] = []
        # On a thread, because a store whose host is frozen blocks a call for as long as the group's own timeout.
        thread = threading.Thread(target=lambda: results.append(calls()), name="streammix-store", daemon=True)
        thread.start()
        thread.join(seconds + _GRACE_SECONDS)
        if thread.is_alive():
            self.own.stuck = thread
        return results[0] if results else None

    def wait_until(self, is_done: Callable[[], bool], seconds: float) -> bool:
        """Ask `is_done` again and again, for `seconds` at most. Returns its last answer."""
        deadline = time.monotonic() + seconds

        def keep_asking() -> bool:
            pause = _FIRST_PAUSE
            while not is_done():
                if self.is_lost or time.monotonic() >= deadline:
                    return False
                time.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)
            return True

        return bool(self.attempt(keep_asking, seconds))

    def _call(self, method: Callable[..., T], *arguments: object) -> T | None:
        if self.is_lost:
            return None
        try:
            return method(*arguments)
        except RuntimeError:  # torch's DistError and its kin
            self.own.has_lost_store = True
            return None
