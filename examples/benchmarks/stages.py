"""What `threads=` on a stage buys, in one process without workers, by the clock. Each run must give the same batches.

The JPEGs are 500 x 375 pixels and about 90 kB. "wait" is a `map` that sleeps for 5 ms, as a call to a service would.
"""

import time
import zlib
from functools import partial
from itertools import islice
from pathlib import Path

from .corpus import jpegs, made_once
from .harness import alternate, isolated, options, report

RATE = "samples/s"
BATCH, SAMPLES = 64, 1000
# Each stage, and the number of threads that is compared with one.
CASES = {
    "decode_image": (lambda source, n: source.decode_image("jpg", 224, crop="random", threads=n), 2),
    "decode": (lambda source, n: source.decode("pil", threads=n), 2),
    "wait": (lambda source, n: source.map(lambda sample: time.sleep(0.005) or sample, threads=n), 8),
}


def write(folder: Path) -> None:
    from webdataset import TarWriter

    with TarWriter(str(folder / "00000.tar")) as writer:
        for number, jpeg in enumerate(islice(jpegs(), SAMPLES)):
            writer.write({"__key__": f"{number:06d}", "jpg": jpeg})


def checksum(batch: list[dict]) -> int:
    images = (sample.get("image", sample.get("jpg")) for sample in batch)
    pixels = (
        one if isinstance(one, bytes) else (one.numpy() if hasattr(one, "numpy") else one).tobytes() for one in images
    )
    return zlib.crc32(b"".join(pixels))


def rate(folder: str, case: str, threads: int, seconds: float) -> dict:
    import torch

    from streammix import Loader, Mix, Shards

    torch.set_num_threads(1)
    mix = Mix([CASES[case][0](Shards(folder), threads)], [BATCH], steps_per_epoch=10**9, collate_fn=list)
    with Loader(mix) as loader:
        batches = iter(loader)
        first = zlib.crc32(str([checksum(batch) for batch in islice(batches, 3)]).encode())
        next(batches)  # which uses up what the threads did meanwhile
        taken, start = 0, time.perf_counter()
        while time.perf_counter() - start < seconds:
            taken += len(next(batches))
        return {RATE: taken / (time.perf_counter() - start), "checksum": first}


def main() -> None:
    parser = options(__doc__, list(CASES))
    parser.add_argument("--seconds", type=float, default=2, help="the least time that a run is measured for")
    args = parser.parse_args()
    folder = made_once(args.data / "stages", write)
    measure = partial(isolated, rate, warm=folder, folder=folder, seconds=args.seconds)
    runs = {(case, n): partial(measure, case=case, threads=n) for case in args.cases for n in (1, CASES[case][1])}
    rows = alternate(["stage", "threads"], runs, args.repeats)
    alone = {row["stage"]: dict(row) for row in rows if row["threads"] == 1}
    for row in rows:
        if {run["checksum"] for run in row["runs"]} != {alone[row["stage"]]["checksum"]}:
            raise SystemExit(f"{row['stage']} gave other batches on {row['threads']} thread(s).")
        del row["checksum"]
        row["over one thread"] = row[RATE] / alone[row["stage"]][RATE]
    report(args, "stages", {"Threads": rows})


if __name__ == "__main__":
    main()
