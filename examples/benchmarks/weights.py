"""What new weights at every step cost, on raw text: one process by its CPU time, and 2 workers by the clock."""

import json
import random
import time
from functools import partial
from itertools import islice
from pathlib import Path

from .corpus import BATCH, COUNTS, corpus, sample_bytes, urls
from .harness import BUFFER, alternate, isolated, options, report

RATE = "samples/s"


def steered(loader, live: bool = True):
    """The loader's batches. After each, every weight is set to within a half of its first value."""
    rng = random.Random(0)
    for batch in loader:
        if live:
            loader.set_weights({name: weight * rng.uniform(0.5, 1.5) for name, weight in COUNTS.items()})
        yield batch


def make_loader(data: str, workers: int):
    from streammix import Loader, Mix, Shards

    sources = {name: Shards(shards) for name, shards in urls(corpus(Path(data), "text")).items()}
    mix = Mix(sources, weights=COUNTS, batch_size=BATCH, steps_per_epoch=10**9, collate_fn=list)
    return Loader(mix, num_workers=workers)


def rate(data: str, workers: int, live: bool) -> dict:
    clock = time.perf_counter if workers else time.process_time
    per_buffer = int(max(1, workers) * BUFFER / sample_bytes(Path(data), "text") / BATCH)
    with make_loader(data, workers) as loader:
        sizes = map(len, steered(loader, live))
        sum(islice(sizes, per_buffer))  # as in throughput.py
        start = clock()
        return {RATE: sum(islice(sizes, 4 * per_buffer)) / (clock() - start)}


def state_sizes(data: str, changes: list[int]) -> list[dict]:
    with make_loader(data, 2) as loader:
        steps = (step for step, _ in enumerate(islice(steered(loader), max(changes)), 1) if step in changes)
        return [{"changes": step, "bytes of JSON": len(json.dumps(loader.state_dict()))} for step in steps]


def main() -> None:
    args = options(__doc__).parse_args()
    measure = partial(isolated, rate, warm=corpus(args.data, "text"), data=args.data)
    runs = {
        (workers, label): partial(measure, workers=workers, live=live)
        for workers in (0, 2)
        for label, live in (("fixed", False), ("new at every step", True))
    }
    rows = alternate(["workers", "weights"], runs, args.repeats)
    fixed = {row["workers"]: row[RATE] for row in rows if row["weights"] == "fixed"}
    tables = {
        "Throughput": [row | {"over fixed": row[RATE] / fixed[row["workers"]]} for row in rows],
        "State of 2 workers": isolated(state_sizes, data=args.data, changes=[100, 10_000]),
    }
    report(args, "weights", tables)


if __name__ == "__main__":
    main()
