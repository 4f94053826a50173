"""Shards as a map-style dataset."""

import logging
import operator
import os
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import torch
from torch.utils.data import Dataset

from streammix.catalog.lookup import Lookup, check_reach
from streammix.catalog.shardset import Columns, IndexOption, ShardSet
from streammix.errors import ConfigError
from streammix.formats.protocol import Sample
from streammix.order.cursor import Place
from streammix.order.work import Window, WorkRange
from streammix.readers.dataset import DatasetData
from streammix.settings import Cache, Limits
from streammix.sources.staged import Staged, first_stages, refusing_flaws
from streammix.stages.chain import each_through
from streammix.stages.items import Context, Item
from streammix.stages.source import Source
from streammix.storage.listing import Urls
from streammix.storage.store import Access

_REMEDY = 'Mend the sample or the stage, or use on_error="skip" within a Mix.'
_NO_DROP = "random access cannot drop a sample. Return one, or filter with Shards.select."

log = logging.getLogger("streammix")


class IndexedShards(Staged, Dataset[Any]):
    """Random access into shards, on a disk or in a bucket, by position or by key.

    Positions follow the stored order. The shards are counted at once, by a published index or a cached scan.

    >>> digits = IndexedShards("shards/printed").decode("pil")
    >>> len(digits), digits[0]["png"].size
    (200, (8, 8))
    >>> digits[digits[-1]["__key__"]]["cls"] == digits[199]["cls"]
    True

    Args:
        urls: a path, folder, glob, brace pattern or fsspec URL, or a list of them.
        format, columns: as for `Shards`. Parquet's row groups must be small, since each is read from its start.
        index: the index's path or URL. It is built there if it is missing.
        fields: the fields that every sample must have; "jpg;png" accepts either.
        on_error: "skip" leaves damaged samples out. One that fails in a stage can be replaced only in a `Mix`.
        storage_options: for fsspec, such as credentials or an endpoint.
        cache: a folder or `Cache` for remote bytes. Compressed shards need one, and are kept there decompressed.
    """

    def __init__(
        self,
        urls: Urls,
        *,
        format: Literal["tar", "parquet", "jsonl"] | None = None,
        columns: Columns = None,
        index: IndexOption = None,
        fields: str | Iterable[str] | None = None,
        on_error: Literal["raise", "skip"] = "raise",
        storage_options: Mapping[str, Any] | None = None,
        cache: Cache | str | os.PathLike[str] | None = None,
        limits: Limits | None = None,
    ) -> None:
        if index is False:
            raise ConfigError("Random access needs an index, so index cannot be False. Stream with Shards instead.")
        access = Access.of(storage_options, cache, limits)
        pipeline = first_stages(fields, on_error, access.limits)
        shards = ShardSet(urls, access, index, format, columns)
        check_reach(shards)
        if shards.format.has_rows:
            pipeline = refusing_flaws(pipeline)
        if not pipeline.skips:
            shards.refuse_damage(counted=True)
        problems = shards.counted_problems()
        if problems:
            log.warning("IndexedShards leaves out %d damaged place(s). The first: %s.", len(problems), problems[0])
        self._lookup = Lookup(shards.index(), access)
        # A mix reads the samples raw and runs the stages itself, so that what they reject is replaced.
        contents = f", names and sizes {shards.digest}, contents {shards.index().digest}"
        if shards.format.has_rows:
            contents += f", columns={shards.format.columns}"
        super().__init__(Source(DatasetData(_StoredSamples(self._lookup, shards), contents, draws=False), pipeline))

    def __len__(self) -> int:
        return self._lookup.index.samples

    def __getitem__(self, index: int | str) -> Any:
        return self.__getitems__([index])[0]

    def __contains__(self, key: object) -> bool:
        """Whether a sample has this `__key__`. No sample is read."""
        return isinstance(key, str) and bool(self._lookup.candidates(key))

    def get(self, key: str, default: Any = None) -> Any:
        """The sample with this `__key__`, or `default` if there is none."""
        return self[key] if key in self else default  # noqa: SIM401

    def __getitems__(self, indices: Iterable[int | str]) -> list[Any]:
        """The samples at these positions or keys, fetched concurrently."""
        indices = list(indices)
        choices = [self._candidates(index) for index in indices]
        samples = self._lookup.read([position for positions in choices for position in positions])
        positions = [self._the_match(index, found, samples) for index, found in zip(indices, choices, strict=True)]
        items = []
        for position, pass_number in zip(positions, self._pass_numbers(len(positions)), strict=True):
            sample = samples[position]
            window = Window(Place(), WorkRange(pass_number, 0, 0), 0)
            items.append(Item(dict(sample), window, 0, sample["__url__"], sample["__key__"], position))
        return each_through(self._source.pipeline, items, Context(remedy=_REMEDY), _NO_DROP)

    def _pass_numbers(self, count: int) -> list[int]:
        """The pass of each of `count` samples, which seeds the stages with `rng=True`.

        Without `set_epoch` these come from torch's generator, as a transform's draws do. A DataLoader seeds that
        for each worker and epoch, and a mix for each batch.
        """
        if not any(stage.randomness == "rng" for stage in self._source.pipeline.stages):
            return [0] * count
        epoch = self._epochs.chosen
        if epoch is not None:
            return [epoch] * count
        return torch.randint(2**62, (count,), device="cpu").tolist()

    def _candidates(self, index: int | str) -> list[int]:
        """The positions at which the sample may be. A key can have several, until their samples are read."""
        if isinstance(index, str):
            return self._lookup.candidates(index)
        if not hasattr(index, "__index__"):
            raise TypeError(f"IndexedShards takes a position or a key, but got {index!r:.80}. Use Subset for a part.")
        position = operator.index(index)
        size = len(self)
        if not -size <= position < size:
            raise IndexError(f"{self} has {size:,} samples, so it has no position {position}.")
        return [position % size]

    def _the_match(self, index: int | str, positions: list[int], samples: dict[int, Sample]) -> int:
        if isinstance(index, str):
            positions = [position for position in positions if samples[position]["__key__"] == index]
            if not positions:
                raise KeyError(f"{self} has no key {index!r:.200}. A key is {self._lookup.index.format.keys}.")
            if len(positions) > 1:
                raise KeyError(f"{len(positions)} samples have the key {index!r}. Use a position: {positions[:8]}.")
        return positions[0]


class _StoredSamples:
    """The samples before any stage, as the map-style dataset that a mix reads."""

    def __init__(self, lookup: Lookup, shards: ShardSet) -> None:
        self._lookup = lookup
        self._shown = f"IndexedShards({shards})"

    def __repr__(self) -> str:
        return self._shown

    def __len__(self) -> int:
        return self._lookup.index.samples

    def __getitems__(self, positions: list[int]) -> list[Sample]:
        samples = self._lookup.read(positions)
        return [samples[position] for position in positions]
