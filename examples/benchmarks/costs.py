"""What a run costs besides its throughput: start-up, bytes fetched, shuffle quality, memory and resuming."""

import json
import multiprocessing
import os
import statistics
import tempfile
import time
from functools import partial
from itertools import islice
from pathlib import Path

from tests.support.bucket import Bucket, Controls

from .corpus import BATCH, COUNTS, RAW, SAMPLES_PER_SHARD, SHARDS, corpus, linked, sample_bytes, urls
from .harness import BUFFER, SLOW_BUCKET, alternate, isolated, options, peak_memory, report, reset_peak_memory
from .loaders import webdataset_source

TWO_GB = {"a": 28, "b": 14}


def make_loader(shards: dict[str, list[str]], workers: int, counts: dict[str, int] = COUNTS, **dataloader_options):
    from streammix import Loader, Mix, Shards

    mix = Mix({name: Shards(paths) for name, paths in shards.items()}, counts, steps_per_epoch=10**9, collate_fn=list)
    return Loader(mix, num_workers=workers, **dataloader_options)


def imports() -> None:
    """Load ahead of a measurement what every run loads, whatever its data."""
    from streammix import Loader, Mix, Shards  # noqa: F401


def first_batch(folder: str, base: str, workers: int, state: dict | None = None) -> dict:
    """From building the sources to the first batch. The traffic includes what was being prefetched by then."""
    imports()
    shards, bucket = urls(Path(folder), base), Controls(base)
    bucket.reset()
    start = time.perf_counter()
    loader = make_loader(shards, workers)
    if state:
        loader.load_state_dict(state)
    next(iter(loader))
    result = {"seconds": time.perf_counter() - start, "MB": bucket.bytes_sent / 1e6, "requests": bucket.requests}
    loader.close()
    return result


def start_up(args) -> dict:
    def run(kind: str, workers: int) -> dict:
        folder = linked(args.data, kind, "2GB", TWO_GB)
        with Bucket(folder, **SLOW_BUCKET) as bucket:
            return isolated(first_batch, warm=folder, folder=folder, base=bucket.url, workers=workers)

    runs = {(kind, workers): partial(run, kind, workers) for kind in RAW for workers in (0, 2)}
    return {"First batch of a 2 GB mix in the slow bucket": alternate(["data", "workers"], runs, args.repeats)}


def one_pass(shards: list[str], counted: bool, workers: int) -> int:
    from torch.utils.data import DataLoader

    from streammix import Shards

    return sum(DataLoader(Shards(shards, index=counted), batch_size=256, num_workers=workers, collate_fn=len))


def bytes_per_pass(args) -> dict:
    rows = []
    for kind in RAW:
        folder = corpus(args.data, kind)
        size = sum(Path(shard).stat().st_size for shard in urls(folder)["b"])
        with Bucket(folder) as bucket, tempfile.TemporaryDirectory() as cache:
            read = partial(isolated, one_pass, cache=cache, shards=urls(folder, bucket.url)["b"])
            read(counted=True, workers=0)  # builds the index, which is not a cost of every pass
            for counted in (False, True):
                row = {"data": kind, "source": "counted" if counted else "uncounted"}
                for workers in (0, 2, 8):
                    bucket.reset()
                    if (samples := read(counted=counted, workers=workers)) != SHARDS["b"] * SAMPLES_PER_SHARD[kind]:
                        raise AssertionError(f"A pass over {kind} with {workers} workers gave {samples} samples")
                    row[f"{workers} workers"] = f"{bucket.bytes_sent / size:.3f}"
                rows.append(row)
    return {"Bytes fetched in a pass, over the source's bytes": rows}


def shards_in_batches(folder: str, loader: str, batches: int) -> float:
    shards, wanted = urls(Path(folder)), COUNTS["a"]
    if loader == "streammix":
        drawn = (batch[:wanted] for batch in make_loader(shards, 0))
    else:
        samples = iter(webdataset_source(shards["a"]))
        drawn = (list(islice(samples, wanted)) for _ in range(batches))
    return statistics.mean(len({sample["__url__"] for sample in batch}) for batch in islice(drawn, batches))


def spread(args) -> dict:
    rows = []
    for kind in RAW:
        folder = linked(args.data, kind, "16-shards", {"a": 16, "b": 8})
        batches = max(100, 2 * SAMPLES_PER_SHARD[kind] // COUNTS["a"])  # past the ends of webdataset's first shards
        measure = partial(isolated, shards_in_batches, folder=folder, batches=batches)
        rows.append({"data": kind} | {loader: float(measure(loader=loader)) for loader in ("streammix", "webdataset")})
    return {"Shards behind a batch's 84 samples, of 16": rows}


def memory_growth(folder: str, workers: int, batches: int) -> float:
    """The peak, beyond the imports, of the process that runs the one lane."""
    imports()
    shards = urls(Path(folder))
    counts = COUNTS if len(shards) == len(COUNTS) else dict.fromkeys(shards, round(BATCH / len(shards)))
    lane = multiprocessing.Array("d", [os.getpid(), reset_peak_memory()])

    def note_worker(_: int) -> None:
        lane[:] = os.getpid(), reset_peak_memory()

    in_worker = {"worker_init_fn": note_worker, "multiprocessing_context": "fork"} if workers else {}
    loader = make_loader(shards, workers, counts, **in_worker)
    stream = iter(loader)
    for _ in range(batches):
        next(stream)
    growth = peak_memory(int(lane[0])) - lane[1]
    loader.close()
    return growth


def memory(args) -> dict:
    layouts = {
        "2 sources, 0.9 GB": ("1x", SHARDS),
        "2 sources, 9 GB": ("10x", {name: 10 * count for name, count in SHARDS.items()}),
        "50 sources, 15 GB": ("50-sources", {f"s{number:02d}": 6 for number in range(50)}),
    }
    rows = []
    for kind in RAW:
        batches = int(4 * BUFFER / sample_bytes(args.data, kind) / BATCH)
        for label, layout in layouts.items():
            measure = partial(isolated, memory_growth, folder=linked(args.data, kind, *layout), batches=batches)
            rows.append({"data": kind, "mix": label, "one process": measure(workers=0), "worker": measure(workers=1)})
    return {f"Peak MB of one lane beyond the imports, with a buffer of {BUFFER / 1e6:.0f} MB": rows}


def states_at(folder: str, base: str | None, workers: int, steps: list[int]) -> list[dict]:
    loader = make_loader(urls(Path(folder), base), workers)
    states = [loader.state_dict() for step, _ in enumerate(islice(loader, max(steps)), 1) if step in steps]
    loader.close()
    return states


def resume(args) -> dict:
    times = []
    for kind in RAW:
        folder = linked(args.data, kind, "2GB", TWO_GB)
        steps = [int(share * TWO_GB["a"] * SAMPLES_PER_SHARD[kind] / COUNTS["a"]) for share in (0.05, 0.9)]
        with Bucket(folder) as bucket:
            job = {"folder": folder, "base": bucket.url, "workers": 2}
            early, late = isolated(states_at, steps=steps, **job)
            bucket.set(**SLOW_BUCKET)
            starts = {"cold": None, "5% into a pass": early, "90% into a pass": late}
            runs = {(kind, at): partial(isolated, first_batch, warm=folder, state=starts[at], **job) for at in starts}
            rows = alternate(["data", "start"], runs, args.repeats)
        times += [
            row | {"time / cold": row["seconds"] / rows[0]["seconds"], "bytes / cold": row["MB"] / rows[0]["MB"]}
            for row in rows
        ]
    steps = [16, 100, 400]  # the images begin a new pass every 75 steps
    states = isolated(states_at, folder=corpus(args.data, "images"), base=None, workers=8, steps=steps)
    sizes = [{"step": step, "bytes of JSON": len(json.dumps(state))} for step, state in zip(steps, states, strict=True)]
    return {"First batch after a resume, slow bucket, 2 workers": times, "State of 8 workers and 2 sources": sizes}


CASES = {"start": start_up, "bytes": bytes_per_pass, "spread": spread, "memory": memory, "resume": resume}

if __name__ == "__main__":
    args = options(f"{__doc__} Only the timings are repeated.", CASES).parse_args()
    report(args, "costs", {title: rows for case in args.cases for title, rows in CASES[case](args).items()})
