"""Start-up time and memory at scale, and the requests that a large job sends to its bucket.

The large corpora are hard links to a few real shards. Their index is synthetic: each real shard is scanned once, and
its entry stands in the manifest for all its links. So the shards' bytes and offsets come from the page cache.
"""

import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tests.support.bucket import Bucket, Controls

from .corpus import BATCH, COUNTS, RAW, SAMPLES_PER_SHARD, linked, sample_bytes, urls
from .costs import TWO_GB, make_loader
from .harness import BUFFER, alternate, isolated, options, peak_memory, report, reset_peak_memory

S3_GETS_A_SECOND = 5500  # for each prefix
S3_DOLLARS_A_GET = 0.0004 / 1000  # S3 Standard


class Case(NamedTuple):
    shards: int
    indexed: bool
    sources: int = 2
    lanes: int = 1
    kind: str = "text"


CASES = {
    "1k-shards": Case(1000, indexed=True),
    "100k-shards": Case(100_000, indexed=True),
    "100k-image-shards": Case(100_000, indexed=True, kind="images"),
    "100k-uncounted": Case(100_000, indexed=False),
    "100-sources": Case(1000, indexed=False, sources=100),
    "100-sources-indexed": Case(1000, indexed=True, sources=100),
    "8192-lanes": Case(100_000, indexed=True, lanes=8192),
    "8192-lanes-uncounted": Case(100_000, indexed=False, lanes=8192),
}


def publish_index(folder: str) -> None:
    from msgspec.structs import replace

    from streammix.catalog.index_builder import BESIDE_SHARDS
    from streammix.catalog.tables import IndexFolder, scan
    from streammix.formats.tar.format import Tar
    from streammix.storage.store import Access, Store

    scanned = {}
    with Store(Access()) as store:
        for source, shards in urls(Path(folder)).items():
            index, entries, written = IndexFolder(f"{folder}/{source}/{BESIDE_SHARDS}"), [], set()
            for shard in map(Path, shards):
                file, inode = store.stat(str(shard)), shard.stat().st_ino
                entry, table = scanned[inode] = scanned.get(inode) or scan(store, Tar(), file, shard.name, int)
                if inode not in written:
                    written.add(inode)
                    store.write(index.table(entry).url, table)
                entries.append(replace(entry, name=shard.name, identity=file.identity))
            index.write_manifest(store, entries)


def start_up(folder: str, indexed: bool, lanes: int, batches: int) -> dict:
    from streammix import Loader, Mix, Shards

    imports, start = reset_peak_memory(), time.perf_counter()
    sources = {source.name: Shards(source, index=indexed) for source in sorted(Path(folder).iterdir())}
    counts = COUNTS if len(sources) == len(COUNTS) else dict.fromkeys(sources, 1)
    mix = Mix(sources, counts, steps_per_epoch=10**9, rank=lanes // 2, world_size=lanes, collate_fn=list)
    loader = Loader(mix)
    stream = iter(loader)
    next(stream)
    seconds = time.perf_counter() - start
    for _ in range(batches):
        next(stream)
    peak = peak_memory() - imports
    loader.close()
    return {"first batch, s": seconds, "peak MB beyond imports": peak, "and beyond buffer": peak - BUFFER / 1e6}


def samples_per_request(folder: str, base: str, batches: int) -> float:
    stream, bucket = iter(make_loader(urls(Path(folder), base), 0)), Controls(base)
    for step in range(-batches // 4, batches):
        if step == 0:
            bucket.reset()
        next(stream)
    return batches * BATCH / bucket.requests


def requests(data: Path, gpus: int, rate: int) -> list[dict]:
    rows = []
    for kind in RAW:
        folder, size = linked(data, kind, "2GB", TWO_GB), sample_bytes(data, kind)
        with Bucket(folder) as bucket:
            samples = isolated(
                samples_per_request, folder=folder, base=bucket.url, batches=int(4 * BUFFER / size / BATCH)
            )
        gets = gpus * rate / samples
        rows.append(
            {
                "data": kind,
                "MB a request": samples * size / 1e6,
                "GB/s": gpus * rate * size / 1e9,
                "requests/s": gets,
                f"S3 prefixes' worth, at {S3_GETS_A_SECOND:,}/s": gets / S3_GETS_A_SECOND,
                "$ an hour for S3 requests": gets * 3600 * S3_DOLLARS_A_GET,
            }
        )
    return rows


def main() -> None:
    parser = options(__doc__, [*CASES, "requests"])
    parser.add_argument("--gpus", type=int, default=1024, help="of the job whose requests are worked out")
    parser.add_argument("--rate", type=int, default=1000, help="samples a second for each of its GPUs")
    args = parser.parse_args()

    runs, indexed = {}, set()
    for name, case in CASES.items():
        if name not in args.cases:
            continue
        names = COUNTS if case.sources == len(COUNTS) else [f"s{number:02d}" for number in range(case.sources)]
        layout = dict.fromkeys(names, case.shards // case.sources)
        folder = linked(args.data, case.kind, f"{case.shards}-shards-{case.sources}-sources", layout)
        if case.indexed:
            indexed.add(folder)
        batches = int(2 * BUFFER / sample_bytes(args.data, case.kind) / BATCH)
        runs[name, case.shards * SAMPLES_PER_SHARD[case.kind]] = partial(
            isolated, start_up, warm=folder, folder=folder, indexed=case.indexed, lanes=case.lanes, batches=batches
        )
    for folder in indexed:  # afresh, so that it is always in this release's format
        isolated(publish_index, folder=folder)

    tables = {"One lane, local disk": alternate(["case", "samples"], runs, args.repeats)} if runs else {}
    if "requests" in args.cases:
        title = f"{args.gpus:,} GPUs at {args.rate:,} samples a second each, from one lane's measured requests"
        tables[title] = requests(args.data, args.gpus, args.rate)
    report(args, "scale", tables)


if __name__ == "__main__":
    main()
