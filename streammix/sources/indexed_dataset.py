"""Any map-style dataset as a source that takes stages."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

from torch.utils.data import IterableDataset

from streammix.errors import ConfigError
from streammix.readers.indexed import IndexedData, checked_item
from streammix.runtime.ranks import Ranks
from streammix.settings import Limits, whole_number
from streammix.sources.splittable import Splittable
from streammix.sources.staged import first_stages
from streammix.sources.streamed import check_shuffle
from streammix.stages.source import Source
from streammix.stages.stage import Stage
from streammix.storage.store import Access


class Indexed(Splittable):
    """Anything with `__getitem__` and `__len__`, as a source with every stage.

    Items come as the dataset gives them. A stage that names a field needs dicts, so `map` other items to dicts first.
    Iterated alone it yields one pass: each item once over all ranks and workers.

    >>> pairs = Indexed([("a", 1), ("b", 2), ("c", 3)]).map(lambda pair: {"text": pair[0], "n": pair[1]})
    >>> sorted(pairs.select(lambda row: row["n"] > 1).to_tuple("text"))
    [('b',), ('c',)]

    Args:
        dataset: also a pyarrow Table or a pandas DataFrame, whose rows come as dicts.
        on_error: "skip" logs and replaces an item that fails to load, or fails in a stage.
        shuffle, seed, limits, rank, world_size: as for `Shards`.
    """

    def __init__(
        self,
        dataset: Any,
        *,
        shuffle: bool = True,
        seed: int = 0,
        on_error: Literal["raise", "skip"] = "raise",
        limits: Limits | None = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        _check_is_map_style(dataset)
        check_shuffle(shuffle)
        ranks = Ranks(rank, world_size)
        seed = whole_number("seed", seed, 0)
        pipeline = first_stages(None, on_error, Access.of(None, limits=limits).limits)
        pipeline = replace(pipeline, stages=(Stage("read=", checked_item),))
        super().__init__(Source(IndexedData(dataset, shuffle), pipeline), ranks, seed, counted=True)


def _check_is_map_style(dataset: Any) -> None:
    kind = type(dataset).__name__
    if isinstance(dataset, str | bytes | os.PathLike):
        raise ConfigError("Indexed takes a dataset, not a path. Open the files with their own reader, and pass that.")
    if isinstance(dataset, Mapping):
        raise ConfigError(f"Indexed takes items by position, but got a {kind}. Pass one of its values, or their list.")
    if isinstance(dataset, IterableDataset):
        raise ConfigError(
            f"Indexed takes a map-style dataset, but a {kind} is an IterableDataset, whose length may be one rank's. "
            "Pass its library's map-style class, such as MDS's LocalDataset, or use Stream."
        )
    if not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")):
        raise ConfigError(
            f"Indexed takes anything with __getitem__ and __len__, but got a {kind}. Pass list(items), or use Stream."
        )
