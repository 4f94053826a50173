"""Learn what planning needs of each source, exactly where that is cheap, and from a few places where it is not."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from streammix.catalog.lengths import COUNTED_FREELY, can_count, lengths_of
from streammix.catalog.shardset import ShardSet
from streammix.errors import SampleError, placed
from streammix.formats.protocol import Block, Parsed, ReadContext
from streammix.order.layout import BLOCK_STEP
from streammix.order.source_info import SourceInfo
from streammix.plan import MixPlan
from streammix.storage.files import is_local
from streammix.storage.store import Store, concurrently

_PLACES = 16
_PLACE_BYTES = 1 << 20
_MOST_BYTES = 64 << 20
_COMPRESSED_CHUNK = 64 << 10


class Traffic(NamedTuple):
    bytes: float = 0
    requests: float = 0


class Survey(NamedTuple):
    info: SourceInfo  # as the mix will see them, but always with `samples`
    estimated: bool = False
    to_scan: int = 0  # the bytes that counting would read
    remote_index: bool = False
    spread: float = 0  # if uncounted: the standard deviation of the samples in a block or whole shard, over their mean
    row_groups: int = 0  # of Parquet, with small ones taken together
    share: float = 1  # of the bytes, that the asked columns take
    sidecars: Traffic = Traffic()  # to read each of them once


def survey(plan: MixPlan, sources: Mapping[str, Mapping[str, Any]]) -> tuple[MixPlan, dict[str, Survey]]:
    """From each source's arguments of Shards. The blueprint loses its default `pad` if they cannot be counted."""
    shards = {}
    for name, source in sources.items():
        with placed(name):
            shards[name] = ShardSet.of(source)
    if plan.default_pad and plan.pad and not can_count(shards):
        plan = replace(plan, pad=False)
    needs_length = plan.pad and not plan.steps_per_epoch
    counted, believed, _ = lengths_of(shards, needs_length, plan.until != "once")
    surveys, room = {}, COUNTED_FREELY
    for name in sorted(shards, key=lambda name: shards[name].size):
        source = sources[name]
        with placed(name), Store(shards[name].access) as store:
            index_builder = shards[name].index_builder(store)
            to_scan = index_builder.bytes_to_scan
            exact = to_scan <= room
            room -= to_scan * exact
            found = _looked_into(shards[name], store, exact, name in counted, source.get("on_error") == "skip")
            info, sidecars = replace(found.info, samples=believed.get(name, found.info.samples)), Traffic()
        for joined, _ in source.get("joins", ()):
            files = joined.shards.files
            with placed(name), Store(joined.shards.access) as store:
                amount = joined.shards.size * joined.shards.format.asked_share(store, files[0])
            info, sidecars = joined.added_to(info), Traffic(sidecars.bytes + amount, sidecars.requests + len(files))
        surveys[name] = found._replace(
            info=info,
            to_scan=0 if exact or name in believed else to_scan,
            remote_index=index_builder.is_published and not is_local(index_builder.published.url),
            sidecars=sidecars,
        )
    return plan, {name: surveys[name] for name in shards}


def _looked_into(shards: ShardSet, store: Store, exact: bool, counted: bool, skips: bool) -> Survey:
    counts = np.diff(shards.index(publish=False).firsts) if exact else None
    info, sizes = shards.info(exact and counted, skips=skips, shuffle=True), np.diff(shards.starts)
    densities, weights = (np.array(_densities(shards)), None) if counts is None else (counts / sizes, sizes)
    if not (samples := round(shards.size * (mean := float(np.average(densities, weights=weights))))):
        raise SampleError(f"no sound sample was found in {shards}. `streammix check` tells what the shards hold.")
    spread = math.sqrt(np.average((densities / mean - 1) ** 2, weights=weights))
    if info.whole:
        spread = math.hypot(spread, sizes.std() / sizes.mean()) if counts is None else counts.std() / counts.mean()
    stored_as_is = not (info.whole or shards.format.has_rows)
    typical = -(-shards.size // samples) if counted and not exact and stored_as_is else info.typical
    groups = 0 if shards.format.has_table else info.sections or round(shards.size / (info.section or shards.size))
    info = replace(info, kind="counted" if counted else "uncounted", samples=samples, typical=typical)
    if groups and counted:
        info = replace(info, whole=True, sections=groups)
    share = shards.format.asked_share(store, shards.files[0])
    return Survey(info, not exact, spread=float(spread), row_groups=groups, share=share)


def _densities(shards: ShardSet) -> list[float]:
    """Samples for each stored byte, at evenly spaced places."""
    typical, whole, *_ = shards.probe()
    reach = max(_PLACE_BYTES, 4 * typical // BLOCK_STEP * BLOCK_STEP)
    places = max(1, min(_PLACES, _MOST_BYTES // reach))

    def density(place: int) -> float:
        at = shards.size * (2 * place + 1) // (2 * places)
        shard = int(shards.starts.searchsorted(at, "right")) - 1
        file = shards.files[shard]
        with Store(shards.access) as store:
            if not shards.format.has_table:
                return shards.format.count(store, file, lambda _: None).samples / max(1, file.size)
            if whole or shards.format.is_whole(store, file):
                return _density_of_head(store, shards.format.read(store, file, _COMPRESSED_CHUNK), reach)
            start = max(0, min(at - int(shards.starts[shard]), file.size - reach)) // BLOCK_STEP * BLOCK_STEP
            [parts] = shards.format.read_blocks(ReadContext(store, typical), [Block(file, start, start + reach)])
        return sum(len(part.samples()) for part in parts if isinstance(part, Parsed)) / min(reach, file.size - start)

    return concurrently(density, range(places))


def _density_of_head(store: Store, chunks: Iterator[Parsed], reach: int) -> float:
    """Samples for each stored byte, which allows for compression."""
    samples, start, used = 0, store.fetched, 0
    for found in chunks:
        # A decompressor reads far ahead. Only when it asks for more has it used up what it had.
        if reach <= used < store.fetched - start:
            break
        samples, used = samples + len(found.samples()), store.fetched - start
    return samples / max(1, used)
