"""The time from `Shards(...)` to the first batch, on an even source of 2 GB without an index in the slow bucket.

    python -m examples.benchmarks.first_batch --before ../an-earlier-checkout

Before its first batch a mix looks into the source, to tell whether its passes would be fair. This shows what that
costs beside a scan and, with --before, beside another version of streammix.
"""

import random
import sys
import time
from functools import partial
from pathlib import Path

from examples.benchmarks.corpus import made_once
from examples.benchmarks.harness import SLOW_BUCKET, alternate, isolated, options, report
from tests.support.bucket import Bucket, Controls
from tests.support.shards import sparse_tar

SHARDS = 40
KINDS = {"images": (40_000, 140_000), "captions": (200, 2_000)}  # bytes of a sample's larger member


def write(sizes: tuple[int, int], folder: Path) -> None:
    """Four shards of about 50 MB, each linked ten times."""
    rng = random.Random(0)
    samples = 50_000_000 // (sum(sizes) // 2 + 1800)
    for shard in range(SHARDS):
        path = folder / f"{shard:02}.tar"
        if shard >= 4:
            path.hardlink_to(folder / f"{shard % 4:02}.tar")
            continue
        members = [[(f"{n}.bin", rng.randint(*sizes)), (f"{n}.cls", 1)] for n in range(samples)]
        sparse_tar(path, [member for sample in members for member in sample])


def measure(url: str, index: bool | None, checkout: str | None) -> dict:
    if checkout:
        sys.path.insert(0, checkout)
    import aiohttp  # noqa: F401 (so that its import is not timed)

    from streammix import Loader, Mix, Shards

    bucket = Controls(url)
    bucket.reset()
    began = time.perf_counter()
    source = Shards(f"{url}/{{00..{SHARDS - 1}}}.tar", index=index)
    mix = Mix([source], [126], steps_per_epoch=1000, collate_fn=list)
    megabytes = bucket.bytes_sent / 1e6
    planned = time.perf_counter()
    with Loader(mix) as loader:
        next(iter(loader))
        ended = time.perf_counter()
    return {"MB to plan": megabytes, "seconds to plan": planned - began, "seconds": ended - began}


def main() -> None:
    parser = options(__doc__, list(KINDS))
    parser.add_argument("--before", type=lambda path: str(Path(path).resolve()), help="a checkout to compare with")
    args = parser.parse_args()
    tables = {}
    for kind in args.cases:
        folder = made_once(args.data / f"even-{kind}", partial(write, KINDS[kind]))
        with Bucket(folder, **SLOW_BUCKET) as bucket:
            run = partial(isolated, measure, warm=folder, url=bucket.url, index=None, checkout=None)
            runs = {("default",): run}
            if args.before:
                runs[("before",)] = partial(run, checkout=args.before)
            rows = alternate(["loader"], runs, args.repeats)
            rows += alternate(["loader"], {("index=True",): partial(run, index=True)}, repeats=1)
        for row in rows:
            row["default over this"] = rows[0]["seconds"] / row["seconds"]
        tables[f"The first batch of {kind}"] = rows
    report(args, "first_batch", tables)


if __name__ == "__main__":
    main()
