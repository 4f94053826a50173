"""A pass's worth of steps shows nearly all of a source, whether it is counted, cut more finely or refused."""

import random
from collections import Counter

import pytest

from streammix import Loader, Mix, Shards
from streammix.catalog import lengths, unevenness
from streammix.catalog.fair_counting import has_index_beside
from streammix.catalog.shardset import ShardSet
from streammix.cli import main
from streammix.errors import ConfigError
from streammix.mix import lane_factory_of
from streammix.order.layout import Unit
from streammix.storage.store import Access
from tests.service.serving import batches_of, remote, serving
from tests.support.bucket import Bucket
from tests.support.runs import keys_of, stored, take
from tests.support.shards import as_if_large, sparse_tar, write_rows, write_source

UNEVEN = [600] * 3 + [60_000] * 3  # the bytes of each shard's samples


def write_tars(folder, sizes, samples=128):
    for shard, size in enumerate(sizes):
        sparse_tar(folder / f"{shard}.tar", [(f"{shard}-{n}.bin", size) for n in range(samples)])
    return len(sizes) * samples


def write_texts(folder, suffix, sizes, counts):
    rng = random.Random(0)
    files = [
        [{"text": rng.randbytes(size).hex()} for _ in range(count)] for size, count in zip(sizes, counts, strict=True)
    ]
    write_rows(folder, files, suffix, **({"row_group_size": 16} if suffix == ".parquet" else {}))
    return sum(counts)


def mix_of(source, count=4, **options):
    return Mix([source], [count], **{"steps_per_epoch": 5, "collate_fn": list} | options)


def large(folder, **options):
    return as_if_large(Shards(folder, **options))


def kind_of(mix):
    return lane_factory_of(mix).plan.sources["0"].kind


def unseen(source, samples, lanes):
    """Each rank takes its part of a pass's worth as one batch."""
    mixes = (mix_of(source, -(-samples // lanes), rank=rank, world_size=lanes) for rank in range(lanes))
    return 1 - len({key for mix in mixes for key in keys_of(batches_of(mix, 1))}) / samples


def publish_index(folder):
    with pytest.raises(SystemExit, match="0"):
        main(["index", str(folder)])


@pytest.fixture
def no_scans(monkeypatch):
    monkeypatch.setattr(lengths, "LARGEST_SCAN", 0)


@pytest.mark.parametrize("lanes", [4, pytest.param(64, marks=pytest.mark.slow)])
@pytest.mark.parametrize("suffix", [".tar", ".jsonl", ".jsonl.gz", ".parquet"])
def test_samples_that_differ_a_hundredfold_are_nearly_all_seen(tmp_path, suffix, lanes):
    if suffix == ".tar":
        samples = write_tars(tmp_path, UNEVEN)
    else:
        samples = write_texts(tmp_path, suffix, [20, 2000, 20], [256, 64, 64])
    assert unseen(large(tmp_path), samples, lanes) < 0.02


@pytest.mark.parametrize(
    "lanes", [4, pytest.param(7, marks=pytest.mark.slow), pytest.param(64, marks=pytest.mark.slow)]
)
def test_a_few_uneven_compressed_shards_are_shared_by_their_bytes_without_a_scan(tmp_path, no_scans, lanes):
    samples = write_texts(tmp_path, ".jsonl.gz", [200] * 4, [2600, 2000, 600, 200])
    source = large(tmp_path)
    assert kind_of(mix_of(source)) == "uncounted"
    assert unseen(source, samples, lanes) < 0.02


@pytest.mark.parametrize("suffix", [".tar", ".jsonl", ".jsonl.gz", ".jsonl.zst", ".parquet"])
def test_one_odd_shard_is_found_among_many_of_its_size(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(unevenness, "_PLACES", 8)
    if suffix == ".tar":
        sparse_tar(tmp_path / "in" / "0.tar", [(f"{n}.bin", 100_000) for n in range(2)])
        sparse_tar(tmp_path / "in" / "1.tar", [(f"{n}.bin", 500) for n in range(200)])
    else:
        write_texts(tmp_path / "in", suffix, [10_000, 50], [2, 300])
    usual, odd = sorted((tmp_path / "in").iterdir())
    (tmp_path / "all").mkdir()
    for shard in range(40):
        (tmp_path / "all" / f"{shard:02}{suffix}").hardlink_to(odd if shard == 17 else usual)
    places = ShardSet(tmp_path / "all", Access()).places
    assert max(place.density.mean for place in places) > 20 * min(place.density.mean for place in places)


def test_a_tiny_shard_of_tiny_samples_is_no_reason_to_refuse_a_source(tmp_path, no_scans):
    write_tars(tmp_path, [100_000] * 39 + [500], samples=50)
    assert batches_of(mix_of(large(tmp_path), rank=0, world_size=16), 1)


def test_an_index_of_shards_that_were_rewritten_at_the_same_size_starts_no_scan(tmp_path):
    write_tars(tmp_path, [600] * 2)
    publish_index(tmp_path)
    write_tars(tmp_path, [601] * 2)
    assert not has_index_beside(ShardSet(tmp_path, Access()))


def test_compressed_shards_with_equal_counts_stay_whole_however_their_sizes_differ(tmp_path, no_scans):
    samples = write_texts(tmp_path, ".jsonl.gz", [20, 200, 2000, 20], [50] * 4)
    assert unseen(large(tmp_path), samples, 4) == 0


def test_smaller_blocks_serve_a_mildly_uneven_source_without_a_scan(tmp_path, no_scans):
    write_texts(tmp_path, ".jsonl", [50, 100] * 2, [4000, 2000] * 2)
    plan = lane_factory_of(mix_of(large(tmp_path))).plan
    assert plan.layout_of("0", 10**8, 4).block < plan.sources["0"].size // (4 * 32) // 2 + 1024
    assert unseen(large(tmp_path), 12_000, 4) < 0.02


@pytest.mark.slow
def test_an_even_source_of_2_gb_is_not_scanned(tmp_path):
    rng = random.Random(0)
    first = sparse_tar(tmp_path / "00.tar", [(f"{n}.jpg", rng.randint(40_000, 140_000)) for n in range(550)])
    for shard in range(1, 40):
        (tmp_path / f"{shard:02}.tar").hardlink_to(first)
    with Bucket(tmp_path) as bucket:
        assert kind_of(mix_of(Shards(bucket.url + "/{00..39}.tar"))) == "uncounted"
        assert bucket.bytes_sent < 40_000_000


def test_a_few_videos_are_counted_by_their_headers(tmp_path):
    write_tars(tmp_path, [100_000_000], samples=4)
    with Bucket(tmp_path) as bucket:
        assert kind_of(mix_of(Shards(f"{bucket.url}/0.tar"))) == "counted"
        assert bucket.bytes_sent < 400_000


def test_videos_are_counted_for_an_epochs_length_however_many_bytes_they_have(tmp_path):
    write_tars(tmp_path, [10**9], samples=24)
    assert len(Mix([Shards(tmp_path)], [4])) == 6


def test_only_an_index_beside_the_shards_decides_and_never_this_machines_cache(tmp_path, no_scans):
    write_tars(tmp_path, [600] * 2)
    ShardSet(tmp_path, Access()).index()
    assert kind_of(mix_of(large(tmp_path))) == "uncounted"
    publish_index(tmp_path)
    assert kind_of(mix_of(large(tmp_path))) == "counted"
    assert kind_of(mix_of(large(tmp_path, index=False))) == "uncounted"
    write_tars(tmp_path, [600] * 3)  # a shard that the index lacks is scanned
    assert kind_of(mix_of(large(tmp_path))) == "counted"


def test_what_cannot_be_made_fair_is_refused_and_each_remedy_works(tmp_path, no_scans):
    write_tars(tmp_path, UNEVEN)
    ranks = {"rank": 0, "world_size": 16}
    with pytest.raises(
        ConfigError, match=r"16 lanes would leave about \d+% .*streammix index.*index=True.*index=False"
    ):
        batches_of(mix_of(large(tmp_path), **ranks), 1)
    assert batches_of(mix_of(large(tmp_path)), 1)  # one lane is always fair
    assert batches_of(mix_of(large(tmp_path), until="once", pad=False, steps_per_epoch=None, **ranks), 1)
    assert batches_of(mix_of(large(tmp_path, index=False), **ranks), 1)
    assert batches_of(mix_of(large(tmp_path, index=True), **ranks), 1)
    publish_index(tmp_path)
    assert batches_of(mix_of(large(tmp_path), **ranks), 1)


def test_a_source_that_is_fair_on_64_lanes_is_counted_for_a_run_on_thousands(tmp_path):
    write_texts(tmp_path, ".jsonl", [20], [20_000])
    mix = mix_of(large(tmp_path), rank=0, world_size=5000)
    assert kind_of(mix) == "uncounted"
    with Loader(mix) as loader:
        loader.seek(1)  # which is exact only in a counted source
        assert keys_of(take(loader, 1)) == keys_of(batches_of(mix, 2)[1:])


@pytest.mark.parametrize(
    ("saved", "loaded"), [("uncounted", "counted"), ("counted", "uncounted"), ("uncounted", "refused")]
)
def test_a_state_keeps_its_order_though_a_new_run_would_take_another(tmp_path, monkeypatch, saved, loaded):
    write_tars(tmp_path, UNEVEN)

    def loader(way):
        monkeypatch.setattr(lengths, "LARGEST_SCAN", 10**9 if way == "counted" else 0)
        index = False if way == "uncounted" else None
        return Loader(mix_of(large(tmp_path, index=index), rank=0, world_size=16))

    with loader(saved) as first, loader(loaded) as second:
        take(first, 1)
        second.state_dict()  # as torch.distributed.checkpoint does before a load
        second.load_state_dict(stored(first.state_dict()))
        assert take(second, 3) == take(first, 3)


@pytest.mark.slow
def test_a_service_goes_on_from_a_cursor_that_was_made_before_the_source_was_counted(tmp_path):
    write_tars(tmp_path, UNEVEN)
    before, after = mix_of(Shards(tmp_path, index=False)), mix_of(large(tmp_path))
    with serving(before) as url, Loader(remote(url)) as loader:
        take(loader, 2)
        state = stored(loader.state_dict())
        expected = take(loader, 3)
        mix_id = lane_factory_of(remote(url)).mix_id
    with serving(after) as url, Loader(remote(url)) as loader:
        assert lane_factory_of(remote(url)).mix_id == mix_id
        assert take(loader, 2) == batches_of(after, 2)
        loader.load_state_dict(state)
        assert take(loader, 3) == expected


@pytest.mark.parametrize("shuffle", [True, False])
def test_shares_of_compressed_shards_hold_each_sample_once(tmp_path, shuffle):
    keys = write_source(tmp_path, [90, 3, 0, 40], compress="gz")
    source = large(tmp_path, index=False, shuffle=shuffle)
    plan = lane_factory_of(mix_of(source)).plan
    assert plan.layout_of("0", 10**8, 3).unit is Unit.SHARD_SHARE
    first_pass = Counter()
    for rank in range(3):
        marked = source.map(lambda sample, rng: sample | {"draw": rng.random()}, rng=True)
        [batch] = batches_of(mix_of(marked, 150, rank=rank, world_size=3), 1)
        first_pass.update((sample["__key__"], sample["draw"]) for sample in batch)
    assert set(first_pass.values()) == {1}
    assert min(Counter(key for key, _ in first_pass).values()) >= 2
    assert {key for key, _ in first_pass} == set(keys)
