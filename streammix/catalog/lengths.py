"""Decide which of a mix's sources are counted, and whose length is believed instead."""

import warnings
from collections.abc import Mapping
from typing import NamedTuple

from streammix.catalog.shardset import ShardSet
from streammix.plan.layout import LARGEST_SCAN, counted_sources
from streammix.storage.store import Store


class Lengths(NamedTuple):
    counted: set[str]
    believed: dict[str, int]  # the samples of sources that stay uncounted
    refused: int = 0  # the bytes of a scan that is too large to make unasked


def lengths_of(shards: Mapping[str, ShardSet], needs_length: bool, believes: bool) -> Lengths:
    """`believes` allows the counts beside the shards to stand in for a scan that would be refused."""
    options = {name: (one.bulk, one.index_option) for name, one in shards.items()}
    counted = counted_sources(options, needs_length)
    if not needs_length or sum(one.size for one in shards.values()) <= LARGEST_SCAN:
        return Lengths(counted, {})
    unasked = {name: one for name, one in shards.items() if not one.index_option}
    to_scan, unpublished = {}, {}
    for name, one in unasked.items():
        with Store(one.access) as store:
            census = one.census(store)
        to_scan[name] = census.bytes_to_scan
        unpublished[name] = 0 if census.is_published else sum(map(one.format.bytes_to_count, one.files))
    believed = {}
    if believes and sum(unpublished.values()) > LARGEST_SCAN:
        small = counted_sources(options, False)
        beside = {name: one.count_beside() for name, one in unasked.items() if unpublished[name] and name not in small}
        believed = {name: count for name, count in beside.items() if count}
    if sum(to_scan.values()) > LARGEST_SCAN:
        left = sum(size for name, size in to_scan.items() if name not in believed)
        return Lengths(counted - believed.keys(), believed, left if left > LARGEST_SCAN else 0)
    if believed:
        warnings.warn(
            f"{sorted(believed)} are counted by this machine's cache. A rank on a machine without that would go by the "
            "counts beside the shards, and plan otherwise. Pass index=True or steps_per_epoch=, or run `streammix "
            "index`.",
            stacklevel=4,
        )
    return Lengths(counted, {})
