"""`FixedCountSampler`: its epochs, its batches of `(which, index)` pairs, and its state."""

import zlib
from array import array
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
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


class _Progress:
    """How far one iteration has got."""

    def __init__(self, start: Position) -> None:
        self.start = start
        self.yielded = 0
        self.checksums = array("I")  # of each batch, if a torch sampler has a part in them

    def position_after(self, batches: int) -> Position:
        last_batch = self.start.last_batch
        if batches and self.checksums:
            last_batch = self.checksums[batches - 1]
        return replace(self.start, step=self.start.step + batches, last_batch=last_batch)


class _Iteration(Iterator[Batch]):
    """The sampler's iterator. torchdata's StatefulDataLoader loads its state after the sampler's.

    torchdata expects a state from an epoch's last step to give an empty iteration, and tells ended epochs by itself.
    So loading undoes the sampler's move to the next epoch.
    """

    def __init__(self, batches: Iterator[Batch], progress: _Progress, loaded: Position) -> None:
        self._batches = batches
        self._progress = progress
        self._loaded_position = loaded

    def __next__(self) -> Batch:
        return next(self._batches)

    def state_dict(self) -> dict[str, Any]:
        return {"finishes_epoch": True}

    def load_state_dict(self, _: Mapping[str, Any]) -> None:
        self._progress.start = self._loaded_position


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
        self._weights = WeightSchedule.of([str(which) for which in range(len(samplers))], counts)
        self._until = until
        self._seed = whole_number("seed", seed, 0)
        self._ranks = Ranks(rank, world_size)
        self._next = Position()  # where the next iteration starts
        self._next_is_chosen = False  # by set_epoch
        self._next_is_loaded = False  # from a state
        self._progress: _Progress | None = None  # of the latest iteration
        self._is_within_epoch = False  # an iteration has begun and has not given its last batch

        # Refuse at once what gives no epoch. The process group may not exist yet, so only given ranks count.
        self._length(self._world_size() if world_size else 1)

    def __len__(self) -> int:
        """The batches that each rank gets in an epoch."""
        return self._length(self._world_size())

    def __iter__(self) -> Iterator[Batch]:
        # A DataLoader calls iter() twice for an epoch, so only the first batch moves the sampler on.
        if not self._entries.split_themselves:
            self._ranks.check()
        upcoming = self._upcoming()
        start = upcoming
        if upcoming.step == len(self) and not self._next_is_chosen:
            start = upcoming.start_of(upcoming.epoch + 1)
        self._progress = _Progress(start)
        return _Iteration(self._iterate(self._progress), self._progress, upcoming)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next iteration's epoch. Naming the epoch of a loaded state keeps its place."""
        epoch = whole_number("epoch", epoch, 0)
        if self._next_is_loaded and epoch < self._next.epoch:
            raise ConfigError(
                f"set_epoch({epoch}) goes back before the loaded state, which is in epoch {self._next.epoch}. Start "
                "the loop at that epoch, or leave set_epoch out."
            )
        if epoch != self._next.epoch:
            self._next = self._next.start_of(epoch)
            self._next_is_loaded = False
        self._next_is_chosen = True
        self._progress = None
        self._is_within_epoch = False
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
        progress = self._progress or _Progress(self._upcoming())
        done = progress.yielded
        if batches_done is not None:
            done = whole_number("batches_done", batches_done, 0)
        if done > progress.yielded:
            raise ConfigError(
                f"batches_done is {done}, but this iteration has yielded only {progress.yielded} batch(es). Count them "
                "from the latest iter(loader), as enumerate(loader, 1) does."
            )
        position = progress.position_after(done)
        return encode(self._state(position, self._world_size()), position.step)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The next iteration finishes the state's epoch. Any rank's state will do, on any number of ranks."""
        saved = decode(state, SamplerState, partial(read_old, kind=SamplerState))
        world_size = self._world_size()
        ranks_changed = saved.setup.world_size != world_size
        if ranks_changed and self._entries.samplers:
            raise StateError(
                f"The state has world_size {saved.setup.world_size}, but this sampler has {world_size}, and a torch "
                "sampler's order cannot move to other ranks. Resume on as many as before. A run can change them if "
                "all its entries are datasets or lengths."
            )
        ours = self._state(saved.position, saved.setup.world_size)
        for name in Setup.__struct_fields__:
            _check_same(name, getattr(saved.setup, name), getattr(ours.setup, name))
        _check_same("samples drawn so far", saved.drawn, ours.drawn)

        if ranks_changed:
            self._next = saved.moved_to(world_size, len(self))
        elif saved.ranks != ours.ranks:
            self._next = replace(saved.position, last_batch=None)  # the checksum is of another rank's batch
        else:
            self._check_last_batch(saved.position)
            self._next = saved.position
        self._next_is_chosen = False
        self._next_is_loaded = True
        self._progress = None
        self._is_within_epoch = False

    def _check_last_batch(self, position: Position) -> None:
        if position.last_batch is None:
            return
        last_batch = next(self._batches(replace(position, step=position.step - 1)))
        if _checksum(last_batch) != position.last_batch:
            raise StateError(
                "A torch sampler does not repeat the order that it gave before the state was saved. Seed its "
                "generator as in that run, or pass its dataset instead."
            )

    def _upcoming(self) -> Position:
        if self._entries.samplers and self._next.entropy is None:
            # From torch's generator, so that torch.manual_seed decides a RandomSampler's order as it does elsewhere.
            self._next = replace(self._next, entropy=int(torch.randint(LONGEST, ())))
        return self._next

    def _iterate(self, progress: _Progress) -> Iterator[Batch]:
        if self._is_within_epoch and (self._world_size() > 1 or self._entries.split_themselves):
            raise ConfigError(
                "The sampler's last iteration was left unfinished. If only some ranks made it, as a look at one batch "
                "does, they would now be in another epoch than the rest. Call sampler.set_epoch(epoch) before "
                "each epoch."
            )
        start = progress.start
        steps = len(self) - start.step
        self._next = start.start_of(start.epoch + 1)
        self._next_is_chosen = False
        self._next_is_loaded = False
        for batch in self._batches(start):
            progress.yielded += 1
            self._is_within_epoch = progress.yielded < steps
            if self._entries.samplers:
                progress.checksums.append(_checksum(batch))
            yield batch

    def _batches(self, start: Position) -> Iterator[Batch]:
        """From `start` to the end of its epoch."""
        by_source = [self._indices(which, start) for which in range(len(self._entries.sources))]
        for groups in zip(*by_source, strict=True):
            yield [(which, index) for which, group in enumerate(groups) for index in group]

    def _indices(self, which: int, start: Position) -> Iterator[list[Any]]:
        """One source's part of each of those batches."""
        source = self._entries.sources[which]
        name = self._weights.names[which]
        length = len(self)
        base, done = start.since_base(length)
        steps = range(done, done + length - start.step)

        if isinstance(source, SamplerPasses):
            quota = self._quota(name, base, 1)  # a torch sampler yields this rank's share only
            seed = derive(self._seed, start.entropy or 0)
            epoch_start = quota.total(start.epoch * length)
            return (source.take(seed, start.epoch, epoch_start, quota.total(step), quota.count(step)) for step in steps)

        rank, world_size = self._ranks.current()
        batches = range(steps.start * world_size + rank, steps.stop * world_size, world_size)
        quota = self._quota(name, base, world_size)
        return shuffled_indices(source, derive(self._seed, name), quota, batches, base.drawn_from(which))

    def _quota(self, name: str, base: Base, world_size: int) -> Quota:
        return Quota(self._weights.spans(name, base.steps, 0, world_size), 1)

    def _state(self, position: Position, world_size: int) -> SamplerState:
        length = self._length(world_size)
        base, steps = position.since_base(length)
        rank, _ = self._ranks.current()
        sampler_ranks = [int(getattr(sampler, "rank", 0)) for sampler in self._entries.samplers.values()]
        return SamplerState(
            setup=Setup(self._seed, world_size, self._entries.described(), length),
            drawn=[self._quota(name, base, 1).total(max(0, steps)) for name in self._weights.names],
            ranks=[rank, *sampler_ranks],
            position=position,
        )

    def _length(self, world_size: int) -> int:
        return self._entries.epoch_length(self._weights, self._until, world_size)

    def _world_size(self) -> int:
        _, world_size = self._ranks.current()
        self._entries.check_split(world_size)
        return world_size


def _check_same(name: str, saved: object, own: object) -> None:
    if saved != own:
        raise StateError(
            f"The state has {name} {saved}, but this sampler has {own}. Build it as the one that was saved; "
            "only the counts of later steps may change, through a Schedule."
        )


def _checksum(batch: Batch) -> int:
    """States hold it. An index counts as a plain integer, whether it is NumPy's or a tensor."""
    indices = [int(index) if hasattr(index, "__index__") else index for _, index in batch]
    return zlib.crc32(ascii(indices).encode())
