"""Exact counts, no duplicates, equal steps, reproducibility and shuffling."""

import random
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from webdataset import WebDataset

from streammix import Loader, Mix, Schedule, Shards, StreamMixError
from streammix.sources.staged import source_of
from tests.support.bucket import Bucket
from tests.support.runs import assert_fair_at_every_step, keys_of, run_ranks, take
from tests.support.shards import write_source


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    sizes = {"uneven": [40, 1, 0, 90, 7, 33, 2, 60, 5, 11, 3, 80, 1, 25, 9, 50, 4], "single": [130], "tiny": [5]}
    return root, {name: write_source(root / name, shards) for name, shards in sizes.items()}


def mixer(root, counts, index=None, stages=lambda source: source, **options):
    sources = {name: stages(Shards(root / name, index=index)) for name in counts}
    return partial(Mix, sources, counts, **{"collate_fn": list, "buffer": "600kB", "steps_per_epoch": 7} | options)


QUICK_TOPOLOGIES = {(1, 0), (1, 1), (2, 2), (3, 0)}
TOPOLOGIES = [
    pytest.param(world_size, workers, marks=[] if (world_size, workers) in QUICK_TOPOLOGIES else [pytest.mark.slow])
    for world_size in (1, 2, 3)
    for workers in (0, 1, 2, 3)
]


@pytest.mark.slow
@pytest.mark.parametrize(("world_size", "workers"), TOPOLOGIES)
def test_counted_sources_are_exact_fair_and_reproducible(data, world_size, workers):
    root, keys = data
    counts = {"uneven": 20, "single": 9, "tiny": 7}
    batches, _ = run_ranks(mixer(root, counts), world_size, 30, workers=workers)
    for batch in batches:
        assert [sample["__source__"] for sample in batch] == list(Counter(counts).elements())
    for name in counts:
        assert_fair_at_every_step(batches, name, keys[name], world_size)
    lanes = world_size * max(1, workers)
    assert batches == run_ranks(mixer(root, counts, lanes=lanes), 1, 30 * world_size)[0]


@pytest.mark.parametrize(("world_size", "workers"), TOPOLOGIES)
def test_uncounted_lanes_are_disjoint_and_cover_the_pass(data, world_size, workers):
    root, keys = data
    lanes, counts = world_size * max(1, workers), {"uneven": 20, "single": 9}
    # Lanes drift apart, so only their early samples are sure to be of the first pass.
    batches, _ = run_ranks(mixer(root, counts, index=False), world_size, 36 // world_size, workers=workers)
    for name in counts:
        served = [keys_of(batches[lane::lanes], name) for lane in range(lanes)]
        assert all(len(lane) == counts[name] * len(batches[number::lanes]) for number, lane in enumerate(served))
        assert {key for lane in served for key in lane} == set(keys[name])
        early = [key for lane in served for key in lane[: len(keys[name]) // lanes * 2 // 3]]
        assert len(set(early)) == len(early)
    assert batches == run_ranks(mixer(root, counts, index=False, lanes=lanes), 1, len(batches))[0]


@pytest.mark.parametrize(("name", "world_size"), [("single", 2), ("uneven", 8), ("tiny", 8)])
def test_all_ranks_get_equal_steps_of_90_and_38(data, name, world_size):
    root, keys = data
    sources = {"a": Shards(root / name), "b": Shards(root / "single")}
    mixes = [Mix(sources, [90, 38], rank=rank, world_size=world_size, collate_fn=list) for rank in range(world_size)]
    epochs = [list(Loader(mix)) for mix in mixes]
    assert {len(epoch) for epoch in epochs} == {len(mixes[0])} == {max(1, 130 // (38 * world_size))}
    batches = [batch for step in zip(*epochs, strict=True) for batch in step]
    assert {(len(keys_of([batch], "a")), len(keys_of([batch], "b"))) for batch in batches} == {(90, 38)}
    assert_fair_at_every_step(batches, "a", keys[name], world_size)


@pytest.mark.parametrize("index", [True, False])
@pytest.mark.parametrize("compress", [None, "gz", [None, "xz", None]])
def test_each_pass_serves_every_sample_in_a_fresh_order(tmp_path, index, compress):
    keys = write_source(tmp_path / "a", [70, 20, 110], compress=compress)
    served = keys_of(take(Loader(mixer(tmp_path, {"a": 10}, index, buffer="200kB")()), 60))
    passes = [served[start : start + 200] for start in (0, 200, 400)]
    assert all(sorted(one) == keys for one in passes)
    assert passes[0] != passes[1] != passes[2]


@pytest.mark.parametrize(("until", "length"), [("longest", 21), ("shortest", 13)])
def test_an_epoch_is_one_pass_over_the_chosen_source(data, until, length):
    mix = mixer(data[0], {"uneven": 20, "single": 10}, steps_per_epoch=None, until=until)()
    assert len(mix) == len(list(mix)) == len(list(Loader(mix))) == length


def test_an_epoch_that_needs_a_huge_scan_is_refused(tmp_path):
    with open(tmp_path / "huge.tar", "wb") as sparse:
        sparse.truncate(21_000_000_000)
    with Bucket(tmp_path) as bucket:
        with pytest.raises(StreamMixError, match=r"21 GB.*steps_per_epoch.*index=True.*streammix index"):
            Mix([Shards(f"{bucket.url}/huge.tar")], [1])
        assert bucket.bytes_sent < 10_000_000


@pytest.mark.parametrize("world_size", [1, 3])
@pytest.mark.parametrize("filtered", [False, True])
def test_once_serves_each_sample_once_and_marks_the_filling(data, world_size, filtered):
    root, keys = data
    keep = (lambda key: int(key[-1]) < 4) if filtered else (lambda key: True)
    stages = (lambda source: source.select(lambda sample: keep(sample["__key__"]))) if filtered else (lambda s: s)
    make = mixer(root, {"uneven": 20, "single": 10}, stages=stages, steps_per_epoch=None, until="once", pad=True)
    loaders = [Loader(make(rank=rank, world_size=world_size)) for rank in range(world_size)]
    epochs = [list(loader) for loader in loaders]
    assert {len(epoch) for epoch in epochs} == {-(-421 // (20 * world_size))}
    real = [sample["__key__"] for epoch in epochs for batch in epoch for sample in batch if not sample["__pad__"]]
    assert sorted(real) == sorted(filter(keep, keys["uneven"] + keys["single"]))
    next(iter(loaders[0]))
    assert list(loaders[0]) == epochs[0]


@pytest.mark.parametrize("fields", [("cls",), ("cls", "__pad__")])
def test_once_gives_tuples_the_mark_as_their_last_item(data, fields):
    [(labels, pads)] = Mix([Shards(data[0] / "tiny").decode().to_tuple(*fields)], [8], until="once", pad=True)
    assert (labels.tolist(), pads.tolist()) == ([0] * 8, [False] * 5 + [True] * 3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "persistent"),
    [
        ("fork", False),
        ("fork", True),
        pytest.param("spawn", True, marks=pytest.mark.slow),
        pytest.param("forkserver", False, marks=pytest.mark.slow),
    ],
)
def test_every_start_method_gives_the_same_batches_and_a_new_order_each_epoch(data, method, persistent):
    sources = [
        Shards(data[0] / "uneven", index=index).map(lambda s: (s["__key__"], random.random()))
        for index in (True, False)
    ]
    mix = Mix(sources, [5, 3], steps_per_epoch=5, lanes=2, collate_fn=lambda samples: [list(s) for s in samples])
    options = {"num_workers": 2, "multiprocessing_context": method, "persistent_workers": persistent}
    plain, epochs = DataLoader(mix, batch_size=None, **options), []
    for epoch in (0, 1):
        mix.set_epoch(epoch)
        epochs.append(list(plain))
        mix.set_epoch(epoch)
        assert epochs[-1] == list(mix)
    assert len(epochs[0]) == len(epochs[1]) == 5
    assert not {sample[0] for batch in epochs[0] for sample in batch[:5]} & {s[0] for b in epochs[1] for s in b[:5]}
    assert [batch[5:] for batch in epochs[0]] != [batch[5:] for batch in epochs[1]]
    mix.set_epoch(0)
    with Loader(mix, **options) as loader:
        assert list(loader) == epochs[0]
        assert [batch[:5] for batch in loader] == [batch[:5] for batch in epochs[1]]


def test_random_numbers_in_map_repeat_differ_by_lane_and_leave_the_trainer_alone(data):
    def draws(_=None):
        return random.random(), np.random.random(), torch.rand(1).item()

    def seed_trainer():
        random.seed(1), np.random.seed(1), torch.manual_seed(1)

    make = mixer(data[0], {"single": 4}, stages=lambda source: source.map(draws), lanes=2)
    seed_trainer()
    expected = draws()
    seed_trainer()
    batches = take(Loader(make()), 6)
    assert draws() == expected
    assert len({number for batch in batches for sample in batch for number in sample}) == 6 * 4 * 3
    assert batches == take(Loader(make(), num_workers=2), 6) != take(Loader(make(seed=1)), 6)


@pytest.mark.slow
@pytest.mark.parametrize("index", [True, False])
@pytest.mark.parametrize("compress", [None, "gz"])
def test_a_batch_draws_on_many_shards_of_one_class_each(tmp_path, index, compress):
    write_source(tmp_path / "a", [200] * 16, compress=compress, payload=(20, 30))
    batches = take(Loader(mixer(tmp_path, {"a": 84}, index, buffer="8MB")()), 38)
    assert np.mean([len({sample["cls"] for sample in batch}) for batch in batches]) >= 8


@pytest.mark.parametrize(("index", "ratio"), [(True, 1.05), (False, 1.15)])
@pytest.mark.parametrize("lanes", [1, 6])
def test_a_pass_fetches_each_byte_about_once(tmp_path, index, ratio, lanes):
    write_source(tmp_path, [300] * 4, name="a")
    size = sum(path.stat().st_size for path in tmp_path.iterdir())
    with Bucket(tmp_path) as bucket:
        ranks = [Shards(bucket.url + "/{000..003}.tar", index=index, rank=r, world_size=lanes) for r in range(lanes)]
        for source in ranks:
            source_of(source).info(index)
        bucket.reset()
        assert sum(1 for source in ranks for _ in source) == 1200
        assert bucket.bytes_sent <= ratio * size


def test_the_first_batch_of_a_large_source_needs_no_scan(tmp_path):
    write_source(tmp_path, [500], name="a")
    for number in range(1, 150):
        (tmp_path / f"{number:03}.tar").hardlink_to(tmp_path / "000.tar")
    with Bucket(tmp_path) as bucket:
        with Loader(Mix([Shards(bucket.url + "/{000..149}.tar")], [84], steps_per_epoch=5, buffer="4MB")) as loader:
            assert len(next(iter(loader))["__key__"]) == 84
        assert bucket.bytes_sent < 0.04 * 150 * (tmp_path / "000.tar").stat().st_size


@pytest.mark.slow
def test_weights_give_full_batches_and_fair_passes():
    sources = {f"s{number}": [{"__key__": f"{number}-{n}"} for n in range(7)] for number in range(100)}
    make = partial(Mix, sources, weights=[1 + number % 9 for number in range(100)], batch_size=32, collate_fn=list)
    batches, _ = run_ranks(partial(make, lanes=4), 2, 20)
    assert {len(batch) for batch in batches} == {32}
    for name in ("s0", "s8", "s53"):
        assert_fair_at_every_step(batches, name, [sample["__key__"] for sample in sources[name]], 2)


def test_a_schedule_changes_the_counts_at_its_steps(data):
    root, keys = data
    schedule = Schedule({0: {"single": 6}, 3: {"single": 2, "tiny": 4}, 8: {"tiny": 1}, 9: {"single": 30}})
    sources = {name: Shards(root / name) for name in ("single", "tiny")}
    batches, _ = run_ranks(partial(Mix, sources, schedule, steps_per_epoch=4, collate_fn=list), 2, 14, workers=2)
    counts = [(len(keys_of([batch], "single")), len(keys_of([batch], "tiny"))) for batch in batches]
    assert counts == [(6, 0)] * 6 + [(2, 4)] * 10 + [(0, 1)] * 2 + [(30, 0)] * 10
    for name in sources:
        assert_fair_at_every_step(batches, name, keys[name], 2)


def test_ranks_come_from_the_environment_when_iteration_starts(monkeypatch):
    loader = Loader(Mix([range(12)], [3], collate_fn=list))
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert len(loader) == 2
    assert list(loader) == list(Mix([range(12)], [3], collate_fn=list, rank=1, world_size=2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"counts": {"a": -1, "b": 2}}, "count of 'a' must be a whole number, 0 or more"),
        ({"counts": {"a": 1.5, "b": 2}}, "use weights="),
        ({"counts": {"a": 1, "bb": 2}}, "Did you mean 'b'"),
        ({"counts": {"a": 1}}, "'b' has no count"),
        ({"counts": [0, 0]}, "batch would be empty"),
        ({"counts": [1]}, "2 sources but 1 counts"),
        ({"weights": [1, 1]}, "need batch_size"),
        ({"weights": [1, float("nan")], "batch_size": 4}, "finite number"),
        ({"counts": [1, 1], "weights": [1, 1]}, "either counts, or weights"),
        ({"counts": [1, 1], "batch_size": 3}, "add up to 2"),
        ({"counts": [1, 1], "until": "never"}, "until must be"),
        ({"counts": [1, 1], "buffer": "lots"}, "buffer must be"),
        ({"counts": [1, 1], "rank": 2, "world_size": 2}, "below world_size"),
        ({"counts": [1, 1], "lanes": 3, "rank": 0, "world_size": 2}, "multiple of 2"),
        ({"counts": [1, 1], "collate_fn": {"a": list}}, "by_source=True"),
    ],
)
def test_wrong_arguments_fail_at_once_with_the_fix(options, message):
    with pytest.raises(StreamMixError, match=message):
        Mix({"a": range(5), "b": range(5)}, **options)


@pytest.mark.parametrize("index", [True, False])
def test_large_samples_are_bytes_of_their_own_that_later_windows_leave_alone(tmp_path, index):
    write_source(tmp_path / "a", [150, 250], payload=(16_000, 40_000))
    stored = {
        sample["__key__"]: sample["txt"]
        for sample in WebDataset(sorted(map(str, tmp_path.glob("a/*"))), shardshuffle=False)
    }
    batches = take(Loader(mixer(tmp_path, {"a": 20}, index, buffer="11MB")()), 80)
    assert Counter(keys_of(batches)) == dict.fromkeys(stored, 4)
    for sample in (sample for batch in batches for sample in batch):
        assert type(sample["txt"]) is type(sample["cls"]) is bytes
        assert sample["txt"] == stored[sample["__key__"]]
