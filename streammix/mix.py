"""Sources mixed at exact counts."""

import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self, cast

from streammix.batching.collator import CollateFn, Collator
from streammix.mixing.weights import Amounts, Schedule
from streammix.order.sizing import DEFAULT_BUFFER
from streammix.plan import Topology
from streammix.runtime.batch_stream import BatchStream, Job, job_of
from streammix.runtime.local_lane import LocalLaneFactory
from streammix.runtime.ranks import Ranks
from streammix.sources.accepted import sources_by_name
from streammix.sources.from_file import StageFns, open_sources
from streammix.sources.planning import traits_of, with_source_infos
from streammix.spec.mix_spec import MixSpec
from streammix.spec.mixfile import MixFile, read_mix_file
from streammix.spec.planning import build_plan


class Mix(BatchStream):
    """An IterableDataset of whole batches, each with an exact count from every source, in source order.

    The same arguments and number of lanes give the same batches.

    >>> from streammix import Shards
    >>> sources = {"written": Shards("shards/handwritten"), "printed": Shards("shards/printed")}
    >>> batch = next(iter(Mix(sources, {"written": 84, "printed": 42})))
    >>> batch["__source__"].count("written"), batch["__source__"].count("printed")
    (84, 42)

    Args:
        sources: a dict by name, or a list (named "0", "1", ...), of `Shards`, `Stream`s and map-style datasets.
        counts: each source's samples in one rank's batch: a dict, a list or a `Schedule`.
        weights: instead of counts, shares of `batch_size`. Each batch holds a share rounded down or up.
        global_batch_size: the samples of one optimizer step over all ranks. A `Schedule`, `steps_per_epoch` and the
            loader's `seek`, `skip` and `set_weights` then count those steps. See `Loader.accumulation_steps`.
        batch_length: for sources with `sort_by`: a batch holds as many samples as keep `samples * longest` within it.
            The weights are then shares of the length, and `batch_size` only caps the samples.
        one_source: each batch is from one source, the same on all ranks. The weights are then shares of the steps,
            and the size is `batch_size`, or each source's own in `counts`.
        steps_per_epoch: an epoch's steps. Without it the sources are counted, and `until` decides.
        until: an epoch is one pass over the "longest" or the "shortest" source. Under "once", every
            epoch serves each sample once, in equal steps on all ranks, and its last batches are short.
        pad: for "once". True fills every batch up with repeats, whose `__pad__` is true. False has each rank end when
            its data does, and the mix has no `len`. A filtered, packed or uncounted source needs one of the two on
            several ranks, and acts as under False on one. Under True its ranks agree on the last step through
            their process group, and the loader has no `len` either.
        lanes: fixes the sequence of batches for all numbers of ranks and workers whose product divides it.
        buffer: the memory of one lane for shuffling and prefetching.
        collate_fn: gets the list of samples. With `by_source`, it may be a dict by source name.
        by_source: collate each source apart, and yield `{name: batch}`.
        on_change: what a resume does when shards, a dataset, a stream's order or the stages before a pool are not
            those of the state. "raise" names what differs. "continue" goes on, and logs what it did.
    """

    def __init__(
        self,
        sources: Mapping[str, Any] | Sequence[Any],
        counts: Amounts | Schedule | None = None,
        *,
        weights: Amounts | Schedule | None = None,
        batch_size: int | None = None,
        global_batch_size: int | None = None,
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
        on_change: Literal["raise", "continue"] = "raise",
    ) -> None:
        named = sources_by_name(sources)
        spec = MixSpec(
            names=tuple(named),
            counts=counts,
            weights=weights,
            batch_size=batch_size,
            global_batch_size=global_batch_size,
            batch_length=batch_length,
            one_source=one_source,
            steps_per_epoch=steps_per_epoch,
            until=until,
            pad=pad,
            seed=seed,
            lanes=lanes,
            rank=rank,
            world_size=world_size,
            buffer=buffer,
            by_source=by_source,
            on_change=on_change,
        )
        if until == "shortest" and steps_per_epoch is not None:
            warnings.warn('steps_per_epoch sets the epoch\'s length, so until="shortest" has no effect.', stacklevel=2)
        plan = build_plan(spec, traits_of(named))
        collator = Collator(collate_fn, by_source, named)
        ranks = Ranks(rank, world_size)

        # This may scan shards, so all that can be refused without the storage comes before it.
        plan = with_source_infos(plan, named)
        plan.lane_count(Topology(0, world_size or 1))  # refuses lanes that these ranks cannot share
        if not plan.marks_repeats:  # otherwise a state with full batches may still be loaded, which settles it
            plan.check_ranks(world_size or 1)
        super().__init__(Job(LocalLaneFactory(named, plan, spec.shares.terms), collator, ranks))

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
        mix_file = read_mix_file(path)
        return cls(**mix_arguments(mix_file, stages, overrides))


def mix_arguments(mix_file: MixFile, stages: StageFns | None, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `Mix` for a mix file, with its sources opened."""
    return {"sources": open_sources(mix_file, stages), **mix_file.options_with(overrides)}


def lane_factory_of(mix: Mix) -> LocalLaneFactory:
    return cast(LocalLaneFactory, job_of(mix).lane_factory)
