"""Shards of any format as a source."""

import copy
import os
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, Literal, Self

from streammix.catalog.lazy import Lazy
from streammix.catalog.lengths import COUNTED_FREELY
from streammix.catalog.shardset import Columns, IndexOption, ShardSet
from streammix.catalog.sidecars import Sidecars
from streammix.errors import ConfigError
from streammix.readers.joined import slot
from streammix.readers.shards import ShardData
from streammix.runtime.ranks import Ranks
from streammix.settings import Cache, Limits, whole_number
from streammix.sources.splittable import Splittable
from streammix.sources.staged import first_stages, refusing_flaws, source_of, stage_method
from streammix.sources.streamed import check_shuffle
from streammix.stages.join import SidecarStages, join_stage
from streammix.stages.source import Source
from streammix.storage.listing import Urls
from streammix.storage.store import Access


class Shards(Splittable):
    """WebDataset tars, Parquet or JSON Lines, on a disk or in a bucket, read where they lie.

    Iterated alone it yields one pass: each sample once over all ranks and workers. In a `Mix`, the mix's seed and
    ranks apply. The shards are listed at once, so a wrong path fails here.

    >>> digits = Shards("shards/printed").decode("pil")
    >>> sorted(next(iter(digits)))
    ['__key__', '__url__', 'cls', 'png']

    Args:
        urls: a path, folder, glob, brace pattern or fsspec URL, or a list of them.
        format: "tar", "parquet" or "jsonl". By default the files' names tell.
        columns: of Parquet or JSON Lines, the ones to read. By default a row has all of them.
        shuffle: False keeps the stored order within each worker's share.
        index: True counts the samples, by a published index or a cached scan. A path or URL names the index, which is
            built there if it is missing. False never counts, and accepts uneven passes. By default a source is counted
            if it is small, has an index beside it, or could not be shared fairly among the workers otherwise.
        lazy: fields of plain tars, as in "mp4;webm", that are not read with their sample. Each is a seekable file
            that fetches what is asked of it, and becomes its bytes if it reaches a batch.
        fields: the fields that every sample must have; "jpg;png" accepts either.
        on_error: "skip" logs and replaces damaged samples. Faults of the storage are never skipped.
        storage_options: for fsspec, such as credentials or an endpoint.
        cache: a folder or `Cache` that keeps remote bytes on a local disk.
    """

    def __init__(
        self,
        urls: Urls,
        *,
        format: Literal["tar", "parquet", "jsonl"] | None = None,
        columns: Columns = None,
        shuffle: bool = True,
        seed: int = 0,
        index: IndexOption = None,
        lazy: Lazy = None,
        fields: str | Iterable[str] | None = None,
        on_error: Literal["raise", "skip"] = "raise",
        storage_options: Mapping[str, Any] | None = None,
        cache: Cache | str | os.PathLike[str] | None = None,
        limits: Limits | None = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        check_shuffle(shuffle)
        ranks = Ranks(rank, world_size)
        seed = whole_number("seed", seed, 0)
        access = Access.of(storage_options, cache, limits)
        pipeline = first_stages(fields, on_error, access.limits)
        shards = ShardSet(urls, access, index, format, columns, lazy)
        index = shards.index_option
        if shards.format.has_rows:
            pipeline = refusing_flaws(pipeline)
        if index:
            shards.index()  # now, or every worker would wait for it
        counted = shards.bulk <= COUNTED_FREELY if index is None else bool(index)
        super().__init__(Source(ShardData(shards, shuffle), pipeline), ranks, seed, counted)

    def count(self) -> int:
        """The number of stored samples, whatever the stages make of them.

        It comes from an index; else from img2dataset's `_stats.json` or open_clip's `sizes.json` beside the shards;
        else from a scan, which is cached. Of Parquet, a scan reads only the footers.

        >>> Shards("shards/printed").count()
        200
        """
        return _data_of(self).shards.count()

    @stage_method
    def join(
        self, other: "Shards", *, on: str | None = None, missing: Literal["raise", "drop", "keep"] = "raise"
    ) -> Self:
        """Add the fields that `other` has for the same sample. They replace fields of the same name.

        >>> labels = Shards("shards/printed").decode().map(lambda sample: {"label": sample["cls"]})
        >>> sorted(next(iter(Shards("shards/printed").join(labels))))
        ['__key__', '__url__', 'cls', 'label', 'png']

        Args:
            other: shards of any format, whose n-th file belongs to this source's n-th. Its rows may be in any order.
            on: the column that holds the key, in Parquet and JSON Lines; in `other`, after its stages. By default it
                is `__key__`.
            missing: for a sample that `other` lacks, "drop" replaces it and "keep" serves it as it is.
        """
        if not isinstance(other, Shards):
            raise ConfigError(f"join takes a Shards, but got {other!r:.80}. Pass Shards(path).")
        self._check_joinable(other)
        pipeline = source_of(other).pipeline
        data = _data_of(self)
        theirs = _data_of(other)
        if data.shuffle and not theirs.shuffle:
            warnings.warn("shuffle= has no effect on the source that is joined.", stacklevel=2)
        stages = SidecarStages.of(pipeline)
        sidecars = Sidecars(data.shards, theirs.shards, on, pipeline.skips, stages.for_key)
        stage = join_stage(slot(len(data.sidecars)), missing, stages, sidecars.not_added)
        data = copy.copy(data)
        data.sidecars += (sidecars,)
        return self._with_data(data, stage)

    def _check_joinable(self, other: "Shards") -> None:
        if _data_of(other).shards.format.lazy:
            raise ConfigError("The source that is joined is read whole, so it cannot have lazy=. Swap the two sources.")
        if _data_of(other).sidecars:
            raise ConfigError("The source that is joined has a join itself. Write source.join(a).join(b).")
        if any(stage.kind not in ("one", "filter") for stage in self._source.pipeline.stages):
            raise ConfigError("join works on stored samples, but a stage before it cuts or pools them. Write it first.")
        their_ranks = other._ranks.given  # noqa: SLF001
        their_seed = other._seed  # noqa: SLF001
        if their_ranks not in (None, self._ranks.given) or their_seed not in (0, self._seed):
            raise ConfigError(
                "The source that is joined follows the first one, but has its own rank=, world_size= or seed=. Pass "
                "them to the first source, or in a mix to Mix."
            )


def _data_of(shards: Shards) -> ShardData:
    data = source_of(shards).data
    assert isinstance(data, ShardData)
    return data
