"""Sources mixed at exact counts."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, Self, cast

from msgspec.structs import replace
from torch.utils.data import IterableDataset

from streammix.batching.collator import CollateFn, Collator
from streammix.catalog.lengths import Lengths, can_count, lengths_of
from streammix.catalog.shardset import ShardSet
from streammix.errors import ConfigError, SampleError, placed
from streammix.mixing.weights import Amounts, Schedule
from streammix.order.sizing import DEFAULT_BUFFER
from streammix.order.source_info import SourceInfo
from streammix.plan import MixPlan, Topology
from streammix.readers.dataset import DatasetData
from streammix.readers.shards import ShardData
from streammix.readers.stream import StreamData
from streammix.runtime.batch_stream import BatchStream, Job, job_of
from streammix.runtime.local_lane import LocalLaneFactory
from streammix.runtime.ranks import Ranks
from streammix.settings import byte_size, whole_number
from streammix.sources.agreeing import with_pools
from streammix.sources.indexed import IndexedShards
from streammix.sources.shards import Shards
from streammix.sources.staged import source_of
from streammix.sources.stream import Stream
from streammix.sources.streamed import Streamed
from streammix.spec.mixfile import StageFns, read_mix_file
from streammix.spec.terms import terms_and_weight_schedule
from streammix.stages.source import Source
from streammix.stages.stage import Pipeline
from streammix.storage.store import concurrently


class Mix(BatchStream):
    """An IterableDataset of whole batches, each with an exact count from every source, in source order.

    The same arguments and number of lanes give the same batches.

    >>> sources = {"written": Shards("shards/handwritten"), "printed": Shards("shards/printed")}
    >>> batch = next(iter(Mix(sources, {"written": 84, "printed": 42})))
    >>> batch["__source__"].count("written"), batch["__source__"].count("printed")
    (84, 42)

    Args:
        sources: a dict by name, or a list (named "0", "1", ...), of `Shards`, `Stream`s and map-style datasets.
        counts: each source's samples in one rank's batch: a dict, a list or a `Schedule`.
        weights: instead of counts, shares of `batch_size`. Each batch holds a share rounded down or up.
        batch_length: for sources with `sort_by`: a batch holds as many samples as keep `samples * longest` within it.
            The weights are then shares of the length, and `batch_size` only caps the samples.
        one_source: each batch is from one source, the same on all ranks. The weights are then shares of the steps,
            and the size is `batch_size`, or each source's own in `counts`.
        steps_per_epoch: an epoch's batches. Without it the sources are counted, and `until` decides.
        until: an epoch is one pass over the "longest" or the "shortest" source. "once" is for evaluation: every
            epoch serves each sample once, in equal steps on all ranks, and its last batches are short.
        pad: for "once". True fills every batch up with repeats, whose `__pad__` is true. False has each rank end when
            its data does, and the mix has no `len`. A filtered, packed or uncounted source needs one of the two on
            several ranks, and acts as under False on one.
        lanes: fixes the sequence of batches for all numbers of ranks and workers whose product divides it.
        buffer: the memory of one lane for shuffling and prefetching.
        collate_fn: gets the list of samples. With `by_source`, it may be a dict by source name.
        by_source: collate each source apart, and yield `{name: batch}`.
    """

    def __init__(
        self,
        sources: Mapping[str, Any] | Sequence[Any],
        counts: Amounts | Schedule | None = None,
        *,
        weights: Amounts | Schedule | None = None,
        batch_size: int | None = None,
        batch_length: float | None = None,
        one_source: bool = False,
        steps_per_epoch: int | None = None,
        until: Literal["longest", "shortest", "once"] = "longest",
        pad: bool | None = None,
        seed: int = 0,
        lanes: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        buffer: int | str = DEFAULT_BUFFER,
        collate_fn: CollateFn | Mapping[str, CollateFn] | None = None,
        by_source: bool = False,
    ) -> None:
        named = _named(sources)
        if until not in ("longest", "shortest", "once"):
            raise ConfigError(f'until must be "longest", "shortest" or "once", but is {until!r}.')
        if until == "once" and steps_per_epoch is not None:
            raise ConfigError('until="once" sets the epoch\'s length itself. Leave steps_per_epoch out.')
        if not isinstance(pad, bool | None) or (pad is False and until != "once"):
            raise ConfigError(f'pad must be True, or False together with until="once", but is {pad!r}.')
        if until == "shortest" and steps_per_epoch is not None:
            warnings.warn('steps_per_epoch sets the epoch\'s length, so until="shortest" has no effect.', stacklevel=2)
        for name, source in named.items():
            if source.only_alone:
                raise ConfigError(
                    f"{name!r} was given {' and '.join(source.only_alone)}, but in a mix only the mix's own apply. "
                    "Pass them to Mix instead."
                )
        terms, weight_schedule, sizes = terms_and_weight_schedule(
            list(named), counts, weights, batch_size, batch_length, one_source
        )
        plan = MixPlan(
            sources={},
            weight_schedule=weight_schedule,
            seed=whole_number("seed", seed, 0),
            buffer=byte_size("buffer", buffer),
            lanes=None if lanes is None else whole_number("lanes", lanes, 1),
            steps_per_epoch=None if steps_per_epoch is None else whole_number("steps_per_epoch", steps_per_epoch, 1),
            until=until,
            pad=pad is not False,
            default_pad=pad is None and until == "once",
            batch_length=float(batch_length or 0),
            sizes=sizes,
        )
        plan = with_pools(plan, named, one_source, by_source)
        collator, ranks = Collator(collate_fn, by_source, named), Ranks(rank, world_size)
        plan = _with_info(named, plan)
        plan.lane_count(Topology(0, world_size or 1))
        if not plan.marks_repeats:  # otherwise a state with full batches may still be loaded, which settles it
            plan.check_ranks(world_size or 1)
        super().__init__(Job(LocalLaneFactory(named, plan, terms), collator, ranks))

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], stages: StageFns | None = None, **overrides: Any) -> Self:
        """The mix that a TOML file describes. Paths in the file are relative to it.

        >>> mix = Mix.from_file("shards/mix.toml", {"printed": lambda source: source.decode()}, by_source=True)
        >>> next(iter(mix))["printed"]["cls"].shape
        torch.Size([42])

        Args:
            stages: by source name, a function that takes the source and returns it with stages added.
            overrides: arguments of `Mix`, which win over the file's.
        """
        return cls(**read_mix_file(path).arguments(Shards, stages, overrides))


def lane_factory_of(mix: Mix) -> LocalLaneFactory:
    return cast(LocalLaneFactory, job_of(mix).lane_factory)


def _named(sources: Mapping[str, Any] | Sequence[Any]) -> dict[str, Source]:
    if not isinstance(sources, Mapping | list | tuple) or not sources:
        raise ConfigError(f"sources must be a dict or list of at least one source, but is {sources!r:.80}.")
    named = sources if isinstance(sources, Mapping) else {str(place): source for place, source in enumerate(sources)}
    if wrong := [name for name in named if not isinstance(name, str) or not name or not name.isprintable()]:
        raise ConfigError(f"A source's name must be printable text, but one is {wrong[0]!r}.")
    return {name: _as_source(name, source) for name, source in named.items()}


def _as_source(name: str, source: Any) -> Source:
    if isinstance(source, Streamed) or type(source) is IndexedShards:
        return source_of(source)
    if isinstance(source, str | bytes | os.PathLike):
        raise ConfigError(f"The source {name!r} is a path. Pass Shards(path).")
    if isinstance(source, Mapping | BatchStream):
        raise ConfigError(f"The source {name!r} is a {type(source).__name__}. Pass each of its parts as a source.")
    if hasattr(source, "__getitem__") and hasattr(source, "__len__") and not isinstance(source, IterableDataset):
        data = source_of(source).data if isinstance(source, IndexedShards) else None  # a subclass reads in its own way
        return Source(DatasetData(source, data.contents if isinstance(data, DatasetData) else ""), Pipeline())
    if not isinstance(source, Iterable) and not callable(source):
        raise ConfigError(f"The source {name!r} must be Shards, a Stream or a dataset, but is {source!r:.80}.")
    with placed(name):
        Stream(source, split=True)  # for its refusals
    return Source(StreamData(source, split=True, bare=True), Pipeline())


def _with_info(sources: dict[str, Source], plan: MixPlan) -> MixPlan:
    shards = {name: data.shards for name, (data, *_) in sources.items() if isinstance(data, ShardData)}
    if plan.default_pad and plan.pad and not can_count(shards):
        plan = replace(plan, pad=False)
    (counted, believed, _), weight_schedule = _lengths(sources, shards, plan), plan.weight_schedule
    for name, share in zip(weight_schedule.names, weight_schedule.shares[-1], strict=True):
        if not (plan.pad or share) and weight_schedule.largest_share(name):
            raise ConfigError(
                f'until="once" cannot serve all of {name!r}: its count falls to 0 for good. Keep it above.'
            )

    def info_of(name: str) -> SourceInfo:
        with placed(name):
            info = sources[name].info(name in counted)
        info = replace(info, samples=believed.get(name, info.samples))
        if name in counted and not info.samples:
            raise SampleError(
                f"{name}: there is no sound sample in {sources[name].data}. "
                "`streammix check` tells what the shards hold."
            )
        return info if plan.pad else replace(info, computable=False)  # the step does not tell where it ended

    concurrently(info_of, [name for name in sources if name not in counted], 8)  # the probes are kept
    return replace(plan, sources={name: info_of(name) for name in sources})


def _lengths(sources: dict[str, Source], shards: dict[str, ShardSet], plan: MixPlan) -> Lengths:
    needs_length = plan.pad and not plan.steps_per_epoch
    remedy = "pad=False" if plan.until == "once" else "steps_per_epoch="
    if needs_length:
        for name, (data, pipeline, _) in sources.items():
            if (
                isinstance(data, StreamData)
                or pipeline.recuts
                or (name in shards and shards[name].index_option is False)
            ):
                raise ConfigError(
                    f"The epoch's length cannot be derived from {name!r}, since streams, flat_map, packed rows and "
                    f"index=False have no count. Pass {remedy}."
                )
    lengths = lengths_of(shards, needs_length, believes=plan.until != "once")
    if lengths.refused:
        raise ConfigError(
            f"The epoch's length needs the number of samples, and counting them would scan {lengths.refused / 1e9:,.0f}"
            f" GB. Pass {remedy}, or index=True to scan anyway, or run `streammix index` once."
        )
    return lengths
