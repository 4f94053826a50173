"""Start other libraries' iterables afresh, show them the worker of our choice, and compare their items."""

import copy
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils.data._utils import worker

from streammix.errors import ConfigError
from streammix.plan.order import derive


def is_stateful(iterable: object) -> bool:
    return hasattr(iterable, "state_dict") and hasattr(iterable, "load_state_dict")


def has_shuffle_buffer(iterable: object) -> bool:
    """Hugging Face's `shuffle` leaves its buffer out of the state, which a trial on a few items need not show."""
    parts = [getattr(iterable, name, None) for name in ("_ex_iterable", "ex_iterable")]
    parts += getattr(iterable, "ex_iterables", ())
    buffered = type(iterable).__name__ == "BufferShuffledExamplesIterable"
    return buffered or any(has_shuffle_buffer(part) for part in parts if part is not None)


def restarted(origin: Any, pass_number: int, seed: int, whole: bool) -> Any:
    """An iterable for one pass, which shares no position with other lanes'. If `whole`, it must not split itself."""
    if not isinstance(origin, Iterable):
        if not isinstance(iterable := origin(), Iterable):
            raise ConfigError(f"its function must return an iterable, but gave {iterable!r:.80}.")
    elif is_stateful(origin) or isinstance(origin, Iterator):
        iterable = copy.deepcopy(origin)
    else:
        iterable = copy.copy(origin) if hasattr(origin, "set_epoch") else origin
    if whole and getattr(iterable, "_distributed", None):
        raise ConfigError(
            "it was split by split_dataset_by_node, so split=True would split it twice and miss most of it. Pass "
            "split=False, or the whole dataset."
        )
    if hasattr(iterable, "set_epoch"):
        iterable.set_epoch(pass_number % (2**31 - 1))
    return _pipeline_for(iterable, seed, whole) if "webdataset" in sys.modules else iterable


def _pipeline_for(stage: Any, seed: int, whole: bool) -> Any:
    """webdataset seeds its shuffles from the clock, the process or a count of its runs. Here they take our seed.

    It is the same in all lanes, since a shuffle that comes before a splitter must agree among them.
    """
    from webdataset import DataPipeline, filters, shardlists

    if isinstance(stage, DataPipeline):
        splitters = shardlists.single_node_only, shardlists.split_by_node, shardlists.split_by_worker
        stage = copy.copy(stage)
        stage.pipeline = [
            _pipeline_for(inner, derive(seed, place), whole)
            for place, inner in enumerate(stage.pipeline)
            if not (whole and inner in splitters)
        ]
    elif isinstance(stage, filters.FilterFunction) and stage.f is filters._shuffle:
        stage = filters.FilterFunction(stage.f, *stage.args[:2], **stage.kw | {"seed": seed, "rng": None})
    elif isinstance(stage, filters.detshuffle):
        stage = filters.detshuffle(stage.bufsize, stage.initial, seed)
    elif isinstance(stage, shardlists.SimpleShardList) and stage.seed is not None:
        stage = shardlists.SimpleShardList(stage.urls, seed)
    return stage


@contextmanager
def as_worker(place: tuple[int, int] | None, seed: int) -> Iterator[None]:
    """Have `get_worker_info` answer for lane `place[0]` of `place[1]`, or say that there are no workers.

    After a resume a lane may run in another worker than before, and it must still get the share that it had.
    """
    actual, shown = worker._worker_info, None
    if actual and place:
        shown = copy.copy(actual)
        object.__setattr__(shown, "id", place[0] * actual.num_workers // place[1])
        object.__setattr__(shown, "seed", seed >> 1)
    worker._worker_info = shown
    try:
        yield
    finally:
        worker._worker_info = actual


def identity(item: Any) -> Any:
    """As much of an item as can be compared safely."""
    if isinstance(item, Mapping):
        return item["__key__"] if "__key__" in item else [identity(value) for value in item.values()]
    if isinstance(item, tuple | list):
        return [identity(value) for value in item]
    if isinstance(item, torch.Tensor | np.ndarray):
        flat = item.reshape(-1)
        return identity(flat[:: max(1, len(flat) // 64)].tolist())
    return repr(item) if isinstance(item, float | np.number) else item if isinstance(item, str | bytes | int) else None
