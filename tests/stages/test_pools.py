"""What shuffle, sort_by and group_by make of batches. The shared property test shows that they lose nothing."""

import json
import math
from collections import Counter
from operator import itemgetter

import numpy as np
import pytest

from streammix import Loader, Mix, Shards, Stream
from streammix.errors import ConfigError, SampleError
from tests.support.runs import run_ranks, stored, take
from tests.support.shards import write_rows, write_source

seconds = itemgetter("seconds")
kind = itemgetter("kind")


def rows_in(folder, rows):
    write_rows(folder, [rows[start::4] for start in range(4)], ".jsonl")
    return Shards(folder, index=False)


def streamed(field, values):
    return Stream([{"__key__": str(number), field: value} for number, value in enumerate(values)], split=True)


@pytest.fixture(scope="module")
def speech(tmp_path_factory):
    """Lognormal lengths, those of "long" twice those of "short"."""
    rng = np.random.default_rng(0)
    lengths = {name: rng.lognormal(mean, 0.6, 60_000).clip(max=90) for name, mean in (("short", 1), ("long", 1.693))}
    return {
        name: rows_in(tmp_path_factory.mktemp(name), [{"seconds": round(one, 2)} for one in values.tolist()])
        for name, values in lengths.items()
    }


def by_length(speech, **options):
    sources = {name: source.sort_by(seconds) for name, source in speech.items()}
    return Mix(sources, weights=[3, 1], batch_length=200, steps_per_epoch=1000, collate_fn=list, **options)


def padding_of(batches):
    used = sum(seconds(one) for batch in batches for one in batch)
    return 1 - used / sum(len(batch) * max(map(seconds, batch)) for batch in batches)


@pytest.mark.slow
def test_batch_length_pads_little_and_keeps_the_shares_of_length(speech):
    with Loader(by_length(speech)) as loader:
        batches, stats = take(loader, 2000), loader.stats()
    assert max(len(batch) * max(map(seconds, batch)) for batch in batches) <= 200
    assert padding_of(batches) < 0.05
    short = sum(seconds(one) for batch in batches for one in batch if one["__source__"] == "short")
    assert stats["short/length"] == pytest.approx(short)
    assert short / (short + stats["long/length"]) == pytest.approx(0.75, abs=0.0075)


@pytest.mark.slow
def test_ranks_get_like_lengths_at_a_step(speech):
    batches, _ = run_ranks(lambda **ranks: by_length(speech, **ranks), 8, 200)
    longest = np.array([max(map(seconds, batch)) for batch in batches]).reshape(-1, 8)
    assert (longest.max(1) / longest.mean(1)).mean() < 1.15
    assert longest.mean(1).max() > 8 * longest.mean(1).min()


def test_sort_by_keeps_the_counts(speech):
    sources = {name: source.sort_by(seconds) for name, source in speech.items()}
    batches = list(Mix(sources, [12, 5], steps_per_epoch=400, collate_fn=list, by_source=True))
    assert {(len(batch["short"]), len(batch["long"])) for batch in batches} == {(12, 5)}
    assert all(padding_of([batch[name] for batch in batches]) < 0.03 for name in sources)


def test_batch_size_caps_the_samples_under_batch_length():
    source = streamed("seconds", [0, 0.1, 30] * 40).sort_by(seconds)
    batches = list(Mix([source], batch_length=60, batch_size=8, steps_per_epoch=60, collate_fn=list))
    assert {len(batch) for batch in batches} == {2, 8}


@pytest.mark.slow
@pytest.mark.parametrize(
    "pooled",
    [lambda s: s.shuffle(4096), lambda s: s.sort_by(seconds), lambda s: s.group_by(lambda one: int(seconds(one)))],
    ids=["shuffle", "sort_by", "group_by"],
)
def test_a_pool_adds_little_to_a_state_and_a_resume_reads_about_one_again(speech, pooled):
    def loader(stage):
        source = stage(speech["short"].map(lambda one: made.append(0) or one))
        return Loader(Mix([source], [16], steps_per_epoch=100, collate_fn=list))

    made, sizes = [], []
    with loader(lambda source: source) as plain, loader(pooled) as first, loader(pooled) as resumed:
        take(plain, 1)
        for _ in range(8):
            take(first, 101)
            sizes.append(len(json.dumps(first.state_dict())) - len(json.dumps(plain.state_dict())))
        resumed.load_state_dict(stored(first.state_dict()))
        following, made[:] = take(first, 1), []
        assert take(resumed, 1) == following
    assert max(sizes) < 2000
    assert len(made) <= 2 * 4096


def test_the_default_pool_fits_the_buffer(tmp_path):
    made = []
    source = rows_in(tmp_path, [{"text": "x" * (9000 + number)} for number in range(2000)])
    source = source.map(lambda one: made.append(0) or one).sort_by(lambda one: len(one["text"]))
    next(iter(Mix([source], [4], steps_per_epoch=1, buffer="4MB")))
    assert 500_000 < len(made) * 10_000 < 4_000_000


@pytest.mark.slow
def test_a_rare_key_is_served_in_every_pass_and_nearly_all_batches_are_full(tmp_path):
    rows = [{"kind": "rare" if number % 1000 == 7 else number % 5} for number in range(12_000)]
    served, full = Counter(), []
    for batch in Mix([rows_in(tmp_path, rows).group_by(kind)], [32], steps_per_epoch=1500, collate_fn=list):
        assert {one["__group__"] for one in batch} == {kind(batch[0])}
        served.update(one["__key__"] for one in batch if kind(one) == "rare")
        full.append(len(batch) == 32)
    assert len(served) == 12
    assert min(served.values()) >= 3  # of the nearly 4 passes
    assert np.mean(full) >= 0.95


@pytest.mark.slow
def test_sources_with_other_keys_keep_their_shares_as_running_totals():
    sources = [streamed("kind", keys * 1000).group_by(kind, pool=256) for keys in ([1, 2, 3], [3, 4])]
    batches = list(Mix(sources, [6, 2], steps_per_epoch=1000, collate_fn=list))
    assert all(len(set(map(kind, batch))) == 1 for batch in batches)
    served = Counter(one["__source__"] for batch in batches for one in batch)
    assert abs(served["0"] - 0.75 * served.total()) < 256


def test_shuffle_parts_the_outputs_of_one_sample():
    source = Stream(range(200), split=True).flat_map(lambda number: [number] * 20)
    plain, mixed = (
        list(Mix([one], [20], steps_per_epoch=40, collate_fn=set)) for one in (source, source.shuffle(1000))
    )
    assert max(map(len, plain)) == 1
    assert min(map(len, mixed)) > 10


def test_stages_after_the_pool_run_only_on_what_is_served():
    ran = []
    source = streamed("seconds", range(500)).sort_by(seconds).map(lambda one: ran.append(0) or one)
    next(iter(Mix([source], [4], steps_per_epoch=1)))
    assert len(ran) == 4


@pytest.mark.parametrize("workers", [0, 2])
def test_one_source_is_the_same_on_all_ranks_at_its_own_size_and_share(workers):
    def mix(**ranks):
        sources = {"a": range(100), "b": range(100, 200), "c": range(200, 300)}
        return Mix(sources, [4, 2, 3], weights=[5, 3, 2], one_source=True, steps_per_epoch=9, collate_fn=list, **ranks)

    batches, _ = run_ranks(mix, 2, 200, workers=workers)
    shapes = [(*{number // 100 for number in batch}, len(batch)) for batch in batches]
    assert shapes[::2] == shapes[1::2]
    assert Counter(shapes[::2]) == pytest.approx({(0, 4): 100, (1, 2): 60, (2, 3): 40}, abs=4)


BAD_LENGTHS = [math.nan, math.inf, -1, "3", None, True, [3], 61]
BAD_KEYS = [{"a": 1}, b"x", math.nan, object(), np.arange(2), "x" * 1001]


@pytest.mark.parametrize(
    ("stage", "bad"), [*(("sort_by", bad) for bad in BAD_LENGTHS), *(("group_by", bad) for bad in BAD_KEYS)], ids=type
)
def test_a_bad_length_or_key_names_its_sample_and_obeys_on_error(tmp_path, stage, bad):
    write_source(tmp_path, [200], name="k")
    key = "k-000-00005"

    def loader(on_error):
        source = getattr(Shards(tmp_path, on_error=on_error), stage)(lambda one: bad if one["__key__"] == key else 3)
        size = {"batch_length": 60} if stage == "sort_by" else {"counts": [20]}
        return Loader(Mix({"talk": source}, **size, until="once", pad=False, collate_fn=list))

    with pytest.raises(SampleError, match=f"talk.*{stage} failed on sample {key}") as caught:
        list(loader("raise"))
    assert (caught.value.source, caught.value.key) == ("talk", key)
    skipping = loader("skip")
    assert len({one["__key__"] for batch in skipping for one in batch} - {key}) == 199
    assert [skip.key for skip in skipping.skips()] == [key]


WORDS = Stream(["a", "bc"], split=True)
SORTED, GROUPED = WORDS.sort_by(len), WORDS.group_by(len)


@pytest.mark.parametrize(
    ("sources", "options", "message", "remedy"),
    [
        ([SORTED, GROUPED], {"counts": [1, 1]}, "by_source=True", {"by_source": True}),
        ([SORTED, WORDS], {"weights": [1, 1], "batch_size": 2}, "one_source=True", {"one_source": True}),
        ([SORTED, SORTED], {"batch_length": 9}, "needs weights", {"weights": [1, 1]}),
        ([SORTED], {"batch_length": 9, "counts": [2]}, "Leave counts out", {"counts": None}),
        ([SORTED], {"batch_length": 9, "steps_per_epoch": None}, "steps_per_epoch", {"steps_per_epoch": 3}),
        ([SORTED], {"batch_length": 0}, "above 0", {"batch_length": 2}),
        ([WORDS, WORDS], {"weights": [1, 1], "one_source": True}, "needs batch_size", {"batch_size": 2}),
        ([WORDS], {"batch_length": 9}, "has no sort_by", {"sources": [SORTED]}),
        ([WORDS.sort_by(len, pool=2)], {"counts": [3]}, "pool=2", {"sources": [WORDS.sort_by(len, pool=30)]}),
    ],
)
def test_options_that_cannot_combine_are_refused_with_a_remedy_that_works(sources, options, message, remedy):
    options = {"sources": sources, "steps_per_epoch": 2, **options}
    with pytest.raises(ConfigError, match=message):
        Mix(**options)
    assert next(iter(Mix(**options | remedy)))


@pytest.mark.parametrize(
    "wrong",
    [
        lambda: SORTED.group_by(len),
        lambda: SORTED.flat_map(list),
        lambda: GROUPED.pack_tokens(4, field="ids"),
        lambda: WORDS.sort_by("seconds"),
        lambda: WORDS.shuffle(0),
        lambda: WORDS.shuffle(10**6 + 1),
    ],
)
def test_stages_that_cannot_work_are_refused_at_once(wrong):
    with pytest.raises(ConfigError):
        wrong()
