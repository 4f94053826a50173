"""What `Mix` accepts as its sources, and the `Source` that each of them becomes."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch.utils.data import IterableDataset

from streammix.errors import ConfigError, placed
from streammix.readers.dataset import DatasetData
from streammix.readers.stream import StreamData
from streammix.runtime.batch_stream import BatchStream
from streammix.sources.indexed import IndexedShards
from streammix.sources.staged import source_of
from streammix.sources.stream import Stream
from streammix.sources.streamed import Streamed
from streammix.stages.source import Source
from streammix.stages.stage import Pipeline


def sources_by_name(given: Mapping[str, Any] | Sequence[Any]) -> dict[str, Source]:
    if not isinstance(given, Mapping | list | tuple) or not given:
        raise ConfigError(f"sources must be a dict or list of at least one source, but is {given!r:.80}.")
    if not isinstance(given, Mapping):
        given = {str(position): source for position, source in enumerate(given)}
    sources = {name: _as_source(name, source) for name, source in given.items()}
    for name, source in sources.items():
        if source.only_alone:
            raise ConfigError(
                f"{name!r} was given {' and '.join(source.only_alone)}, but in a mix only the mix's own apply. "
                "Pass them to Mix instead."
            )
    return sources


def _as_source(name: str, given: Any) -> Source:
    if isinstance(given, Streamed) or type(given) is IndexedShards:
        return source_of(given)
    if isinstance(given, str | bytes | os.PathLike):
        raise ConfigError(f"The source {name!r} is a path. Pass Shards(path).")
    if isinstance(given, Mapping | BatchStream):
        raise ConfigError(f"The source {name!r} is a {type(given).__name__}. Pass each of its parts as a source.")
    if _is_map_style(given):
        return Source(DatasetData(given, _known_contents(given)), Pipeline())
    if not isinstance(given, Iterable) and not callable(given):
        raise ConfigError(f"The source {name!r} must be Shards, a Stream or a dataset, but is {given!r:.80}.")
    with placed(name):
        Stream(given, split=True)  # to refuse what a Stream refuses
    return Source(StreamData(given, split=True, bare=True), Pipeline())


def _is_map_style(given: Any) -> bool:
    return hasattr(given, "__getitem__") and hasattr(given, "__len__") and not isinstance(given, IterableDataset)


def _known_contents(dataset: Any) -> str:
    """A subclass of `IndexedShards` reads in its own way, but what its shards hold is still known."""
    if isinstance(dataset, IndexedShards):
        data = source_of(dataset).data
        if isinstance(data, DatasetData):
            return data.contents
    return ""
