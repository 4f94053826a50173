"""Random pipelines over every kind of source, through changes of ranks, workers and weights, against a plain model.

A new stage is an entry of STAGES, and a new kind of source one of SOURCES.
"""

import os
import random
from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import NamedTuple

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from streammix import IndexedShards, Loader, Mix, Shards, Stream
from tests.pipeline.test_images import saved as encoded
from tests.pipeline.test_images import scene
from tests.support.runs import stored, take
from tests.support.shards import write_rows, write_source

pytestmark = pytest.mark.filterwarnings("ignore:This state has only", "ignore:The state lacks")

JPEG = encoded(image=scene(40, 24))
SIZES = [20, 3, 17]
KEYS = [f"a-{shard:03}-{number:05}" for shard, size in enumerate(SIZES) for number in range(size)]
# Shrinking would start workers for minutes. EXAMPLES=500 looks further.
quick = settings(max_examples=int(os.environ.get("EXAMPLES", 40)), phases=[Phase.generate])


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Every source holds samples with the same keys."""
    root = tmp_path_factory.mktemp("composition")
    write_source(root / "compressed", SIZES, name="a", compress=["gz", None, "zst"])
    write_source(root / "plain", SIZES, name="a")
    rows = [[{"name": key} for key in KEYS if key.startswith(f"a-{shard:03}")] for shard in range(len(SIZES))]
    write_rows(root / "parquet", rows, ".parquet", row_group_size=6)
    write_rows(root / "lines", rows, ".jsonl")
    write_rows(root / "compressed lines", rows, ".jsonl.zst")
    write_rows(
        root / "twins",
        [[{"__key__": one["name"], "twin": one["name"]} for one in file[::-1]] for file in rows],
        ".jsonl",
    )
    return root


def matched(sample):
    assert sample["twin"] == sample.get("name", sample["__key__"])
    return sample


SOURCES = {
    "counted": lambda root: Shards(root / "plain", index=True),
    "uncounted": lambda root: Shards(root / "plain", index=False),
    "counted and compressed": lambda root: Shards(root / "compressed", index=True),
    "uncounted and compressed": lambda root: Shards(root / "compressed", index=False),
    "stream": lambda root: Stream(lambda: ({"__key__": key} for key in KEYS), split=True),
    "indexed": lambda root: IndexedShards(root / "plain"),
    "indexed Parquet": lambda root: IndexedShards(root / "parquet"),
    "joined tars": lambda root: Shards(root / "plain", index=False).join(Shards(root / "twins")).map(matched),
    "joined rows": lambda root: (
        Shards(root / "parquet")
        .join(Shards(root / "lines").rename(twin="name"), on="name", missing="drop")
        .map(matched)
    ),
    **{
        f"{folder}, index={index}": lambda root, folder=folder, index=index: Shards(root / folder, index=index)
        for folder in ("parquet", "lines", "compressed lines")
        for index in (True, False)
    },
}


def numbered(sample):
    """From here on a sample is known by `n`."""
    _, shard, number = sample.get("name", sample["__key__"]).split("-")
    return sample | {"n": 100 * int(shard) + int(number)}


def parts(sample, rng=None):
    return (
        {"n": 4 * sample["n"] + part, "noise": random.random() if rng is None else 0} for part in range(sample["n"] % 4)
    )


def fails_on_some(sample):
    return sample | {"ratio": 1 / (sample["n"] % 7)}


def cropping(source):
    """Only a digest of the pixels goes on, so that samples can be compared."""
    source = source.map(lambda one: one | {"jpg": JPEG}).decode_image("jpg", 4, crop="random", flip=True)
    return source.map(
        lambda one: {name: one[name] for name in one if name != "image"} | {"sum": int(one["image"].sum())}
    )


def tokens_of(n):
    return list(range(8 * n, 8 * n + 1 + n % 7))


def same(numbers):
    return numbers


def cut(numbers):
    return [part["n"] for n in numbers for part in parts({"n": n}, 0)]


class Step(NamedTuple):
    add: Callable
    model: Callable  # from the numbers before it to those after it
    needs: str = "map"  # a method of the source


STAGES = {
    "map with global draws": Step(lambda s: s.map(lambda one: one | {"noise": random.random()}), same),
    "map with rng": Step(lambda s: s.map(lambda one, rng: one | {"draw": rng.random()}, rng=True), same),
    "map on threads": Step(lambda s: s.map(dict, threads=3), same),
    "skipping": Step(lambda s: s.map(fails_on_some, on_error="skip"), lambda ns: [n for n in ns if n % 7]),
    "decode": Step(lambda s: s.decode(threads=2), same),
    "decode_image": Step(cropping, same),
    "rename": Step(lambda s: s.rename(m="n").map_dict(m=lambda n: n + 1).rename(n="M"), lambda ns: [n + 1 for n in ns]),
    "select": Step(lambda s: s.select(lambda one: one["n"] % 5), lambda ns: [n for n in ns if n % 5], "select"),
    "flat_map": Step(lambda s: s.flat_map(parts), cut, "flat_map"),
    "flat_map on threads": Step(lambda s: s.flat_map(parts, rng=True, threads=2), cut, "flat_map"),
}


def with_tokens(source):
    return source.map(lambda one: {"ids": tokens_of(one["n"])})


def all_tokens(numbers):
    return [token for n in numbers for token in tokens_of(n)]


# These come last, but for stages that keep each sample.
ENDINGS = {
    "none": Step(same, same),
    "pack_tokens": Step(lambda s: with_tokens(s).pack_tokens(5, field="ids"), all_tokens, "pack_tokens"),
}
AFTERWARDS = ["map with global draws", "map with rng", "map on threads"]


class Case(NamedTuple):
    source: str
    stages: list[str]
    ending: str
    afterwards: list[str]

    def build(self, data):
        """The source, and the numbers that one pass over it must give."""
        source = SOURCES[self.source](data).map(numbered, threads=2 if self.afterwards else 1)
        numbers = [numbered({"__key__": key})["n"] for key in KEYS]
        for step in [*map(STAGES.get, self.stages), ENDINGS[self.ending], *map(STAGES.get, self.afterwards)]:
            if hasattr(source, step.needs):
                source, numbers = step.add(source), step.model(numbers)
        return source, numbers


cases = st.builds(
    Case,
    st.sampled_from(list(SOURCES)),
    st.lists(st.sampled_from(list(STAGES)), max_size=3),
    st.sampled_from(list(ENDINGS)),
    st.lists(st.sampled_from(AFTERWARDS), max_size=1),
)


def numbers_in(samples):
    return [
        n for one in samples for n in (one["ids"][one["document_ids"] >= 0].tolist() if "ids" in one else [one["n"]])
    ]


class Leg(NamedTuple):
    """`handed` is which states a rank loads: "all" of them, its "own", or rank 0's, the "first"."""

    world_size: int
    workers: int
    steps: int
    rare_weight: float
    handed: str


legs = st.builds(
    Leg,
    st.integers(1, 3),
    st.sampled_from([0, 0, 0, 0, 2]),
    st.integers(0, 4),
    st.sampled_from([0.002, 0.03, 1]),
    st.sampled_from(["all", "all", "own", "first"]),
)


def walk(make, planned):
    """Each leg's batches by rank, and the last states. A leg that loads less than all states keeps what it must."""
    batches, states, before = [], None, None
    for leg in planned:
        if before and leg.handed != "all":
            leg = leg._replace(world_size=before.world_size, workers=before.workers)
            leg = leg._replace(rare_weight=before.rare_weight) if leg.handed == "first" else leg
        saved = []
        for rank in range(leg.world_size):
            with Loader(make(leg, rank=rank, world_size=leg.world_size), num_workers=leg.workers) as loader:
                if states:
                    loader.load_state_dict(states if leg.handed == "all" else states[rank * (leg.handed == "own")])
                batches += [(leg, batch) for batch in take(loader, leg.steps)]
                saved.append(stored(loader.state_dict()))
        states, before = saved, leg
    return batches, states


OPTIONS = {"buffer": "100kB", "collate_fn": list, "by_source": True}


@quick
@given(cases, st.lists(legs, min_size=2, max_size=4))
def test_nothing_is_repeated_or_skipped_and_the_counts_are_exact(data, case, planned):
    source, numbers = case.build(data)
    rare, rare_numbers = Case("uncounted", [], "none", []).build(data)
    mix = partial(Mix, {"a": source, "rare": rare}, steps_per_epoch=3, **OPTIONS)
    batches, states = walk(lambda leg, **ranks: mix(weights=[1, leg.rare_weight], batch_size=6, **ranks), planned)
    for leg, batch in batches:
        assert sum(map(len, batch.values())) == 6
        assert abs(len(batch["a"]) - 6 / (1 + leg.rare_weight)) < 1
    # A single lane finishes the open passes in order. Then everything must have come equally often.
    for name, wanted, counts in (("a", numbers, [7, 0]), ("rare", rare_numbers, [0, 7])):
        with Loader(mix(counts)) as loader:
            loader.load_state_dict(states)
            passes = loader.state_dict()["sources"][name]["deal"].get("next_pass", 0) + 1
            served = [n for _, batch in batches for n in numbers_in(batch.get(name, ()))]
            while len(served) < passes * len(wanted):
                served += numbers_in(take(loader, 1)[0][name])
        assert Counter(served[: passes * len(wanted)]) == Counter(wanted * passes)


@quick
@given(cases, st.integers(0, 7), st.sampled_from([1, 2]))
def test_a_resume_gives_the_same_batches_and_draws(data, case, steps, lanes):
    def loader():
        return Loader(Mix([case.build(data)[0]], [4], steps_per_epoch=5, lanes=lanes, **OPTIONS))

    with loader() as unbroken, loader() as resumed:
        take(unbroken, steps)
        resumed.load_state_dict(stored(unbroken.state_dict()))
        assert repr(take(resumed, 6)) == repr(take(unbroken, 6))


@quick
@given(cases, st.lists(legs, max_size=2), st.integers(1, 3))
def test_a_pass_without_padding_serves_everything_once(data, case, planned, world_size):
    source, numbers = case.build(data)
    make = partial(Mix, [source], [3], until="once", pad=False, **OPTIONS)
    served, states = [], None
    for leg in [*planned, Leg(world_size, 0, None, 0, "all")]:
        saved = []
        for rank in range(leg.world_size):
            with Loader(make(rank=rank, world_size=leg.world_size), num_workers=leg.workers) as loader:
                if states:
                    loader.load_state_dict(states)
                served += [n for batch in islice(loader, leg.steps) for n in numbers_in(batch["0"])]
                saved.append(stored(loader.state_dict()))
        states = saved
    assert Counter(served) == Counter(numbers)
