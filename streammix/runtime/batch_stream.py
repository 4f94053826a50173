"""The base class of a local and a remote mix, and how a plain DataLoader iterates it."""

import io
import math
import pickle
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn

from msgspec.structs import replace
from torch.utils.data import IterableDataset, get_worker_info

from streammix.batching.collator import Collator
from streammix.batching.layouts import LayoutWatch
from streammix.checkpoint.envelope import decode, encode
from streammix.checkpoint.migrate import migrate_worker_state
from streammix.checkpoint.start import first_state
from streammix.checkpoint.state import State, WorkerState
from streammix.checkpoint.validate import check_fit, check_state
from streammix.errors import ConfigError, StateError
from streammix.plan import MixPlan, Topology
from streammix.runtime.epochs import EpochCounter, EpochPass
from streammix.runtime.lane import LaneFactory
from streammix.runtime.rank_checks import RankChecks
from streammix.runtime.ranks import Ranks
from streammix.runtime.run import BatchMessage, Run
from streammix.shared_memory.handover import refusing_unpicklable


@dataclass(frozen=True)
class Job:
    """All that a mix is, apart from a position."""

    lane_factory: LaneFactory
    collator: Collator
    ranks: Ranks
    layouts: LayoutWatch = field(default_factory=LayoutWatch)
    epochs: EpochCounter = field(default_factory=EpochCounter)


class BatchStream(IterableDataset[Any]):
    """A dataset whose items are whole batches."""

    def __init__(self, job: Job) -> None:
        self._job = job

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._job.lane_factory!r})"

    def __len__(self) -> int:
        """The batches that each rank gets in an epoch."""
        return length_of(self._job.lane_factory.plan, Topology(*self._job.ranks.current()))

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch that a plain DataLoader serves, or that a new `Loader` begins with.

        Without this call each iteration is the next epoch, on one rank. After it, only another call moves the epoch.
        Under until="once" the epoch chooses the order of the pass, and without this call it is always 0.
        """
        self._job.epochs.choose(epoch)

    def __iter__(self) -> Iterator[Any]:
        return _WorkerEpoch(self._job)


def length_of(plan: MixPlan, topology: Topology) -> int:
    plan.check_ranks(topology.world_size)
    if not plan.pad:
        raise TypeError('This until="once" mix has no len(): its steps are not known until its data has ended.')
    return plan.epoch_length(topology)


def job_of(mix: BatchStream) -> Job:
    """The mix's job. This is a function, since any attribute without an underscore would be public."""
    return mix._job  # noqa: SLF001


class _WorkerEpoch:
    """One worker's part of an epoch. torchdata's StatefulDataLoader saves and loads it. Nothing is read before use."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._topology, step = job.ranks.in_worker()
        is_evaluation = job.lane_factory.plan.until == "once"
        this_pass = EpochPass(job.epochs.chosen or 0) if is_evaluation else job.epochs.begin()
        epoch = this_pass.epoch
        # Not refused at once, since torchdata may yet load a state into it.
        self._needs_set_epoch = self._topology.world_size > 1 and bool(this_pass.iteration)
        start = first_state(job.lane_factory.plan_on(self._topology), self._topology, epoch)
        if start.pads_until_all_end and start.clock.batches > 1:
            raise ConfigError(
                'The steps of this until="once" pass are not known beforehand, and a DataLoader\'s workers cannot '
                "agree with other ranks or with each other on the last one. Use streammix.Loader, or pass pad=False."
            )
        self._begin(step, epoch, start)

    def _begin(self, step: int, epoch: int, start: State) -> None:
        self._step = step
        self._epoch = epoch
        self._start = start
        self._length = start.epoch_length or math.inf
        self._run = Run(self._job.lane_factory, start, self._topology, self._job.collator)
        self._messages: Generator[BatchMessage, None, None] | None = None
        self._checks: RankChecks | None = None
        self._has_ended = False

    def __iter__(self) -> "_WorkerEpoch":
        return self

    def __next__(self) -> Any:
        if self._needs_set_epoch:
            raise ConfigError(
                f"This mix is iterated again, on one of {self._topology.world_size} ranks. It cannot tell whether the "
                "others have gone on to the next epoch too. Call mix.set_epoch(epoch) before each epoch, or use "
                "streammix.Loader, which needs no such call."
            )
        if self._has_ended:
            raise StopIteration
        if self._checks is None:
            self._checks = RankChecks(self._job.lane_factory.plan, self._topology)
        if self._step >= self._length:
            self._messages = None
            self._end(self._checks)
        self._checks.note_batch()
        # Put back only after a success: a generator that has raised would end the epoch early, without a word.
        messages = self._messages
        self._messages = None
        if messages is None:
            messages = self._run.batches(self._step - self._run.steps)
        for message in messages:
            self._job.layouts.check(message.layouts)
            is_first_in_a_worker = not self._run.steps and get_worker_info() is not None
            if is_first_in_a_worker:
                with refusing_unpicklable():
                    pickle.dump(message.batch, io.BytesIO())
            self._run.advance(message)
            self._step += self._topology.workers
            if not (message.is_empty or message.raw.is_padding):
                self._messages = messages
                return message.batch
            if self._step >= self._length or self._run.has_ended:
                break
        self._end(self._checks)

    def _end(self, checks: RankChecks) -> NoReturn:
        self._has_ended = True
        checks.note_end()
        raise StopIteration

    def state_dict(self) -> dict[str, Any]:
        rank, world_size, workers = self._topology
        next_batch = self._start.batch + self._step * world_size + rank
        stride = world_size * workers  # between this worker's batches
        own_lanes = [lane for lane in self._start.lanes_of(rank) if (lane - next_batch) % stride == 0]
        state = replace(self._start, sources=self._run.state().sources).only(own_lanes)
        return encode(WorkerState(self._topology, self._step, self._epoch, state), self._step)

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        saved = decode(stored, WorkerState, migrate_worker_state)
        check_state(saved.start)
        plan = self._job.lane_factory.plan_for(saved.start)
        check_fit(plan, saved.start)
        expected = first_state(plan, self._topology, saved.epoch)
        if saved.topology != self._topology or _lanes_and_counts(saved.start) != _lanes_and_counts(expected):
            raise StateError(
                f"StatefulDataLoader resumes only with the rank, workers and counts that it saved ({saved.topology}; "
                f"now {self._topology}). streammix.Loader can change them."
            )
        chosen = self._job.epochs.chosen
        if chosen is not None and chosen < saved.epoch:
            raise StateError(
                f"set_epoch({chosen}) goes back before the loaded state, which is in epoch {saved.epoch}. Start the "
                "loop at that epoch."
            )
        self._job.epochs.go_on_with(saved.epoch + 1)
        self._needs_set_epoch = False
        self._begin(saved.next_step, saved.epoch, saved.start)


def _lanes_and_counts(state: State) -> object:
    return state.batch, state.lanes, {name: source.assignment.counts.spans for name, source in state.sources.items()}
