"""Raw samples a second of an 84 + 42 mix, against the peers that are installed (loaders.py says how) and the limits.

The bucket adds 40 ms to a request and caps a connection at 50 MB/s. LitData and Energon cannot read plain HTTP, so they
run on local cases only, LitData on its converted copy. The waits are those of a trainer that asks for batches at half
of streammix's top rate. Energon and Hugging Face take long to start, so they run only once unless
--repeat-all is given. --against adds another checkout's streammix, and --buffer this one with another buffer.
"""

import mmap
import statistics
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.client import HTTPConnection
from importlib.metadata import distributions
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

from tests.support.bucket import Bucket

from . import loaders
from .corpus import BATCH, corpus, sample_bytes
from .harness import BUFFER, SLOW_BUCKET, alternate, isolated, options, report

RATE, CPU_RATE = "samples/s", "samples a CPU second"


class Case(NamedTuple):
    kind: str
    place: str
    workers: int


CASES = {
    f"{place}-{kind}-{workers}": Case(kind, place, workers)
    for place in ("local", "bucket")
    for workers in (0, 2)
    for kind in ("text", "images")
}

# Each peer's label, and the distribution that provides it.
PEERS = {
    "webdataset": ("webdataset", "webdataset"),
    "litdata": ("LitData", "litdata"),
    "energon": ("Energon", "megatron-energon"),
    "huggingface": ("Hugging Face", "datasets"),
}
RUN_ONCE = ("Energon", "Hugging Face")
LOCAL_COPIES = {"litdata": loaders.litdata_copy, "energon": loaders.energon_copy}


def rate(loader: str, data: str, seconds: float, waits: bool, checkout: str | None = None, **job) -> dict:
    if checkout:
        sys.path.insert(0, checkout)
    job = loaders.Job(Path(data), **job)
    lanes = max(1, job.workers)
    warm_up, least = 4 * lanes, 8 * lanes  # batches: past every worker's first, and those that it had queued
    if loader == "streammix":
        # What is prefetched when the clock starts must be the steady amount, and small beside what is then timed.
        # A buffer holds two windows or more.
        per_buffer = lanes * BUFFER / sample_bytes(job.data, job.kind) / BATCH
        warm_up, least = int(per_buffer), int(4 * per_buffer)

    batches = iter(getattr(loaders, loader)(job))
    for _ in range(warm_up):
        next(batches)
    taken, start, cpu = 0, time.perf_counter(), time.process_time()
    while taken < least or time.perf_counter() - start < seconds:
        if (size := len(next(batches))) != BATCH:
            raise AssertionError(f"{loader} gave a batch of {size}, not {BATCH}")
        taken += 1
    period = (time.perf_counter() - start) / taken

    result = {RATE: BATCH / period} | ({} if job.workers else {CPU_RATE: taken * BATCH / (time.process_time() - cpu)})
    if waits and loader == "streammix":
        waited = list(islice(paced_waits(batches, 2 * period), int(2 * per_buffer)))
        result["median wait, ms"] = 1000 * statistics.median(waited)
        result["99th percentile, ms"] = 1000 * statistics.quantiles(waited, n=100, method="inclusive")[98]
        result["longest, ms"] = 1000 * max(waited)
    return result


def paced_waits(batches: Iterator[list], period: float) -> Iterator[float]:
    """Ask for a batch once a period, idle in between as during a step on a GPU, and never hurry to catch up."""
    while True:
        asked = time.perf_counter()
        batch = next(batches)
        yield time.perf_counter() - asked
        del batch
        time.sleep(max(0, asked + period - time.perf_counter()))


def bare_reads(data: str, seconds: float, **job) -> dict:
    """The limit: the shards' bytes read in 4 MB pieces into reused memory, and never looked at."""
    job = loaders.Job(Path(data), **job)
    shards = [Path(shard) for shard_list in loaders.Job(job.data, job.kind).urls.values() for shard in shard_list]
    size = 1 << 22
    pieces = [(shard, offset) for shard in shards for offset in range(0, shard.stat().st_size, size)]
    threads = 32 if job.base else max(1, job.workers)

    def read(thread: int) -> int:
        # Aligned to a page: on some AMD processors, the kernel copies into a bytearray five times more slowly.
        total, piece = 0, mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        connection = HTTPConnection(job.base.removeprefix("http://")) if job.base else None
        for shard, offset in cycle(pieces[thread::threads]):
            if time.perf_counter() - start > seconds:
                break
            if connection:
                wanted = {"Range": f"bytes={offset}-{offset + size - 1}"}
                connection.request("GET", f"/{shard.parent.name}/{shard.name}", headers=wanted)
                total += connection.getresponse().readinto(piece)
            else:
                with shard.open("rb", buffering=0) as file:
                    file.seek(offset)
                    total += file.readinto(piece)
        return total

    start = time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        total = sum(pool.map(read, range(threads)))
    return {RATE: total / (time.perf_counter() - start) / sample_bytes(job.data, job.kind)}


def local_copy(peer: str, data: str, kind: str) -> str:
    return str(LOCAL_COPIES[peer](Path(data), kind))


def main() -> None:
    parser = options(__doc__, CASES)
    parser.add_argument("--peers", nargs="*", choices=[*PEERS, "limit"], default=[*PEERS, "limit"])
    parser.add_argument("--seconds", type=float, default=2, help="the least time that a run is measured for")
    parser.add_argument("--no-waits", dest="waits", action="store_false")
    parser.add_argument("--repeat-all", action="store_true")
    parser.add_argument("--against", type=lambda path: Path(path).resolve(), help="another checkout of streammix")
    parser.add_argument("--buffer", help="such as 32MB")
    args = parser.parse_args()
    versions = {found.name.lower().replace("_", "-"): found.version for found in distributions()}
    peers = [peer for peer in PEERS if peer in args.peers and PEERS[peer][1] in versions]
    if missing := [PEERS[peer][0] for peer in PEERS if peer in args.peers and peer not in peers]:
        print(f"Not installed, so left out: {', '.join(missing)}.")

    def run(loader: str, case: Case, folder: Path, **variant) -> dict:
        with Bucket(folder, **SLOW_BUCKET) as bucket:
            job = {"kind": case.kind, "workers": case.workers, "base": bucket.url if case.place == "bucket" else None}
            measure = partial(isolated, warm=folder, data=args.data, seconds=args.seconds, **job)
            if loader == "bare":
                return measure(bare_reads)
            return measure(rate, loader=loader, waits=args.waits and not variant, **variant)

    runs = {}
    for name in args.cases:
        case = CASES[name]
        folder = corpus(args.data, case.kind)
        runs[name, "streammix"] = partial(run, "streammix", case, folder)
        if args.against:
            runs[name, "the other checkout"] = partial(run, "streammix", case, folder, checkout=args.against)
        if args.buffer:
            runs[name, f"buffer={args.buffer}"] = partial(run, "streammix", case, folder, buffer=args.buffer)
        for peer in peers:
            if peer not in LOCAL_COPIES:
                runs[name, PEERS[peer][0]] = partial(run, peer, case, folder)
            elif case.place == "local":
                copy = isolated(local_copy, peer=peer, data=args.data, kind=case.kind)
                runs[name, PEERS[peer][0]] = partial(run, peer, case, Path(copy))
        if "limit" in args.peers:
            runs[name, "bare reads"] = partial(run, "bare", case, folder)

    once = {key: run for key, run in runs.items() if key[1] in RUN_ONCE and not args.repeat_all}
    rows = alternate(["case", "loader"], {key: run for key, run in runs.items() if key not in once}, args.repeats)
    rows += alternate(["case", "loader"], once, 1)
    rows.sort(key=lambda row: list(runs).index((row["case"], row["loader"])))
    ours = {row["case"]: row for row in rows if row["loader"] == "streammix"}
    rates = [
        {name: row[name] for name in ("case", "loader", RATE, CPU_RATE, "runs") if name in row}
        | {"streammix / loader": ours[row["case"]][RATE] / row[RATE], "median of": len(row["runs"])}
        for row in rows
    ]
    waits = [
        {"case": case} | {name: value for name, value in row.items() if name.endswith(", ms")}
        for case, row in ours.items()
        if args.waits
    ]
    used = [{"peer": PEERS[peer][0], "version": versions[PEERS[peer][1]]} for peer in peers]
    tables = {"Throughput": rates, "Waits at half the top rate": waits, "Versions": used}
    report(args, "throughput", {title: table for title, table in tables.items() if table})


if __name__ == "__main__":
    main()
