"""The epoch of a dataset that is iterated without a `Loader`.

A DataLoader tells its dataset nothing of epochs. Each of its workers calls `iter()` on a copy, sooner or later, or
never if it is stopped first. So the copies keep one log in shared memory. The first worker to arrive adds the iteration
and decides its epoch, and the others find it there by the seed that the DataLoader gave them.

With two workers: worker 1 arrives first, and adds iteration 0 with epoch 0, which awaits worker 0. The next epoch is
now 1. Worker 0 arrives later, finds that it is awaited, and so takes epoch 0 as well.
"""

import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.context import get_spawning_popen
from typing import Any, NamedTuple

import msgspec
from torch.utils.data import get_worker_info

from streammix import randomness
from streammix.settings import whole_number
from streammix.shared_memory.numbers import SharedBytes

_LOG_BYTES = 8192


class _Iteration(msgspec.Struct, array_like=True):
    number: int
    epoch: int
    loader: str  # tells its workers from those of other iterations
    awaited: list[int]  # the workers that have not arrived
    running: int  # how many have not reached the end


class _Log(msgspec.Struct, array_like=True):
    chosen: int | None = None  # by set_epoch
    next_epoch: int = 0
    iterations: int = 0
    unfinished: list[_Iteration] = []


class EpochPass(NamedTuple):
    """One worker's pass over the dataset."""

    epoch: int
    iteration: int | None = None  # its number, if the epoch was counted and not chosen
    false_starts: int = 0  # the earlier iterations that began this epoch and did not finish it


class EpochCounter:
    """Shared by a process and its DataLoaders' workers. Any other process, such as a forked rank, counts for itself."""

    def __init__(self, chosen: int | None = None) -> None:
        self._shared = SharedBytes(_LOG_BYTES, msgspec.msgpack.encode(_Log(chosen)))
        self._owner = os.getpid()
        self._finished_here = -1  # the last epoch that this process served to its end
        _register(self)

    def __getstate__(self) -> dict[str, Any]:
        if get_spawning_popen():
            self.leave_parent()
        return vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _register(self)

    @property
    def chosen(self) -> int | None:
        """What `set_epoch` has named."""
        with self._shared.locked():
            return self._read().chosen

    def choose(self, epoch: int) -> None:
        epoch = whole_number("epoch", epoch, 0)
        self._own_the_log()  # a worker that calls set_epoch speaks only for itself
        with self._editing() as log:
            log.chosen = epoch

    def begin(self, needs_whole_pass: bool = False) -> EpochPass:
        """Begin this worker's pass. Call it from `__iter__`.

        Args:
            needs_whole_pass: the next iteration has this one's epoch again, unless all workers `finish` this one.
        """
        if randomness.is_borrowed():  # within a mix's stream or stage, which must give the same when it is run again
            return EpochPass(self.chosen or 0)
        self.leave_parent()
        worker, workers, loader = _this_worker()
        with self._editing() as log:
            if log.chosen is not None:
                return EpochPass(log.chosen)
            iteration = next((one for one in log.unfinished if one.loader == loader and worker in one.awaited), None)
            if iteration is None:
                # A worker that cycles over the dataset begins its next pass before the others have finished theirs.
                epoch = max(log.next_epoch, self._finished_here + 1)
                iteration = _Iteration(log.iterations, epoch, loader, list(range(workers)), workers)
                log.unfinished.append(iteration)
                log.iterations += 1
                if not needs_whole_pass:
                    log.next_epoch = epoch + 1
            iteration.awaited.remove(worker)
            earlier = [one for one in log.unfinished if one.number < iteration.number]
            false_starts = sum(one.epoch == iteration.epoch for one in earlier)
            return EpochPass(iteration.epoch, iteration.number, false_starts)

    def finish(self, this_pass: EpochPass, has_served: bool) -> None:
        """This worker has reached the end of its share."""
        if this_pass.iteration is None:
            return
        if has_served:
            self._finished_here = this_pass.epoch
        with self._editing() as log:
            for iteration in log.unfinished:
                if iteration.number == this_pass.iteration:
                    iteration.running -= 1
                    if not iteration.running:
                        log.next_epoch = max(log.next_epoch, this_pass.epoch + 1)
            log.unfinished = [iteration for iteration in log.unfinished if iteration.running]

    def go_on_with(self, epoch: int) -> None:
        """After a state was loaded, set the next iteration's epoch. One that `set_epoch` has named still wins."""
        if randomness.is_borrowed():
            return
        self._finished_here = -1
        with self._editing() as log:
            log.next_epoch = epoch

    def leave_parent(self) -> None:
        """Take a copy of an inherited log, unless this process is a DataLoader's worker.

        A process does this before it counts, and before it starts workers.
        """
        if self._owner != os.getpid() and not randomness.is_borrowed() and get_worker_info() is None:
            self._own_the_log()

    def _own_the_log(self) -> None:
        if self._owner != os.getpid():
            self._shared = self._shared.copy()
            self._owner = os.getpid()

    def _read(self) -> _Log:
        return msgspec.msgpack.decode(self._shared.read(), type=_Log)

    @contextmanager
    def _editing(self) -> Iterator[_Log]:
        with self._shared.locked():
            log = self._read()
            yield log
            encoded = msgspec.msgpack.encode(log)
            while len(encoded) > _LOG_BYTES:
                del log.unfinished[0]
                encoded = msgspec.msgpack.encode(log)
            self._shared.write(encoded)


def _this_worker() -> tuple[int, int, str]:
    """Its number, the number of workers, and a name that they have in common."""
    info = get_worker_info()
    if info is None:
        return 0, 1, ""
    return info.id, info.num_workers, f"{info.seed - info.id}/{info.num_workers}"


_counters: "weakref.WeakSet[EpochCounter]" = weakref.WeakSet()
_counters_lock = threading.RLock()  # held through a fork


def _register(counter: EpochCounter) -> None:
    with _counters_lock:
        _counters.add(counter)


def _before_fork() -> None:
    _counters_lock.acquire()
    for counter in _counters:
        counter.leave_parent()


def _in_parent() -> None:
    _counters_lock.release()


def _in_child() -> None:
    global _counters_lock
    _counters_lock = threading.RLock()


os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
