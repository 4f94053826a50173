"""The sources and stages that cases are made of, each stage with a plain model of what it gives.

Every sample gets a number, `n`. A stage's model turns the numbers that go in into those that must come out.

A new kind of source is an entry of SOURCES, with its files in `write_data`. A new stage is one of STAGES or ENDINGS.
"""

import math
import random
from collections.abc import Callable
from functools import partial
from itertools import count, islice
from pathlib import Path
from typing import NamedTuple

from streammix import Indexed, IndexedShards, Shards, Stream, Tokens
from streammix.stages.subsets import hash_of
from tests.media.test_images import saved as encoded
from tests.media.test_images import scene
from tests.support.pictures import picture
from tests.support.shards import as_if_large, tar_bytes, write_rows, write_source
from tests.support.tokens import llmc, megatron
from tests.support.videos import numbers_in as frame_numbers
from tests.support.videos import still, video

JPEG = encoded(image=scene(40, 24))
LABELS = encoded("PNG", "L", scene(40, 24))
SIZES = [13, 2, 10]


def keys_in(shard, size):
    return [f"a-{shard:03}-{number:05}" for number in range(size)]


KEYS = [key for shard, size in enumerate(SIZES) for key in keys_in(shard, size)]
SPLIT_STOP = math.nextafter(max(map(hash_of, KEYS)), 1)


def write_data(root):
    """Every source holds samples with the same keys."""
    write_shards(root, SIZES)
    write_data_with_extras(root)
    write_token_files(root)
    return root


def write_shards(root, sizes):
    write_source(root / "long", sizes, name="a", payload=(20, 40_000))
    write_source(root / "compressed", sizes, name="a", compress=["gz", None, "zst"] * len(sizes))
    write_source(root / "all compressed", sizes, name="a", compress="gz")
    write_source(root / "plain", sizes, name="a")
    rows = [[{"name": key} for key in keys_in(shard, size)] for shard, size in enumerate(sizes)]
    write_rows(root / "parquet", rows, ".parquet", row_group_size=6)
    write_rows(root / "lines", rows, ".jsonl")
    write_rows(root / "compressed lines", rows, ".jsonl.zst")
    write_rows(
        root / "sidecars",
        [[{"__key__": one["name"], "sidecar": one["name"]} for one in file[::-1]] for file in rows],
        ".jsonl",
    )


def write_token_files(root):
    """A row's two tokens are its file's number and its own. The longer files have other rows before those."""
    for shard, size in enumerate(SIZES):
        tokens = [token for number in range(size) for token in (shard, number)]
        megatron(root / "tokens" / str(shard), tokens)
        llmc(root / "longer tokens" / str(shard), [99] * len(tokens) + tokens)


def named_by_tokens(source):
    def named(row):
        shard, number = row.pop("input_ids").tolist()
        return row | {"name": f"a-{shard:03}-{number:05}"}

    return source.map(named)


def write_data_with_extras(root):
    """Among the usual samples are some that `split(0, SPLIT_STOP)` rejects, and some with a score of 0."""
    held_out = (key for key in map("held-out-{}".format, count()) if hash_of(key) >= SPLIT_STOP)
    (root / "extras").mkdir()
    scores = []
    for shard in range(len(SIZES)):
        keys = [key for key in KEYS if key.startswith(f"a-{shard:03}")]
        keys += [*islice(held_out, 3), *(f"bad-{shard}-{number}" for number in range(4))]
        random.Random(shard).shuffle(keys)
        (root / "extras" / f"{shard}.tar").write_bytes(tar_bytes([(f"{key}.txt", b"x" * 4000) for key in keys]))
        scores.append([{"name": key, "score": int(not key.startswith("bad"))} for key in keys])
    write_rows(root / "scores", scores, ".jsonl")


def sifted_tars(root, **options):
    scored = Shards(root / "extras", **options).split(0, SPLIT_STOP).join(Shards(root / "scores"), on="name")
    return scored.select(lambda one: one["score"], reads="score")


def split_lines(root):
    return Shards(root / "scores").split(0, SPLIT_STOP, by="name").select(lambda one: one["score"], reads="score")


def matched(sample):
    assert sample["sidecar"] == sample.get("name", sample["__key__"])
    return sample


def joined_tars(root):
    return Shards(root / "plain", index=False).join(Shards(root / "sidecars")).map(matched)


def joined_rows(root):
    lines = Shards(root / "lines").rename(sidecar="name")
    return Shards(root / "parquet").join(lines, on="name", missing="drop").map(matched)


def stream(root):
    return Stream(lambda: ({"__key__": key} for key in KEYS), split=True)


class NoisyDataset:
    """Its items draw from a global generator, as a transform does."""

    def __len__(self):
        return len(KEYS)

    def __getitem__(self, index):
        return {"__key__": KEYS[index], "own noise": random.random()}


class Source(NamedTuple):
    open: Callable  # of the data's folder
    counted: bool = False  # its length is known, and it drops nothing
    map_style: bool = False  # it has no filters or pools, and its `rng` does not go by the pass
    can_be_served: bool = True


def shards(folder, counted):
    return Source(lambda root: Shards(root / folder, index=counted), counted)


SOURCES = {
    "counted tars": shards("plain", counted=True),
    "uncounted tars": shards("plain", counted=False),
    "uncounted long samples": shards("long", counted=False),
    "counted long samples": shards("long", counted=True),
    "uncounted finely cut tars": Source(lambda root: as_if_large(Shards(root / "long", index=False))),
    "uncounted shares of tars": Source(lambda root: as_if_large(Shards(root / "all compressed", index=False))),
    "counted compressed tars": shards("compressed", counted=True),
    "uncounted compressed tars": shards("compressed", counted=False),
    "counted Parquet": shards("parquet", counted=True),
    "uncounted Parquet": shards("parquet", counted=False),
    "counted lines": shards("lines", counted=True),
    "uncounted lines": shards("lines", counted=False),
    "counted compressed lines": shards("compressed lines", counted=True),
    "uncounted compressed lines": shards("compressed lines", counted=False),
    "counted lazy tars": Source(lambda root: Shards(root / "long", lazy="txt"), counted=True),
    "uncounted lazy tars": Source(lambda root: Shards(root / "long", lazy="txt", index=False)),
    "sifted tars": Source(sifted_tars),
    "sifted lazy tars": Source(partial(sifted_tars, lazy="txt")),
    "lines split by a column": Source(split_lines),
    "tokens": Source(lambda root: named_by_tokens(Tokens(root / "tokens", 2)), counted=True),
    "split tokens": Source(lambda root: named_by_tokens(Tokens(root / "longer tokens", 2).split(0.5, 1)), counted=True),
    "joined tars": Source(joined_tars),
    "joined rows": Source(joined_rows),
    "stream": Source(stream, can_be_served=False),
    "Indexed list": Source(lambda root: Indexed([{"__key__": key} for key in KEYS]), counted=True),
    "Indexed dataset that draws": Source(lambda root: Indexed(NoisyDataset()), counted=True),
    "indexed tars": Source(lambda root: IndexedShards(root / "plain"), counted=True, map_style=True),
    "indexed Parquet": Source(lambda root: IndexedShards(root / "parquet"), counted=True, map_style=True),
}


def numbered(sample):
    _, shard, number = sample.get("name", sample["__key__"]).split("-")
    return sample | {"n": 100 * int(shard) + int(number)}


def numbered_anew_in_each_pass(sample, rng):
    """`rng` depends on the sample and the pass alone, so this number must come exactly once in a whole run."""
    return sample | {"n": numbered(sample)["n"] + 1000 * int(rng.integers(2**32))}


def parts(sample, rng=None):
    for n in part_numbers([sample["n"]]):
        yield {"n": n, "noise": (rng or random).random()}


def part_numbers(numbers):
    return [4 * n + part for n in numbers for part in range(n % 4)]


def fails_on_some(sample):
    return sample | {"ratio": 1 / (sample["n"] % 7)}


def cropping(source):
    """Only a digest of the pixels goes on, so that samples can be compared."""
    mask = f"mask{repr(source).count('decode_image')}"  # the stage may come twice, and a mask takes one crop
    source = source.map(lambda one: one | {"jpg": JPEG, mask: LABELS, "more": [JPEG] * (one["n"] % 2)})
    source = source.decode_image("jpg", 4, crop="random", flip=True, views=2, mask=mask)
    return source.decode_image("more", to="more", max_pixels=16, flip=True).map(partial(with_pixels_summed, mask))


def with_pixels_summed(mask, sample):
    sample = dict(sample)
    pixels = [sample.pop("image"), sample.pop(mask), *sample.pop("more")]
    return sample | {"sum": sum(int(part[..., 0].sum()) for part in pixels)}


def clipping(source, field, file, step):
    """Only the numbers that the frames show go on. In a clip they are `step` apart."""

    def with_frames_read(sample):
        sample = dict(sample)
        first, second = frame_numbers(sample.pop("video"))
        assert second - first == step
        return sample | {"frame": first}

    source = source.map(lambda one: one | {field: file})
    return source.decode_video("mp4;png", (16, 24), frames=2, fps=10, start="random").map(with_frames_read)


def fetching(source, lazy):
    """A sample names up to two files. Lazy ones go on unread, through any later stages, until a batch holds them."""
    source = source.map(lambda one: one | {"files": ["conftest.py"] * max(0, 2 - one["n"] % 11)})
    return source.fetch("files", root=Path(__file__).parent, lazy=lazy, threads=3)


def tokens_of(n):
    return list(range(8 * n, 8 * n + 1 + n % 7))


def same(numbers):
    return numbers


def renaming(source):
    return source.rename(m="n").map_dict(m=lambda n: n + 1).rename(n="M")


def skipping(source):
    return source.map(fails_on_some, on_error="skip")


def not_skipped(numbers):
    return [n for n in numbers if n % 7]


def selecting(source):
    return source.select(lambda one: one["n"] % 5)


def selected(numbers):
    return [n for n in numbers if n % 5]


class Stage(NamedTuple):
    add: Callable  # from a source to the source with this stage
    model: Callable = same  # from the numbers before it to those after it
    one_to_one: bool = False
    pooled: bool = False
    overlap: int = 0  # how many later passes may begin on one lane before a pass is whole


STAGES = {
    "map with global draws": Stage(lambda s: s.map(lambda one: one | {"noise": random.random()}), one_to_one=True),
    "map with rng": Stage(lambda s: s.map(lambda one, rng: one | {"draw": rng.random()}, rng=True), one_to_one=True),
    "map on threads": Stage(lambda s: s.map(dict, threads=3), one_to_one=True),
    "decode": Stage(lambda s: s.decode(threads=2), one_to_one=True),
    "decode_image": Stage(cropping, one_to_one=True),
    "clips": Stage(lambda s: clipping(s, "mp4", video(), step=3), one_to_one=True),
    "stills": Stage(lambda s: clipping(s, "png", still(7), step=0), one_to_one=True),
    "fetch": Stage(partial(fetching, lazy=False), one_to_one=True),
    "lazy fetch": Stage(partial(fetching, lazy=True), one_to_one=True),
    "rename": Stage(renaming, lambda numbers: [n + 1 for n in numbers], one_to_one=True),
    "skipping": Stage(skipping, not_skipped),
    "select": Stage(selecting, selected),
    "flat_map": Stage(lambda s: s.flat_map(parts), part_numbers),
    "flat_map on threads": Stage(lambda s: s.flat_map(parts, rng=True, threads=2), part_numbers),
}
ONE_TO_ONE = [name for name, stage in STAGES.items() if stage.one_to_one]
FOR_MAP_STYLE = [*ONE_TO_ONE, "skipping"]
AFTER_AN_ENDING = ["map with global draws", "map with rng", "map on threads"]


def with_tokens(sample):
    ids = tokens_of(sample["n"])
    return {"ids": ids, "labels": [-token for token in ids]}


def packed(source, **options):
    return source.map(with_tokens).pack_tokens(5, field="ids", also={"labels": 0}, **options)


def reds_of(n):
    """The colours of a document's images."""
    return [(n + place) % 256 for place in range(n % 3)]


def with_images(sample):
    """The ballast is enough for the pool's budget to matter."""
    images = [picture((red, 0, 0), (2, 1)) for red in reds_of(sample["n"])]
    return with_tokens(sample) | {"images": images, "ballast": bytes(1000)}


def packed_with_images(source):
    options = {"also": {"labels": 0}, "targets": "targets", "whole": True, "keep": ["images", "ballast"]}
    rows = source.map(with_images).pack_tokens(7, field="ids", **options).decode_image("images")
    return rows.map_dict(image=lambda images: [int(image[0, 0, 0]) for image in images], ballast=len)


def assert_images_and_targets_go_with_the_tokens(row):
    places = zip(row["ids"], row["document_ids"], row["position_ids"], strict=True)
    numbers = [token // 8 for token, document, position in places if document >= 0 and position == 0]
    assert row["image"] == [red for n in numbers for red in reds_of(n)]
    targets = [target for n in numbers for target in [*tokens_of(n)[1:], -100]]
    assert row["targets"] == targets + [-100] * row["document_ids"].count(-1)


def length_of(sample):
    return 1 + sample["n"] % 9


def key_of(sample):
    return "rare" if sample["n"] % 17 == 0 else (sample["n"] % 2, "common")


def all_tokens(numbers):
    return [token for n in numbers for token in tokens_of(n)]


# A source packs or pools at most once, after its other stages.
ENDINGS = {
    "none": Stage(same),
    "pack_tokens": Stage(packed, all_tokens),
    "whole documents": Stage(partial(packed, whole=True), all_tokens, pooled=True),
    "documents with images": Stage(packed_with_images, all_tokens, pooled=True),
    "shuffled rows": Stage(lambda s: packed(s).shuffle(9), all_tokens, pooled=True, overlap=1),
    "shuffled whole rows": Stage(lambda s: packed(s, whole=True).shuffle(40), all_tokens, pooled=True),
    "shuffle": Stage(lambda s: s.shuffle(11), pooled=True),
    "sort_by": Stage(lambda s: s.sort_by(length_of, pool=16), pooled=True, overlap=3),
    "sort_by and a filter": Stage(lambda s: selecting(s.sort_by(length_of)), selected, pooled=True, overlap=3),
    "group_by": Stage(lambda s: s.group_by(key_of, pool=24), pooled=True, overlap=3),
    # The default pool has room for many passes, and each old lane's pool is emptied in its turn.
    "group_by and skips": Stage(lambda s: skipping(s.group_by(key_of)), not_skipped, pooled=True, overlap=40),
}


class Pipeline(NamedTuple):
    """Names from the tables above."""

    source: str
    stages: tuple[str, ...] = ()
    ending: str = "none"
    afterwards: tuple[str, ...] = ()

    def numbered_source(self, data):
        kind = SOURCES[self.source]
        if kind.map_style:
            return kind.open(data).map(numbered)
        return kind.open(data).map(numbered_anew_in_each_pass, rng=True)

    def build(self, data):
        source = self.numbered_source(data)
        for stage in self._all_stages():
            source = stage.add(source)
        return source

    def model(self, numbers):
        for stage in self._all_stages():
            numbers = stage.model(numbers)
        return numbers

    def _all_stages(self):
        return [*map(STAGES.get, self.stages), ENDINGS[self.ending], *map(STAGES.get, self.afterwards)]


def numbers_in(samples):
    """A sample's number, or a packed row's tokens without its padding."""
    numbers = []
    for sample in samples:
        if "ids" not in sample:
            numbers.append(sample["n"])
            continue
        assert sample["labels"] == [-token for token in sample["ids"]]
        if "ballast" in sample:
            assert_images_and_targets_go_with_the_tokens(sample)
        numbers += [
            token for token, document in zip(sample["ids"], sample["document_ids"], strict=True) if document >= 0
        ]
    return numbers
