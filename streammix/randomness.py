"""Lend the global generators of `random`, NumPy and torch to users' functions, and put them back afterwards.

with borrowed():
    reseed(7)
    augment(sample)  # the same on every run, and the trainer's own draws are not disturbed
"""

import os
import pickle
import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

Snapshot = tuple[Any, Any, torch.Tensor]

# The generators belong to the process, so threads that run lanes take turns.
_lock = threading.Lock()
_thread = threading.local()  # `lent` holds what to put back, while this thread has the lock


def _forget_borrower() -> None:
    """A forked child does not have the thread that may hold the lock."""
    global _lock, _thread
    _lock = threading.Lock()
    _thread = threading.local()


os.register_at_fork(after_in_child=_forget_borrower)


def snapshot() -> Snapshot:
    return random.getstate(), np.random.get_state(legacy=False), torch.default_generator.get_state()


def fingerprint() -> object:
    """A value that can be compared, and that changes with any draw."""
    python, numpy, pytorch = snapshot()
    return python, pickle.dumps(numpy), pytorch.numpy().tobytes()


def restore(saved: Snapshot) -> None:
    python, numpy, pytorch = saved
    random.setstate(python)
    np.random.set_state(numpy)
    torch.default_generator.set_state(pytorch)


def reseed(seed: int) -> None:
    """Call it within `borrowed()`. The seeds differ, since the three run the same algorithm."""
    random.seed(seed)
    np.random.seed(seed >> 32)
    torch.default_generator.manual_seed(seed & 0xFFFFFFFF)


def scramble() -> None:
    """Seed the process's own generators by chance."""
    with _lock:
        reseed(int.from_bytes(os.urandom(8)))


def resume(state: int | Snapshot) -> None:
    """Begin from a seed, or go on from a snapshot."""
    if isinstance(state, int):
        reseed(state)
    else:
        restore(state)


def is_borrowed() -> bool:
    """Whether this thread is running a user's function whose results must repeat."""
    return bool(getattr(_thread, "lent", None))


@contextmanager
def borrowed() -> Iterator[None]:
    """Whatever is seeded or drawn within it is undone afterwards. It may be nested."""
    if is_borrowed():
        outer = snapshot()
        try:
            yield
        finally:
            restore(outer)
        return
    with _lock:
        _thread.lent = snapshot()
        try:
            yield
        finally:
            restore(_thread.lent)  # `aside` may have renewed it
            _thread.lent = None


@contextmanager
def aside() -> Iterator[None]:
    """Give borrowed generators back during a wait, so that one stalled read holds up no other thread."""
    if not is_borrowed():
        yield
        return
    ours = snapshot()
    restore(_thread.lent)
    _thread.lent = None
    _lock.release()
    try:
        yield
    finally:
        _lock.acquire()
        _thread.lent = snapshot()
        restore(ours)
