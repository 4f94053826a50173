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
    """Each source as a length, which we shuffle, or as a torch sampler.

    Args:
        own_class: `FixedCountSampler`. Like torch's `BatchSampler` it yields batches, and so cannot be an entry.
    """

    def __init__(self, given: Sequence[Any], own_class: type) -> None:
        entries = checked_list("samplers", given)
        self.sources = [_source(which, entry, entries[:which], own_class) for which, entry in enumerate(entries)]
        self.samplers = {
            which: source.sampler for which, source in enumerate(self.sources) if isinstance(source, SamplerPasses)
        }

    def described(self) -> list[str]:
        """States hold these texts, so they must stay as they are."""
        texts = []
        for which, source in enumerate(self.sources):
            if which in self.samplers:
                texts.append(f"{type(self.samplers[which]).__name__} of {_size_of(source)}")
            else:
                texts.append(f"length {source}")
        return texts

    def epoch_length(self, weights: WeightSchedule, until: str, world_size: int) -> int:
        samples = {}
        has_sized_source = False
        for which, name in enumerate(weights.names):
            size = _size_of(self.sources[which])
            if size is None:
                samples[name] = 0 if until == "longest" else LONGEST  # so that it never decides the length
                continue
            if size == 0 and weights.largest_share(name):
                raise ConfigError(f"Source {which} is empty, so its count cannot be filled. Give it the count 0.")
            if which in self.samplers:
                size *= world_size  # a torch sampler's len() is one rank's share
            samples[name] = size
            if weights.shares[0][which]:
                has_sized_source = True
        if not has_sized_source:
            raise ConfigError("An epoch's length needs a source with a len() and a count above 0, but there is none.")
        return weights.epoch_length(samples, world_size, until)

    @property
    def split_themselves(self) -> bool:
        """Whether all sources were told their ranks, as a `DistributedSampler` is."""
        splitting = [sampler for sampler in self.samplers.values() if _replicas_of(sampler) not in (None, 1)]
        return len(splitting) == len(self.sources)

    def check_split(self, world_size: int) -> None:
        """Refuses the torch samplers that would give several ranks the same samples."""
        has_datasets = len(self.samplers) < len(self.sources)
        for which, sampler in self.samplers.items():
            replicas = _replicas_of(sampler)
            if replicas in (None, 1) and world_size > 1:
                raise ConfigError(
                    f"Sampler {which}, a {type(sampler).__name__}, does not split itself among the {world_size} ranks, "
                    "so they would serve the same samples. Pass its dataset instead, or world_size=1 if each rank's "
                    "sampler differs already."
                )
            if replicas not in (None, 1, world_size) and has_datasets:
                raise ConfigError(
                    f"Sampler {which} splits itself among {replicas} ranks, but the datasets would be split among "
                    f"{world_size}. Pass its rank= and world_size= to the FixedCountSampler too."
                )


def _replicas_of(sampler: object) -> int | None:
    return getattr(sampler, "num_replicas", getattr(sampler, "world_size", None))


def _size_of(source: int | SamplerPasses) -> int | None:
    if isinstance(source, int):
        return source
    if isinstance(source.sampler, Sized):
        return len(source.sampler)
    return None


def checked_list(what: str, entries: object) -> list[Any]:
    if not isinstance(entries, list | tuple) or not entries:
        raise ConfigError(f"{what} must be a list with an entry for each source, but is {entries!r:.80}.")
    return list(entries)


def _source(which: int, entry: Any, earlier: list[Any], own_class: type) -> int | SamplerPasses:
    if isinstance(entry, Number):
        size = whole_number(f"The length of source {which}", entry, 0)
        if size > LONGEST:
            raise ConfigError(f"A source has at most 2**60 samples, but source {which} has {size:,}.")
        return size
    if not isinstance(entry, (BatchSampler, own_class, IterableDataset, Mapping, str)):
        is_indexed = hasattr(entry, "__getitem__") and not isinstance(entry, Sampler)
        if is_indexed and isinstance(entry, Sized):
            return len(entry)
        if isinstance(entry, Iterable):
            return SamplerPasses(entry, which, earlier)
    raise ConfigError(
        f"Source {which} must be a sampler of single indices, a sized map-style dataset or a length, but is a "
        f"{type(entry).__name__}. Streams go in a Mix."
    )
