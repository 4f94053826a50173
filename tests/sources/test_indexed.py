import os
import pickle
import random
import shutil
import threading
from pathlib import Path

import psutil
import pytest
from torch.utils.data import DataLoader

from streammix import Cache, FixedCountSampler, IndexedShards, Loader, Mix, Shards, TupleIndexDataset
from streammix.errors import ConfigError, SampleError, ShardError, StateError, StorageError
from tests.support.bucket import Bucket
from tests.support.runs import assert_fair_at_every_step, assert_resumes_at_every_step, keys_of, run_ranks, take
from tests.support.shards import tar_bytes, write_source


def streamed(urls, **options):
    return list(Shards(urls, shuffle=False, **options))


def assert_reads_like(dataset, samples):
    positions = random.Random(0).choices(range(len(samples)), k=100)
    assert len(dataset) == len(samples)
    assert dataset.__getitems__(range(len(samples))) == samples
    assert dataset.__getitems__(positions) == [samples[position] for position in positions]
    assert [dataset[position] for position in positions[:5]] == [samples[position] for position in positions[:5]]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("indexed")
    write_source(folder, [40, 0, 1, 79], name="a")
    return folder


def test_positions_give_the_streamed_samples(folder):
    dataset, samples = IndexedShards(folder), streamed(folder)

    assert_reads_like(dataset, samples)
    assert list(dataset) == samples
    assert dataset[-1] == samples[-1]
    assert dataset.__getitems__([]) == []


def test_reads_cross_pages_of_offsets(tmp_path):
    (tmp_path / "0.tar").write_bytes(tar_bytes([(f"{number}.cls", b"%d" % number) for number in range(2100)], mtime=0))
    positions = [2099, 1023, 1024, 1025, 0, 2047, 2048]

    assert [sample["cls"] for sample in IndexedShards(tmp_path).decode().__getitems__(positions)] == positions


def test_joined_tars_and_macos_litter_give_the_streamed_samples(tmp_path):
    members = [("d/._a.jpg", b"junk"), ("d/a.jpg", b"1"), ("d/._a.txt", b""), ("d/a.txt", b"2"), ("d/.DS_Store", b"")]
    (tmp_path / "0.tar").write_bytes(tar_bytes(members) * 2 + tar_bytes([("x" * 200 + ".tar", tar_bytes(members))]))

    assert len(streamed(tmp_path)) == 3
    assert_reads_like(IndexedShards(tmp_path), streamed(tmp_path))


def test_keys_give_their_samples(folder):
    dataset, samples = IndexedShards(folder), streamed(folder)

    assert dataset.__getitems__([sample["__key__"] for sample in samples]) == samples
    assert dataset.__getitems__([3, samples[70]["__key__"]]) == [samples[3], samples[70]]


def test_a_key_that_two_shards_share_is_not_guessed_at(tmp_path):
    for shard in "01":
        (tmp_path / f"{shard}.tar").write_bytes(tar_bytes([("same.txt", b""), (f"é\udcff{shard}.txt", shard.encode())]))
    dataset = IndexedShards(tmp_path)

    assert dataset["é\udcff1"]["txt"] == b"1"
    with pytest.raises(KeyError, match=r"2 samples have the key 'same'. Use a position: \[0, 2\]"):
        dataset["same"]


@pytest.mark.parametrize(
    ("index", "error", "words"),
    [
        (120, IndexError, "120 samples, so it has no position 120"),
        (-121, IndexError, "no position -121"),
        ("a-000-00000.txt", KeyError, "no key 'a-000-00000.txt'"),
        (slice(3), TypeError, "a position or a key"),
        (1.0, TypeError, "a position or a key"),
    ],
)
def test_a_bad_index_gets_a_clear_error(folder, index, error, words):
    with pytest.raises(error, match=words):
        IndexedShards(folder)[index]


def test_stages_run_in_order_on_a_copy_of_their_own(folder):
    raw = IndexedShards(folder)
    staged = raw.decode().map(lambda sample: sample | {"cls": sample["cls"] + 10}).to_tuple("cls", "__key__")

    assert staged[40] == (12, "a-002-00000")
    assert raw[40]["cls"] == b"2"
    assert raw.map(lambda sample: sample.pop("cls")).__getitems__([40, 40]) == [b"2", b"2"]


def test_a_sample_that_fails_or_is_dropped_is_named(folder):
    with pytest.raises(SampleError, match=r"a-000-00002 of .*000.tar.*no field 'jpg'.*within a Mix"):
        IndexedShards(folder, fields="jpg", on_error="skip")[2]
    with pytest.raises(SampleError, match="None for sample a-000-00002, but random access cannot drop"):
        IndexedShards(folder).map(lambda sample: None)[2]


@pytest.mark.parametrize("compress", [None, "gz"])
def test_a_cut_shard_is_refused_or_its_whole_samples_are_kept(tmp_path, caplog, compress):
    write_source(folder := tmp_path / "a", [200, 5], compress=compress)
    os.truncate(folder / "000.tar", (folder / "000.tar").stat().st_size // 2 + 100)

    with pytest.raises(ShardError, match=r'000.tar.*on_error="skip"'):
        IndexedShards(folder, cache=tmp_path / "cache")
    dataset = IndexedShards(folder, on_error="skip", cache=tmp_path / "cache")
    assert "leaves out 1 damaged" in caplog.text
    assert 50 < len(dataset) < 150
    assert_reads_like(dataset, streamed(folder, on_error="skip"))


def test_a_shard_that_changes_in_use_raises(tmp_path):
    write_source(tmp_path, [5], name="old")
    dataset = IndexedShards(tmp_path)
    write_source(tmp_path, [9], name="new")

    with pytest.raises(StorageError, match="changed while it was in use"):
        dataset[0]


def test_no_file_or_thread_stays_open(tmp_path):
    write_source(tmp_path, [2] * 100)
    dataset, process = IndexedShards(tmp_path), psutil.Process()
    files, threads = process.num_fds(), set(threading.enumerate())

    assert len(dataset.__getitems__(range(200))) == 200
    for thread in set(threading.enumerate()) - threads:
        thread.join(30)
        assert not thread.is_alive()
    assert process.num_fds() <= files


@pytest.mark.parametrize("compress", [["gz", None], [None, "xz"]])
def test_compressed_shards_without_a_cache_are_refused_with_the_fix(tmp_path, compress):
    write_source(tmp_path, [3, 3], compress=compress)

    with pytest.raises(ConfigError, match=r"\d.tar is compressed.*cache=.*uncompressed"):
        IndexedShards(tmp_path)


def test_compressed_shards_are_expanded_once_into_the_cache(tmp_path):
    folder, cache = tmp_path / "a", tmp_path / "cache"
    write_source(folder, [60, 5, 5, 5, 5], payload=(30_000, 50_000), compress=["gz", "bz2", "xz", "zst", None])
    samples, dataset = streamed(folder), IndexedShards(folder, cache=cache)
    assert_reads_like(dataset, samples)

    shutil.rmtree(cache)
    assert dataset[0] == samples[0]
    (folder / "000.tar").unlink()
    assert dataset.__getitems__(range(60)) == samples[:60]


def test_a_cache_that_cannot_hold_the_shards_is_refused(tmp_path):
    write_source(tmp_path / "a", [50], compress="gz")

    with pytest.raises(ConfigError, match=r"but it holds 100,000.*Raise Cache"):
        IndexedShards(tmp_path / "a", cache=Cache(tmp_path / "cache", "100kB"))


def test_reads_go_on_when_the_cache_cannot_be_written(tmp_path):
    write_source(folder := tmp_path / "a", [20], compress="gz")
    (tmp_path / "cache").write_text("a file is in the way")

    assert_reads_like(IndexedShards(folder, cache=tmp_path / "cache"), streamed(folder))


def test_a_bucket_is_asked_for_the_wanted_ranges_only_and_faults_are_retried(folder):
    with Bucket(folder) as bucket:
        urls = bucket.url + "/{000..003}.tar"
        dataset, samples = IndexedShards(urls), streamed(urls)
        bucket.reset()
        assert dataset.__getitems__([100, 7, 8, 9, 50, 7]) == [samples[place] for place in (100, 7, 8, 9, 50, 7)]
        assert bucket.requests == 3
        assert bucket.bytes_sent <= 5 * 5000
        bucket.set(fail_share=0.2)
        assert_reads_like(dataset, samples)


def test_a_batchs_ranges_are_in_flight_together(folder, monkeypatch):
    from streammix.storage.store import Store

    with Bucket(folder) as bucket:
        dataset, meeting, read = IndexedShards(bucket.url + "/003.tar"), threading.Barrier(30), Store.read

        def read_when_all_have_come(store, file, start, stop):
            if file.url.startswith(bucket.url):
                meeting.wait(60)
            return read(store, file, start, stop)

        monkeypatch.setattr(Store, "read", read_when_all_have_come)
        assert len(dataset.__getitems__(range(0, 60, 2))) == 30


def test_a_server_without_ranges_goes_through_the_cache(folder, tmp_path, monkeypatch):
    with Bucket(folder, ranges=False) as bucket:
        urls = bucket.url + "/{000..003}.tar"
        assert_reads_like(IndexedShards(urls), streamed(urls))
        monkeypatch.setattr("streammix.storage.copies.LARGEST_SOURCE", 0)
        with pytest.raises(ConfigError, match=r"ignores ranges.*cache="):
            IndexedShards(urls)
        assert_reads_like(IndexedShards(urls, cache=tmp_path), streamed(urls))


@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_workers_and_their_parent_share_a_bucket(folder, start):
    with Bucket(folder) as bucket:
        shards = IndexedShards(bucket.url + "/{000..003}.tar").map(lambda sample: sample["__key__"])
        keys = shards.__getitems__(range(120))
        assert shards[keys[5]] == keys[5]
        dataset = TupleIndexDataset([shards, shards])
        sampler = FixedCountSampler([shards, iter(keys)], [10, 1])
        batches = list(DataLoader(dataset, batch_sampler=sampler, num_workers=2, multiprocessing_context=start))

        assert sorted(key for batch in batches for key in batch[:10]) == keys
        assert [batch[10] for batch in batches] == keys[:12]
        assert shards[119] == keys[119]


def test_a_pickled_copy_reads_without_the_cached_index(folder):
    dataset = IndexedShards(folder).decode().map(lambda sample: sample["cls"])
    assert dataset["a-002-00000"] == 2
    pickled = pickle.dumps(dataset)
    shutil.rmtree(Path(os.environ["XDG_CACHE_HOME"], "streammix"))

    assert pickle.loads(pickled)["a-003-00000"] == 3


@pytest.mark.slow
def test_in_a_mix_it_is_counted_and_its_stages_see_the_source(folder):
    def make(**ranks):
        indexed = IndexedShards(folder).map(lambda sample: sample | {"seen": sample["__source__"]})
        return Mix({"indexed": indexed, "streamed": Shards(folder)}, [7, 3], collate_fn=list, **ranks)

    batches, _ = run_ranks(make, 2, 10, workers=2)

    assert {sample["seen"] for batch in batches for sample in batch[:7]} == {"indexed"}
    assert_fair_at_every_step(batches, "indexed", [sample["__key__"] for sample in streamed(folder)], 2)
    assert_resumes_at_every_step(lambda: Loader(make()), 3)


def test_in_a_mix_a_failing_sample_is_skipped_and_replaced(folder):
    indexed = IndexedShards(folder, on_error="skip").decode().map(lambda sample: sample | {"x": 1 / sample["cls"]})
    with Loader(Mix([indexed], [8], collate_fn=list)) as loader:
        keys = keys_of(take(loader, 10))

    assert sorted(keys) == [sample["__key__"] for sample in streamed(folder)[40:]]


def test_a_mixs_state_notices_other_shards_of_as_many_samples(folder, tmp_path):
    write_source(tmp_path, [120])
    state = Loader(Mix([IndexedShards(folder)], [8])).state_dict()

    with pytest.raises(StateError, match="is not the data"):
        Loader(Mix([IndexedShards(tmp_path)], [8])).load_state_dict(state)


def test_in_and_get_go_by_key_and_in_reads_no_sample(tmp_path):
    keys, staged = write_source(tmp_path / "a", [5, 4]), []
    shards = IndexedShards(tmp_path / "a").map(lambda one: staged.append(one["__key__"]) or one["cls"])
    assert all(key in shards for key in keys)
    assert not any(key in shards for key in ("", "a-000", f"{keys[0]}.cls", keys[0].upper(), 0, None, b"a", "\udcff"))
    assert staged == []
    assert (shards.get(keys[6]), shards.get("gone"), shards.get("gone", 7)) == (b"1", None, 7)
    assert staged == [keys[6]]
