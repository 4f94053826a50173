"""`lazy=` leaves a tar's large members in the storage, and gives files that fetch what is asked of them."""

import io
import random
import tarfile
import tracemalloc
from collections import Counter

import pytest
import torch

from streammix import Limits, Loader, Mix, RemoteMix, Shards
from streammix.errors import ConfigError, ShardError, StateError, StorageError
from tests.media.test_images import saved as encoded
from tests.media.test_images import scene
from tests.service.serving import serving
from tests.support.bucket import Bucket
from tests.support.runs import keys_of, take
from tests.support.shards import sparse_tar, tar_bytes, write_rows, write_source
from tests.support.sounds import recording

COUNTED_OR_NOT = pytest.mark.parametrize("index", [None, False])


def by_key(samples):
    return sorted(samples, key=lambda sample: sample["__key__"])


def one_pass(source, **options):
    return by_key(
        sample for batch in Loader(Mix([source], [5], until="once", collate_fn=list), **options) for sample in batch
    )


@pytest.fixture
def folder(tmp_path):
    write_source(tmp_path / "a", [7, 1, 6], payload=(20, 60_000))
    return tmp_path / "a"


@COUNTED_OR_NOT
@pytest.mark.parametrize("format", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
def test_a_file_that_reaches_a_batch_is_its_bytes_wherever_it_lies_in_its_sample(tmp_path, format, index):
    rng = random.Random(0)
    members = [("README", rng.randbytes(20_000))]
    for number, size in enumerate([0, 1, 511, 512, 7000, 8192, 30_000, 70_001]):
        key = f"{'long/' * 30 * (number % 2)}{number}"
        fields = [("json", b"{}"), ("MP4", rng.randbytes(size)), ("webm", tar_bytes([("x.y", bytes(9000))]))]
        fields = rng.sample([*fields, ("jpg", rng.randbytes(20_000))], rng.randint(2, 4))
        members += [(f"{key}.{field}", data) for field, data in fields]
    (tmp_path / "0.tar").write_bytes(tar_bytes(members, format))

    lazy = Shards(tmp_path, lazy="mp4;.WEBM", index=index)
    kinds = lazy.map(lambda sample: {field: isinstance(value, io.IOBase) for field, value in sample.items()})
    assert {field for sample in kinds for field, is_file in sample.items() if is_file} == {"mp4", "webm"}
    assert one_pass(lazy) == one_pass(Shards(tmp_path, index=index))


def end_of_film(sample):
    sample["mp4"].seek(-10, io.SEEK_END)
    return sample["__key__"], sample["mp4"].tell(), sample["mp4"].read(), len(sample["txt"])


@COUNTED_OR_NOT
@pytest.mark.slow
def test_films_of_a_gigabyte_are_neither_fetched_nor_held(tmp_path, index):
    for shard in range(2):
        fields = [("json", 50), ("mp4", 10**9), ("txt", 7)]
        sparse_tar(tmp_path / f"{shard}.tar", [(f"{shard}{n}.{name}", size) for n in range(6) for name, size in fields])
    with Bucket(tmp_path) as bucket:
        Shards(f"{bucket.url}/0.tar", lazy="mp4", index=False)  # its imports are not to be measured
        bucket.reset()
        tracemalloc.start()
        films = Shards(f"{bucket.url}/{{0..1}}.tar", lazy="mp4", index=index).shuffle(8).map(end_of_film)
        with Loader(Mix([films], [4], until="once", buffer="4MB", collate_fn=list)) as loader:
            served = sorted(sample for batch in loader for sample in batch)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert served == [(f"{shard}{n}", 10**9 - 10, bytes(10), 7) for shard in range(2) for n in range(6)]
        assert bucket.bytes_sent < 600_000
        assert peak < 40_000_000  # 31 MiB of it is the untouched block of `keep_freed_batches`


def test_what_a_stage_has_read_of_its_files_does_not_wait_in_a_pool(tmp_path):
    sparse_tar(tmp_path / "0.tar", [(f"{number}.mp4", 1_000_000 + number) for number in range(60)])
    films = Shards(tmp_path, lazy="mp4").sort_by(lambda sample: len(sample["mp4"].read()))
    tracemalloc.start()
    with Loader(Mix([films], [2], buffer="16MB", collate_fn=list)) as loader:
        [batch] = take(loader, 1)
        peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [len(sample["mp4"]) for sample in batch] == [1_000_000 + int(sample["__key__"]) for sample in batch]
    assert peak < 31 * 2**20 + 16_000_000  # the untouched block of `keep_freed_batches`, and the buffer


@pytest.mark.slow
def test_the_first_batch_waits_for_the_headers_of_few_samples(tmp_path):
    sparse_tar(tmp_path / "tars" / "0.tar", [(f"{number}.mp4", 200_000) for number in range(1500)])
    Shards(tmp_path / "tars", index=tmp_path / "index")
    with Bucket(tmp_path) as bucket:
        films = Shards(f"{bucket.url}/tars/0.tar", lazy="mp4", index=f"{bucket.url}/index")
        [keys] = take(Loader(Mix([films.map(lambda sample: int(sample["__key__"]))], [16], collate_fn=list)), 1)
        assert bucket.requests < 90
        assert len({key // 100 for key in keys}) > 6  # from all over the shard


@pytest.mark.slow
def test_thousands_of_shards_are_not_counted_and_each_sample_comes_once(tmp_path, monkeypatch):
    monkeypatch.setattr("streammix.catalog.shardset.MOST_SHARDS_COUNTED", 40)
    for shard in range(48):
        sparse_tar(tmp_path / f"{shard:02}.tar", [(f"{shard}-{number}.mp4", 10**7) for number in range(4)])
    with Bucket(tmp_path) as bucket:
        films = Shards(f"{bucket.url}/{{00..47}}.tar", lazy="mp4")
        assert sum(request.method == "GET" and request.bytes_sent > 1 for request in bucket.log) < 12
    films = Shards(tmp_path, lazy="mp4").map(lambda sample: sample["__key__"])
    mixes = [Mix([films], [8], steps_per_epoch=8, collate_fn=list, rank=rank, world_size=3) for rank in range(3)]
    times = Counter(key for mix in mixes for batch in Loader(mix) for key in batch)
    assert len(times) == 192
    assert set(times.values()) == {1}


def test_copies_and_later_passes_have_their_own_position(folder):
    whole = {sample["__key__"]: sample["txt"] for sample in Shards(folder)}
    copies = Shards(folder, lazy="txt").flat_map(lambda sample: [sample] * 4).shuffle(16)
    read = copies.map(lambda sample: (sample["__key__"], sample["txt"].read()), threads=3)
    for batch in take(Loader(Mix([read], [56], steps_per_epoch=3, collate_fn=list)), 3):
        assert all(data == whole[key] for key, data in batch)
    plain = Shards(folder, lazy="txt").map(lambda sample: (sample["__key__"], sample["txt"].read()))
    assert all(dict(batch) == whole for batch in take(Loader(Mix([plain], [14], collate_fn=list)), 3))


def test_the_decoders_take_a_lazy_file(tmp_path):
    (tmp_path / "0.tar").write_bytes(tar_bytes([("a.jpg", encoded(image=scene(40, 24))), ("a.json", b'{"a": 1}')]))
    for decoded in (lambda source: source.decode_image("jpg", 8, to="jpg"), lambda source: source.decode("torchrgb")):
        [lazy] = decoded(Shards(tmp_path, lazy=["jpg", "json"]))
        [plain] = decoded(Shards(tmp_path))
        assert torch.equal(lazy.pop("jpg"), plain.pop("jpg"))
        assert lazy == plain


def test_a_recording_is_decoded_from_a_lazy_file(tmp_path):
    (tmp_path / "0.tar").write_bytes(tar_bytes([("a.flac", recording("flac"))]))
    [lazy], [plain] = (Shards(tmp_path, lazy=fields).decode("audio") for fields in ("flac", None))
    assert torch.equal(lazy["flac"][0], plain["flac"][0])


def test_a_fault_inside_a_lazy_read_is_retried_and_never_skipped(folder):
    def read_after(fault):
        def stage(sample):
            fault()
            try:
                return sample["txt"].read()
            except Exception as error:  # as a decoder may
                raise ValueError("invalid data") from error

        return films.map(stage)

    with Bucket(folder) as bucket:
        films = Shards(f"{bucket.url}/000.tar", lazy="txt", on_error="skip", limits=Limits(retry_seconds=1))
        faults = iter([503, "cut"])
        with Loader(
            Mix([read_after(lambda: [bucket.fail_next(1, f) for f in faults])], [7], collate_fn=list)
        ) as loader:
            assert sorted(take(loader, 1)[0]) == sorted(sample["txt"] for sample in Shards(folder / "000.tar"))
            assert loader.stats()["0/retries"] >= 2
        with pytest.raises(StorageError, match=r"000\.tar"):
            list(read_after(lambda: bucket.set(status=403)))


@COUNTED_OR_NOT
@pytest.mark.parametrize("spoil", [lambda data: data[:-350_000], lambda data: data[:-350_000] + bytes(350_000)])
def test_a_shard_that_is_cut_or_zeroed_inside_a_lazy_file_never_gives_that_file(tmp_path, index, spoil):
    film = b"x" * 200_000
    (tmp_path / "0.tar").write_bytes(spoil(tar_bytes([(f"{number}.mp4", film) for number in range(4)])))
    with pytest.raises(ShardError, match=r"ends inside member 2\.mp4|has zeros from byte"):
        list(Shards(tmp_path, lazy="mp4", index=index))
    assert [one["mp4"] for one in one_pass(Shards(tmp_path, lazy="mp4", index=index, on_error="skip"))] == [film] * 2


def test_what_cannot_be_read_in_parts_is_refused_with_the_reason(tmp_path, folder, monkeypatch):
    write_rows(tmp_path / "rows", [[{"mp4": "x"}]], ".parquet")
    with pytest.raises(ConfigError, match="read as parquet"):
        Shards(tmp_path / "rows", lazy="mp4")
    for name, compress in {"all": "gz", "unprobed": [None, "zst", None, None]}.items():
        write_source(tmp_path / name, [2] * 4, compress=compress)  # their names end in .tar
        for index in (None, False):
            with pytest.raises(ConfigError, match="is compressed"):
                list(Shards(tmp_path / name, lazy="txt", index=index))
    monkeypatch.setattr("streammix.storage.copies.LARGEST_SOURCE", 0)  # a smaller one is copied to this machine
    with Bucket(folder, ranges=False) as bucket, pytest.raises(ConfigError, match="ignores ranges"):
        Shards(f"{bucket.url}/000.tar", lazy="txt")
    with pytest.raises(ConfigError, match="Swap the two sources"):
        Shards(folder).join(Shards(folder, lazy="txt"))
    with pytest.warns(UserWarning, match=r"names \['mp4'\], but the first samples have only \['cls', 'txt'\]"):
        Shards(folder, lazy="mp4")
    sparse_tar(tmp_path / "films.tar", [("a.txt", 9), ("a.video.mp4", 3_000_000)])
    with pytest.raises(ConfigError, match=r"Pass lazy='mp4;video\.mp4'"):
        Shards(tmp_path / "films.tar", lazy="mp4")
    assert Shards(tmp_path / "films.tar", lazy="mp4;video.mp4").count() == 1


def test_a_state_does_not_load_without_its_lazy(folder):
    with Loader(Mix([Shards(folder, lazy="txt")], [3])) as loader:
        take(loader, 1)
        state = loader.state_dict()
    with pytest.raises(StateError, match="lazy"):
        Loader(Mix([Shards(folder)], [3])).load_state_dict(state)


@pytest.mark.slow
def test_workers_a_mix_file_and_the_service_give_the_same_batches(folder):
    with Bucket(folder) as bucket:
        path = folder.parent / "mix.toml"
        path.write_text(
            f'lanes = 2\n[sources.a]\nurls = "{bucket.url}/{{000..002}}.tar"\ncount = 3\nlazy = "txt"\n'
            "split = { start = 0, stop = 0.7 }\nshuffle = { pool = 4 }\n"
        )
        mix = Mix.from_file(path, collate_fn=list)
        expected = take(Loader(mix), 6)
        whole = {sample["__key__"]: sample["txt"] for sample in Shards(folder).split(0, 0.7)}
        assert all(sample["txt"] == whole[sample["__key__"]] for batch in expected for sample in batch)
        for start_method in ("fork", "spawn"):
            with Loader(mix, num_workers=1, multiprocessing_context=start_method) as loader:
                assert take(loader, 6) == expected
        with serving(mix) as url, Loader(RemoteMix(url, collate_fn=list)) as loader:
            served = take(loader, 6)
        assert keys_of(served) == keys_of(expected)
        assert [sample["txt"] for sample in served[-1]] == [sample["txt"] for sample in expected[-1]]
