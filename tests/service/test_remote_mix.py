import pickle
import random
import time
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import partial
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch.utils.data import DataLoader

from streammix import Limits, Loader, Mix, RemoteMix, Schedule, Shards
from streammix.errors import ConfigError, SampleError, StateError, StorageError
from tests.service.serving import batches_of, make_mix, metric, nobody, port_of, remote, serving
from tests.support.bucket import Bucket
from tests.support.runs import assert_resumes_at_every_step, run_ranks, take
from tests.support.shards import tar_bytes, write_source
from tests.support.waiting import wait_until


def augment(sample):
    return sample | {"noise": (random.random(), np.random.rand(), torch.rand(1).item())}


@pytest.mark.slow
@pytest.mark.parametrize(("world_size", "workers"), [(1, 0), (3, 0), (2, 2)])
def test_batches_and_states_equal_the_local_ones(folder, url, world_size, workers):
    local = run_ranks(partial(make_mix, folder), world_size, 35, workers=workers)
    assert run_ranks(partial(remote, url), world_size, 35, workers=workers) == local


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"lanes": 4},
        {"counts": Schedule({0: {"a": 4}, 3: {"a": 1, "b": 6}, 9: {"b": 2}})},
        {"counts": None, "weights": {"a": 0.95, "b": 0.05}, "batch_size": 7},
        {"stage": lambda source: source.select(lambda sample: len(sample["txt"]) % 3).decode()},
    ],
    ids=["pinned", "schedule", "weights", "filtered"],
)
def test_a_state_moves_to_other_ranks_as_it_does_locally(folder, options):
    local = partial(make_mix, folder, **options)
    with serving(local()) as url:
        states = None
        for world_size in (2, 4, 1):
            expected = run_ranks(local, world_size, 6, state=states)
            assert run_ranks(partial(remote, url), world_size, 6, state=states) == expected
            states = expected[1]


@pytest.mark.slow
def test_it_resumes_at_every_step(url):
    assert_resumes_at_every_step(lambda: Loader(remote(url)), 12)


def test_a_local_state_goes_on_at_a_server_with_other_counts(folder):
    _, states = run_ranks(partial(make_mix, folder), 2, 7)
    changed = partial(make_mix, folder, {"a": 1, "b": 9})
    with serving(changed()) as url:
        assert run_ranks(partial(remote, url), 2, 20, state=states) == run_ranks(changed, 2, 20, state=states)


def test_a_rank_without_its_cursors_is_replayed(folder, url):
    batches, _ = run_ranks(partial(make_mix, folder), 2, 12)
    _, states = run_ranks(partial(make_mix, folder), 2, 7)
    with pytest.warns(UserWarning, match="replays"):
        assert run_ranks(partial(remote, url), 2, 5, state=states[0])[0] == batches[14:]


@pytest.mark.slow
def test_compressed_shards_in_a_bucket_are_served(tmp_path):
    write_source(tmp_path / "a", [30, 40], compress="gz")
    write_source(tmp_path / "b", [30, 40], compress=["gz", None])
    with Bucket(tmp_path) as bucket:
        urls = {name: f"{bucket.url}/{name}/{{000..001}}.tar" for name in "ab"}
        sources = {"a": Shards(urls["a"]), "b": Shards(urls["b"], index=False)}
        local = partial(Mix, sources, {"a": 4, "b": 4}, steps_per_epoch=9, buffer=200_000, collate_fn=list)
        with serving(local()) as url:
            _, states = run_ranks(partial(remote, url), 2, 4)
            assert run_ranks(partial(remote, url), 3, 9, state=states) == run_ranks(local, 3, 9, state=states)


@pytest.mark.parametrize(("pad", "repeats"), [(None, 0), (True, 9 * 16 - 130)])
def test_evaluation_has_its_length_and_repeats_only_when_asked_to(folder, pad, repeats):
    local = partial(Mix, {"a": Shards(folder / "a")}, {"a": 16}, until="once", pad=pad, collate_fn=list)
    with serving(local()) as url, Loader(remote(url)) as loader:
        assert len(loader) == 9
        assert list(loader) == list(loader) == list(local())
        marks = [sample["__pad__"] for batch in loader for sample in batch]
        assert (len(marks), sum(marks)) == (130 + repeats, repeats)
        _, states = run_ranks(partial(remote, url), 4, 1)
        assert run_ranks(partial(remote, url), 4, 2, state=states) == run_ranks(local, 4, 2, state=states)


@pytest.mark.parametrize("keep", [None, lambda sample: len(sample["txt"]) % 3], ids=["all", "filtered"])
def test_a_pass_that_was_saved_with_full_batches_keeps_them(folder, keep):
    source = Shards(folder / "a").select(keep) if keep else Shards(folder / "a")
    local = partial(Mix, {"a": source}, {"a": 16}, until="once", collate_fn=list)
    batches, _ = run_ranks(partial(local, pad=True), 1, 9)
    _, states = run_ranks(partial(local, pad=True), 1, 3)
    with serving(local()) as url:
        assert run_ranks(partial(remote, url), 1, 6, state=states)[0] == batches[3:]


def test_global_draws_beside_rng_do_not_begin_again_with_a_server_that_was_seeded_alike(folder):
    def draws():
        np.random.seed(0)
        local = make_mix(folder, stage=lambda source: source.map(lambda s, _: s | {"draw": np.random.rand()}, rng=True))
        with serving(local) as url:
            return {sample["draw"] for batch in batches_of(remote(url), 2) for sample in batch if "draw" in sample}

    first = draws()
    assert first
    assert not first & draws()


def test_a_plain_dataloader_follows_set_epoch(folder, url):
    local, mix = make_mix(folder), remote(url)
    local.set_epoch(3)
    mix.set_epoch(3)
    assert list(DataLoader(mix, batch_size=None)) == list(local)


def test_a_transform_draws_what_a_local_map_draws(folder, url):
    local = batches_of(make_mix(folder, stage=lambda source: source.map(augment)), 5)
    before = random.getstate()
    copied = pickle.loads(pickle.dumps(remote(url, transform=lambda sample: augment(sample))))
    assert batches_of(copied, 5) == local
    assert random.getstate() == before


@pytest.mark.slow
def test_spawned_workers_get_the_transform_and_the_token(folder):
    with serving(make_mix(folder), token="dummy") as url:
        mix = remote(url, token="dummy", transform=lambda sample: sample["__key__"])
        got = batches_of(mix, 6, num_workers=2, multiprocessing_context="spawn")
    assert got == [[one["__key__"] for one in batch] for batch in batches_of(make_mix(folder, lanes=2), 6)]


def test_sources_can_be_transformed_and_collated_apart(url):
    mix = RemoteMix(url, transform={"b": lambda sample: int(sample["cls"])}, by_source=True)
    batch = next(iter(mix))
    assert batch["a"]["__source__"] == ["a"] * 5
    assert batch["b"].shape == (3,)
    with pytest.raises(ConfigError, match="transform names 'c'"):
        RemoteMix(url, transform={"c": print})


@pytest.mark.parametrize(
    ("transform", "message"),
    [(lambda _: None, "a: transform returned None"), (lambda _: 1 / 0, "a: transform failed on sample a-0")],
)
def test_a_transform_that_gives_no_sample_is_an_error(url, transform, message):
    with pytest.raises(SampleError, match=message):
        batches_of(remote(url, transform=transform), 1)


def test_odd_names_come_back_exactly(tmp_path):
    keys = ["./d.1/é 日本", "../../up", "/root", "caf\udce9", "long/" * 60 + "x", "100%2E", "line\nbreak"]
    fields = ["JPG", "left.png", "mix_source", "_mix_source", "\udcff"]
    (tmp_path / "0.tar").write_bytes(tar_bytes([(f"{key}.{field}", b"x") for key in keys for field in fields]))
    local = Mix({"é/1": Shards(tmp_path / "0.tar")}, [len(keys)], collate_fn=list)
    with serving(local) as url:
        [got], [expected] = list(remote(url)), list(local)
    assert sorted(sample["__key__"] for sample in got) == sorted(keys)
    assert [list(sample.items()) for sample in got] == [list(sample.items()) for sample in expected]


def test_simple_values_keep_their_types():
    values = [b"", "té\udc80", 2**70, 0.1, float("inf"), True, None, [1, {"k": [None]}], np.float32(1.5)]
    values += [np.arange(6, dtype=np.uint8).reshape(2, 3).T, torch.ones(2, dtype=torch.float16), torch.tensor(3)]
    items = [{"A": value, "a": 1, "a/b": 2, "__key__": 7} for value in values] + [tuple(values), "bare", {}]
    local = Mix([items], [len(items)], collate_fn=list)
    with serving(local) as url:
        assert repr(list(remote(url))) == repr(list(local))


def test_every_type_of_a_parquet_file_is_carried(tmp_path):
    now = datetime(2020, 2, 29, 1, 2, 3, 4)
    values = [now, now.replace(tzinfo=UTC), now.date(), now.time(), timedelta(-1, 2, 3), Decimal("1.50"), UUID(int=7)]
    columns = {str(place): [value, None] for place, value in enumerate([*values, [{"when": now}]])}
    columns["exact"] = pa.array([1_000, 2_000], pa.timestamp("ns"))
    columns["map"] = pa.array([[(1, "a")], []], pa.map_(pa.int8(), pa.string()))
    pq.write_table(pa.table(columns), tmp_path / "0.parquet")
    local = Mix([Shards(tmp_path / "0.parquet")], [2], collate_fn=list)
    with serving(local) as url:
        assert list(remote(url)) == list(local)


def test_origins_skips_and_statistics_are_the_local_ones(folder):
    def stages(source):
        kept = source.select(lambda one: len(one["txt"]) % 3)
        return kept.map(lambda one: (1 / (len(one["txt"]) % 4),), on_error="skip")

    def figures(mix):
        with Loader(mix) as loader:
            origins = [loader.origins() for _ in loader]
            timed = ("seconds", "bytes")
            stats = {name: any(map(name.count, timed)) or figure for name, figure in loader.stats().items()}
            return origins, loader.skips(), stats

    with serving(local := make_mix(folder, stage=stages)) as url:
        origins, skips, stats = figures(remote(url))
    assert (origins, skips, stats) == figures(local)
    assert origins[0][0].key.startswith("a-")
    assert "ZeroDivisionError" in skips[0].why
    assert stats["b/rejected"] > 0
    assert "a/seconds/select" in stats


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_a_pass_without_padding_ends_where_it_does_locally(folder, workers):
    def stage(source):
        return source.flat_map(lambda one: [one["__key__"]] * (len(one["txt"]) % 3))

    def passes(make):
        with Loader(make(rank=1, world_size=2), num_workers=workers) as loader:
            with pytest.raises(TypeError, match="no len"):
                len(loader)
            return list(loader), loader.state_dict(), list(loader)

    local = partial(make_mix, folder, stage=stage, until="once", pad=False, steps_per_epoch=None)
    with serving(local()) as url:
        got = passes(partial(remote, url))
    assert got == passes(local)
    assert len(got[0][-1]) < len(got[0][0])


def test_packed_rows_resume_within_a_document(folder):
    def packed(source):
        return source.map(lambda sample: sample | {"ids": list(sample["txt"])}).pack_tokens(200, field="ids")

    def ids(samples):
        return [sample["ids"].tolist() for sample in samples]

    local = partial(make_mix, folder, stage=packed, collate_fn=ids)
    with serving(local()) as url:
        _, states = run_ranks(local, 2, 3)
        assert run_ranks(partial(remote, url, collate_fn=ids), 3, 4, state=states) == run_ranks(
            local, 3, 4, state=states
        )


def test_a_restart_keeps_the_batches_and_the_statistics(folder):
    with serving(make_mix(folder)) as url:
        loader = Loader(remote(url))
        got = take(loader, 4)
    with serving(make_mix(folder), port=port_of(url)), loader:
        while not metric(url, "batches_total"):  # until what was on its way has been used up
            got += take(loader, 10)
        got += take(loader, 10)
        assert loader.stats()["a/samples"] == 5 * len(got)
    assert got == batches_of(make_mix(folder), len(got))


@pytest.mark.parametrize(
    "other",
    [{"seed": 1}, {"counts": {"a": 3, "b": 5}}, {"stage": lambda source: source.select(lambda one: len(one) > 2)}],
    ids=["seed", "counts", "filter"],
)
def test_a_replica_with_another_mix_is_refused(folder, other):
    options = {"stage": lambda source: source.select(lambda one: len(one) > 1)}
    with serving(make_mix(folder, **options)) as url:
        mix = remote(url)
    with (
        serving(make_mix(folder, **options | other), port=port_of(url)),
        pytest.raises(StateError, match="another mix"),
    ):
        batches_of(mix, 1)


@pytest.mark.slow
def test_a_slow_batch_is_not_taken_for_a_stall(folder):
    pauses = [1.2]  # in the trial batch
    local = make_mix(folder, stage=lambda source: source.map(lambda one: (pauses and time.sleep(pauses.pop())) or one))
    with serving(local) as url:
        pauses.append(3.2)
        got = batches_of(remote(url, limits=Limits(stall_seconds=2.5, retry_seconds=0)), 1)
    assert not pauses
    assert got == batches_of(make_mix(folder), 1)


def test_an_error_at_the_server_arrives_after_the_good_batches(folder):
    expected = batches_of(make_mix(folder), 4)
    bad = expected[3][0]["__key__"]
    local = make_mix(folder, stage=lambda source: source.select(lambda sample: 1 / (sample["__key__"] != bad)))
    with serving(local) as url, Loader(remote(url)) as loader:
        assert take(loader, 3) == expected[:3]
        for _ in range(2):  # within a stream, and at the start of the next
            with pytest.raises(SampleError, match=f"a: select failed on sample {bad}"):
                take(loader, 1)
        assert metric(url, "failed_streams_total") == 2


def test_a_closed_loader_frees_its_streams(url):
    with Loader(remote(url), num_workers=2) as loader:
        take(loader, 4)
        assert metric(url, "open_streams") == 2
    wait_until(lambda: metric(url, "open_streams") == metric(url, "reserved_bytes") == 0)


def test_a_server_that_stays_away_or_full_is_named(folder):
    brief = Limits(retry_seconds=0.1)
    with nobody() as away, pytest.raises(StorageError, match="stayed unreachable"):
        RemoteMix(away, limits=brief)
    full = serving(make_mix(folder, lanes=2), streams=1)
    with full as url, pytest.raises(StorageError, match="raise --max-streams"):
        batches_of(remote(url, limits=brief), 2)


def test_another_kind_of_server_is_told_apart(tmp_path):
    (tmp_path / "site/v1").mkdir(parents=True)
    (tmp_path / "site/v1/mix").write_text("<html>")
    (tmp_path / "later/v1").mkdir(parents=True)
    (tmp_path / "later/v1/mix").write_text('{"format": 4}')
    (tmp_path / "earlier/v1").mkdir(parents=True)
    (tmp_path / "earlier/v1/mix").write_text('{"format": 2}')
    messages = {
        "none": "status 404",
        "site": "does not describe a mix",
        "later": "format 4.* Upgrade streammix here",
        "earlier": "format 2.* Upgrade streammix on the server",
    }
    with Bucket(tmp_path) as bucket:
        for path, message in messages.items():
            with pytest.raises(StorageError, match=message):
                RemoteMix(f"{bucket.url}/{path}/")


@pytest.mark.parametrize("address", ["localhost:8642", "http://", "http://me:secret@localhost", "http://localhost:x"])
def test_a_malformed_url_is_refused(address):
    with pytest.raises(ConfigError, match="must be a server's address") as caught:
        RemoteMix(address)
    assert "secret" not in str(caught.value)
