"""What pools buy and cost: the padding of batches by length, and the rate and memory of a pooled source of raw text.

For the padding, two sources have lognormal lengths with medians of 4 and 8 seconds, and equal shares of the seconds.
Lhotse (`pip install --no-deps lhotse audioread cytoolz intervaltree tabulate`) gets a buffer of the most items that
streammix held. The rates are of one process, by its CPU time with all its threads.
"""

import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

from .corpus import BATCH, COUNTS, corpus, sample_bytes, urls
from .harness import BUFFER, alternate, isolated, options, peak_memory, report, reset_peak_memory

RATE = "samples/s"
MEDIANS, SIGMA, UTTERANCES = {"short": 4, "long": 8}, 0.6, 200_000
BATCH_SECONDS, RANKS, STEPS, DEFAULT_POOL = 300, 8, 500, 4096
# Each rule's stage, and the mix's arguments. A text has 200 to 2,000 bytes, so the batches are of like size.
BY_WEIGHT = {"weights": COUNTS, "batch_size": BATCH}
RULES = {
    "none": (lambda source: source, {"counts": COUNTS}),
    "shuffle": (lambda source: source.shuffle(DEFAULT_POOL), {"counts": COUNTS}),
    "sort_by": (lambda source: source.sort_by(lambda sample: len(sample["txt"])), {"counts": COUNTS}),
    "batch_length": (
        lambda source: source.sort_by(lambda sample: len(sample["txt"])),
        {"weights": COUNTS, "batch_length": 1100 * BATCH},
    ),
    "group_by": (lambda source: source.group_by(lambda sample: len(sample["txt"]) % 8), BY_WEIGHT),
}


def utterances() -> dict[str, list[tuple[str, float]]]:
    import numpy as np

    rng = np.random.default_rng(0)
    return {
        name: [(name, seconds) for seconds in rng.lognormal(np.log(median), SIGMA, UTTERANCES).tolist()]
        for name, median in MEDIANS.items()
    }


def streammix(sources: dict[str, list], rank: int, note: Callable) -> Iterator[list]:
    from streammix import Mix, Stream

    pooled = {name: Stream(items, split=True).sort_by(lambda item: note(item)[1]) for name, items in sources.items()}
    place = {"rank": rank, "world_size": RANKS, "steps_per_epoch": STEPS}
    return iter(Mix(pooled, weights=[1, 1], batch_length=BATCH_SECONDS, collate_fn=list, **place))


def lhotse(sources: dict[str, list], rank: int, note: Callable, buckets: int, buffer: int) -> Iterator[list]:
    from lhotse import CutSet, MonoCut
    from lhotse.dataset import DynamicBucketingSampler

    # Each rank has its own part of the data, as with Lhotse's tars, and all draw the same bucket at a step.
    cuts = [
        CutSet([MonoCut(f"{name}-{at}", 0, seconds, 0) for at, (name, seconds) in enumerate(items[rank::RANKS])])
        for items in sources.values()
    ]
    sampler = DynamicBucketingSampler(
        CutSet.mux(*cuts, weights=[1 / median for median in MEDIANS.values()], seed=rank).filter(note),
        max_duration=BATCH_SECONDS,
        num_buckets=buckets,
        buffer_size=buffer,
        shuffle=True,
        sync_buckets=True,
        rank=0,
        world_size=1,
    )
    return ([(cut.id.partition("-")[0], cut.duration) for cut in batch] for batch in sampler)


def unsorted(sources: dict[str, list], rank: int, note: Callable) -> Iterator[list]:
    from streammix import Mix, Stream

    place = {"rank": rank, "world_size": RANKS, "steps_per_epoch": STEPS}
    return iter(
        Mix([Stream(items, split=True).map(note) for items in sources.values()], [32, 16], collate_fn=list, **place)
    )


def padding(sampler: str, **settings) -> dict:
    import numpy as np

    sources, ranks, held = utterances(), [], []
    for rank in range(RANKS):
        read, taken = [], 0
        batches = globals()[sampler](sources, rank, lambda item, read=read: read.append(None) or item, **settings)
        read.clear()  # Lhotse has looked at some to choose its buckets
        ranks.append([])
        for batch in islice(batches, STEPS):
            held.append(len(read) - taken)
            taken += len(batch)
            ranks[-1].append(batch)
    sizes = np.array([[len(batch) for batch in rank] for rank in ranks])
    longest = np.array([[max(seconds for _, seconds in batch) for batch in rank] for rank in ranks])
    served = dict.fromkeys(sources, 0)
    for name, seconds in (item for rank in ranks for batch in rank for item in batch):
        served[name] += seconds
    total = sum(served.values())
    return {
        "padding, %": 100 * (1 - total / (sizes * longest).sum()),
        "most items held": max(held),
        "mean": sum(held) // len(held),
        "seconds a batch": total / sizes.size,
        "the short source's share, %": f"{100 * served['short'] / total:.2f}",
        "a step's longest over the ranks' mean": (longest.max(0) / longest.mean(0)).mean(),
    }


def paddings(args) -> dict:
    rows = [{"sampler": "unsorted"} | isolated(padding, sampler="unsorted")]
    rows.append({"sampler": "streammix"} | isolated(padding, sampler="streammix"))
    if not find_spec("lhotse"):
        print("Not installed, so left out: Lhotse.")
    for buckets in (10, 30, 100, 200) if find_spec("lhotse") else ():
        label = f"Lhotse {version('lhotse')}, {buckets} buckets"
        rows.append(
            {"sampler": label} | isolated(padding, sampler="lhotse", buckets=buckets, buffer=rows[1]["most items held"])
        )
    return {f"{STEPS} batches of at most {BATCH_SECONDS} seconds on each of {RANKS} ranks": rows}


def rate(data: str, rule: str) -> dict:
    from streammix import Loader, Mix, Shards

    imports, (stage, settings) = reset_peak_memory(), RULES[rule]
    sources = {name: stage(Shards(shards)) for name, shards in urls(corpus(Path(data), "text")).items()}
    per_buffer = int(BUFFER / sample_bytes(Path(data), "text") / BATCH)
    with Loader(Mix(sources, steps_per_epoch=10**9, collate_fn=list, **settings)) as loader:
        sizes = map(len, loader)
        sum(islice(sizes, per_buffer))  # as in throughput.py
        start = time.process_time()
        taken = sum(islice(sizes, 4 * per_buffer))
        return {RATE: taken / (time.process_time() - start), "peak MB beyond imports": peak_memory() - imports}


def rates(args) -> dict:
    measure = partial(isolated, rate, warm=corpus(args.data, "text"), data=args.data)
    rows = alternate(["pool"], {(rule,): partial(measure, rule=rule) for rule in RULES}, args.repeats)
    title = f"Raw text, with a buffer of {BUFFER / 1e6:.0f} MB"
    return {title: [row | {"over none": row[RATE] / rows[0][RATE]} for row in rows]}


CASES = {"padding": paddings, "rate": rates}

if __name__ == "__main__":
    args = options(__doc__, CASES).parse_args()
    report(args, "pools", {title: rows for case in args.cases for title, rows in CASES[case](args).items()})
