"""Decide which of a mix's sources are counted, and whose length is believed instead.

All ranks must decide alike, so only what lies with the shards has a say. A machine's cache can only spare it a refusal.
"""

from collections.abc import Mapping
from typing import NamedTuple

from streammix.catalog.shardset import ShardSet
from streammix.catalog.unevenness import share_to_fetch
from streammix.storage.store import Store

COUNTED_FREELY = 256_000_000  # bytes of a mix's smallest sources
LARGEST_SCAN = 20_000_000_000  # bytes that a mix scans unasked


class Lengths(NamedTuple):
    counted: set[str]
    believed: dict[str, int]  # the samples of sources that stay uncounted
    refused: int = 0  # the bytes of a scan that is too large to make unasked


class _Scan(NamedTuple):
    """The bytes that counting a source reads."""

    anywhere: int  # on a machine with an empty cache; 0 if an index is published
    here: int


def counted_sources(shards: Mapping[str, tuple[int, object]], needs_length: bool) -> set[str]:
    """Which sources to count, given each one's bytes and `index=`."""
    counted = {name for name, (_, index) in shards.items() if index or needs_length}
    total = 0
    for size, name in sorted((size, name) for name, (size, index) in shards.items() if index is None):
        total += size
        if total <= COUNTED_FREELY:
            counted.add(name)
    return counted


def can_count(shards: Mapping[str, ShardSet]) -> bool:
    """Whether a machine with an empty cache would count all these sources without being asked to."""
    if any(one.index_option is False for one in shards.values()):
        return False
    return sum(scan.anywhere for scan in _unasked_scans(shards).values()) <= LARGEST_SCAN


def lengths_of(shards: Mapping[str, ShardSet], needs_length: bool, believes: bool) -> Lengths:
    """`believes` allows the counts beside the shards to stand in for a scan that would be refused."""
    options = {name: (one.bulk, one.index_option) for name, one in shards.items()}
    counted = counted_sources(options, needs_length)
    if not needs_length:
        return Lengths(counted, {})

    scans = _unasked_scans(shards)
    believed = {}
    if believes and sum(scan.anywhere for scan in scans.values()) > LARGEST_SCAN:
        small = counted_sources(options, needs_length=False)
        beside = {name: shards[name].count_beside() for name in scans if scans[name].anywhere and name not in small}
        believed = {name: count for name, count in beside.items() if count}

    counted -= believed.keys()
    to_scan = sum(scan.here for name, scan in scans.items() if name not in believed)
    if to_scan > LARGEST_SCAN:
        return Lengths(counted, believed, refused=to_scan)
    return Lengths(counted, believed)


def _unasked_scans(shards: Mapping[str, ShardSet]) -> dict[str, _Scan]:
    """The scans of the sources without `index=`. Empty if all the shards together are too small to matter."""
    if sum(one.size for one in shards.values()) <= LARGEST_SCAN:
        return {}
    return {name: _scan_of(one) for name, one in shards.items() if not one.index_option}


def _scan_of(shards: ShardSet) -> _Scan:
    with Store(shards.access) as store:
        builder = shards.index_builder(store)
    if builder.is_published:
        return _Scan(anywhere=0, here=cost_of_scan(shards, builder.bytes_to_scan))
    all_bytes = sum(map(shards.format.bytes_to_count, shards.files))
    return _Scan(anywhere=cost_of_scan(shards, all_bytes), here=cost_of_scan(shards, builder.bytes_to_scan))


def cost_of_scan(shards: ShardSet, size: int) -> int:
    """Of so many of the shards' bytes. Between the headers of large samples nothing is read."""
    if not size or shards.format.has_rows:
        return size
    return round(size * share_to_fetch(shards.format, shards.places))
