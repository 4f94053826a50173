"""Decide which sources are counted so that their passes are fair, beyond those that `lengths` has counted.

All ranks must decide alike, so only what lies with the shards has a say, and never a machine's cache.
"""

from collections.abc import Mapping

from streammix.catalog import lengths, unevenness
from streammix.catalog.shardset import BULK_OF_A_FILE, ShardSet
from streammix.order.source_info import SourceInfo, Unevenness
from streammix.storage.store import Store


def is_cheap_to_count(shards: ShardSet, recut: bool) -> bool:
    """By an index beside the shards, or by the headers of a few hundred large samples."""
    if shards.index_option is not None:
        return False
    # Samples that give many items are shared by their bytes, with or without an index.
    if not recut and has_index_beside(shards):
        return True
    has_large_samples = unevenness.share_to_fetch(shards.format, shards.places) < 1
    return has_large_samples and _counting_cost(shards) <= lengths.COUNTED_FREELY


def has_index_beside(shards: ShardSet) -> bool:
    """Of all the shards, or of all but a few that are quickly scanned."""
    return len(shards.unindexed) < len(shards.files) and _bulk_to_scan(shards) <= lengths.COUNTED_FREELY


def affordable(shards: Mapping[str, ShardSet]) -> set[str]:
    """Those that may be counted unasked, the cheapest first."""
    costs = sorted((_counting_cost(one), name) for name, one in shards.items() if one.index_option is None)
    chosen = set()
    total = 0
    for cost, name in costs:
        total += cost
        if total <= lengths.LARGEST_SCAN:
            chosen.add(name)
    return chosen


def _counting_cost(shards: ShardSet) -> int:
    """In the bytes of a scan that takes as long, on a machine with an empty cache."""
    return lengths.cost_of_scan(shards, _bulk_to_scan(shards))


def _bulk_to_scan(shards: ShardSet) -> int:
    if shards.format.has_table:
        return sum(file.size for file in shards.unindexed)
    return len(shards.unindexed) * BULK_OF_A_FILE


def unevenness_of(shards: ShardSet, info: SourceInfo, recut: bool) -> Unevenness | None:
    """None where the lanes' shares are exact, or where a small source is uncounted only because its user said so."""
    if info.kind == "counted":
        if not (recut and info.whole):
            return None
        if not shards.format.has_table:
            return unevenness.of_sample_sizes(shards.places)
        with Store(shards.access) as store:
            return unevenness.of_sample_sizes(unevenness.survey_index(store, shards.index()))
    if shards.index_option is False and shards.bulk <= lengths.COUNTED_FREELY:
        return None
    if recut and not info.lazy:
        return unevenness.of_bytes(shards.places, shards.files)
    return unevenness.of_samples(shards.places, shards.files)
