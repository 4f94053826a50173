"""The indices that a `FixedCountSampler` draws from one source: our own permutation, or a torch sampler's order."""

from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import RandomSampler, SequentialSampler, SubsetRandomSampler, WeightedRandomSampler

from streammix import randomness
from streammix.errors import SampleError
from streammix.hashing import derive
from streammix.integers import Numbers
from streammix.mixing.quota import Quota
from streammix.order.permutations import permuted

_INDICES_AT_ONCE = 4096
_EPOCHS_APART = 1_000_003  # keeps the later passes of an epoch from repeating the first passes of other epochs
# Only these are known to keep nothing from one pass to the next.
_MEMORYLESS = (RandomSampler, SequentialSampler, SubsetRandomSampler, WeightedRandomSampler)


def shuffled_indices(size: int, seed: int, quota: Quota, batches: range, drawn_before: int) -> Iterator[list[int]]:
    """The indices of each of `batches`. The draws of all ranks go through one shuffled pass after another.

    With 10 samples and 4 in a batch, batch 2 has draws 8 to 11: the last two of pass 0, and the first two of pass 1.

    Args:
        drawn_before: the draws that came before the quota's first.
    """
    while batches:
        draws_by_batch = _draws_of_first_batches(quota, batches, drawn_before)
        indices = iter(_indices_of(np.concatenate(draws_by_batch), size, seed))
        for draws in draws_by_batch:
            yield list(islice(indices, len(draws)))
        batches = batches[len(draws_by_batch) :]


def _draws_of_first_batches(quota: Quota, batches: range, drawn_before: int) -> list[Numbers]:
    """Several batches at once, since a permutation costs about the same for one index as for a thousand."""
    draws_by_batch = []
    held = 0
    for batch in batches:
        first = drawn_before + quota.total(batch)
        count = quota.count(batch)
        draws_by_batch.append(np.arange(first, first + count))
        held += 1 + count  # so that empty batches reach the limit too
        if held >= _INDICES_AT_ONCE:
            break
    return draws_by_batch


def _indices_of(draws: Numbers, size: int, seed: int) -> list[int]:
    """`draws` are in rising order."""
    passes, positions = np.divmod(draws, max(1, size))
    numbers, starts, counts = np.unique(passes, return_index=True, return_counts=True)
    indices: list[int] = []
    for number, start, count in zip(numbers, starts, counts, strict=True):
        indices += permuted(positions[start : start + count], size, derive(seed, "pass", int(number))).tolist()
    return indices


class _Series(NamedTuple):
    """What a sampler's passes are counted from."""

    seed: int
    epoch: int  # always 0 for a sampler without `set_epoch`


class SamplerPasses:
    """A torch sampler's passes, laid end to end. One that has `set_epoch` starts afresh with each epoch.

    It draws from generators of its own, so its order does not depend on how far a DataLoader has prefetched.
    """

    def __init__(self, sampler: Iterable[Any], which: int, earlier: Iterable[object]) -> None:
        self.sampler = sampler
        self._which = which
        self._generator: torch.Generator | None = None
        generator = getattr(sampler, "generator", None)
        if isinstance(generator, torch.Generator):
            self._generator = generator

        first = self._generator or torch.Generator()
        is_shared = any(getattr(other, "generator", None) is first for other in earlier)
        if is_shared:  # both samplers would shuffle alike
            first = torch.Generator(first.device).manual_seed(derive(first.initial_seed(), which))
        self._first_generator_state = first.get_state()
        self._generator_state = self._first_generator_state
        self._global_states: randomness.Snapshot | None = None

        self._series: _Series | None = None  # None while the position is unknown
        self._indices: Iterator[Any] = iter(())  # the rest of the present pass
        self._passes = 0  # begun in this series
        self._drawn = 0

    def __getstate__(self) -> dict[str, Any]:
        """An iterator cannot be copied, so a copy finds its position again."""
        return vars(self) | {"_indices": iter(()), "_series": None}

    def take(self, seed: int, epoch: int, epoch_start: int, start: int, count: int) -> list[Any]:
        """The `count` draws from `start` on. The epoch's own draws begin at `epoch_start`."""
        series = _Series(seed, 0)
        if hasattr(self.sampler, "set_epoch"):
            series = _Series(seed, epoch)
            start -= epoch_start
        if series != self._series or start < self._drawn:
            self._restart(series)
        self._skip_whole_passes(start)
        with self._own_generators():
            while self._drawn < start:
                self._draw(min(start - self._drawn, _INDICES_AT_ONCE), series)
            return self._draw(count, series)

    def _restart(self, series: _Series) -> None:
        is_later_epoch = self._series is not None and series.epoch > self._series.epoch
        if not is_later_epoch:
            self._generator_state = self._first_generator_state
        self._series = series
        self._indices = iter(())
        self._passes = 0
        self._drawn = 0

    def _skip_whole_passes(self, start: int) -> None:
        """Jump to the pass that holds draw `start`, unless the sampler has to go through all passes before it."""
        is_memoryless = type(self.sampler) in _MEMORYLESS and self._generator is None
        if not (is_memoryless and isinstance(self.sampler, Sized)):
            return
        size = len(self.sampler)
        if 0 < size < start - self._drawn:
            self._indices = iter(())
            self._passes = start // size
            self._drawn = self._passes * size

    def _draw(self, count: int, series: _Series) -> list[Any]:
        taken = list(islice(self._indices, count))
        while len(taken) < count:
            self._begin_pass(series)
            more = list(islice(self._indices, count - len(taken)))
            if not more:
                raise SampleError(
                    f"Sampler {self._which} gave no index in its pass {self._passes}, so its count cannot be filled. "
                    "It must start again each time it is iterated, which a generator does not."
                )
            taken += more
        self._drawn += count
        return taken

    def _begin_pass(self, series: _Series) -> None:
        randomness.reseed(derive(series.seed, self._which, series.epoch, self._passes))
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(series.epoch + self._passes * _EPOCHS_APART % 2**31)
        self._indices = iter(self.sampler)
        self._passes += 1

    @contextmanager
    def _own_generators(self) -> Iterator[None]:
        """Give the global generators and the sampler's own the states that they had after its last draw."""
        generator = self._generator or torch.Generator()
        users_state = generator.get_state()
        with randomness.borrowed():
            if self._global_states:
                randomness.restore(self._global_states)
            generator.set_state(self._generator_state)
            try:
                yield
            except BaseException:
                self._series = None
                raise
            finally:
                self._global_states = randomness.snapshot()
                self._generator_state = generator.get_state()
                generator.set_state(users_state)
