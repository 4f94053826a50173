"""Shards are removed from windows of many fills, while several lanes stand in them."""

import os
import random
from collections import Counter
from itertools import islice

import pytest

from streammix import Loader, Mix, Shards
from streammix.errors import StateError
from tests.catalog.test_fair_passes import large
from tests.support.shards import write_rows, write_source

SIZES = [150, 60, 210, 90, 120, 30]
KINDS = ["plain", "compressed", "mixed", "parquet", "lines", "compressed lines", "shared"]
ENDINGS = {
    "none": lambda source: source,
    "filtered pool": lambda source: source.select(lambda name: name[-1] != "3").shuffle(25),
    "cut into a pool": lambda source: source.flat_map(lambda name: [name] * (name[-1] != "3")).shuffle(25),
    "cut": lambda source: source.flat_map(lambda name: [name] * (name[-1] != "3")),
}


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    root = tmp_path_factory.mktemp("library")
    for kind, compress in ("plain", None), ("compressed", "gz"), ("mixed", ["gz", None] * 3), ("shared", "gz"):
        write_source(root / kind, SIZES, name="a", compress=compress)
    rng = random.Random(0)
    rows = [
        [{"name": f"a-{shard:03}-{row:05}", "text": rng.randbytes(rng.randint(9, 600)).hex()} for row in range(size)]
        for shard, size in enumerate(SIZES)
    ]
    write_rows(root / "parquet", rows, ".parquet", row_group_size=70)
    write_rows(root / "lines", rows, ".jsonl")
    write_rows(root / "compressed lines", rows, ".jsonl.gz")
    return root


def name_of(sample):
    return sample.get("name", sample["__key__"])


def link(paths, folder):
    folder.mkdir(exist_ok=True)
    for path in folder.iterdir():
        path.unlink()
    for path in paths:
        os.link(path, folder / path.name)


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, int(os.environ.get("SEEDS", 21))))]
)
def test_one_pass_gives_every_remaining_sample_once_or_the_load_is_refused(library, tmp_path, seed):
    rng = random.Random(seed)
    kind = KINDS[seed % len(KINDS)]
    options = {"index": rng.random() < 0.35, "shuffle": rng.random() < 0.8}
    ending = rng.choice(list(ENDINGS))
    print(kind, options, ending)

    def loader_on(paths, state):
        link(paths, tmp_path / "data")
        shards = Shards(tmp_path / "data", **options)
        if kind == "shared":  # lanes share a large source's compressed shards by their bytes
            shards = large(tmp_path / "data", **options | {"index": False})
        source = ENDINGS[ending](shards.map(name_of))
        sizes = {"lanes": rng.choice([1, 2, 3, 7]), "buffer": rng.choice(["60kB", "300kB"])}
        loader = Loader(Mix([source], [6], until="once", pad=False, collate_fn=list, on_change="continue", **sizes))
        if state:
            loader.load_state_dict(state)
        return loader

    unused = sorted((library / kind).iterdir())
    listed = [unused.pop(0) for _ in range(4)]
    loader = loader_on(listed, None)
    served = []
    for _ in range(4):
        served += [name for batch in islice(loader, rng.randint(1, 14)) for name in batch]
        state = loader.state_dict()
        loader.close()
        changed = list(listed)
        if rng.random() < 0.6 and len(changed) > 1:
            changed.remove(rng.choice(changed))
        if rng.random() < 0.4 and unused:
            changed.append(unused.pop())
        try:
            loader = loader_on(changed, state)
            listed = changed
        except StateError as error:
            print("refused:", error)
            assert "cannot go on exactly" in str(error) or "read in blocks" in str(error)
            loader = loader_on(listed, state)
    last = [name for batch in loader for name in batch]

    shards = [int(path.name[:3]) for path in listed]
    due = {f"a-{shard:03}-{row:05}" for shard in shards for row in range(SIZES[shard])}
    if ending != "none":
        due = {name for name in due if name[-1] != "3"}
    assert [name for name, times in Counter(served + last).items() if times > 1] == []
    assert set(last) == due - set(served)
