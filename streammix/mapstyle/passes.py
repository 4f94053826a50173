"""The indices that a `FixedCountSampler` draws from one source: our own permutation, or a torch sampler's order."""

from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import RandomSampler, SequentialSampler, SubsetRandomSampler, WeightedRandomSampler

from streammix import randomness
from streammix.errors import SampleError
from streammix.hashing import derive
from streammix.mixing.quota import Quota
from streammix.order.permutations import permuted

_INDICES_AT_ONCE = 4096
_EPOCHS_APART = 1_000_003  # keeps the later passes of an epoch from repeating the first passes of other epochs
_MEMORYLESS = (RandomSampler, SequentialSampler, SubsetRandomSampler, WeightedRandomSampler)


def shuffled_indices(size: int, seed: int, quota: Quota, batches: range, drawn: int) -> Iterator[list[int]]:
    """The indices of each of `batches`, where the draws of all ranks go through one pass after another.

    `drawn` came before the quota's first.
    """
    while batches:
        # Several batches at once, since a permutation costs about the same for one index as for a thousand.
        parts, held = [], 0
        for batch in batches:
            first = drawn + quota.total(batch)
            parts.append(np.arange(first, first + quota.count(batch)))
            if (held := held + 1 + len(parts[-1])) >= _INDICES_AT_ONCE:
                break
        passes, places = np.divmod(np.concatenate(parts), max(1, size))
        indices: list[int] = []
        for number, start, count in zip(*np.unique(passes, return_index=True, return_counts=True), strict=True):
            indices += permuted(places[start : start + count], size, derive(seed, "pass", int(number))).tolist()
        remaining = iter(indices)
        yield from (list(islice(remaining, len(part))) for part in parts)
        batches = batches[len(parts) :]


class SamplerPasses:
    """A torch sampler's passes, laid end to end. One that has `set_epoch` starts afresh with each epoch.

    It draws from generators of its own, so its order does not depend on how far a DataLoader has prefetched.
    """

    def __init__(self, sampler: Iterable[Any], which: int, earlier: Iterable[object]) -> None:
        self.sampler = sampler
        self._which = which
        generator = getattr(sampler, "generator", None)
        self._generator = generator if isinstance(generator, torch.Generator) else None
        start = self._generator or torch.Generator()
        if any(getattr(other, "generator", None) is start for other in earlier):  # else both would shuffle alike
            start = torch.Generator(start.device).manual_seed(derive(start.initial_seed(), which))
        self._first_state = self._own_state = start.get_state()
        self._globals: randomness.Snapshot | None = None
        self._indices: Iterator[Any] = iter(())
        self._run: tuple[int, int] | None = None  # the seed and the epoch that the passes count from
        self._passes = self._drawn = 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_indices": iter(()), "_run": None}

    def take(self, seed: int, epoch: int, epoch_start: int, start: int, count: int) -> list[Any]:
        """The `count` draws from `start` on. The epoch's own draws begin at `epoch_start`."""
        run = seed, 0
        if hasattr(self.sampler, "set_epoch"):
            run, start = (seed, epoch), start - epoch_start
        if run != self._run or start < self._drawn:
            if self._run is None or run[1] <= self._run[1]:
                self._own_state = self._first_state
            self._run, self._indices, self._passes, self._drawn = run, iter(()), 0, 0
        # Only these are known to keep nothing from one pass to the next. Any other goes through all its passes.
        if type(self.sampler) in _MEMORYLESS and self._generator is None and isinstance(self.sampler, Sized):
            size = len(self.sampler)
            if start - self._drawn > size > 0:
                self._indices, self._passes, self._drawn = iter(()), start // size, start // size * size
        with self._lent():
            while self._drawn < start:
                self._next(min(start - self._drawn, _INDICES_AT_ONCE), *run)
            return self._next(count, *run)

    def _next(self, count: int, seed: int, epoch: int) -> list[Any]:
        taken = list(islice(self._indices, count))
        while (had := len(taken)) < count:
            randomness.reseed(derive(seed, self._which, epoch, self._passes))
            if hasattr(self.sampler, "set_epoch"):
                self.sampler.set_epoch(epoch + self._passes * _EPOCHS_APART % 2**31)
            self._indices, self._passes = iter(self.sampler), self._passes + 1
            taken += islice(self._indices, count - had)
            if len(taken) == had:
                raise SampleError(
                    f"Sampler {self._which} gave no index in its pass {self._passes}, so its count cannot be filled. "
                    "It must start again each time it is iterated, which a generator does not."
                )
        self._drawn += count
        return taken

    @contextmanager
    def _lent(self) -> Iterator[None]:
        generator = self._generator or torch.Generator()
        theirs = generator.get_state()
        with randomness.borrowed():
            if self._globals:
                randomness.restore(self._globals)
            generator.set_state(self._own_state)
            try:
                yield
            except BaseException:
                self._run = None  # its place is unknown now
                raise
            finally:
                self._globals, self._own_state = randomness.snapshot(), generator.get_state()
                generator.set_state(theirs)
