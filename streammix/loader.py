"""The loader that a trainer iterates, saves and resumes."""

import os
import time
import traceback
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple, Self

import torch
import torch.distributed as dist
from msgspec.structs import replace
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torch.utils.data._utils.pin_memory import pin_memory

from streammix.errors import ConfigError, StreamMixError
from streammix.plan.blueprint import Topology
from streammix.plan.deal import Cursor
from streammix.plan.state import State, load_state, seal
from streammix.run.handover import Handover, unmap_batches
from streammix.run.ranks import has_process_group
from streammix.run.stream import BatchStream, Parcel
from streammix.settings import whole_number
from streammix.sources.feed import Tally
from streammix.storage.arena import keep_freed_batches

_REFUSED = {
    "batch_size": "the mix makes whole batches; its counts set their size",
    "batch_sampler": "the mix makes whole batches",
    "sampler": "the mix chooses the samples",
    "shuffle": "the sources shuffle themselves",
    "drop_last": "no batch is ever short",
    "collate_fn": "pass it to the mix",
}


class _Progress(NamedTuple):
    """Replaced as a whole, so that a signal handler that saves the state never sees half a step."""

    origin: State  # where the live workers began
    steps: int
    epoch_step: int
    cursors: dict[int, dict[str, Cursor]]


class Loader:
    """Runs a mix on a DataLoader's workers, with a state that resumes on any number of ranks and workers.

    Each `iter()` yields `len(loader)` batches from where the stream stands. Only the first after loading a state that
    was saved within an epoch finishes that epoch instead.

    >>> from streammix import Mix
    >>> mix = Mix({"a": range(100), "b": range(100, 110)}, {"a": 3, "b": 1}, collate_fn=list)
    >>> loader, resumed = Loader(mix), Loader(mix)
    >>> batches = iter(loader)
    >>> first = next(batches)
    >>> resumed.load_state_dict(loader.state_dict())
    >>> next(iter(resumed)) == next(batches)
    True

    Args:
        gather_state: `state_dict()` collects every rank's cursors, so all ranks must call it together.
        dataloader_options: for torch's DataLoader, such as `num_workers`, `pin_memory` and `prefetch_factor`.
    """

    def __init__(self, mix: BatchStream, *, gather_state: bool = False, **dataloader_options: Any) -> None:
        if not isinstance(mix, BatchStream):
            raise ConfigError(f"Loader takes a Mix, but got a {type(mix).__name__}. Wrap it: Mix([source], [count]).")
        for option, why in _REFUSED.items():
            if dataloader_options.pop(option, None) not in (None, False):
                raise ConfigError(f"Loader takes no {option}=: {why}.")
        if not dataloader_options.get("in_order", True):
            raise ConfigError("Loader takes no in_order=False: the order of batches would depend on timing.")
        dataloader_options.pop("persistent_workers", None)  # they always are
        self._mix = mix
        self._gather_state = gather_state
        # A generator of its own, or starting the workers would draw from the trainer's.
        self._options = {"generator": torch.Generator(), **dataloader_options, "batch_size": None, "collate_fn": _same}
        self._workers = max(1, whole_number("num_workers", dataloader_options.get("num_workers", 0), 0))
        self._live: Iterator[Any] | None = None
        self._stop: Callable[[], None] | None = None
        self._loaded: State | None = None
        self._progress: _Progress | None = None
        self._planned_for: Topology | None = None
        self._finishes_epoch = self._warned = False
        self._tallies: dict[int, dict[str, Tally]] = {}  # by lane; -1 holds those of workers that were closed
        self._waited = 0.0
        try:
            DataLoader(mix, **self._options)
        except (TypeError, ValueError) as error:
            raise ConfigError(f"The DataLoader refuses its options: {error}") from None
        mix._blueprint.lane_count(Topology(workers=self._workers))

    def __len__(self) -> int:
        """The batches that each rank gets in an epoch."""
        return self._mix._blueprint.epoch_length(self._topology())

    def __iter__(self) -> Iterator[Any]:
        # A generator, so that an iter() that is never used, as Lightning makes, changes nothing.
        length, once = len(self), self._mix._blueprint.until == "once"
        done = self._current().epoch_step if self._finishes_epoch else 0
        if once and not done:
            self.reset()
        self._finishes_epoch = False
        for step in range(done + 1, length + 1):
            yield self._next(step % length)
        if once:
            self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_live": None, "_stop": None}

    def set_epoch(self, epoch: int) -> None:
        """Accepted for the trainers that call it. Epochs advance by themselves, and this never rewinds."""

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that was received, as plain JSON data."""
        state = self._state()
        if state.world_size == 1:
            return seal(state)
        if self._gather_state:
            if not has_process_group():
                raise ConfigError("gather_state=True needs torch.distributed. Call init_process_group first.")
            states: list[Any] = [None] * dist.get_world_size()
            dist.all_gather_object(states, seal(state))
            return seal(load_state(states))
        if not self._warned and (names := self._mix._blueprint_for(state).needs_all_ranks(state)):
            self._warned = True
            warnings.warn(
                f"This state has only this rank's cursors for {names}. Keep every rank's state, or use "
                "Loader(gather_state=True); with one rank's alone, a resume has to replay, and cannot change ranks.",
                stacklevel=2,
            )
        return seal(state)

    def load_state_dict(self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Go on from one rank's state, a gathered state, or a list of every rank's."""
        loaded, topology = load_state(state), self._topology()
        progress = self._plan(loaded, topology)
        self.close()
        self._loaded, self._progress, self._planned_for, self._finishes_epoch = loaded, progress, topology, True

    def stats(self) -> dict[str, int | float]:
        """This rank's figures since the loader was made, as a flat dict for any logger.

        For each source: `NAME/samples` served, `NAME/passes` begun (over the whole run), `NAME/skipped`, `NAME/bytes`
        fetched and `NAME/retries`. `wait_seconds` is how long the trainer waited for batches.
        """
        flat = {
            f"{name}/{figure}": value
            for name, tally in self._totals().items()
            for figure, value in tally._asdict().items()
        }
        return flat | {"wait_seconds": self._waited}

    def reset(self) -> None:
        """Go back to step 0."""
        self.close()
        self._loaded = self._progress = None
        self._finishes_epoch = False

    def close(self) -> None:
        """Stop the workers and free their buffers. The position is kept, and iterating starts them again."""
        stop, self._stop, self._live = self._stop, None, None
        self._tallies = {-1: self._totals()}
        if stop:
            stop()

    def _totals(self) -> dict[str, Tally]:
        return {
            name: reduce(Tally.plus, (tallies[name] for tallies in self._tallies.values()), Tally())
            for name in self._mix._blueprint.sources
        }

    def _topology(self) -> Topology:
        return Topology(*self._mix._ranks.current(), self._workers)

    def _plan(self, saved: State | None, topology: Topology) -> _Progress:
        mix = self._mix
        state = mix._blueprint_for(saved).resume(saved, topology) if saved else mix._blueprint.start(topology)
        return _Progress(state, 0, state.epoch_step, {})

    def _current(self) -> _Progress:
        """Planned as late as possible, since a loader is often made before the process group."""
        if self._progress is None or (self._loaded_only() and self._planned_for != self._topology()):
            self._planned_for = self._topology()
            self._progress = self._plan(self._loaded, self._planned_for)
        return self._progress

    def _loaded_only(self) -> bool:
        """Whether no batch was served since the plan was made."""
        progress = self._progress
        return progress is None or progress.origin.step + progress.steps == (self._loaded.step if self._loaded else 0)

    def _state(self) -> State:
        origin, steps, epoch_step, cursors = self._current()
        return replace(
            origin.moved(cursors),
            step=origin.step + steps,
            batch=origin.batch + steps * origin.world_size,
            epoch_step=epoch_step,
            epoch_length=self._mix._blueprint.epoch_length(self._planned_for or self._topology()),
        )

    def _next(self, epoch_step: int) -> Any:
        began = time.perf_counter()
        try:
            if self._live is None:
                keep_freed_batches()
                state = self._state()
                self._progress = _Progress(state, 0, state.epoch_step, {})
                workers = _Workers(self._mix, state, self._planned_for or self._topology())
                self._live = iter(DataLoader(workers, **self._options))
                # Held from outside: collected within a cycle, its queues would close before the workers heard of it.
                self._stop = weakref.finalize(self, _shut_down, self._live, os.getpid())
            parcel = next(self._live)
            if isinstance(parcel, _Failure):
                raise parcel.error from _WorkerTraceback(parcel.trace)
            self._mix._layouts.check(parcel.value.layouts)
        except BaseException:
            self.close()  # the position still stands after the last good batch
            raise
        batch, lane, cursors, self._tallies[parcel.value.lane], _ = parcel.value
        assert self._progress is not None
        origin, steps, _, known = self._progress
        self._progress = _Progress(origin, steps + 1, epoch_step, known | {lane: cursors})
        self._waited += time.perf_counter() - began
        return batch


class _Delivery:
    """Keeps the DataLoader's pinning to the batch."""

    def __init__(self, value: Parcel) -> None:
        self.value = value

    def pin_memory(self) -> "_Delivery":
        return _Delivery(self.value._replace(batch=pin_memory(self.value.batch)))  # type: ignore[no-untyped-call]


class _Failure:
    """Our own error, sent as a value because torch would rebuild it with another message."""

    def __init__(self, error: StreamMixError) -> None:
        self.error = error
        self.trace = "".join(traceback.format_exception(error))


class _WorkerTraceback(Exception):
    pass


class _Workers(IterableDataset[Any]):
    """The endless stream from a state on, which the DataLoader's workers share by turns."""

    def __init__(self, mix: BatchStream, state: State, topology: Topology) -> None:
        self._mix, self._state, self._topology = mix, state, topology

    def __iter__(self) -> Iterator[Any]:
        info = get_worker_info()
        parcels = self._mix._parcels(self._state, self._topology, info.id if info else 0)
        if info is None:
            yield from map(_Delivery, parcels)
            return
        handover = Handover()
        try:
            yield from map(handover.send, map(_Delivery, parcels))
        except StreamMixError as error:
            yield _Failure(error)


def _shut_down(live: Any, owner: int) -> None:
    if owner == os.getpid() and hasattr(live, "_shutdown_workers"):
        live._shutdown_workers()
        unmap_batches()


def _same(item: Any) -> Any:
    return item
