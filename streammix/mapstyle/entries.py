"""What a `FixedCountSampler` was given for each source, and the epoch's length that follows from it."""

from collections.abc import Iterable, Mapping, Sequence, Sized
from numbers import Number
from typing import Any

from torch.utils.data import BatchSampler, IterableDataset, Sampler

from streammix.errors import ConfigError
from streammix.mapstyle.passes import SamplerPasses
from streammix.mixing.weights import WeightSchedule
from streammix.settings import whole_number

LONGEST = 2**60


class Entries:
    """`batchers` is the class that yields batches, beside torch's `BatchSampler`, and so cannot be an entry."""

    def __init__(self, given: Sequence[Any], batchers: type) -> None:
        entries = listed("samplers", given)
        self.sources = [_source(which, entry, entries[:which], batchers) for which, entry in enumerate(entries)]
        self.samplers = {which: one.sampler for which, one in enumerate(self.sources) if not isinstance(one, int)}

    def described(self) -> list[str]:
        return [
            f"{type(self.samplers[which]).__name__} of {size}" if which in self.samplers else f"length {size}"
            for which, size in enumerate(self._sizes())
        ]

    def _sizes(self) -> list[int | None]:
        return [
            one if isinstance(one, int) else len(one.sampler) if isinstance(one.sampler, Sized) else None
            for one in self.sources
        ]

    def epoch_length(self, weight_schedule: WeightSchedule, until: str, world_size: int) -> int:
        samples, known = {}, False
        for which, (name, size) in enumerate(zip(weight_schedule.names, self._sizes(), strict=True)):
            if size == 0 and weight_schedule.largest_share(name):
                raise ConfigError(f"Source {which} is empty, so its count cannot be filled. Give it the count 0.")
            if size is None:
                samples[name] = 0 if until == "longest" else LONGEST
            else:
                samples[name] = size * (world_size if which in self.samplers else 1)
                known = known or bool(weight_schedule.shares[0][which])
        if not known:
            raise ConfigError("An epoch's length needs a source with a len() and a count above 0, but there is none.")
        return weight_schedule.epoch_length(samples, world_size, until)

    @property
    def split_themselves(self) -> bool:
        """Whether all were told their ranks, as a `DistributedSampler` is."""
        told = [sampler for sampler in self.samplers.values() if _replicas_of(sampler) not in (None, 1)]
        return len(told) == len(self.sources)

    def check_split(self, world_size: int) -> None:
        """Refuses the torch samplers that would give several ranks the same samples."""
        for which, sampler in self.samplers.items():
            replicas = _replicas_of(sampler)
            if replicas in (None, 1) and world_size > 1:
                raise ConfigError(
                    f"Sampler {which}, a {type(sampler).__name__}, does not split itself among the {world_size} ranks, "
                    "so they would serve the same samples. Pass its dataset instead, or world_size=1 if each rank's "
                    "sampler differs already."
                )
            if replicas not in (None, 1, world_size) and len(self.samplers) < len(self.sources):
                raise ConfigError(
                    f"Sampler {which} splits itself among {replicas} ranks, but the datasets would be split among "
                    f"{world_size}. Pass its rank= and world_size= to the FixedCountSampler too."
                )


def _replicas_of(sampler: object) -> int | None:
    return getattr(sampler, "num_replicas", getattr(sampler, "world_size", None))


def listed(what: str, entries: object) -> list[Any]:
    if not isinstance(entries, list | tuple) or not entries:
        raise ConfigError(f"{what} must be a list with an entry for each source, but is {entries!r:.80}.")
    return list(entries)


def _source(which: int, entry: Any, earlier: list[Any], batchers: type) -> int | SamplerPasses:
    if isinstance(entry, Number):
        if (size := whole_number(f"The length of source {which}", entry, 0)) > LONGEST:
            raise ConfigError(f"A source has at most 2**60 samples, but source {which} has {size:,}.")
        return size
    if not isinstance(entry, (BatchSampler, batchers, IterableDataset, Mapping, str)):
        if isinstance(entry, Sized) and hasattr(entry, "__getitem__") and not isinstance(entry, Sampler):
            return len(entry)
        if isinstance(entry, Iterable):
            return SamplerPasses(entry, which, earlier)
    raise ConfigError(
        f"Source {which} must be a sampler of single indices, a sized map-style dataset or a length, but is a "
        f"{type(entry).__name__}. Streams go in a Mix."
    )
