"""Learn what planning needs of each source: exactly where that is cheap, and from a few places where it is not.

A source's density is its samples for each stored byte. If 16 reads of 1 MB find 160 samples, a source of 1 TB has
about 10 million.
"""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from streammix.catalog.lengths import COUNTED_FREELY
from streammix.catalog.shardset import ShardSet
from streammix.cli.shard_sources import ShardSource
from streammix.errors import SampleError, placed
from streammix.formats.protocol import Block, Parsed, ReadContext
from streammix.order.layout import BLOCK_STEP
from streammix.order.source_info import SourceInfo
from streammix.plan import MixPlan
from streammix.spec.counting import decide_counting
from streammix.storage.files import is_local
from streammix.storage.store import Store, concurrently

_PLACES = 16
_PLACE_BYTES = 1 << 20
_MOST_BYTES = 64 << 20
_COMPRESSED_CHUNK = 64 << 10
_LAZY_SAMPLES = 8  # at each place, since each takes a request


class Traffic(NamedTuple):
    bytes: float = 0
    requests: float = 0


class Survey(NamedTuple):
    info: SourceInfo  # as the mix will see it, but always with `samples`
    estimated: bool = False
    to_scan: int = 0  # the bytes that counting would read
    remote_index: bool = False
    spread: float = 0  # if uncounted: the standard deviation of the samples in a block or whole shard, over their mean
    row_groups: int = 0  # of Parquet, with small ones taken together
    column_share: float = 1  # of the bytes, that the asked columns take
    sidecars: Traffic = Traffic()  # to read each of them once


def survey(plan: MixPlan, sources: Mapping[str, ShardSource]) -> tuple[MixPlan, dict[str, Survey]]:
    """The plan comes back as `decide_counting` leaves it."""
    plan, (counted, stated_counts, _) = decide_counting(plan, {name: one.shards for name, one in sources.items()})
    surveys = {}
    scan_budget = COUNTED_FREELY  # the smallest sources get it
    for name in sorted(sources, key=lambda name: sources[name].shards.size):
        source = sources[name]
        with placed(name), Store(source.shards.access) as store:
            index_builder = source.shards.index_builder(store)
            to_scan = index_builder.bytes_to_scan
            exact = to_scan <= scan_budget
            if exact:
                scan_budget -= to_scan
            found = _survey_shards(source, store, exact, name in counted)
            if name in stated_counts:
                found = found._replace(info=replace(found.info, samples=stated_counts[name]))
            elif not exact:
                found = found._replace(to_scan=to_scan)
            found = _with_sidecars(found, source)
        remote_index = index_builder.is_published and not is_local(index_builder.published.url)
        surveys[name] = found._replace(remote_index=remote_index)
    return plan, {name: surveys[name] for name in sources}


def _with_sidecars(found: Survey, source: ShardSource) -> Survey:
    info = found.info
    traffic = Traffic()
    for join in source.joins:
        sidecars = join.sidecars.shards
        with Store(sidecars.access) as store:
            size = sidecars.size * sidecars.format.asked_share(store, sidecars.files[0])
        info = join.sidecars.added_to(info)
        traffic = Traffic(traffic.bytes + size, traffic.requests + len(sidecars.files))
    return found._replace(info=info, sidecars=traffic)


def _survey_shards(source: ShardSource, store: Store, exact: bool, counted: bool) -> Survey:
    """`exact` has the samples counted now. `counted` tells whether the mix itself will count them."""
    shards = source.shards
    sizes = np.diff(shards.starts)
    counts = None
    if exact:
        counts = np.diff(shards.index(publish=False).firsts)
    info = shards.info(exact and counted, skips=source.skips, shuffle=True)

    if counts is None:
        densities = np.array(_sampled_densities(shards))
        weights = None
    else:
        densities = counts / sizes
        weights = sizes
    mean_density = float(np.average(densities, weights=weights))
    samples = round(shards.size * mean_density)
    if not samples:
        raise SampleError(f"no sound sample was found in {shards}. `streammix check` tells what the shards hold.")

    spread = math.sqrt(np.average((densities / mean_density - 1) ** 2, weights=weights))
    if info.whole and counts is None:
        spread = math.hypot(spread, sizes.std() / sizes.mean())
    elif info.whole and counts is not None:
        spread = counts.std() / counts.mean()

    if counted and info.lazy:  # only without an index is it read front to back
        info = replace(info, whole=False)
    is_plain_tar = not (info.whole or info.lazy or shards.format.has_rows)
    if counted and not exact and is_plain_tar:  # the mix will know the mean size, not only a probe's
        info = replace(info, typical=-(-shards.size // samples))
    info = replace(info, kind="counted" if counted else "uncounted", samples=samples)
    row_groups = _row_groups(shards, info)
    if row_groups and counted:
        info = replace(info, whole=True, sections=row_groups)
    column_share = shards.format.asked_share(store, shards.files[0])
    return Survey(info, not exact, spread=float(spread), row_groups=row_groups, column_share=column_share)


def _row_groups(shards: ShardSet, info: SourceInfo) -> int:
    if shards.format.has_table:  # its samples are found by their offsets
        return 0
    return info.sections or round(shards.size / (info.section or shards.size))


def _sampled_densities(shards: ShardSet) -> list[float]:
    """At evenly spaced places in the shards, laid end to end."""
    read_bytes = max(_PLACE_BYTES, 4 * shards.probe().typical // BLOCK_STEP * BLOCK_STEP)
    places = max(1, min(_PLACES, _MOST_BYTES // read_bytes))
    offsets = [shards.size * (2 * place + 1) // (2 * places) for place in range(places)]
    return concurrently(partial(_density_at, shards, read_bytes), offsets)


def _density_at(shards: ShardSet, read_bytes: int, offset: int) -> float:
    probe = shards.probe()
    shard = int(shards.starts.searchsorted(offset, "right")) - 1
    file = shards.files[shard]
    with Store(shards.access) as store:
        if not shards.format.has_table:  # the footer has the count
            return shards.format.count(store, file, lambda _: None).samples / max(1, file.size)
        if shards.format.lazy:
            return _density_of_first_samples(shards.format.read(store, file, 0))
        if probe.whole or shards.format.is_whole(store, file):
            return _density_of_head(store, shards.format.read(store, file, _COMPRESSED_CHUNK), read_bytes)
        start = max(0, min(offset - int(shards.starts[shard]), file.size - read_bytes))
        start -= start % BLOCK_STEP
        block = Block(file, start, start + read_bytes)
        [parts] = shards.format.read_blocks(ReadContext(store, probe.typical), [block])
    samples = sum(len(part.samples()) for part in parts if isinstance(part, Parsed))
    return samples / min(read_bytes, file.size - start)


def _density_of_first_samples(parts: Iterator[Parsed]) -> float:
    """Of a plain shard whose bytes are not all fetched."""
    ends: list[int] = []
    for part in parts:
        ends += part.ends
        if len(ends) >= _LAZY_SAMPLES:
            break
    return len(ends) / max(ends, default=1)


def _density_of_head(store: Store, parts: Iterator[Parsed], read_bytes: int) -> float:
    """Of a shard that is read front to back. It goes by the bytes fetched, which allows for compression."""
    fetched_before = store.fetched
    samples = 0
    used = 0
    for part in parts:
        # A decompressor reads far ahead. Only when it asks for more has it used up what it had.
        if read_bytes <= used < store.fetched - fetched_before:
            break
        samples += len(part.samples())
        used = store.fetched - fetched_before
    return samples / max(1, used)
