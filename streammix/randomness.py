"""Lend the global generators of `random`, NumPy and torch to users' functions, and put them back afterwards."""

import os
import pickle
import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch

Snapshot = tuple[Any, Any, torch.Tensor]

# The generators belong to the process, so threads that run lanes take turns.
_lock = threading.Lock()
_thread = threading.local()  # `lent` holds what to put back, while this thread has the lock
os.register_at_fork(after_in_child=lambda: globals().update(_lock=threading.Lock(), _thread=threading.local()))


def snapshot() -> Snapshot:
    return random.getstate(), np.random.get_state(legacy=False), torch.default_generator.get_state()


def fingerprint() -> object:
    """It changes with any draw."""
    python, numpy, pytorch = snapshot()
    return python, pickle.dumps(numpy), pytorch.numpy().tobytes()


def restore(saved: Snapshot) -> None:
    random.setstate(saved[0])
    np.random.set_state(saved[1])
    torch.default_generator.set_state(saved[2])


def reseed(seed: int) -> None:
    """Call it within `borrowed()`. The seeds differ, since the three run the same algorithm."""
    random.seed(seed)
    np.random.seed(seed >> 32)
    torch.default_generator.manual_seed(seed & 0xFFFFFFFF)


def scramble() -> None:
    """Seed the process's own generators by chance."""
    with _lock:
        reseed(int.from_bytes(os.urandom(8)))


def resume(draws: int | Snapshot) -> None:
    reseed(draws) if isinstance(draws, int) else restore(draws)


def is_borrowed() -> bool:
    """Whether this thread is running a user's function whose results must repeat."""
    return bool(getattr(_thread, "lent", None))


@contextmanager
def borrowed() -> Iterator[None]:
    outermost = not is_borrowed()
    with _lock if outermost else nullcontext():
        saved = snapshot()
        if outermost:
            _thread.lent = saved
        try:
            yield
        finally:
            restore(_thread.lent if outermost else saved)
            if outermost:
                _thread.lent = None


@contextmanager
def aside() -> Iterator[None]:
    """Give borrowed generators back during a wait, so that one stalled read holds up no other thread."""
    if not (theirs := getattr(_thread, "lent", None)):
        yield
        return
    ours, _thread.lent = snapshot(), None
    restore(theirs)
    _lock.release()
    try:
        yield
    finally:
        _lock.acquire()
        _thread.lent = snapshot()
        restore(ours)
