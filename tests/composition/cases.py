"""Random pipelines over every kind of source, each with a plain model of what it must give.

A new stage is an entry of STAGES or ENDINGS, and a new kind of source one of SOURCES.
"""

import random
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from hypothesis import strategies as st

from streammix import IndexedShards, Shards, Stream
from tests.pipeline.test_images import saved as encoded
from tests.pipeline.test_images import scene
from tests.support.shards import write_rows, write_source

JPEG = encoded(image=scene(40, 24))
SIZES = [20, 3, 17]
KEYS = [f"a-{shard:03}-{number:05}" for shard, size in enumerate(SIZES) for number in range(size)]


def write_data(root):
    """Every source holds samples with the same keys."""
    write_source(root / "long", SIZES, name="a", payload=(20, 40_000))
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
    "uncounted and long": lambda root: Shards(root / "long", index=False),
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
    return source.map(lambda one: {"ids": (ids := tokens_of(one["n"])), "labels": [-token for token in ids]})


def packed(source, **options):
    return with_tokens(source).pack_tokens(5, field="ids", also={"labels": 0}, **options)


def tagged(source):
    """A tag tells a sample from itself in another pass."""
    return source.map(lambda one, rng: one | {"tag": rng.random()}, rng=True)


def length_of(sample):
    return 1 + sample["n"] % 9


def key_of(sample):
    return "rare" if sample["n"] % 17 == 0 else (sample["n"] % 2, "common")


def all_tokens(numbers):
    return [token for n in numbers for token in tokens_of(n)]


# These come last, but for stages that keep each sample.
ENDINGS = {
    "none": Step(same, same),
    "pack_tokens": Step(packed, all_tokens, "pack_tokens"),
    "whole documents": Step(partial(packed, whole=True), all_tokens, "pack_tokens"),
    "shuffled rows": Step(lambda s: packed(s).shuffle(9), all_tokens, "shuffle"),
    "shuffled whole rows": Step(lambda s: packed(s, whole=True).shuffle(40), all_tokens, "shuffle"),
    "shuffle": Step(lambda s: s.shuffle(11), same, "shuffle"),
    "sort_by": Step(lambda s: tagged(s).sort_by(length_of, pool=16), same, "sort_by"),
    "sort_by and a filter": Step(
        lambda s: STAGES["select"].add(tagged(s).sort_by(length_of)), STAGES["select"].model, "sort_by"
    ),
    "group_by": Step(lambda s: tagged(s).group_by(key_of, pool=24), same, "group_by"),
    "group_by and skips": Step(
        lambda s: STAGES["skipping"].add(tagged(s).group_by(key_of)), STAGES["skipping"].model, "group_by"
    ),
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
