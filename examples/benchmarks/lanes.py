"""What one rank pays as the job's lanes grow, in CPU time: for a batch, and for changes of the number of lanes."""

import json
import time
from functools import partial
from itertools import islice
from pathlib import Path

from .corpus import made_once
from .harness import alternate, isolated, options, peak_memory, report, reset_peak_memory

LANES = (8, 1024, 8192)
SOURCES, SAMPLES, BATCH = 200, 5000, 256


def write(folder: Path) -> None:
    from webdataset import TarWriter

    with TarWriter(str(folder / "00000.tar"), mtime=0) as writer:
        for number in range(SAMPLES):
            writer.write({"__key__": f"{number:06d}", "txt": "x"})


def batch_cost(folder: str, lanes: int, seconds: float = 8) -> dict:
    """With many lanes, a lane has less than one sample of each source in a pass, which is the hardest case."""
    from streammix import Loader, Mix, Shards

    imports, start = reset_peak_memory(), time.process_time()
    sources, weights = [Shards(folder, index=True)] * SOURCES, [1 + number % 7 for number in range(SOURCES)]
    place = {"rank": 3, "world_size": lanes, "steps_per_epoch": 10**6}
    with Loader(Mix(sources, weights=weights, batch_size=BATCH, collate_fn=list, **place)) as loader:
        sizes = map(len, loader)
        next(sizes)
        first = time.process_time() - start
        for least in (seconds / 2, seconds):  # the first round is for what is prefetched at the start
            start, taken = time.process_time(), 0
            while time.process_time() - start < least:
                taken += next(sizes)
        each = (time.process_time() - start) * BATCH / taken
    return {"first batch, s": first, "ms a batch": 1000 * each, "peak MB beyond imports": peak_memory() - imports}


def changes(lanes: int) -> dict:
    """A computable source of a billion samples runs 3 steps on each of `lanes`, 8 fewer, `lanes` and 16 fewer."""
    from streammix import Loader, Mix

    state, row = None, {}
    for change, size in enumerate((lanes, lanes - 8, lanes, lanes - 16)):
        loader = Loader(Mix([range(10**9)], [32], steps_per_epoch=10**6, rank=0, world_size=size, collate_fn=list))
        start = time.process_time()
        if state:
            loader.load_state_dict(state)
        list(islice(loader, 3))
        seconds, state = time.process_time() - start, loader.state_dict()
        row |= {f"change {change}, s": seconds} if change else {"first state, bytes": len(json.dumps(state))}
    return row | {"last state, bytes": len(json.dumps(state))}


def main() -> None:
    args = options(__doc__, repeats=1).parse_args()
    folder = made_once(args.data / "lanes", write)
    runs = {(lanes,): partial(isolated, batch_cost, folder=folder, lanes=lanes) for lanes in LANES}
    rows = alternate(["lanes"], runs, args.repeats)
    runs = {(lanes,): partial(isolated, changes, lanes=lanes) for lanes in LANES[1:]}
    tables = {
        f"Batches of {BATCH} from {SOURCES} sources of {SAMPLES:,} samples": [
            row | {f"over {LANES[0]} lanes": row["ms a batch"] / rows[0]["ms a batch"]} for row in rows
        ],
        "From loading one rank's state to the third batch": alternate(["lanes"], runs, args.repeats),
    }
    report(args, "lanes", tables)


if __name__ == "__main__":
    main()
