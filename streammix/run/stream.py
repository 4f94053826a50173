"""What a local and a remote mix share: a worker's batches, and their life under a plain DataLoader."""

import io
import pickle
import warnings
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import msgspec
from torch.utils.data import IterableDataset, get_worker_info

from streammix.errors import StateError
from streammix.plan.blueprint import Blueprint, Topology
from streammix.plan.deal import Cursor
from streammix.plan.layout import Count
from streammix.plan.order import derive
from streammix.plan.state import State, check_state, seal, unseal
from streammix.readers.crew import Crew
from streammix.run.collator import Collator
from streammix.run.handover import refusing_unpicklable
from streammix.run.lane import Lane
from streammix.run.layouts import Layouts, LayoutWatch
from streammix.run.ranks import Ranks, SharedEpoch
from streammix.sources.feed import Tally
from streammix.storage.arena import keep_freed_batches


class Parcel(NamedTuple):
    """Cursors travel with their batch, so a state tells what the trainer has received, not what was prefetched."""

    batch: Any
    lane: int
    cursors: dict[str, Cursor]
    tallies: dict[str, Tally]
    layouts: Layouts


class BatchStream(IterableDataset[Any], ABC):
    def __init__(self, blueprint: Blueprint, collator: Collator, ranks: Ranks) -> None:
        self._blueprint = blueprint
        self._collator = collator
        self._ranks = ranks
        self._layouts = LayoutWatch()
        self._epoch = SharedEpoch()
        self._finished = SharedEpoch()  # 1 once a plain DataLoader has served all of that epoch

    @abstractmethod
    def _open_lane(self, state: State, lane: int, crew: Crew) -> Lane: ...

    def _blueprint_for(self, saved: State) -> Blueprint:
        """The blueprint under a saved state's choice of what is counted."""
        return self._blueprint

    def __len__(self) -> int:
        """The batches that each rank gets in an epoch."""
        return self._blueprint.epoch_length(Topology(*self._ranks.current()))

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch that a plain DataLoader serves next. `Loader` needs no such call."""
        self._epoch.set(epoch)
        self._finished.set(0)

    def __iter__(self) -> Iterator[Any]:
        return _Epoch(self)

    def _parcels(self, state: State, topology: Topology, step: int) -> Generator[Parcel, None, None]:
        """One worker's batches without end: every `workers`th, from `step` steps after the state."""
        first, stride = state.batch + step * topology.world_size + topology.rank, topology.world_size * topology.workers
        keep_freed_batches()
        with ExitStack() as stack:
            crew, lanes = stack.enter_context(Crew()), {}
            for batch in range(first, first + state.lanes, stride):
                lane = self._open_lane(msgspec.structs.replace(state, batch=batch), batch % state.lanes, crew)
                lanes[batch % state.lanes] = stack.enter_context(closing(lane))
            for batch in count(first, stride):
                yield self._parcel(lanes[batch % state.lanes], batch, state)

    def _parcel(self, lane: Lane, batch: int, state: State) -> Parcel:
        samples, cursors, tallies = lane.draw()
        collated, layouts = self._collator(samples, partial(derive, state.seed, "collate", batch))
        return Parcel(collated, batch % state.lanes, cursors, tallies, layouts)


class _WorkerState(msgspec.Struct):
    topology: Topology
    next_step: Count  # of the epoch; it tells the worker too
    epoch: Count
    start: State  # at the epoch's start, but with this worker's present cursors


class _Epoch:
    """One worker's part of an epoch. torchdata's StatefulDataLoader saves and loads it; nothing is read before use."""

    def __init__(self, stream: BatchStream) -> None:
        self._stream = stream
        self._topology, self._step = stream._ranks.in_worker()
        blueprint = stream._blueprint
        self._epoch = 0 if blueprint.until == "once" else stream._epoch.get()
        self._length = blueprint.epoch_length(self._topology)
        self._state = blueprint.start(self._topology, self._epoch)
        self._cursors: dict[int, dict[str, Cursor]] = {}
        self._parcels: Generator[Parcel, None, None] | None = None

    def __iter__(self) -> "_Epoch":
        return self

    def __next__(self) -> Any:
        if self._step >= self._length:
            self._parcels = None
            if self._step % self._topology.workers == 0 and self._stream._blueprint.until != "once":
                self._stream._finished.set(1)
            raise StopIteration
        if self._step == 0 and self._stream._finished.get():
            warnings.warn(
                f"This mix serves epoch {self._epoch} again, with the same batches. Call mix.set_epoch(epoch) before "
                "each epoch, or use streammix.Loader, which needs no such call.",
                stacklevel=2,
            )
        # Put back only after a success: a generator that has raised would end the epoch early, without a word.
        parcels, self._parcels = self._parcels, None
        parcels = parcels or self._stream._parcels(self._state.moved(self._cursors), self._topology, self._step)
        parcel = next(parcels)
        self._stream._layouts.check(parcel.layouts)
        self._parcels = parcels
        if not self._cursors and get_worker_info():
            with refusing_unpicklable():
                pickle.dump(parcel.batch, io.BytesIO())
        self._cursors[parcel.lane] = parcel.cursors
        self._step += self._topology.workers
        return parcel.batch

    def state_dict(self) -> dict[str, Any]:
        _, world_size, workers = self._topology
        mine = self._state.lanes_of(self._topology.rank)
        stride, first = world_size * workers, self._state.batch + self._step * world_size + self._topology.rank
        state = self._state.moved(self._cursors).only([lane for lane in mine if (lane - first) % stride == 0])
        return seal(_WorkerState(self._topology, self._step, self._epoch, state))

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        saved: _WorkerState = unseal(stored, _WorkerState)
        check_state(saved.start)
        blueprint = self._stream._blueprint_for(saved.start)
        blueprint.check_fit(saved.start)
        expected = blueprint.start(self._topology, saved.epoch)
        if saved.topology != self._topology or _outline(saved.start) != _outline(expected):
            raise StateError(
                f"StatefulDataLoader resumes only with the rank, workers and counts that it saved ({saved.topology}; "
                f"now {self._topology}). streammix.Loader can change them."
            )
        self._step, self._epoch, self._state = saved.next_step, saved.epoch, saved.start
        self._cursors, self._parcels = {}, None


def _outline(state: State) -> object:
    return state.batch, state.lanes, {name: source.deal.spans for name, source in state.sources.items()}
