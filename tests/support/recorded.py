"""The mixes behind the stored states, and the walks through ranks and workers that led to those.

`python -m tests.support.recorded FORMAT` adds the mixes that a record lacks. Run it with the release that brings them.
"""

import json
import random
import sys
import warnings
import zlib
from functools import partial
from pathlib import Path

import numpy as np
import torch

from streammix import IndexedShards, Mix, Schedule, Shards, Stream
from tests.support.runs import run_ranks

FOLDER = Path(__file__).parents[1] / "stored" / "state-1"
RECORDS = {1: FOLDER / "walks.json", 2: FOLDER.with_name("state-2.json"), 3: FOLDER.with_name("state-3.json")}
PLAIN, COMPRESSED = FOLDER / "plain", FOLDER / "compressed"
STEPS = 6  # that are compared after each state


def draw(sample):
    draws = random.randrange(1000), int(np.random.randint(1000)), int(torch.randint(1000, ()))
    return sample | {"draws": [*sample.get("draws", ()), *draws]}


def coin(sample):
    return random.random() < 0.6


def tokenise(sample):
    return sample | {"ids": [random.randrange(99) for _ in sample["txt"][::40]]}


def fail_on_some(sample):
    return sample | {"ratio": 1 // (int(sample["__key__"][-2:]) % 5)}


def collate_with_a_draw(samples):
    return [*samples, draw({})]


class Noisy:
    def __len__(self):
        return 23

    def __getitem__(self, index):
        return draw({"__key__": index})


def numbers():
    return (draw({"__key__": number, "txt": "x" * 30 * number}) for number in range(17))


def both(stage, folder=PLAIN, **options):
    return {
        name: stage(Shards(folder, index=index, **options)) for name, index in (("counted", True), ("uncounted", False))
    }


def packed(source):
    return source.map(draw).select(coin).map(tokenise).pack_tokens(7, field="ids", separator=1).select(coin).map(draw)


def mixes():
    """For each case, a function of `rank` and `world_size`."""
    mix = partial(Mix, steps_per_epoch=5, buffer="200kB", collate_fn=list)
    raw = both(lambda source: source)
    others = {"dataset": Noisy(), "indexed": IndexedShards(PLAIN).map(draw), "stream": Stream(numbers, split=True)}
    held_out = {"filtered": Shards(PLAIN).select(coin).map(draw), "small": Noisy()}
    return {
        "raw": partial(mix, raw, [5, 4]),
        "in stored order": partial(mix, both(lambda source: source, shuffle=False), [5, 4]),
        "compressed": partial(mix, both(lambda source: source, COMPRESSED), [3, 2]),
        "drawing": partial(mix, both(lambda s: s.map(draw).decode().map(draw)), [4, 3], collate_fn=collate_with_a_draw),
        "filtered": partial(mix, both(lambda source: source.map(draw).select(coin).map(draw)), [4, 3]),
        "skipping": partial(mix, both(lambda source: source.map(fail_on_some).map(draw), on_error="skip"), [4, 3]),
        "packed": partial(mix, both(packed) | {"stream": packed(Stream(numbers, split=True))}, [3, 2, 2]),
        "other sources": partial(mix, others, [3, 2, 2]),
        "weighted": partial(mix, raw | {"rare": Noisy()}, weights=[3, 2.2, 0.1], batch_size=7),
        "scheduled": partial(mix, raw, Schedule({0: [5, 1], 4: [0, 6], 9: [2, 2], 12: [1, 7]})),
        "pinned": partial(mix, both(lambda source: source.map(draw)), Schedule({0: [3, 2], 11: [1, 4]}), lanes=6),
        "once": partial(mix, held_out, [6, 9], until="once", steps_per_epoch=None),
    }


def halves(sample):
    return [draw(sample | {"half": half}) for half in range(1 + len(sample["txt"]) % 3)]


def with_rng(sample, rng):
    return sample | {"rng": int(rng.integers(1000))}


def remainder(sample):
    return len(sample["txt"]) % 3


def mixes_of_format_2():
    mix = partial(Mix, buffer="200kB", collate_fn=list)
    endless, raw = partial(mix, steps_per_epoch=5), both(lambda source: source)
    by_length = both(lambda source: source.sort_by(lambda sample: len(sample["txt"]), pool=16))
    cut = both(lambda source: source.flat_map(halves).select(coin).flat_map(halves).map(with_rng, rng=True, threads=2))
    return {
        "cut": partial(
            mix, cut | {"stream": Stream(numbers, split=True).flat_map(halves)}, [3, 2, 2], steps_per_epoch=5
        ),
        "without padding": partial(mix, cut, [1, 1], until="once", pad=False),
        "shuffled": partial(endless, both(lambda source: source.flat_map(halves).shuffle(20).map(draw)), [4, 3]),
        "sorted": partial(endless, by_length, [4, 3]),
        "by length": partial(endless, by_length, weights=[2, 1], batch_length=2500),
        "grouped": partial(endless, both(lambda source: source.group_by(remainder, pool=16)), [3, 2]),
        "whole": partial(endless, both(lambda s: s.map(tokenise).pack_tokens(30, field="ids", whole=True)), [2, 1]),
        "one source": partial(endless, raw, [4, 2], weights=[2, 1], one_source=True),
        "ramp": partial(endless, raw, weights=Schedule({0: [1, 0], 12: [1, 3]}, ramp=True), batch_size=7),
        "long schedule": partial(endless, raw, Schedule({step: [step % 5, 2] for step in range(100)})),
        "steered": partial(endless, raw, weights=[1, 1], batch_size=7),
    }


def mixes_of_format_3():
    earlier = mixes() | mixes_of_format_2()
    names = ["raw", "drawing", "packed", "without padding", "by length", "long schedule", "steered"]
    short_batches = partial(Mix, [Shards(PLAIN), Noisy()], [3, 2], until="once", buffer="200kB", collate_fn=list)
    return {name: earlier[name] for name in names} | {"once": short_batches, "changed": changing("[02]", "*")}


def changing(uncounted, counted):
    """Of the shards whose last digits match. A counted source loses none, since that needs a cache."""
    sources = {
        "counted": Shards(PLAIN / f"00{counted}.tar", index=True),
        "uncounted": Shards(PLAIN / f"00{uncounted}.tar", index=False),
        "pooled": Shards(PLAIN / f"00{uncounted}.tar", index=False).select(coin).shuffle(4),
    }
    return partial(Mix, sources, [1, 1, 1], steps_per_epoch=5, buffer="200kB", collate_fn=list, on_change="continue")


MIXES = {1: mixes, 2: mixes_of_format_2, 3: mixes_of_format_3}


def outline(batch):
    """The keys, and a checksum of all else but the shards' place."""
    values = [{name: value for name, value in sample.items() if name != "__url__"} for sample in batch]
    text = json.dumps(values, default=lambda value: value.hex() if isinstance(value, bytes) else value.tolist())
    return " ".join(str(sample.get("__key__"))[-8:] for sample in batch[:2]) + f" {zlib.crc32(text.encode()):08x}"


def following(make, world_size, states):
    return [outline(batch) for batch in run_ranks(make, world_size, STEPS, state=states)[0]]


def record(name, make):
    """The states after 2 ranks, and after two changes of ranks. Each goes on as it was."""
    stops, states = [], None
    if name == "changed":  # so that the first stop lies within a pass over shards that have changed
        states = run_ranks(changing("[01]", "[01]"), 1, 2)[1]
    for world_size in (2,) if name == "once" else (2, 3, 1):
        weights = [world_size, 0.7] if name == "steered" else None
        states = run_ranks(make, world_size, 3, state=states, weights=weights)[1]
        if world_size != 3:
            stops.append({"states": states, "following": {world_size: following(make, world_size, states)}})
    return stops


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    version = int(sys.argv[1])
    walks = json.loads(RECORDS[version].read_text()) if RECORDS[version].exists() else {}
    walks |= {name: record(name, make) for name, make in MIXES[version]().items() if name not in walks}
    RECORDS[version].write_text(json.dumps(walks, separators=(",", ":")))
