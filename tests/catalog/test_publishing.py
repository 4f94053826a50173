import json
import os
import shutil
from functools import partial
from pathlib import Path

import pytest

from streammix import IndexedShards, Limits, Mix, Shards
from streammix.catalog.finding import find_shards
from streammix.catalog.index_builder import BESIDE_SHARDS, IndexBuilder
from streammix.errors import ShardError, StorageError
from streammix.storage.store import Access, Store
from tests.storage.scripted import Scripted
from tests.support.bucket import Bucket
from tests.support.shards import tar_bytes, write_source

STORED = Path(__file__).parent.parent / "stored" / "index-1"


def index_builder(urls, location=None):
    store = Store(Access())
    return IndexBuilder(store, find_shards(urls, store).files, location)


def keys_in(urls, **options):
    return [sample["__key__"] for sample in IndexedShards(urls, **options)]


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_an_index_beside_the_shards_saves_the_scan_and_changes_no_order(tmp_path):
    keys = write_source(tmp_path, [30, 0, 7], compress=[None, None, "gz"])
    assert index_builder(tmp_path).missing == [0, 1, 2]

    assert index_builder(tmp_path).publish() == (3, True)
    assert index_builder(tmp_path).missing == []
    assert index_builder(tmp_path).publish() == (0, True)
    published = [sample["__key__"] for sample in Shards(tmp_path, index=True)]
    assert not files_in(Path(os.environ["XDG_CACHE_HOME"]))
    shutil.rmtree(tmp_path / BESIDE_SHARDS)
    assert [sample["__key__"] for sample in Shards(tmp_path, index=True)] == published
    assert sorted(published) == keys


@pytest.mark.parametrize("place", ["{tmp}/elsewhere/index", "memory://{tmp}/index"])
def test_a_named_location_is_built_once_and_leaves_the_shards_folder_alone(tmp_path, place):
    keys, location = write_source(folder := tmp_path / "a", [4, 5]), place.format(tmp=tmp_path).replace(":///", "://")
    before = files_in(folder)

    assert keys_in(folder, index=location) == keys
    assert files_in(folder) == before
    assert index_builder(folder, location).missing == []
    assert index_builder(folder).missing == [0, 1]


def test_ranks_share_the_work_and_the_last_adds_the_manifest(tmp_path):
    keys = write_source(tmp_path, [2] * 5)

    assert index_builder(tmp_path).publish(1, 2) == (2, False)
    assert not index_builder(tmp_path).is_published
    assert index_builder(tmp_path).publish(0, 2) == (3, True)
    assert index_builder(tmp_path).missing == []
    assert keys_in(tmp_path) == keys


def test_two_sources_in_one_folder_share_an_index(tmp_path):
    write_source(tmp_path, [2] * 4)
    for pattern in ("00[01].tar", "00[23].tar"):
        index_builder(tmp_path / pattern).publish()

    assert index_builder(tmp_path).missing == []


@pytest.mark.parametrize("writes", range(5))
def test_a_write_that_breaks_off_is_never_read_and_the_next_run_goes_on(tmp_path, monkeypatch, writes):
    keys, write, left = write_source(tmp_path, [3, 4]), Path.write_bytes, iter(range(writes))

    def write_until_the_disk_is_full(path, data):
        if next(left, None) is not None:
            return write(path, data)
        write(path, data[: len(data) // 2])
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(StorageError, match="No space left"):
        patch.setattr(Path, "write_bytes", write_until_the_disk_is_full)
        index_builder(tmp_path).publish()

    assert not index_builder(tmp_path).is_published
    scanned, complete = index_builder(tmp_path).publish()
    assert complete and (writes < 4 or not scanned)
    assert keys_in(tmp_path) == keys


def test_moved_shards_keep_their_index_on_a_disk_and_in_a_bucket(tmp_path):
    keys = write_source(tmp_path / "a", [100, 100], payload=(4000, 8000))
    index_builder(tmp_path / "a").publish()
    shutil.copytree(tmp_path / "a", moved := tmp_path / "b", copy_function=shutil.copy)
    shutil.rmtree(tmp_path / "a")

    assert index_builder(moved).missing == []
    with Bucket(moved) as bucket:
        dataset = IndexedShards(bucket.url + "/{000..001}.tar")
        assert [dataset[0]["__key__"], dataset[keys[-1]]["__key__"]] == [keys[0], keys[-1]]
        assert bucket.bytes_sent < (moved / "000.tar").stat().st_size / 4


def test_changed_and_added_shards_are_scanned_again(tmp_path, caplog):
    keys = write_source(tmp_path, [3, 1], payload=(20, 20))
    index_builder(tmp_path).publish()
    size = (tmp_path / "001.tar").stat().st_size
    (tmp_path / "001.tar").write_bytes(tar_bytes([("x.txt", b""), ("y.txt", b"")]))
    (tmp_path / "002.tar").write_bytes(tar_bytes([("z.txt", b"")]))
    assert (tmp_path / "001.tar").stat().st_size == size

    assert index_builder(tmp_path).missing == [1, 2]
    assert keys_in(tmp_path) == [*keys[:3], "x", "y", "z"]
    assert "1 shard(s), such as 001.tar, changed since the index" in caplog.text
    assert index_builder(tmp_path).publish() == (2, True)


def test_a_change_that_keeps_the_size_and_both_ends_is_caught_when_it_is_read(tmp_path):
    def write(*sizes):
        members = [(f"{number}.bin", bytes(size)) for number, size in enumerate([20_000, *sizes, 20_000])]
        (tmp_path / "0.tar").write_bytes(tar_bytes(members))

    write(1024, 4096)
    index_builder(tmp_path).publish()
    write(4096, 1024)

    with pytest.raises(ShardError, match=r"0.tar does not match its index"):
        IndexedShards(tmp_path)[1]


@pytest.mark.parametrize(
    ("text", "words"), [('{"format": 1, "shards": [{"na', "is damaged"), ('{"format": 2}', "format 2.*Upgrade")]
)
def test_a_manifest_that_cannot_be_read_is_named(tmp_path, text, words):
    write_source(tmp_path, [2])
    index_builder(tmp_path).publish()
    (tmp_path / BESIDE_SHARDS / "manifest.json").write_text(text)

    with pytest.raises(ShardError, match=f"manifest.json.*{words}"):
        IndexedShards(tmp_path)


def test_a_stored_index_of_format_1_is_still_read_without_a_scan():
    assert index_builder(STORED / "digits.tar", STORED / "index").missing == []
    dataset = IndexedShards(STORED / "digits.tar", index=STORED / "index").decode().to_tuple("cls", "txt")

    assert list(dataset) == [(1, "one"), (2, "two"), (3, "three")]
    assert dataset["n/2"] == (2, "two")
    assert not files_in(Path(os.environ["XDG_CACHE_HOME"]))


def test_format_1_is_still_what_is_written(tmp_path):
    def contents(index):
        [entry] = json.loads((index / "manifest.json").read_text())["shards"]
        return entry | {"identity": "", "table": (index / "tables" / entry["table"]).read_bytes()}

    index_builder(STORED / "digits.tar", tmp_path).publish()

    assert contents(tmp_path) == contents(STORED / "index")


def test_an_outage_is_not_taken_for_the_lack_of_an_index():
    def answer(asked):
        return asked.send(503) if BESIDE_SHARDS in asked.name else asked.send_shard()

    with Scripted(answer) as server:
        source = partial(Shards, f"{server.url}/data/0.tar", limits=Limits(retry_seconds=0.1))
        with pytest.raises(StorageError, match=r"manifest\.json stayed unreachable.*index=False"):
            Mix([source()], [2], steps_per_epoch=1)
        assert len(list(Mix([source(index=False)], [2], steps_per_epoch=1))) == 1
