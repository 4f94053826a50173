"""Rows that point to images of about 90 kB: `fetch` in one process, beside the `map` that a user would write.

python -m examples.benchmarks.fetch
"""

import json
import time
from functools import partial
from itertools import islice
from pathlib import Path

from examples.benchmarks.corpus import BATCH, jpegs, made_once
from examples.benchmarks.harness import SLOW_BUCKET, alternate, isolated, options, report
from tests.support.bucket import Bucket

FILES = 1000
SECONDS = 4
WAYS = {"fetch": 32, "fetch, 128 threads": 128, "map with fsspec, 32 threads": 32, "map with fsspec": 1}


def write(folder: Path) -> None:
    (folder / "images").mkdir(parents=True)
    for number, jpeg in enumerate(islice(jpegs(), FILES)):
        (folder / f"images/{number}.jpg").write_bytes(jpeg)
    (folder / "rows.jsonl").write_text("".join(json.dumps({"image": f"{n}.jpg"}) + "\n" for n in range(FILES)))


def rate(folder: str, root: str, way: str) -> dict:
    import fsspec

    from streammix import Loader, Mix, Shards

    def read(row: dict) -> dict:
        return row | {"image": {"bytes": filesystem.cat_file(f"{root}/{row['image']}")}}

    filesystem, _ = fsspec.url_to_fs(root)
    rows = Shards(f"{folder}/rows.jsonl")
    if way.startswith("fetch"):
        source = rows.fetch("image", root=root, threads=WAYS[way])
    else:
        source = rows.map(read, threads=WAYS[way])
    size = BATCH if WAYS[way] > 1 else 8
    with Loader(Mix([source], [size], steps_per_epoch=10**9, collate_fn=list)) as loader:
        batches = iter(loader)
        next(batches)  # it pays for the connections
        images, began, cpu_began = 0, time.perf_counter(), time.process_time()
        while time.perf_counter() < began + SECONDS:
            images += sum(len(row["image"]["bytes"]) > 0 for row in next(batches))
        seconds, cpu = time.perf_counter() - began, time.process_time() - cpu_began
    return {"images a second": images / seconds, "CPU ms an image": cpu / images * 1e3}


def main() -> None:
    args = options(__doc__, repeats=2).parse_args()
    folder = made_once(args.data / "fetch", write)
    with Bucket(folder, **SLOW_BUCKET) as bucket:
        runs = {(way,): partial(isolated, rate, folder=folder, root=f"{bucket.url}/images", way=way) for way in WAYS}
        rows = alternate(["way"], runs, args.repeats)
    for row in rows:
        row["fetch's rate over it"] = rows[0]["images a second"] / row["images a second"]
    report(args, "fetch", {"Files that rows point to, from the slow bucket": rows})


if __name__ == "__main__":
    main()
