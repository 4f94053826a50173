"""Start other libraries' iterables afresh, and compare their items."""

import copy
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from streammix.errors import ConfigError
from streammix.hashing import derive
from streammix.internals.iterables import is_split_by_node, is_webdataset_shuffle


def is_stateful(iterable: object) -> bool:
    return hasattr(iterable, "state_dict") and hasattr(iterable, "load_state_dict")


def restarted(origin: Any, pass_number: int, seed: int, whole: bool) -> Any:
    """An iterable for one pass, which shares no position with other lanes'. If `whole`, it must not split itself."""
    iterable = _own_iterable(origin)
    if whole and is_split_by_node(iterable):
        raise ConfigError(
            "it was split by split_dataset_by_node, so split=True would split it twice and miss most of it. Pass "
            "split=False, or the whole dataset."
        )
    if hasattr(iterable, "set_epoch"):
        iterable.set_epoch(pass_number % (2**31 - 1))
    if "webdataset" in sys.modules:
        return _pipeline_for(iterable, seed, whole)
    return iterable


def _own_iterable(origin: Any) -> Any:
    """`origin` is an iterable, or a function that returns one."""
    if not isinstance(origin, Iterable):
        iterable = origin()
        if not isinstance(iterable, Iterable):
            raise ConfigError(f"its function must return an iterable, but gave {iterable!r:.80}.")
        return iterable
    if is_stateful(origin) or isinstance(origin, Iterator):
        return copy.deepcopy(origin)
    if hasattr(origin, "set_epoch"):
        return copy.copy(origin)
    return origin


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
    elif is_webdataset_shuffle(stage):
        stage = filters.FilterFunction(stage.f, *stage.args[:2], **stage.kw | {"seed": seed, "rng": None})
    elif isinstance(stage, filters.detshuffle):
        stage = filters.detshuffle(stage.bufsize, stage.initial, seed)
    elif isinstance(stage, shardlists.SimpleShardList) and stage.seed is not None:
        stage = shardlists.SimpleShardList(stage.urls, seed)
    return stage


def identity(item: Any) -> Any:
    """As much of an item as can be compared safely."""
    if isinstance(item, Mapping):
        if "__key__" in item:
            return item["__key__"]
        return [identity(value) for value in item.values()]
    if isinstance(item, tuple | list):
        return [identity(value) for value in item]
    if isinstance(item, torch.Tensor | np.ndarray):
        flat = item.reshape(-1)
        return identity(flat[:: max(1, len(flat) // 64)].tolist())
    if isinstance(item, float | np.number):
        return repr(item)  # so that NaN equals itself
    if isinstance(item, str | bytes | int):
        return item
    return None
