"""Fixed counts for random-access data, through torch's `batch_sampler`."""

import operator
import warnings
import zlib
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from numbers import Number
from typing import Any, Literal

import msgspec
import torch
from msgspec.structs import replace
from torch.utils.data import BatchSampler, Dataset, IterableDataset, Sampler

from streammix.errors import ConfigError, StateError
from streammix.mapstyle.passes import SamplerPasses, shuffled_indices
from streammix.plan.layout import Count, Positive
from streammix.plan.order import derive
from streammix.plan.quota import Quota
from streammix.plan.recipe import Amounts, Recipe, Schedule
from streammix.plan.state import seal, unseal
from streammix.readers.dataset import read_items
from streammix.run.ranks import Ranks
from streammix.settings import whole_number

_STATE_FORMAT = 1
_LONGEST = 2**60

Batch = list[tuple[int, Any]]


class TupleIndexDataset(Dataset[Any]):
    """Several map-style datasets as one, indexed by `(which, index)`.

    >>> dataset = TupleIndexDataset([["a", "b", "c"], ["x", "y"]])
    >>> len(dataset), dataset[(1, 0)]
    (5, 'x')
    """

    def __init__(self, datasets: Sequence[Any]) -> None:
        self._datasets = _listed("datasets", datasets)
        for which, dataset in enumerate(self._datasets):
            if isinstance(dataset, IterableDataset | str) or not hasattr(dataset, "__getitem__"):
                raise ConfigError(
                    f"Dataset {which} must be map-style, but is a {type(dataset).__name__}. Use IndexedShards for "
                    "shards, or a Mix for streams."
                )

    def __len__(self) -> int:
        return sum(map(len, self._datasets))

    def __getitem__(self, pair: tuple[int, Any]) -> Any:
        which, index = self._checked(pair)
        return self._datasets[which][index]

    def __getitems__(self, pairs: Iterable[tuple[int, Any]]) -> list[Any]:
        """Each dataset gets all its indices in one call, if it has `__getitems__`."""
        checked = [self._checked(pair) for pair in pairs]
        groups = defaultdict(list)
        for which, index in checked:
            groups[which].append(index)
        items = {which: iter(read_items(self._datasets[which], indices)) for which, indices in groups.items()}
        return [next(items[which]) for which, _ in checked]

    def _checked(self, pair: Any) -> tuple[int, Any]:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and hasattr(pair[0], "__index__")):
            raise TypeError(
                f"A TupleIndexDataset takes (which, index), but got {pair!r:.80}. Give its DataLoader "
                "batch_sampler=FixedCountSampler(...)."
            )
        which, index = operator.index(pair[0]), pair[1]
        if not 0 <= which < len(self._datasets):
            raise IndexError(f"There is no dataset {which}: they are numbered 0 to {len(self._datasets) - 1}.")
        dataset = self._datasets[which]
        if hasattr(index, "__index__"):  # anything else is a key, for the dataset to judge
            index = operator.index(index)
            if isinstance(dataset, Sized) and not isinstance(dataset, Mapping):
                size = len(dataset)
                if not -size <= index < size:
                    raise IndexError(
                        f"Dataset {which} has {size:,} samples, so it has no index {index}. List the samplers in "
                        "the order of their datasets."
                    )
        return which, index


class _Position(msgspec.Struct, frozen=True):
    epoch: Count = 0
    step: Count = 0  # within the epoch
    entropy: Count | None = None  # seeds what torch samplers draw from the global generators
    last_batch: Count | None = None  # a checksum of the batch before this step, if a torch sampler had a part in it


class _Setup(msgspec.Struct, frozen=True):
    """What the order depends on."""

    seed: int
    world_size: Positive
    sources: list[str]
    epoch_length: Positive


class _State(msgspec.Struct, frozen=True):
    setup: _Setup
    drawn: list[int]  # from each source so far. They tell a change of the past counts from one of the future's.
    ranks: list[int]  # of the sampler that saved it, and of its torch samplers
    position: _Position


@dataclass
class _Run:
    """One iteration."""

    start: _Position
    yielded: int = 0
    checksums: "array[int]" = field(default_factory=lambda: array("I"))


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
        entries = _listed("samplers", samplers)
        self._sources = [_source(which, entry, entries[:which]) for which, entry in enumerate(entries)]
        self._samplers = {which: one.sampler for which, one in enumerate(self._sources) if not isinstance(one, int)}
        self._recipe = Recipe.of([str(which) for which in range(len(entries))], counts)
        self._until = until
        self._seed = whole_number("seed", seed, 0)
        self._ranks = Ranks(rank, world_size)
        self._next = _Position()
        self._chosen = self._loaded = False  # whether `_next` came from set_epoch, and from a state
        self._run: _Run | None = None
        self._length(self._world_size() if world_size else 1)

    def __len__(self) -> int:
        """The batches that each rank gets in an epoch."""
        return self._length(self._world_size())

    def __iter__(self) -> Iterator[Batch]:
        # A DataLoader calls iter() twice for an epoch, so only the first batch moves the sampler on.
        self._ranks.warn_if_unsplit()
        start = self._upcoming()
        if start.step == len(self) and not self._chosen:
            start = _Position(start.epoch + 1, 0, start.entropy)
        self._run = _Run(start)
        return self._iterate(self._run)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next iteration's epoch. Naming the epoch of a loaded state keeps its place."""
        epoch = whole_number("epoch", epoch, 0)
        if self._loaded and epoch < self._next.epoch:
            warnings.warn(
                f"set_epoch({epoch}) goes back before the loaded state, which is in epoch {self._next.epoch}. Start "
                "the loop at that epoch, or leave set_epoch out.",
                stacklevel=2,
            )
        if epoch != self._next.epoch:
            self._next, self._loaded = _Position(epoch, 0, self._next.entropy), False
        self._chosen, self._run = True, None
        for sampler in self._samplers.values():
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)

    def state_dict(self, batches_done: int) -> dict[str, Any]:
        """The position as plain JSON data.

        Args:
            batches_done: the batches that the trainer has received from the latest `iter(loader)`. The sampler cannot
                know that, since the DataLoader draws ahead.
        """
        run, done = self._run or _Run(self._upcoming()), whole_number("batches_done", batches_done, 0)
        if done > run.yielded:
            raise ConfigError(
                f"batches_done is {done}, but this iteration has yielded only {run.yielded} batch(es). Count them from "
                "the latest iter(loader), as enumerate(loader, 1) does."
            )
        last_batch = run.checksums[done - 1] if done and run.checksums else run.start.last_batch
        return seal(self._state(replace(run.start, step=run.start.step + done, last_batch=last_batch)), _STATE_FORMAT)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The next iteration finishes the state's epoch. Any rank's state will do."""
        saved: _State = unseal(state, _State, _STATE_FORMAT)
        position = saved.position
        ours = self._state(position)
        pairs = {name: (getattr(saved.setup, name), getattr(ours.setup, name)) for name in _Setup.__struct_fields__}
        for name, (theirs, own) in (pairs | {"samples drawn so far": (saved.drawn, ours.drawn)}).items():
            if theirs != own:
                raise StateError(
                    f"The state has {name} {theirs}, but this sampler has {own}. Build it as the one that was saved; "
                    "only a Mix can resume on other ranks or counts."
                )
        if saved.ranks != ours.ranks:
            position = replace(position, last_batch=None)
        elif position.last_batch is not None:
            before = next(self._batches(replace(position, step=position.step - 1)))
            if _checksum(before) != position.last_batch:
                raise StateError(
                    "A torch sampler does not repeat the order that it gave before the state was saved. Seed its "
                    "generator as in that run, or pass its dataset instead."
                )
        self._next, self._chosen, self._loaded, self._run = position, False, True, None

    def _upcoming(self) -> _Position:
        if self._samplers and self._next.entropy is None:
            # From torch's generator, so that torch.manual_seed decides a RandomSampler's order as it does elsewhere.
            self._next = replace(self._next, entropy=int(torch.randint(_LONGEST, ())))
        return self._next

    def _iterate(self, run: _Run) -> Iterator[Batch]:
        self._next, self._chosen, self._loaded = _Position(run.start.epoch + 1, 0, run.start.entropy), False, False
        for batch in self._batches(run.start):
            run.yielded += 1
            if self._samplers:
                run.checksums.append(_checksum(batch))
            yield batch

    def _batches(self, start: _Position) -> Iterator[Batch]:
        (rank, world_size), length = self._ranks.current(), len(self)
        steps = range(start.epoch * length + start.step, (start.epoch + 1) * length)

        def indices(name: str, source: int | SamplerPasses) -> Iterator[list[Any]]:
            if isinstance(source, int):
                batches = range(steps.start * world_size + rank, steps.stop * world_size, world_size)
                return shuffled_indices(source, derive(self._seed, name), self._quota(name, world_size), batches)
            quota = self._quota(name, 1)  # a torch sampler yields this rank's share only
            seed, first = derive(self._seed, start.entropy or 0), quota.total(start.epoch * length)
            return (source.take(seed, start.epoch, first, quota.total(step), quota.count(step)) for step in steps)

        for groups in zip(*map(indices, self._recipe.names, self._sources), strict=True):
            yield [(which, index) for which, group in enumerate(groups) for index in group]

    def _quota(self, name: str, world_size: int) -> Quota:
        return Quota(self._recipe.spans(name, 0, 0, world_size), 1)

    def _state(self, position: _Position) -> _State:
        (rank, world_size), length = self._ranks.current(), len(self)
        sources = [
            f"{type(self._samplers[which]).__name__} of {size}" if which in self._samplers else f"length {size}"
            for which, size in enumerate(self._sizes())
        ]
        step = position.epoch * length + position.step
        return _State(
            _Setup(self._seed, world_size, sources, length),
            [self._quota(name, 1).total(step) for name in self._recipe.names],
            [rank, *(int(getattr(sampler, "rank", 0)) for sampler in self._samplers.values())],
            position,
        )

    def _sizes(self) -> list[int | None]:
        return [
            one if isinstance(one, int) else len(one.sampler) if isinstance(one.sampler, Sized) else None
            for one in self._sources
        ]

    def _length(self, world_size: int) -> int:
        samples, known = {}, False
        for which, (name, size) in enumerate(zip(self._recipe.names, self._sizes(), strict=True)):
            if size == 0 and self._recipe.largest_share(name):
                raise ConfigError(f"Source {which} is empty, so its count cannot be filled. Give it the count 0.")
            if size is None:
                samples[name] = 0 if self._until == "longest" else _LONGEST
            else:
                samples[name] = size * (world_size if which in self._samplers else 1)
                known = known or bool(self._recipe.shares[0][which])
        if not known:
            raise ConfigError("An epoch's length needs a source with a len() and a count above 0, but there is none.")
        return self._recipe.epoch_length(samples, world_size, self._until)

    def _world_size(self) -> int:
        """Refuses the torch samplers that would give several ranks the same samples."""
        world_size = self._ranks.current()[1]
        for which, sampler in self._samplers.items():
            replicas = getattr(sampler, "num_replicas", getattr(sampler, "world_size", None))
            if replicas in (None, 1) and world_size > 1:
                raise ConfigError(
                    f"Sampler {which}, a {type(sampler).__name__}, does not split itself among the {world_size} ranks, "
                    "so they would serve the same samples. Pass its dataset instead, or world_size=1 if each rank's "
                    "sampler differs already."
                )
            if replicas not in (None, 1, world_size) and len(self._samplers) < len(self._sources):
                raise ConfigError(
                    f"Sampler {which} splits itself among {replicas} ranks, but the datasets would be split among "
                    f"{world_size}. Pass its rank= and world_size= to the FixedCountSampler too."
                )
        return world_size


def _listed(what: str, entries: object) -> list[Any]:
    if not isinstance(entries, list | tuple) or not entries:
        raise ConfigError(f"{what} must be a list with an entry for each source, but is {entries!r:.80}.")
    return list(entries)


def _source(which: int, entry: Any, earlier: list[Any]) -> int | SamplerPasses:
    if isinstance(entry, Number):
        if (size := whole_number(f"The length of source {which}", entry, 0)) > _LONGEST:
            raise ConfigError(f"A source has at most 2**60 samples, but source {which} has {size:,}.")
        return size
    if not isinstance(entry, BatchSampler | FixedCountSampler | IterableDataset | Mapping | str):
        if isinstance(entry, Sized) and hasattr(entry, "__getitem__") and not isinstance(entry, Sampler):
            return len(entry)
        if isinstance(entry, Iterable):
            return SamplerPasses(entry, which, earlier)
    raise ConfigError(
        f"Source {which} must be a sampler of single indices, a sized map-style dataset or a length, but is a "
        f"{type(entry).__name__}. Streams go in a Mix."
    )


def _checksum(batch: Batch) -> int:
    return zlib.crc32(ascii([int(index) if hasattr(index, "__index__") else index for _, index in batch]).encode())
