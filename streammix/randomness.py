"""Lend the global generators of `random`, NumPy and torch to users' functions, and put them back afterwards."""

import os
import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

Snapshot = tuple[Any, Any, torch.Tensor]

# The generators belong to the process, so threads that run lanes take turns.
_lock = threading.RLock()
os.register_at_fork(after_in_child=lambda: globals().update(_lock=threading.RLock()))


def snapshot() -> Snapshot:
    return random.getstate(), np.random.get_state(legacy=False), torch.default_generator.get_state()


def restore(saved: Snapshot) -> None:
    random.setstate(saved[0])
    np.random.set_state(saved[1])
    torch.default_generator.set_state(saved[2])


def reseed(seed: int) -> None:
    """Call it within `borrowed()`. The seeds differ, since the three run the same algorithm."""
    random.seed(seed)
    np.random.seed(seed >> 32)
    torch.default_generator.manual_seed(seed & 0xFFFFFFFF)


@contextmanager
def borrowed() -> Iterator[None]:
    with _lock:
        saved = snapshot()
        try:
            yield
        finally:
            restore(saved)
