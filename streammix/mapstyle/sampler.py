"""Fixed counts for random-access data, through torch's `batch_sampler`."""

import zlib
from array import array
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import starmap
from typing import Any, Literal

import torch
from msgspec.structs import replace
from torch.utils.data import Sampler

from streammix.checkpoint.envelope import decode, encode
from streammix.checkpoint.migrate import read_old
from streammix.errors import ConfigError, StateError
from streammix.hashing import derive
from streammix.internals.callers import STATEFUL_DATALOADER, is_called_from
from streammix.mapstyle.entries import LONGEST, Entries
from streammix.mapstyle.passes import SamplerPasses, shuffled_indices
from streammix.mapstyle.position import Base, Position, SamplerState, Setup
from streammix.mixing.quota import Quota
from streammix.mixing.weights import Amounts, Schedule, WeightSchedule
from streammix.runtime.ranks import Ranks
from streammix.settings import whole_number

Batch = list[tuple[int, Any]]


@dataclass
class _Run:
    """One iteration."""

    start: Position
    yielded: int = 0
    checksums: "array[int]" = field(default_factory=lambda: array("I"))


class _Iteration(Iterator[Batch]):
    """torchdata's StatefulDataLoader loads this after the sampler.

    It expects a state from an epoch's last step to give an empty iteration, and tells ended epochs by itself.
    """

    def __init__(self, batches: Iterator[Batch], run: _Run, loaded: Position) -> None:
        self._batches, self._run, self._loaded = batches, run, loaded

    def __next__(self) -> Batch:
        return next(self._batches)

    def state_dict(self) -> dict[str, Any]:
        return {"finishes_epoch": True}

    def load_state_dict(self, _: Mapping[str, Any]) -> None:
        self._run.start = self._loaded


class FixedCountSampler(Sampler[Batch]):
    """A `batch_sampler` for a `TupleIndexDataset`, with an exact count from every source, in source order.

    Each iteration is the next epoch, unless `set_epoch` chooses one. A source that runs out starts its next pass.

    >>> from torch.utils.data import SequentialSampler
    >>> list(FixedCountSampler([SequentialSampler("abcd"), SequentialSampler("x")], [2, 1]))
    [[(0, 0), (0, 1), (1, 0)], [(0, 2), (0, 3), (1, 0)]]
    >>> len(FixedCountSampler([84_000, 10_000], [84, 42], rank=0, world_size=8))
    125

    Args:
        samplers: for each source, a torch sampler, which is used as it is; or a sized dataset or a length, which is
            shuffled in constant memory and split among the ranks.
        counts: each source's samples in one rank's batch: a list, or a `Schedule` of lists.
        until: an epoch is one pass over the "longest" or the "shortest" source.
    """

    def __init__(
        self,
        samplers: Sequence[Any],
        counts: Amounts | Schedule,
        *,
        until: Literal["longest", "shortest"] = "longest",
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        if until not in ("longest", "shortest"):
            raise ConfigError(f'until must be "longest" or "shortest", but is {until!r}. A Mix also takes "once".')
        self._entries = Entries(samplers, FixedCountSampler)
        self._weight_schedule = WeightSchedule.of([str(which) for which in range(len(samplers))], counts)
        self._until = until
        self._seed = whole_number("seed", seed, 0)
        self._ranks = Ranks(rank, world_size)
        self._next = Position()
        self._chosen = self._loaded = False  # whether `_next` came from set_epoch, and from a state
        self._run: _Run | None = None
        self._is_within_epoch = False  # an iteration has begun and has not given its last batch
        self._length(self._world_size() if world_size else 1)

    def __len__(self) -> int:
        """The batches that each rank gets in an epoch."""
        return self._length(self._world_size())

    def __iter__(self) -> Iterator[Batch]:
        # A DataLoader calls iter() twice for an epoch, so only the first batch moves the sampler on.
        if not self._entries.split_themselves:
            self._ranks.check()
        start = self._upcoming()
        ended = start.step == len(self) and not self._chosen
        self._run = _Run(start.start_of(start.epoch + 1) if ended else start)
        return _Iteration(self._iterate(self._run), self._run, start)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next iteration's epoch. Naming the epoch of a loaded state keeps its place."""
        epoch = whole_number("epoch", epoch, 0)
        if self._loaded and epoch < self._next.epoch:
            raise ConfigError(
                f"set_epoch({epoch}) goes back before the loaded state, which is in epoch {self._next.epoch}. Start "
                "the loop at that epoch, or leave set_epoch out."
            )
        if epoch != self._next.epoch:
            self._next, self._loaded = self._next.start_of(epoch), False
        self._chosen, self._run, self._is_within_epoch = True, None, False
        for sampler in self._entries.samplers.values():
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)

    def state_dict(self, batches_done: int | None = None) -> dict[str, Any]:
        """The position as plain JSON data.

        Args:
            batches_done: the batches that the trainer has received from the latest `iter(loader)`. The sampler cannot
                know that, since the DataLoader draws ahead. Only torchdata's `StatefulDataLoader` may leave it out,
                since it asks right after each draw.
        """
        if batches_done is None and not is_called_from(STATEFUL_DATALOADER):
            raise ConfigError(
                "A DataLoader draws ahead, so state_dict needs the number of batches that have arrived. Count them as "
                "enumerate(loader, 1) does, or use torchdata's StatefulDataLoader and save its state."
            )
        run = self._run or _Run(self._upcoming())
        done = run.yielded if batches_done is None else whole_number("batches_done", batches_done, 0)
        if done > run.yielded:
            raise ConfigError(
                f"batches_done is {done}, but this iteration has yielded only {run.yielded} batch(es). Count them from "
                "the latest iter(loader), as enumerate(loader, 1) does."
            )
        last_batch = run.checksums[done - 1] if done and run.checksums else run.start.last_batch
        position = replace(run.start, step=run.start.step + done, last_batch=last_batch)
        return encode(self._state(position, self._world_size()), position.step)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The next iteration finishes the state's epoch. Any rank's state will do, on any number of ranks."""
        saved = decode(state, SamplerState, partial(read_old, kind=SamplerState))
        position, world_size = saved.position, self._world_size()
        if saved.setup.world_size != world_size and self._entries.samplers:
            raise StateError(
                f"The state has world_size {saved.setup.world_size}, but this sampler has {world_size}, and a torch "
                "sampler's order cannot move to other ranks. Resume on as many as before. A run can change them if "
                "all its entries are datasets or lengths."
            )
        ours = self._state(position, saved.setup.world_size)
        pairs = {name: (getattr(saved.setup, name), getattr(ours.setup, name)) for name in Setup.__struct_fields__}
        for name, (theirs, own) in (pairs | {"samples drawn so far": (saved.drawn, ours.drawn)}).items():
            if theirs != own:
                raise StateError(
                    f"The state has {name} {theirs}, but this sampler has {own}. Build it as the one that was saved; "
                    "only the counts of later steps may change, through a Schedule."
                )
        if saved.setup.world_size != world_size:
            position = saved.moved_to(world_size, len(self))
        elif saved.ranks != ours.ranks:
            position = replace(position, last_batch=None)
        elif position.last_batch is not None:
            before = next(self._batches(replace(position, step=position.step - 1)))
            if _checksum(before) != position.last_batch:
                raise StateError(
                    "A torch sampler does not repeat the order that it gave before the state was saved. Seed its "
                    "generator as in that run, or pass its dataset instead."
                )
        self._next, self._chosen, self._loaded, self._run = position, False, True, None
        self._is_within_epoch = False

    def _upcoming(self) -> Position:
        if self._entries.samplers and self._next.entropy is None:
            # From torch's generator, so that torch.manual_seed decides a RandomSampler's order as it does elsewhere.
            self._next = replace(self._next, entropy=int(torch.randint(LONGEST, ())))
        return self._next

    def _iterate(self, run: _Run) -> Iterator[Batch]:
        if self._is_within_epoch and (self._world_size() > 1 or self._entries.split_themselves):
            raise ConfigError(
                "The sampler's last iteration was left unfinished. If only some ranks made it, as a look at one batch "
                "does, they would now be in another epoch than the rest. Call sampler.set_epoch(epoch) before "
                "each epoch."
            )
        steps = len(self) - run.start.step
        self._next, self._chosen, self._loaded = run.start.start_of(run.start.epoch + 1), False, False
        for batch in self._batches(run.start):
            run.yielded += 1
            self._is_within_epoch = run.yielded < steps
            if self._entries.samplers:
                run.checksums.append(_checksum(batch))
            yield batch

    def _batches(self, start: Position) -> Iterator[Batch]:
        (rank, world_size), length = self._ranks.current(), len(self)
        base, done = start.since_base(length)
        steps = range(done, done + length - start.step)

        def indices(which: int, source: int | SamplerPasses) -> Iterator[list[Any]]:
            name = self._weight_schedule.names[which]
            if isinstance(source, int):
                batches = range(steps.start * world_size + rank, steps.stop * world_size, world_size)
                quota = self._quota(name, base, world_size)
                return shuffled_indices(source, derive(self._seed, name), quota, batches, base.drawn_from(which))
            quota = self._quota(name, base, 1)  # a torch sampler yields this rank's share only
            seed, first = derive(self._seed, start.entropy or 0), quota.total(start.epoch * length)
            return (source.take(seed, start.epoch, first, quota.total(step), quota.count(step)) for step in steps)

        for groups in zip(*starmap(indices, enumerate(self._entries.sources)), strict=True):
            yield [(which, index) for which, group in enumerate(groups) for index in group]

    def _quota(self, name: str, base: Base, world_size: int) -> Quota:
        return Quota(self._weight_schedule.spans(name, base.steps, 0, world_size), 1)

    def _state(self, position: Position, world_size: int) -> SamplerState:
        base, steps = position.since_base(length := self._length(world_size))
        return SamplerState(
            Setup(self._seed, world_size, self._entries.described(), length),
            [self._quota(name, base, 1).total(max(0, steps)) for name in self._weight_schedule.names],
            [self._ranks.current()[0], *(int(getattr(one, "rank", 0)) for one in self._entries.samplers.values())],
            position,
        )

    def _length(self, world_size: int) -> int:
        return self._entries.epoch_length(self._weight_schedule, self._until, world_size)

    def _world_size(self) -> int:
        self._entries.check_split(world_size := self._ranks.current()[1])
        return world_size


def _checksum(batch: Batch) -> int:
    return zlib.crc32(ascii([int(index) if hasattr(index, "__index__") else index for _, index in batch]).encode())
