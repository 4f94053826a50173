"""What a source's first filters reject is not fetched, and that changes no batch."""

import random

import pytest

from streammix import Loader, Mix, Shards
from streammix.errors import ConfigError, SampleError
from tests.support.bucket import Bucket
from tests.support.runs import assert_resumes_at_every_step, keys_of, run_ranks, take
from tests.support.shards import sparse_tar, write_rows, write_source


def write_scores(folder, keys, shards):
    rows = [{"key": key, "score": random.Random(key).random()} for key in keys]
    write_rows(folder, [[row for row in rows if f"-{shard:03}-" in row["key"]] for shard in range(shards)], ".jsonl")


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """600 images of 90 kB, with scores, and with a published index."""
    root = tmp_path_factory.mktemp("photos")
    keys = [[f"a-{shard:03}-{number:05}" for number in range(200)] for shard in range(3)]
    for shard, of_shard in enumerate(keys):
        members = [(f"{key}.{field}", size) for key in of_shard for field, size in (("jpg", 90_000), ("txt", 60))]
        sparse_tar(root / "tars" / f"{shard:03}.tar", members)
    write_scores(root / "scores", [key for of_shard in keys for key in of_shard], 3)
    Shards(root / "tars", index=root / "tars" / ".streammix-index")
    return root


@pytest.mark.parametrize(
    "tenth",
    [
        lambda tars, scores: tars.split(0.9, 1),
        lambda tars, scores: tars.join(scores, on="key").select(lambda row: row["score"] > 0.9, reads="score"),
        lambda tars, scores: tars.select(lambda sample, rng: rng.random() < 0.1, reads=[], rng=True),
        lambda tars, scores: tars.split(0.9, 1).flat_map(lambda sample: [sample]),
    ],
    ids=["split", "joined score", "by chance", "before flat_map"],
)
def test_a_tenth_of_the_images_costs_little_more_than_their_bytes(photos, tenth, monkeypatch):
    """With default options, for a source that is too large to be scanned unasked."""
    monkeypatch.setattr("streammix.catalog.lengths.COUNTED_FREELY", 1_000_000)
    with Bucket(photos) as bucket:
        tars = Shards(f"{bucket.url}/tars/{{000..002}}.tar")
        source = tenth(tars, Shards(f"{bucket.url}/scores/{{000..002}}.jsonl"))
        mix = Mix([source], [8], until="once", buffer="16MB", collate_fn=list)
        served = [len(sample["jpg"]) for batch in Loader(mix) for sample in batch]
        assert 40 < len(served) < 80
        assert bucket.bytes_sent < 1.2 * sum(served)


def test_a_source_that_is_iterated_alone_uses_the_index_too(photos, monkeypatch):
    monkeypatch.setattr("streammix.sources.shards.COUNTED_FREELY", 1_000_000)
    with Bucket(photos / "tars") as bucket:
        served = [len(sample["jpg"]) for sample in Shards(f"{bucket.url}/{{000..002}}.tar").split(0.9, 1)]
        assert bucket.bytes_sent < 1.2 * sum(served)


@pytest.fixture
def root(tmp_path):
    keys = write_source(tmp_path / "a", [30, 2, 28], payload=(4000, 9000))
    write_scores(tmp_path / "scores", keys[::2] + keys[1:40:2], 3)
    return tmp_path


def mix_of(source, **ranks):
    noisy = source.map(lambda sample: sample | {"noise": random.random()})
    return Mix([noisy], [4], steps_per_epoch=50, buffer=150_000, collate_fn=list, **ranks)


def scored(root, missing="drop", **options):
    return Shards(root / "a", **options).join(Shards(root / "scores"), on="key", missing=missing)


FILTERS = {
    "a score": (lambda sample: sample.get("score", 1) > 0.6, {"reads": ["score"]}),
    "a blocklist": (lambda sample: sample["__key__"][-1] in "147", {"reads": []}),
    "a field of the tar": (lambda sample: len(sample["txt"]) > 7000, {"reads": "txt"}),
    "global draws": (lambda sample: random.random() < sample.get("score", 1), {"reads": "score"}),
    "rare global draws": (lambda sample: sample["__key__"][-2:] == "17" and random.random(), {"reads": []}),
    "rng": (lambda sample, rng: rng.random() < sample.get("score", 1), {"reads": "score", "rng": True}),
    "global draws beside rng": (lambda sample, rng: random.random() < 0.5, {"reads": [], "rng": True}),
    "failures": (lambda sample: 1 / int(sample["__key__"][-1]) > 0.2, {"reads": [], "on_error": "skip"}),
    "threads": (lambda sample: sample.get("score", 1) > 0.6, {"reads": "score", "threads": 2}),
}


@pytest.mark.parametrize("name", FILTERS)
def test_the_batches_and_figures_are_the_same_without_reads(root, name):
    keep, options = FILTERS[name]
    results = []
    for reads in (options["reads"], None):
        source = scored(root, missing="keep").select(keep, **options | {"reads": reads})
        with Loader(mix_of(source, rank=1, world_size=2)) as loader:
            batches = take(loader, 3 if name == "rare global draws" else 12)
            figures = loader.stats()
        results.append((batches, figures["0/rejected"], figures["0/skipped"]))
    assert results[0] == results[1]


def test_it_resumes_at_every_step_and_on_other_ranks(root):
    source = scored(root).split(0, 0.7).select(lambda sample: sample["score"] > 0.3, reads="score")
    assert_resumes_at_every_step(lambda: Loader(mix_of(source)), 4)

    def make_mix(**ranks):
        return Mix([source], [2], until="once", pad=False, buffer=150_000, collate_fn=list, **ranks)

    first, states = run_ranks(make_mix, 2, 2)
    with Loader(make_mix()) as loader:
        loader.load_state_dict(states)
        assert sorted(keys_of([*first, *loader])) == sorted(sample["__key__"] for sample in source)


def test_a_failure_is_raised_in_its_turn(root):
    source = scored(root, missing="raise", shuffle=False).select(lambda sample: True, reads="score")
    batches = iter(Loader(mix_of(source)))
    assert len([next(batches) for _ in range(10)]) == 10
    with pytest.raises(SampleError, match=r"join failed on sample a-002-00009"):
        next(batches)


@pytest.mark.parametrize("keep", [lambda s: s["txt"], lambda s: s.get("txt"), lambda s: "txt" in s])
def test_a_field_that_reads_leaves_out_is_an_error_that_is_never_skipped(root, keep):
    with pytest.raises(ConfigError, match=r"looks at 'txt'.*Add it to reads="):
        list(Shards(root / "a", on_error="skip").select(keep, reads="cls"))
    assert len(list(Shards(root / "a").select(keep, reads=["cls", "txt;text"]))) == 60


def test_reads_must_be_names(root):
    with pytest.raises(ConfigError, match="reads takes field names"):
        Shards(root / "a").select(bool, reads=True)
